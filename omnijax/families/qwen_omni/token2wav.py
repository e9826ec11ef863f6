"""Joins the flow and the vocoder, and runs them on the overlapping windows by which the authors stream sound."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from omnijax.families.qwen_omni.bigvgan import BigVgan, BigVganConfig
from omnijax.families.qwen_omni.dit import STEPS, Dit, DitConfig, Solver, advance
from omnijax.models.layers import Init

_CHUNK_FRAMES, _PAST_BLOCKS, _AHEAD_BLOCKS = 48, 2, 1
_MARGIN_FRAMES = 20  # The vocoder's output is dropped this far from a cut.


@dataclasses.dataclass(frozen=True)
class Token2WavConfig:
    """Describes both networks."""

    dit: DitConfig
    vocoder: BigVganConfig
    sample_rate: int = 24000

    @property
    def mel_dim(self) -> int:
        """Returns the width of a mel frame, and so of the noise."""
        return self.dit.mel_dim

    @property
    def voice_width(self) -> int:
        """Returns the length of a speaker's vector."""
        return self.dit.voice_width

    @property
    def code_samples(self) -> int:
        """Returns how many samples a code becomes."""
        return self.dit.repeats * self.vocoder.hop


class Windows:
    """Says how a stream is cut. Window i solves chunk i with some codes before and after it."""

    kept_frames = 2 * _MARGIN_FRAMES  # that a window hands on to the next one's vocoder

    def __init__(self, config: Token2WavConfig) -> None:
        block, self.repeats, self.hop = config.dit.block, config.dit.repeats, config.vocoder.hop
        self.chunk_codes = -(-_CHUNK_FRAMES // block) * block // self.repeats
        self.past_codes, self.ahead_codes = (count * block // self.repeats for count in (_PAST_BLOCKS, _AHEAD_BLOCKS))
        self.codes = self.past_codes + self.chunk_codes + self.ahead_codes
        self.frames = self.codes * self.repeats
        self.samples = (_MARGIN_FRAMES + (self.chunk_codes + self.ahead_codes) * self.repeats) * self.hop

    def count(self, total: int) -> int:
        """Returns how many windows a stream of `total` codes has."""
        return max(-(-(total - self.ahead_codes) // self.chunk_codes), min(total, 1))

    def is_last(self, index: Any, total: Any) -> Any:
        """Tells whether a window reaches the end of a stream of `total` codes. It takes numbers or arrays."""
        return total <= (index + 1) * self.chunk_codes + self.ahead_codes

    def sample_count(self, index: Any, total: Any) -> Any:
        """Returns how many samples a window gives. It takes numbers or arrays."""
        rest = (total - index * self.chunk_codes) * self.repeats
        usual = self.chunk_codes * self.repeats - _MARGIN_FRAMES
        return (usual + self.is_last(index, total) * (rest - usual) + (index > 0) * _MARGIN_FRAMES) * self.hop


class Window(NamedTuple):
    """Holds one window of each of several streams. Entries that lie before or after a stream are ignored."""

    codes: jax.Array  # int32 [streams, codes], from `past_codes` before the chunk
    index: jax.Array  # type: ignore[assignment]  # int32 [streams]
    total: jax.Array  # int32 [streams]: the codes so far, which are all unless they pass the window; 0 for padding
    voice: jax.Array  # [streams, voice width]
    noise: jax.Array  # [streams, frames, mel], for the frames of `codes`
    earlier: jax.Array  # [streams, kept frames, mel]: `Sound.kept` of the window before


class Sound(NamedTuple):
    """Holds what one window of each stream gives."""

    samples: jax.Array  # float32 [streams, samples], of which the first `count` are real
    count: jax.Array  # type: ignore[assignment]
    kept: jax.Array
    mel: jax.Array  # [streams, frames, mel], from the chunk's start


class Token2Wav(nnx.Module):
    """Turns the talker's codes into sound. Every shape is fixed and every loop has a fixed count."""

    def __init__(self, config: Token2WavConfig, init: Init) -> None:
        self.config = config
        self.dit, self.vocoder = Dit(config.dit, init), BigVgan(config.vocoder, init)

    @property
    def windows(self) -> Windows:
        """Returns the sizes of a streaming window."""
        return Windows(self.config)

    def solve(
        self, codes: jax.Array, noise: jax.Array, total: jax.Array, voice: jax.Array, solver: Solver
    ) -> jax.Array:
        """Returns the mel frames [clips, frames, mel] of codes [clips, codes], whose first `total` are real."""
        step = functools.partial(advance, self.dit.guided(codes, total, voice), solver)
        return jax.lax.fori_loop(0, STEPS, step, noise)

    def window(self, window: Window) -> Sound:
        """Solves each window as a clip of its own with Euler steps, and voices its chunk after the frames before it."""
        sizes, index = self.windows, window.index
        repeats, chunk_start = sizes.repeats, index * sizes.chunk_codes
        past = jnp.minimum(chunk_start, sizes.past_codes)
        onward = jnp.clip(window.total - chunk_start, 0, sizes.chunk_codes + sizes.ahead_codes)
        absent = sizes.past_codes - past
        with jax.named_scope("flow"):
            codes, noise = _from(window.codes, absent), _from(window.noise, absent * repeats)
            mel = self.solve(codes, noise, past + onward, window.voice, "euler")
        mel = _from(mel, past * repeats)[:, : sizes.frames - sizes.past_codes * repeats]

        is_first, chunk_frames = index == 0, sizes.chunk_codes * repeats
        new = jnp.where(sizes.is_last(index, window.total), onward * repeats, chunk_frames)
        absent = is_first * sizes.kept_frames
        with jax.named_scope("vocoder"):
            joined = _from(jnp.concatenate([window.earlier, mel], axis=1), absent)
            samples = self.vocoder(joined, sizes.kept_frames - absent + new)
        margin = _MARGIN_FRAMES * sizes.hop
        samples = jnp.where(is_first[:, None], samples[:, :-margin], samples[:, margin:])
        count = jnp.maximum(sizes.sample_count(index, window.total), 0)
        return Sound(samples, count, mel[:, chunk_frames - sizes.kept_frames : chunk_frames], mel)


def frame_noise(key: jax.Array, first: jax.Array | int, frames: int, mel_dim: int) -> jax.Array:
    """Returns the noise [frames, mel_dim] of the frames from `first` on. A frame has the same in every window."""
    numbers = jnp.maximum(first + jnp.arange(frames), 0)
    return jax.vmap(lambda number: jax.random.normal(jax.random.fold_in(key, number), (mel_dim,)))(numbers)


def _from(x: jax.Array, first: jax.Array) -> jax.Array:
    """Moves each x[i] forward in time so that it starts with its entry first[i]. Its last entry fills the gap."""
    steps = jnp.minimum(first[:, None] + jnp.arange(x.shape[1]), x.shape[1] - 1)
    return jnp.asarray(x)[jnp.arange(len(x))[:, None], steps]
