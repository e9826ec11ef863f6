"""Runs the vocoder for a chat in turns: for the engine, a call at a time, and for a whole reply."""

import dataclasses
import functools
import struct
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.backend import runtime
from omnijax.backend.program import Program, State
from omnijax.engine.pipeline import Chunking, Overlap, WindowStage
from omnijax.engine.plan import TransformPlan, bucket_for, half_octave_bucket
from omnijax.engine.request import TransformInput
from omnijax.engine.stages import as_pcm16
from omnijax.errors import InputError
from omnijax.families.minicpm_o.vocoder.code_encoder import AHEAD_CODES, CODE_FRAMES
from omnijax.families.minicpm_o.vocoder.model import (
    CALL_CODES,
    CODE_SAMPLES,
    KEPT_FRAMES,
    SILENCE,
    Calls,
    Utterance,
    Vocoder,
    short_seed,
    voice_buckets,
)
from omnijax.families.minicpm_o.voice.preparing import Voice

STREAMED_VOICE_FRAMES = 328
"""A stream takes this much of a voice, 6.56 s, which is the most that fits in six pages."""

_CHUNK_CODES = CALL_CODES - AHEAD_CODES
_LAG_CODES = AHEAD_CODES + KEPT_FRAMES // CODE_FRAMES
_CALL_BYTES_PER_CHANNEL = 128 << 10  # of HiFT's first layer: a call's temporary memory
_LEAST_WHOLE_CODES = 32


@dataclasses.dataclass(frozen=True)
class Opening:
    """Holds what a reply's sound starts from. `noise` is float32 rows of the flow's table, as bytes."""

    voice: Voice
    noise: bytes = b""

    def utterance(self, codes: np.ndarray | tuple[()], rows: int) -> Utterance:
        """Returns the voice with `codes` after it, padded to `rows`."""
        return Utterance.of(self.voice, codes, rows, np.frombuffer(self.noise, np.float32))


def vocoder_input(voice: Voice, seed: int, noise: np.ndarray | None = None) -> TransformInput:
    """Returns the input for a voice. `noise` [frames, mel bins] takes the fixed table's place as far as it goes.

    The table's first rows are those of the voice's own frames.
    """
    if noise is not None and np.shape(noise)[1] != voice.mel.shape[1]:
        raise InputError(f"noise must be [frames, {voice.mel.shape[1]}], not {list(np.shape(noise))}", "noise")
    opening = Opening(voice, b"" if noise is None else np.asarray(noise, np.float32).tobytes())
    return TransformInput(
        items=np.zeros((0, 1), np.int32), settings=struct.pack("i", short_seed(seed)), opening=opening
    )


class VocoderStage(WindowStage):
    """Turns codes into audio [codes, samples, 1], as a turn of a conversation is, without the silence that starts it.

    Each of the engine's slots is two of the vocoder's: one for the voice, and one for the turn.
    """

    item_shape, num_settings = (1,), 1
    chunking, overlap = Chunking(_CHUNK_CODES), Overlap(past=AHEAD_CODES, ahead=0, lag=_LAG_CODES)

    def __init__(self, vocoder: Vocoder, *, pcm16: bool, voice_frames: int = STREAMED_VOICE_FRAMES) -> None:
        self.vocoder, self.pcm16, self.voice_frames = vocoder, pcm16, voice_frames
        self.item_s = CODE_SAMPLES / vocoder.config.sample_rate
        self.item_bytes = _CALL_BYTES_PER_CHANNEL * vocoder.config.hift.width

    def init_state(self, plan: TransformPlan) -> State:
        return self.vocoder.empty_state(2 * plan.slots, self.voice_frames), jnp.zeros(plan.slots, jnp.int32)

    def opening_inputs(self, opening: Opening) -> Utterance:
        cut = dataclasses.replace(opening, voice=opening.voice.cut(self.voice_frames))
        return cut.utterance((), bucket_for(len(cut.voice.codes), voice_buckets(self.voice_frames)))

    def empty_openings(self) -> list[Utterance]:
        return self.vocoder.empty_voices(self.voice_frames)

    def open(self, state: State, inputs: Utterance, slot: jax.Array) -> State:
        slots, frames = state
        frames = frames.at[jnp.where(inputs.length > 0, slot, len(frames))].set(
            CODE_FRAMES * inputs.length, mode="drop"
        )
        return self.vocoder.prime(slots, inputs, 2 * slot), frames

    def step(self, state: State, items: jax.Array, segments: Any) -> tuple[State, jax.Array]:
        (slots, frames), new = state, segments.total - segments.position
        is_first = segments.position[:, None] == 0
        calls = Calls(
            codes=jnp.where(is_first & (jnp.arange(CALL_CODES) < AHEAD_CODES), SILENCE, items[..., 0]),
            length=jnp.where(new > 0, jnp.minimum(new, _CHUNK_CODES) + AHEAD_CODES, 0),
            last=new <= _CHUNK_CODES,
            position=segments.position,
            slot=2 * segments.slot + 1,
            voice_slot=2 * segments.slot,
            voice_frames=frames[segments.slot],
            seed=segments.settings[:, 0],
        )
        slots, sound = self.vocoder.step(slots, calls)
        audio = jnp.where(is_first, jnp.roll(sound.samples, -_LAG_CODES * CODE_SAMPLES, axis=1), sound.samples)
        if self.pcm16:
            audio = as_pcm16(audio)
        return (slots, frames), audio.reshape(len(items), -1, CODE_SAMPLES, 1)


class WholeClips:
    """Decodes all of a reply's codes at once, with the whole voice, as the authors do."""

    def __init__(self, vocoder: Vocoder) -> None:
        program = functools.partial(Program, model=vocoder, keep=runtime.on_gpu())
        self._flow = program("whole_mel", lambda model, state, utterance: (state, model.whole_mel(utterance)))
        self._hift = program("whole_sound", lambda model, state, inputs: (state, model.whole_sound(*inputs)))

    def __call__(self, codes: np.ndarray, given: TransformInput) -> np.ndarray:
        if not np.size(codes):
            return np.zeros(0, np.float32)
        return self.sound(self.mel(np.ravel(codes), given.opening), struct.unpack("i", given.settings)[0])

    def mel(self, codes: np.ndarray, opening: Opening) -> np.ndarray:
        """Returns the mel frames of the codes."""
        first = len(opening.voice.codes)
        _, mel = self._flow((), opening.utterance(codes, _bucket(first + len(codes))))
        return np.asarray(mel)[0, CODE_FRAMES * first :][: CODE_FRAMES * len(codes)]

    def sound(self, mel: np.ndarray, seed: int) -> np.ndarray:
        """Returns the samples of mel frames."""
        codes = len(mel) // CODE_FRAMES
        padded = np.pad(mel, ((0, CODE_FRAMES * _bucket(codes) - len(mel)), (0, 0)))
        _, samples = self._hift((), (padded[None], *np.array([[len(mel)], [seed]], np.int32)))
        return np.array(samples)[0, : codes * CODE_SAMPLES]


def _bucket(codes: int) -> int:
    """Returns the length that a whole reply is padded to, so that few are ever compiled."""
    return _LEAST_WHOLE_CODES if codes <= _LEAST_WHOLE_CODES else half_octave_bucket(codes, 2 * _LEAST_WHOLE_CODES)
