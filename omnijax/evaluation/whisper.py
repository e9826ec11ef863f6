"""Transcribes clips of any length with Whisper, for scoring."""

from collections.abc import Sequence

import numpy as np

from omnijax.api.transcriber_loading import load_transcriber
from omnijax.audio.long_clips import mono_blocks
from omnijax.listening.loudness import pieces
from omnijax.listening.steps import start


class Whisper:
    """Transcribes speech by greedy decoding in float32, with none of `transcribe`'s guards.

    Those would try a voice that loops again until the loop was not heard, and so hide the fault that is being counted.
    """

    def __init__(self, name: str = "openai/whisper-base") -> None:
        self._ears = load_transcriber(name, "float32")

    def transcribe(self, clips: Sequence[tuple[np.ndarray, int]], language: str | None) -> list[str]:
        """Returns the text of each clip, given as (samples [channels, samples], rate).

        With no `language`, Whisper detects it.
        """
        listener, rate = self._ears.listener, self._ears.listener.sample_rate
        code = listener.language_code(language)
        running = [
            [
                start(self._ears.engine, listener.greedy_tokens(piece, code))
                for piece in pieces(mono_blocks(clip, rate), rate, listener.window_samples)
            ]
            for clip in clips
        ]
        return [" ".join(listener.text_of(piece.result()).strip() for piece in parts) for parts in running]
