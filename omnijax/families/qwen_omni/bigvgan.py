"""Defines BigVGAN, which turns mel frames into samples. Every layer sees each clip's true end, not the padding."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from flax import nnx

from omnijax.models.layers import Init
from omnijax.pallas_kernels import ConvWeights, Snake, convolve, smooth_snake, snake
from omnijax.pallas_kernels.convolution import CHANNEL_ALIGNMENT
from omnijax.pallas_kernels.dispatch import current_implementation
from omnijax.pallas_kernels.packing import TILE_ROWS

OUTER_TAPS = 7


@dataclasses.dataclass(frozen=True, kw_only=True)
class BigVganConfig:
    """Describes the vocoder. Each stage raises the rate, halves the channels, and averages some residual blocks."""

    mel_dim: int
    channels: int
    rates: tuple[int, ...]
    upsample_kernels: tuple[int, ...]
    kernels: tuple[int, ...]  # one for each residual block of a stage
    dilations: tuple[tuple[int, ...], ...]

    @property
    def hop(self) -> int:
        """Returns how many samples a frame becomes."""
        return math.prod(self.rates)

    def upsample_taps(self, stage: int) -> int:
        """Returns the taps of the ordinary convolution that does the work of a stage's transposed one."""
        rate = self.rates[stage]
        return 1 + 2 * math.ceil((self.upsample_kernels[stage] - rate) / 2 / rate)

    @property
    def reach(self) -> int:
        """Returns how many frames on each side a sample may depend on."""
        block = max(
            sum(kernel // 2 * (dilation + 1) + 2 * snake.REACH for dilation in dilations)
            for kernel, dilations in zip(self.kernels, self.dilations, strict=True)
        )
        steps = OUTER_TAPS // 2 + snake.REACH
        for stage, rate in reversed(list(enumerate(self.rates))):
            steps = math.ceil((steps + block) / rate) + self.upsample_taps(stage) // 2
        return steps + OUTER_TAPS // 2


class Conv(nnx.Module):
    """Convolves x [clips, steps, inputs] along time, with zeros beyond both ends. The weight is [out, taps * in]."""

    def __init__(self, inputs: int, outputs: int, taps: int, init: Init, dilation: int = 1, bias: bool = True) -> None:
        self.taps, self.dilation = taps, dilation
        self.weight = init.matrix(outputs, taps * inputs)
        self.bias = init.vector(outputs, 0.0) if bias else None

    def __call__(self, x: jax.Array, residual: jax.Array | None = None, outputs: int | None = None) -> jax.Array:
        """Ignores channels of x beyond its own inputs, and fills its result up to `outputs` channels with zeros."""
        matrix, outputs = self.weight[...], outputs or self.weight.shape[0]
        matrix = _widened(matrix.reshape(len(matrix), self.taps, -1), outputs, self.taps, x.shape[2])
        bias = None if self.bias is None else _widened(self.bias[...], outputs)
        weights = ConvWeights(matrix=matrix, bias=bias, dilation=self.dilation, ahead=self.taps // 2 * self.dilation)
        return convolve(x.astype(matrix.dtype), weights, residual=residual)


class Activation(nnx.Module):
    """Applies x + gain * sin(frequency * x) ** 2 at twice the rate, so that its overtones do not fold back."""

    def __init__(self, channels: int, init: Init) -> None:
        self.dtype = jnp.dtype(init.dtype)
        self.frequency, self.gain = init.vector(channels, 1.0), init.vector(channels, 1.0)

    def __call__(self, x: jax.Array, lengths: jax.Array) -> jax.Array:
        """Activates x [clips, steps, channels]. The result has zeros after each clip's end."""
        vectors = (_widened(vector[...], x.shape[2]) for vector in (self.frequency, self.gain))
        return smooth_snake(x, lengths, Snake(*vectors), self.dtype)


class ResidualUnit(nnx.Module):
    """Adds to its input the result of two activations, each followed by a convolution."""

    def __init__(self, channels: int, taps: int, dilation: int, init: Init) -> None:
        self.activations = nnx.List([Activation(channels, init) for _ in range(2)])
        self.convs = nnx.List([Conv(channels, channels, taps, init, spacing) for spacing in (dilation, 1)])

    def __call__(self, x: jax.Array, lengths: jax.Array) -> jax.Array:
        y = x
        for activation, conv, residual in zip(self.activations, self.convs, (None, x), strict=True):
            y = conv(activation(y, lengths), residual, x.shape[2])
        return y


class Stage(nnx.Module):
    """Raises the rate by a convolution with a set of outputs for each new step, and averages its residual blocks."""

    def __init__(self, config: BigVganConfig, index: int, init: Init) -> None:
        self.rate, channels = config.rates[index], config.channels >> (index + 1)
        self.upsample = Conv(config.channels >> index, self.rate * channels, config.upsample_taps(index), init)
        self.blocks = nnx.List(
            nnx.List(ResidualUnit(channels, taps, dilation, init) for dilation in dilations)
            for taps, dilations in zip(config.kernels, config.dilations, strict=True)
        )

    def __call__(self, x: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = self.upsample(_cut(x, lengths)).reshape(len(x), self.rate * x.shape[1], -1)
        if current_implementation() != "reference":  # The kernels take whole tiles.
            x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % TILE_ROWS), (0, -x.shape[2] % CHANNEL_ALIGNMENT)))
        total, lengths = jnp.zeros(x.shape), self.rate * lengths
        for block in self.blocks:
            y = x
            for unit in block:
                y = unit(y, lengths)
            total += y
        return (total / len(self.blocks)).astype(x.dtype), lengths


class BigVgan(nnx.Module):
    """Turns natural-log mel frames into samples."""

    def __init__(self, config: BigVganConfig, init: Init) -> None:
        self.config, last = config, config.channels >> len(config.rates)
        self.first = Conv(config.mel_dim, config.channels, OUTER_TAPS, init)
        self.stages = nnx.List([Stage(config, index, init) for index in range(len(config.rates))])
        self.activation = Activation(last, init.in_float32())
        self.last = Conv(last, 1, OUTER_TAPS, init.in_float32(), bias=False)

    def __call__(self, mel: jax.Array, lengths: jax.Array) -> jax.Array:
        """Returns float32 [clips, frames * hop] for mel [clips, frames, bins], whose first `lengths` are real."""
        x = self.first(_cut(jnp.clip((40 / math.log(10) * mel + 75) / 115, -1, 1), lengths))
        for stage in self.stages:
            x, lengths = stage(x, lengths)
        return jnp.clip(self.last(self.activation(x, lengths))[:, : mel.shape[1] * self.config.hop, 0], -1, 1)


def _widened(x: jax.Array, *shape: int) -> jax.Array:
    """Adds zeros at the end of each axis, up to `shape`."""
    return jnp.pad(x, [(0, wanted - size) for wanted, size in zip(shape, x.shape, strict=True)])


def _cut(x: jax.Array, lengths: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(x.shape[1])[:, None] < lengths[:, None, None], x, 0)
