"""Defines CAM++, which sums up a clip's speaker in one vector. Every layer sees the clip's true end."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from omnijax.families.minicpm_o.voice.features import SPEAKER_BINS
from omnijax.families.minicpm_o.voice.speech_tokenizer import windows
from omnijax.models.layers import Init, Linear, entries

DILATIONS = 1, 2, 2
HEAD_BINS, FIRST_TAPS, TAPS = SPEAKER_BINS // 8, 5, 3

_SEGMENT_STEPS = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeakerConfig:
    """Describes the network: a head that takes the features as an image, and then blocks whose layers add channels."""

    head_width: int
    width: int  # that the first block starts with
    layers: tuple[int, ...]  # of each block
    growth: int
    bottleneck: int
    gate_width: int
    output_width: int

    def widths(self, block: int) -> tuple[int, int]:
        """Returns how many channels a block starts with, and how many it has before it halves them."""
        first = self.widths(block - 1)[1] // 2 if block else self.width
        return first, first + self.layers[block] * self.growth


class BatchNorm(nnx.Module):
    """Applies a batch norm whose statistics have gone into its weight and bias."""

    def __init__(self, width: int, init: Init) -> None:
        self.weight, self.bias = init.vector(width, 1.0), init.vector(width, 0.0)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * self.weight[...] + self.bias[...]


class ImageConv(nnx.Module):
    """Convolves x [steps, bins, inputs] with a square kernel, whose stride applies to the bins alone."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, init: Init) -> None:
        self.size, self.stride = size, stride
        self.linear = Linear(size * size * inputs, outputs, init, bias=True)

    def __call__(self, x: jax.Array, count: jax.Array) -> jax.Array:
        over_bins = windows(x.swapaxes(0, 1), jnp.int32(x.shape[1]), self.size)[:: self.stride].swapaxes(0, 1)
        return self.linear(windows(over_bins, count, self.size))


class ImageBlock(nnx.Module):
    """Adds two convolutions to its input."""

    def __init__(self, width: int, stride: int, init: Init) -> None:
        self.first, self.second = ImageConv(width, width, TAPS, stride, init), ImageConv(width, width, TAPS, 1, init)
        self.shortcut = ImageConv(width, width, 1, stride, init) if stride > 1 else None

    def __call__(self, x: jax.Array, count: jax.Array) -> jax.Array:
        y = self.second(jax.nn.relu(self.first(x, count)), count)
        return jax.nn.relu(y + (x if self.shortcut is None else self.shortcut(x, count)))


class DenseLayer(nnx.Module):
    """Makes new channels from all of a block's. Those that later layers make have weights of zero."""

    def __init__(self, config: SpeakerConfig, width: int, init: Init) -> None:
        self.norm, self.narrow = BatchNorm(width, init), Linear(width, config.bottleneck, init, bias=True)
        self.local = Linear(TAPS * config.bottleneck, config.growth, init, bias=True)
        self.gate_in = Linear(config.bottleneck, config.gate_width, init, bias=True)
        self.gate_out = Linear(config.gate_width, config.growth, init, bias=True)

    def __call__(self, x: jax.Array, count: jax.Array, dilation: int) -> jax.Array:
        y, step = jax.nn.relu(self.narrow(jax.nn.relu(self.norm(x)))), jnp.arange(len(x))
        real = jnp.pad(jnp.where(step[:, None] < count, y, 0), ((0, -len(x) % _SEGMENT_STEPS), (0, 0)))
        sums = real.reshape(-1, _SEGMENT_STEPS, y.shape[1]).sum(axis=1)
        sizes = jnp.clip(count - step[::_SEGMENT_STEPS, None], 1, _SEGMENT_STEPS)
        gate = jax.nn.sigmoid(self.gate_out(jax.nn.relu(self.gate_in(sums.sum(axis=0) / count + sums / sizes))))
        return self.local(windows(y, count, TAPS, dilation)) * jnp.repeat(gate, _SEGMENT_STEPS, axis=0)[: len(x)]


class DenseBlock(nnx.Module):
    """Runs layers that each add channels, and then halves their number."""

    def __init__(self, config: SpeakerConfig, index: int, init: Init) -> None:
        self.config, self.index, width = config, index, config.widths(index)[1]
        self.layers = DenseLayer(config, width, init.stacked(config.layers[index]))
        self.norm, self.out = BatchNorm(width, init), Linear(width, width // 2, init, bias=True)

    def __call__(self, x: jax.Array, count: jax.Array) -> jax.Array:
        first, last = self.config.widths(self.index)

        def add_channels(layer: jax.Array, x: jax.Array) -> jax.Array:
            new = entries(self.layers, layer)(x, count, DILATIONS[self.index])
            return jax.lax.dynamic_update_slice_in_dim(x, new, first + layer * self.config.growth, axis=1)

        x = jax.lax.fori_loop(0, self.config.layers[self.index], add_channels, jnp.pad(x, ((0, 0), (0, last - first))))
        return self.out(jax.nn.relu(self.norm(x)))


class SpeakerEncoder(nnx.Module):
    """Turns the first `count` of features [frames, bins] into a vector."""

    def __init__(self, config: SpeakerConfig, init: Init) -> None:
        width = config.head_width
        self.head_in, self.head_out = ImageConv(1, width, TAPS, 1, init), ImageConv(width, width, TAPS, 2, init)
        self.head = nnx.List([ImageBlock(width, stride, init) for stride in (2, 1, 2, 1)])
        self.first = Linear(FIRST_TAPS * width * HEAD_BINS, config.width, init, bias=True)
        self.blocks = nnx.List([DenseBlock(config, index, init) for index in range(len(DILATIONS))])
        self.out = Linear(config.widths(len(DILATIONS) - 1)[1] // 2 * 2, config.output_width, init, bias=True)
        self.norm = BatchNorm(config.output_width, init)

    def __call__(self, features: jax.Array, count: jax.Array) -> jax.Array:
        x = jax.nn.relu(self.head_in(features[..., None], count))
        for image_block in self.head:
            x = image_block(x, count)
        x = jax.nn.relu(self.head_out(x, count)).swapaxes(1, 2).reshape(len(x), -1)
        x, count = jax.nn.relu(self.first(windows(x, count, FIRST_TAPS)[::2])), jnp.maximum((count + 1) // 2, 2)
        for block in self.blocks:
            x = block(x, count)
        x, is_real = jax.nn.relu(x), jnp.arange(len(x))[:, None] < count
        mean = x.sum(axis=0, where=is_real) / count
        deviation = jnp.sqrt(jnp.square(x - mean).sum(axis=0, where=is_real) / (count - 1))
        return self.norm(self.out(jnp.concatenate([mean, deviation])))
