"""Gives the engine of conversations this model's modules, tokens and vocoders."""

from typing import TYPE_CHECKING

import numpy as np

from omnijax.backend import runtime
from omnijax.convert.checkpoint import Checkpoint
from omnijax.duplex.messages import Voice
from omnijax.duplex.model import FORBIDDEN, Controls, DuplexModel, Facts
from omnijax.engine.plan import num_bytes
from omnijax.families.minicpm_o.microphone import UNIT_SAMPLES
from omnijax.families.minicpm_o.talker import PENALISED_CODES
from omnijax.families.minicpm_o.tokens import Tokens
from omnijax.families.minicpm_o.vocoder.pool import PoolSizes, VocoderPool
from omnijax.families.minicpm_o.voice import preparing
from omnijax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from omnijax.families.minicpm_o.model import MiniCpmModel

SERVED_VOICE_FRAMES = 328
"""A server's vocoders take so much of a voice, about 6.5 s. The rest would more than double a turn's memory."""

_EARLIER = "\n\nprevious: "
_UNIT_CODES, _PENALISED_TOKENS = 25, 512
_GPU_TURNS, _CPU_TURNS = (1, 2, 4, 8), (1,)  # in one call of the vocoder
_TEMPORARY_BYTES_PER_WEIGHT = 4  # The vocoder's programs hold so many bytes for each byte of its weights.


class MiniCpmDuplex(DuplexModel):
    """Follows the authors' protocol."""

    def __init__(self, model: "MiniCpmModel", files: Checkpoint, *, served: bool) -> None:
        tokens = Tokens.of(files, tokenizer := Tokenizer(files.tokenizer_file()))
        self._voice_frames = SERVED_VOICE_FRAMES if served else preparing.MAX_VOICE_FRAMES
        config, talker = model.config, model.config.talker
        self._model, self._tokenizer, self._tokens = model, tokenizer, tokens
        self.hearing, self.thinker, self.talker = model.hearing, model.thinker, model.talker if talker else None
        self.facts = Facts(
            controls=Controls(
                unit_start=tokens.unit_start,
                unit_end=tokens.unit_end,
                listen=tokens.listen,
                speak=tokens.speak,
                go_on=tokens.tts_bos,
                turn_end=tokens.turn_eos,
                chunk_end=tokens.chunk_eos,
                speech_end=tokens.chunk_tts_eos,
            ),
            wordless=tokenizer.controls,
            earlier=tuple(tokenizer.literal(_EARLIER)),
            unit_samples=UNIT_SAMPLES,
            unit_vectors=config.hearing.unit_vectors,
            picture_rows=config.vision.queries + 2,
            max_rows=config.thinker.max_rows,
            num_tokens=config.thinker.vocab_size,
            penalised_tokens=_PENALISED_TOKENS,
            unit_codes=_UNIT_CODES,
            penalised_codes=PENALISED_CODES,
            talker_rows=talker.max_rows if talker else 0,
            talker_start=talker.start_row if talker else 0,
            end_code=talker.end_code if talker else 0,
        )

    def vocabulary(self) -> np.ndarray:
        spelt = map(self._tokenizer.bytes_of, range(self.facts.num_tokens))
        characters = np.array([sum(byte >> 6 != 0b10 for byte in each) for each in spelt], np.int32)  # as UTF-8 has it
        characters[[self._tokens.chunk_eos, self._tokens.tts_pad, *self._tokens.forbidden]] = FORBIDDEN
        return characters

    def vocoder_bytes(self) -> tuple[int, int]:
        vocoder = self._model.vocoder
        return PoolSizes(1, self._voice_frames).slot_bytes(vocoder), _TEMPORARY_BYTES_PER_WEIGHT * num_bytes(vocoder)

    def vocoders(self, slots: int, *, graphs: bool) -> VocoderPool:
        sizes = PoolSizes(slots, self._voice_frames, _GPU_TURNS if runtime.on_gpu() else _CPU_TURNS)
        return VocoderPool(self._model.vocoder, sizes, graphs=graphs)

    def any_voice(self) -> Voice:
        config, codes = self._model.vocoder.config, SERVED_VOICE_FRAMES // 2
        mel, speaker = np.zeros((2 * codes, config.flow.mel_dim), np.float32), np.ones(config.speaker_width, np.float32)
        blank = preparing.Voice(np.zeros(codes, np.int32), mel, speaker)
        return Voice(blank.key, blank)
