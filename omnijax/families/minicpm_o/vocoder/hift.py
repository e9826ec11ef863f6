"""Defines HiFT, which filters the harmonics of a predicted pitch into speech. Every layer sees each clip's true end."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from omnijax.models.convolution import SnakeWeights
from omnijax.models.layers import Init, Linear, entries, entry
from omnijax.pallas_kernels import ConvWeights, Leaky, Snake, convolve
from omnijax.pallas_kernels.convolution import activate

SAMPLE_RATE = 24000
RATES = 8, 5, 3
DILATIONS = 1, 1, 3, 1, 5, 1  # of the convolutions of a residual block, which come in pairs
FFT, HOP = 16, 4
SPECTRUM = FFT + 2  # the real parts, and then the imaginary ones
FRAME_SAMPLES = HOP * math.prod(RATES)
PITCH_LAYERS, PITCH_TAPS, OUTER_TAPS, RESAMPLING_TAPS = 5, 3, 7, 3

_VOICED_HZ, _LOUDNESS, _VOICED_NOISE = 10, 0.1, 0.003
_SLOPE, _LAST_SLOPE = 0.1, 0.01
_MOST_MAGNITUDE, _MOST_SAMPLE = 100, 0.99

_WINDOW = np.hanning(FFT + 1)[:-1]
_ANGLES = 2 * np.pi * np.outer(np.arange(FFT), np.arange(FFT // 2 + 1)) / FFT
_WAVES = np.hstack([np.cos(_ANGLES), -np.sin(_ANGLES)]) * _WINDOW[:, None]
_INVERSE_WAVES = (_WAVES * np.tile([1, *[2] * (FFT // 2 - 1), 1], 2) / FFT).T


@dataclasses.dataclass(frozen=True, kw_only=True)
class HiftConfig:
    """Describes the network. Each stage raises the rate, halves the width, and averages some residual blocks."""

    mel_dim: int
    width: int
    pitch_width: int
    harmonics: int
    upsample_kernels: tuple[int, ...]
    kernels: tuple[int, ...]  # one for each residual block of a stage
    source_kernels: tuple[int, ...]  # one for each stage


def source_stride(stage: int) -> int:
    """Returns how many steps of the source's spectrum make one step of a stage."""
    return math.prod(RATES[stage + 1 :])


class Conv(nnx.Module):
    """Convolves the first `lengths` steps of x [clips, steps, inputs], centred. The weight is [out, taps * in]."""

    def __init__(self, inputs: int, outputs: int, taps: int, init: Init) -> None:
        self.taps = taps
        self.weight, self.bias = init.matrix(outputs, taps * inputs), init.vector(outputs, 0.0)

    def __call__(self, x: jax.Array, lengths: jax.Array, slope: float | None = None) -> jax.Array:
        """Returns float32. With a `slope`, a leaky ReLU comes first."""
        matrix = self.weight[...].reshape(self.weight.shape[0], self.taps, -1)
        leaky = None if slope is None else Leaky(jnp.full(x.shape[2], slope))
        weights = ConvWeights(matrix=matrix, bias=self.bias[...], before=leaky, ahead=self.taps // 2)
        return convolve(x, weights, lengths=lengths, dtype=jnp.float32)


class ResidualBlock(nnx.Module):
    """Adds to its input the result of a pair of convolutions, each after a snake, and does so three times.

    All six are one loop with the dilation as data, which `convolve` does not take, so that they compile as one.
    """

    def __init__(self, width: int, taps: int, init: Init) -> None:
        self.taps, stack = taps, init.stacked(len(DILATIONS))
        self.snake, self.linear = SnakeWeights(width, stack), Linear(taps * width, width, stack, bias=True)

    def __call__(self, x: jax.Array, lengths: jax.Array) -> jax.Array:
        steps, reach = x.shape[1], self.taps // 2 * max(DILATIONS)
        is_real = jnp.arange(steps)[:, None] < lengths[:, None, None]

        def apply(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            (x, y), own, dilation = carry, entries(self, index), entry(jnp.asarray(DILATIONS), index)
            y = activate(jnp.where(is_real, y, 0), Snake(own.snake.frequency[...], own.snake.gain[...]))
            # Without the barrier XLA would compute the activation again for each tap.
            y = jax.lax.optimization_barrier(
                jnp.pad(y.astype(own.linear.weight.dtype), ((0, 0), (reach, reach), (0, 0)))
            )
            starts = (reach + (tap - self.taps // 2) * dilation for tap in range(self.taps))
            y = own.linear(
                jnp.concatenate(
                    [
                        jax.lax.dynamic_slice_in_dim(y, start, steps, 1, allow_negative_indices=False)
                        for start in starts
                    ],
                    axis=-1,
                )
            )
            return jnp.where(index % 2, x + y, x), jnp.where(index % 2, x + y, y)

        return jax.lax.fori_loop(0, len(DILATIONS), apply, (x, x))[0]


class Stage(nnx.Module):
    """Raises the rate, adds the source, and averages its residual blocks.

    Both changes of rate are ordinary convolutions, over several steps that lie side by side.
    """

    def __init__(self, config: HiftConfig, index: int, init: Init) -> None:
        self.rate, self.stride, width = RATES[index], source_stride(index), config.width >> (index + 1)
        self.upsample = Conv(config.width >> index, self.rate * width, RESAMPLING_TAPS, init)
        self.source = Conv(self.stride * SPECTRUM, width, RESAMPLING_TAPS if self.stride > 1 else 1, init)
        self.source_block = ResidualBlock(width, config.source_kernels[index], init)
        self.blocks = nnx.List([ResidualBlock(width, taps, init) for taps in config.kernels])

    def __call__(self, x: jax.Array, lengths: jax.Array, spectrum: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, lengths = self.upsample(x, lengths, _SLOPE).reshape(len(x), self.rate * x.shape[1], -1), self.rate * lengths
        if self.stride == 1:  # The spectrum has one step more.
            x, lengths = jnp.concatenate([x[:, 1:2], x], axis=1), lengths + 1
        spectrum = jnp.pad(spectrum, ((0, 0), (0, self.stride - 1), (0, 0)))
        source = self.source(spectrum.reshape(len(x), -1, self.stride * SPECTRUM), lengths + 1)
        x += self.source_block(source[:, : x.shape[1]], lengths)
        return functools.reduce(jnp.add, (block(x, lengths) for block in self.blocks)) / len(self.blocks), lengths


class Hift(nnx.Module):
    """Turns mel frames [clips, frames, bins], of which the first `lengths` are real, into samples.

    The pitch, the source and both transforms are float32 in any model, since the phase magnifies their errors.
    """

    def __init__(self, config: HiftConfig, init: Init) -> None:
        self.config, exact = config, init.in_float32()
        widths = config.mel_dim, *[config.pitch_width] * (PITCH_LAYERS - 1)
        self.pitch_convs = nnx.List([Conv(inputs, config.pitch_width, PITCH_TAPS, exact) for inputs in widths])
        self.pitch_out = Conv(config.pitch_width, 1, 1, exact)
        self.harmonics, self.source_bias = init.vector(config.harmonics, 1.0), init.vector(1, 0.0)
        self.first = Conv(config.mel_dim, config.width, OUTER_TAPS, init)
        self.stages = nnx.List([Stage(config, index, init) for index in range(len(RATES))])
        self.last = Conv(config.width >> len(RATES), SPECTRUM, OUTER_TAPS, exact)

    def pitch(self, mel: jax.Array, lengths: jax.Array) -> jax.Array:
        """Returns each frame's pitch in hertz."""
        for conv in self.pitch_convs:
            mel = jax.nn.elu(conv(mel, lengths))
        return jnp.abs(self.pitch_out(mel, lengths)[..., 0])

    def source(self, pitch: jax.Array, lengths: jax.Array, noise: jax.Array) -> jax.Array:
        """Returns the sum of the pitch's harmonics [clips, samples], given normal noise [clips, samples, harmonics]."""
        frames, half = pitch.shape[1], FRAME_SAMPLES // 2
        pitch = jnp.where(jnp.arange(frames) < lengths[:, None], pitch, 0)
        rate = pitch[..., None] * (np.arange(1, self.config.harmonics + 1, dtype=np.float32) / SAMPLE_RATE) % 1
        # The phase is counted in turns, and whole ones are dropped early, so that a long clip loses no precision.
        at_middle = jnp.cumsum(rate * FRAME_SAMPLES % 1, axis=1) % 1
        before, after = rate.at[:, 0].set(0), jnp.pad(rate[:, 1:], ((0, 0), (0, 1), (0, 0)))
        offset = np.arange(FRAME_SAMPLES, dtype=np.float32)[:, None] + 0.5 - half
        turns = at_middle[:, :, None] + offset * jnp.where(offset < 0, before[:, :, None], after[:, :, None])
        noise = noise.reshape(turns.shape)
        voiced = _LOUDNESS * jnp.sin(2 * np.pi * (turns % 1)) + _VOICED_NOISE * noise
        waves = jnp.where(pitch[..., None, None] > _VOICED_HZ, voiced, _LOUDNESS / 3 * noise)
        return jnp.tanh((waves * self.harmonics[...]).sum(axis=-1) + self.source_bias[...]).reshape(len(pitch), -1)

    def __call__(self, mel: jax.Array, lengths: jax.Array, source: jax.Array) -> jax.Array:
        """Returns float32 [clips, samples]. Those after a clip's end mean nothing."""
        spectrum, x = _spectrum(source, lengths * FRAME_SAMPLES), self.first(mel, lengths)
        for stage in self.stages:
            x, lengths = stage(x, lengths, spectrum)
        level, angle = jnp.split(self.last(x, lengths, _LAST_SLOPE), 2, axis=-1)
        magnitude, angle = jnp.minimum(jnp.exp(level), _MOST_MAGNITUDE), jnp.sin(angle)
        samples = _samples(jnp.concatenate([magnitude * jnp.cos(angle), magnitude * jnp.sin(angle)], -1), lengths)
        return jnp.clip(samples, -_MOST_SAMPLE, _MOST_SAMPLE)


def _spectrum(samples: jax.Array, count: jax.Array) -> jax.Array:
    """Returns the short-time transform of the first `count` samples, mirrored at both ends, and then zeros."""
    steps, last = samples.shape[1] // HOP + 1, count[:, None] - 1
    index = last - jnp.abs(last - jnp.abs(jnp.arange(-FFT // 2, samples.shape[1] + FFT // 2)))
    hops = jnp.take_along_axis(samples, jnp.maximum(index, 0), axis=1, mode="clip").reshape(len(samples), -1, HOP)
    framed = jnp.concatenate([hops[:, hop : hop + steps] for hop in range(FFT // HOP)], axis=-1)
    spectrum = jnp.matmul(framed, _WAVES.astype(np.float32), precision="highest")
    return jnp.where(jnp.arange(steps)[:, None] <= count[:, None, None] // HOP, spectrum, 0)


def _samples(spectrum: jax.Array, steps: jax.Array) -> jax.Array:
    """Inverts `_spectrum`, given the first `steps` steps."""
    is_real, hops = jnp.arange(spectrum.shape[1])[:, None] < steps[:, None, None], FFT // HOP

    def overlapped(framed: jax.Array) -> jax.Array:
        parts = jnp.split(jnp.where(is_real, framed, 0), hops, axis=-1)
        moved = (jnp.pad(part, ((0, 0), (hop, hops - 1 - hop), (0, 0))) for hop, part in enumerate(parts))
        return functools.reduce(jnp.add, moved).reshape(len(spectrum), -1)[:, FFT // 2 : -FFT // 2]

    framed = jnp.matmul(spectrum, _INVERSE_WAVES.astype(np.float32), precision="highest")
    return overlapped(framed) / jnp.maximum(overlapped(jnp.asarray(_WINDOW**2, jnp.float32)), 1e-9)
