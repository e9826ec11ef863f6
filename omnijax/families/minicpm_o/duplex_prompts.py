"""Lays out the system prompt and the camera frames of a conversation in full duplex."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from omnijax.audio.reading import check_clip
from omnijax.chat.model import Medium, Run
from omnijax.chat.vectors import MediaVectors
from omnijax.duplex.conversation import DuplexPrompts
from omnijax.duplex.messages import VECTOR, Opening, Rows, Voice
from omnijax.duplex.options import DuplexOptions
from omnijax.engine.client import EngineClient
from omnijax.families.minicpm_o.media import MediaReader
from omnijax.families.minicpm_o.microphone import UNIT_SAMPLES
from omnijax.families.minicpm_o.tokens import Tokens
from omnijax.families.minicpm_o.vocoder.hift import SAMPLE_RATE
from omnijax.families.minicpm_o.voice.choosing import Voices
from omnijax.text.tokenizer import Tokenizer
from omnijax.voices.references import opened_clip

_KEPT_BYTES = 128 << 20  # of the vectors of voices


class MiniCpmDuplexPrompts(DuplexPrompts):
    """Has the defaults of the authors' library, with their demo's window. A server's are vllm-omni's."""

    input_rate = unit_samples = UNIT_SAMPLES
    sample_rate = SAMPLE_RATE
    defaults = DuplexOptions(instructions="Streaming Omni Conversation.")
    served_defaults = dataclasses.replace(
        defaults,
        length_penalty=1,
        character_cap=28,
        talker_top_k=25,
        talker_top_p=0.85,
        talker_penalty_spans_turn=True,
        last_unit_codes=103,
    )

    def __init__(
        self, tokenizer: Tokenizer, tokens: Tokens, reader: MediaReader, voices: Voices, *, speaks: bool
    ) -> None:
        self.tokenizer, self._tokens, self._reader, self.sample_voice = tokenizer, tokens, reader, voices.sample
        self._speaks, self._heard, self._seen = speaks, MediaVectors(_KEPT_BYTES), MediaVectors(0)
        self._voices = voices

    def opening(self, options: DuplexOptions, clip: Any, engine: EngineClient) -> Opening:
        tokens, spell = (
            self._tokens,
            self.tokenizer.template if options.allow_special_tokens else self.tokenizer.literal,
        )
        system, suffix = f"system\n{options.instructions}", [tokens.message_end]
        prefix, voice = _rows([tokens.message_start, *spell(system)]), None
        if clip is not None:
            with opened_clip(clip) as (_, decode):
                check_clip(*(clip := decode()), 0)
                heard = self._reader.audio(clip, "ref_audio")
            ids = [tokens.message_start, *spell(system + "\n"), tokens.audio_start, *[VECTOR] * heard.tokens]
            prefix, suffix = _rows(ids, self._heard.of([_whole(heard)], engine, None)), [tokens.audio_end, *suffix]
        if text := options.initial_user_text:
            suffix += [*spell("\n"), tokens.message_start, *spell(f"user\n{text}"), tokens.message_end]
            suffix += [*spell("\n"), tokens.message_start, *spell("assistant\n")]
        if self._speaks and options.speak and (clip := self.sample_voice if clip is None else clip) is not None:
            prepared = self._voices.prepared(clip, engine)
            voice = Voice(prepared.key, prepared)
        return Opening(options, prefix, _rows(suffix), voice)

    def frames(self, images: Sequence[Any], max_slices: int, engine: EngineClient) -> Rows:
        tokens, ids, runs = self._tokens, [], []
        for index, image in enumerate(images):
            seen = self._reader.image(image, "image", 1 if index else max_slices)
            vectors = [VECTOR] * seen.config.queries
            ids += [tokens.image_start, *vectors, tokens.image_end]
            ids += [tokens.slice_start, *vectors, tokens.slice_end] * (seen.cut.pieces - 1)
            runs.append(_whole(seen))
        return _rows(ids, self._seen.of(runs, engine, None))


def _whole(medium: Medium) -> Run:
    return Run(medium, slice(0, medium.tokens), "")


def _rows(ids: Sequence[int], vectors: np.ndarray | None = None) -> Rows:
    return Rows(np.array(ids, np.int32), vectors)
