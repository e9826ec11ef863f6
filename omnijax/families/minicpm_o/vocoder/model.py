"""Joins the code encoder, the flow and HiFT, for whole utterances and for the calls by which a turn is streamed.

A slot of the state holds a voice or a turn. A turn reads its voice's slot as long as it lasts, and never writes to it.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from numpy.typing import ArrayLike

from omnijax.families.minicpm_o.vocoder.code_encoder import (
    AHEAD_CODES,
    CODE_FRAMES,
    CodeEncoder,
    CodeEncoderConfig,
    EncoderState,
    remembered,
)
from omnijax.families.minicpm_o.vocoder.flow import BRANCHES, EXTRA_FRAMES, Flow, FlowConfig, Places, find_places
from omnijax.families.minicpm_o.vocoder.hift import FRAME_SAMPLES, SAMPLE_RATE, Hift, HiftConfig
from omnijax.families.minicpm_o.voice.preparing import Voice
from omnijax.models.layers import Init, Linear
from omnijax.pallas_kernels import PAGE_ROWS

SILENCE = 4218
CALL_CODES = 28
CODE_SAMPLES = CODE_FRAMES * FRAME_SAMPLES
KEPT_FRAMES = 8
KEPT_SAMPLES = KEPT_FRAMES * FRAME_SAMPLES
CALL_FRAMES = CODE_FRAMES * CALL_CODES
CALL_SAMPLES = KEPT_SAMPLES + CALL_FRAMES * FRAME_SAMPLES
TURN_NOISE_FRAMES = EXTRA_FRAMES + CALL_FRAMES  # A turn reads no more of the table than these, after its voice's.
NOISE_FRAMES = 8192  # A longer utterance reads the table again.

_VOICE_BUCKETS = 64, 192, 320  # codes
_FADE_IN, _FADE_OUT = np.hamming(2 * KEPT_SAMPLES).astype(np.float32).reshape(2, -1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class VocoderConfig:
    """Describes the three networks."""

    encoder: CodeEncoderConfig
    flow: FlowConfig
    hift: HiftConfig
    speaker_width: int
    sample_rate: int = SAMPLE_RATE


class Calls(NamedTuple):
    """Describes one call of each of several turns, no two in one slot. Every field but `codes` is int32 [turns].

    Unless a call is the last, its final three codes are only looked ahead at, and it needs seven codes or more.
    """

    codes: Any  # [turns, CALL_CODES]
    length: Any  # 0 for padding
    last: Any
    position: Any  # how many codes the turn's earlier calls have voiced
    slot: Any
    voice_slot: Any
    voice_frames: Any
    seed: Any


class Utterance(NamedTuple):
    """Holds a voice, and perhaps codes to be said in it, padded to a bucket. Every field has a first axis of 1."""

    codes: Any  # int32 [1, rows + 3]: the voice's, and then the others
    length: Any  # 0 for padding
    mel: Any  # [1, 2 * rows, bins]: the voice's, and then zeros
    speaker: Any
    noise: Any  # [1, 2 * rows + TURN_NOISE_FRAMES, bins]: in place of the fixed table, wherever it is a number

    @classmethod
    def of(cls, voice: Voice, codes: np.ndarray | tuple[()], rows: int, noise: ArrayLike = ()) -> "Utterance":
        """Returns a voice and the codes to be said in it, padded with silence to `rows` and those looked ahead at."""
        joined, bins = np.concatenate([voice.codes, codes]), voice.mel.shape[1]
        padded = np.pad(joined, (0, rows + AHEAD_CODES - len(joined)), constant_values=SILENCE)
        mel = np.pad(voice.mel, ((0, CODE_FRAMES * rows - len(voice.mel)), (0, 0)))
        table = np.full((len(mel) + TURN_NOISE_FRAMES, bins), np.nan)
        given = np.reshape(noise, (-1, bins))[: len(table)]
        table[: len(given)] = given
        floats = (x.astype(np.float32)[None] for x in (mel, voice.speaker, table))
        return cls(padded.astype(np.int32)[None], np.array([len(joined)], np.int32), *floats)


class Sound(NamedTuple):
    """Holds what one call of each turn gives."""

    samples: jax.Array  # [turns, CALL_SAMPLES]: those that the call before withheld, or zeros, and then the new ones
    mel: jax.Array  # [turns, CALL_FRAMES, bins]


class Kept(NamedTuple):
    """Holds the end of HiFT's last call, over which the next one fades in."""

    mel: jax.Array
    source: jax.Array
    samples: jax.Array


class Carried(NamedTuple):
    """Holds the small parts of the state, which a call reads from one slot and writes whole to its own."""

    speaker: jax.Array
    noise: jax.Array
    encoder: EncoderState
    tails: jax.Array
    kept: Kept


class VocoderState(NamedTuple):
    """Holds every slot."""

    cache: jax.Array
    carried: Carried


class Vocoder(nnx.Module):
    """Turns the talker's codes into sound. Every shape is fixed, and with the kernels every loop has a fixed count."""

    def __init__(self, config: VocoderConfig, init: Init) -> None:
        self.config, exact = config, init.in_float32()
        self.encoder, self.flow = CodeEncoder(config.encoder, init), Flow(config.flow, init)
        self.hift = Hift(config.hift, init)
        self.speaker = Linear(config.speaker_width, config.flow.mel_dim, exact, bias=True)
        self.noise = exact.matrix(NOISE_FRAMES, config.flow.mel_dim)
        self.source_noise: jax.Array | None = nnx.data(None)

    def fix_noise(self, flow: np.ndarray, source: np.ndarray) -> None:
        """Replaces the first rows of the flow's noise, and has every call of HiFT read `source` round and round.

        It serves for comparing with another program, and must come before anything is compiled.
        """
        self.noise.set_value(self.noise[...].at[: len(flow)].set(flow))
        self.source_noise = jnp.asarray(source, jnp.float32)

    def empty_state(self, slots: int, voice_frames: int) -> VocoderState:
        """Returns empty slots, each with room for a voice of `voice_frames`, or for a turn in such a voice."""
        cache = self.flow.empty_cache(slots, _slot_rows(voice_frames))
        return VocoderState(cache, self._empty_carried(slots, voice_frames + EXTRA_FRAMES))

    def empty_voices(self, voice_frames: int) -> list[Utterance]:
        """Returns a voice of no frames in each of `voice_buckets`, the largest first. Priming one changes nothing."""
        nobody = Voice(np.zeros(0), np.zeros((0, self.config.flow.mel_dim)), np.zeros(self.config.speaker_width))
        return [Utterance.of(nobody, (), rows) for rows in reversed(voice_buckets(voice_frames))]

    def prime(self, state: VocoderState, voice: Utterance, slot: jax.Array) -> VocoderState:
        """Fills a slot, int32 [1], with the state after a voice. Its codes must be followed by silence."""
        frames, zero = CODE_FRAMES * voice.length, jnp.zeros_like(slot)
        speaker, given, fresh = self.condition(voice, voice.length + AHEAD_CODES)
        places = _places(state, slot, zero, zero, zero, frames, given.shape[1])
        noise, empty = self.table(voice), self._empty_carried(1, state.carried.encoder.of_frames.shape[2])
        _, cache, tails = self.flow.solve(noise[:, : given.shape[1]], given, state.cache, empty.tails, places)
        encoder = remembered(empty.encoder, fresh, zero, frames, frames)
        carried = Carried(speaker, _from(noise, frames, TURN_NOISE_FRAMES), encoder, tails, empty.kept)
        return VocoderState(cache, _stored(state.carried, carried, slot, frames))

    def step(self, state: VocoderState, calls: Calls) -> tuple[VocoderState, Sound]:
        """Makes one call of each turn. One at position 0 ignores what its slot held."""
        is_first, position = calls.position == 0, CODE_FRAMES * calls.position
        count = jnp.maximum(calls.length - jnp.where(calls.last, 0, AHEAD_CODES), 0)
        frames, held = CODE_FRAMES * count, calls.voice_frames + jnp.minimum(position, EXTRA_FRAMES)
        old = jax.tree.map(lambda x: x[jnp.where(is_first, calls.voice_slot, calls.slot)], state.carried)
        with jax.named_scope("code_encoder"):
            codes = jnp.pad(calls.codes, ((0, 0), (0, AHEAD_CODES)))
            encoded, fresh = self.encoder(codes, calls.length, count, old.encoder, held)
            encoder = remembered(old.encoder, fresh, held, frames, calls.voice_frames)
        with jax.named_scope("flow"):
            given = _given(encoded, old.speaker, jnp.zeros_like(encoded))
            places = _places(state, calls.slot, calls.voice_slot, calls.voice_frames, position, frames, CALL_FRAMES)
            noise = _from(old.noise, held - calls.voice_frames, CALL_FRAMES)
            mel, cache, tails = self.flow.solve(noise, given, state.cache, old.tails, places)
        with jax.named_scope("hift"):
            noise = self._source_noise(calls.seed, position, CALL_SAMPLES)
            samples, kept = self._continue_sound(mel, frames, is_first, old.kept, noise)
        carried = _stored(state.carried, old._replace(encoder=encoder, tails=tails, kept=kept), calls.slot, frames)
        return VocoderState(cache, carried), Sound(samples, mel)

    def condition(self, utterance: Utterance, given: jax.Array) -> tuple[jax.Array, jax.Array, EncoderState]:
        """Returns the projected speaker, what the flow is given, and the encoder's state. It sees `given` codes."""
        size = jnp.linalg.norm(utterance.speaker, axis=-1, keepdims=True)
        speaker, empty = self.speaker(utterance.speaker / jnp.maximum(size, 1e-12)), self.encoder.empty_state(1, 0)
        encoded, fresh = self.encoder(utterance.codes, given, utterance.length, empty, jnp.zeros_like(given))
        return speaker, _given(encoded, speaker, utterance.mel), fresh

    def whole_mel(self, utterance: Utterance) -> jax.Array:
        """Returns the mel frames of a voice and its codes, which all attend to each other."""
        rows, zero = utterance.mel.shape[1], jnp.zeros_like(utterance.length)
        cache = self.flow.empty_cache(1, _slot_rows(rows), remembers=False)
        scratch = VocoderState(cache, self._empty_carried(1, 0))
        places = _places(scratch, zero, zero, zero, zero, CODE_FRAMES * utterance.length, rows)
        given = self.condition(utterance, utterance.length)[1]
        return self.flow.solve(self.table(utterance)[:, :rows], given, cache, scratch.carried.tails, places)[0]

    def whole_sound(self, mel: jax.Array, lengths: jax.Array, seed: jax.Array) -> jax.Array:
        """Returns the samples of mel [clips, frames, bins], whose first `lengths` frames are real."""
        noise = self._source_noise(seed, jnp.zeros_like(seed), mel.shape[1] * FRAME_SAMPLES)
        return self.hift(mel, lengths, self.hift.source(self.hift.pitch(mel, lengths), lengths, noise))

    def table(self, utterance: Utterance) -> jax.Array:
        """Returns the utterance's noise, completed from the fixed table."""
        fixed = self.noise[...][jnp.arange(utterance.noise.shape[1]) % NOISE_FRAMES]
        return jnp.where(jnp.isnan(utterance.noise), fixed, utterance.noise)

    def _source_noise(self, seed: jax.Array, position: jax.Array, samples: int) -> jax.Array:
        size = samples * self.config.hift.harmonics
        if self.source_noise is not None:
            return jnp.tile(self.source_noise[jnp.arange(size) % len(self.source_noise)], (len(seed), 1))
        keys = jax.random.wrap_key_data(jnp.stack([seed, position], axis=1).astype(jnp.uint32), impl="threefry2x32")
        return jax.vmap(lambda key: jax.random.normal(key, (size,)))(keys)

    def _continue_sound(
        self, mel: jax.Array, frames: jax.Array, is_first: jax.Array, kept: Kept, noise: jax.Array
    ) -> tuple[jax.Array, Kept]:
        """Runs HiFT on the kept frames and the new ones, and fades from the kept samples to the result."""
        first, lengths = is_first[:, None], frames + jnp.where(is_first, 0, KEPT_FRAMES)
        joined = jnp.concatenate([kept.mel, mel], axis=1)
        mel = jnp.where(first[..., None], jnp.roll(joined, -KEPT_FRAMES, axis=1), joined)
        source = self.hift.source(self.hift.pitch(mel, lengths), lengths, noise)
        source = jnp.where(first, source, jnp.hstack([kept.source, source[:, KEPT_SAMPLES:]]))
        samples = self.hift(mel, lengths, source)
        faded = jnp.hstack([samples[:, :KEPT_SAMPLES] * _FADE_IN + kept.samples * _FADE_OUT, samples[:, KEPT_SAMPLES:]])
        samples = jnp.where(first, jnp.pad(samples[:, :-KEPT_SAMPLES], ((0, 0), (KEPT_SAMPLES, 0))), faded)
        kept_source = _from(source, (lengths - KEPT_FRAMES) * FRAME_SAMPLES, KEPT_SAMPLES)
        kept_samples = _from(samples, frames * FRAME_SAMPLES, KEPT_SAMPLES)
        return jnp.clip(samples, -1, 1), Kept(_from(joined, frames, KEPT_FRAMES), kept_source, kept_samples)

    def _empty_carried(self, slots: int, frames: int) -> Carried:
        bins, samples = self.config.flow.mel_dim, (slots, KEPT_SAMPLES)
        kept = Kept(jnp.zeros((slots, KEPT_FRAMES, bins)), jnp.zeros(samples), jnp.zeros(samples))
        noise, encoder = jnp.zeros((slots, TURN_NOISE_FRAMES, bins)), self.encoder.empty_state(slots, frames)
        return Carried(jnp.zeros((slots, bins)), noise, encoder, self.flow.empty_tails(slots), kept)


def voice_buckets(voice_frames: int) -> tuple[int, ...]:
    """Returns the numbers of codes that voices of up to `voice_frames` are padded to."""
    most = (voice_frames + -voice_frames % PAGE_ROWS) // CODE_FRAMES
    return *(codes for codes in _VOICE_BUCKETS if codes < most), most


def short_seed(seed: int) -> int:
    """Folds a seed of 64 bits into what `Calls` holds."""
    return (seed ^ seed >> 32) & 0x7FFFFFFF


def _slot_rows(voice_frames: int) -> int:
    rows = max(voice_frames, EXTRA_FRAMES) + CALL_FRAMES
    return rows + -rows % PAGE_ROWS


def _places(state: VocoderState, *call: Any) -> Places:
    slots = len(state.carried.speaker)
    return find_places(*call, slot_rows=state.cache.shape[1] * PAGE_ROWS // (BRANCHES * slots), slots=slots)


def _given(encoded: jax.Array, speaker: jax.Array, mel: jax.Array) -> jax.Array:
    return jnp.concatenate([encoded, jnp.broadcast_to(speaker[:, None], encoded.shape), mel], axis=-1)


def _stored(slots: Carried, new: Carried, slot: jax.Array, frames: jax.Array) -> Carried:
    """Writes each stream's part to its slot, unless it has no frames."""
    slot = jnp.where(frames > 0, slot, len(slots.speaker))
    return jax.tree.map(lambda old, part: old.at[slot].set(part, mode="drop", unique_indices=True), slots, new)


def _from(x: jax.Array, first: jax.Array, size: int) -> jax.Array:
    """Returns `size` entries of each x[i], from first[i] on."""
    return jax.vmap(lambda x, first: jax.lax.dynamic_slice_in_dim(x, jnp.maximum(first, 0), size))(x, first)
