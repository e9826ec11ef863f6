"""Holds a finished utterance, in memory."""

import dataclasses
import os
from collections.abc import Sequence

import numpy as np

from omnijax.audio.writing import Layout, writing_file
from omnijax.engine.request import FinishReason
from omnijax.listening.transcript import Word
from omnijax.text.cues import cut_cues
from omnijax.text.subtitles import SubtitleCue, save_subtitles


@dataclasses.dataclass(frozen=True, eq=False)
class Speech:
    """Holds a finished utterance. `finish_reason` is "length" if it was cut off."""

    audio: np.ndarray  # float32 [channels, samples]
    sample_rate: int
    frames: np.ndarray  # int32 [frames, Q]
    finish_reason: FinishReason
    seed: int
    segments: Sequence[SubtitleCue] = ()  # the text and times of each prompt
    words: Sequence[Word] = ()  # with `word_timestamps`: each word as it was written, and its times

    def save(self, path: str | os.PathLike[str], speed: float | None = None) -> None:
        """Writes .wav, .mp3, .flac, .opus, .aac or .pcm, as the name asks. `speed` keeps the pitch."""
        with writing_file(path, Layout(self.sample_rate, len(self.audio)), speed) as writer:
            writer.write(self.audio.T)

    def save_subtitles(self, path: str | os.PathLike[str], speed: float = 1) -> None:
        """Writes .srt or .vtt. With `split="sentence"`, each sentence has a cue. Word times cut the long ones."""
        save_subtitles(cut_cues(self.segments, self.words), path, speed)
