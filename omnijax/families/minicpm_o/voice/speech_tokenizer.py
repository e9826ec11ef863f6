"""Defines the speech tokenizer, which turns a voice's clip into the codes that the talker would have written for it."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from omnijax.families.minicpm_o.voice.features import TOKENIZER_BINS
from omnijax.models.layers import Init, Linear, Norm, entries
from omnijax.pallas_kernels import Spans, rope_angles, rotate, span_attention
from omnijax.pallas_kernels.rope import Angles

HEAD_DIM, TAPS, LEVELS = 64, 3, 3

_ROPE_BASE = 10000


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    """Describes the tokenizer."""

    width: int
    layers: int
    ffn_width: int
    memory_taps: int
    digits: int


class Block(nnx.Module):
    """Applies attention beside a depthwise convolution of its values, and then a feed-forward network."""

    def __init__(self, config: TokenizerConfig, init: Init) -> None:
        width = config.width
        self.attention_norm, self.ffn_norm = Norm(width, "layer", 1e-6, init), Norm(width, "layer", 1e-5, init)
        self.qkv, self.out = Linear(width, 3 * width, init, bias=True), Linear(width, width, init, bias=True)
        self.memory = init.matrix(config.memory_taps, width)
        self.up = Linear(width, config.ffn_width, init, bias=True)
        self.down = Linear(config.ffn_width, width, init, bias=True)

    def __call__(self, x: jax.Array, count: jax.Array, angles: Angles) -> jax.Array:
        query, key, value = jnp.unstack(self.qkv(self.attention_norm(x)).reshape(len(x), 3, -1, HEAD_DIM), axis=1)
        qkv = jnp.stack([rotate(query, *angles), rotate(key, *angles), value], axis=2)
        attended = span_attention(qkv, Spans(jnp.zeros(len(x), jnp.int32), jnp.full(len(x), count)))
        value = value.reshape(x.shape)
        near = windows(value, count, self.memory.shape[0]).reshape(len(x), -1, x.shape[1])
        x += self.out(attended.reshape(x.shape)) + value + (near * self.memory[...]).sum(axis=1)
        return x + self.down(jax.nn.gelu(self.up(self.ffn_norm(x)), approximate=False))


class SpeechTokenizer(nnx.Module):
    """Gives a code for every four frames of features."""

    def __init__(self, config: TokenizerConfig, init: Init) -> None:
        self.config = config
        self.first = Linear(TAPS * TOKENIZER_BINS, config.width, init, bias=True)
        self.second = Linear(TAPS * config.width, config.width, init, bias=True)
        self.blocks = Block(config, init.stacked(config.layers))
        self.out = Linear(config.width, config.digits, init, bias=True)

    def digits(self, features: jax.Array, count: jax.Array) -> jax.Array:
        """Returns each code's digits between -1 and 1, for the first `count` of features [frames, bins]."""
        x = features
        for conv in (self.first, self.second):
            x, count = jax.nn.gelu(conv(windows(x, count, TAPS)[::2]), approximate=False), (count + 1) // 2
        angles = rope_angles(jnp.arange(len(x)), HEAD_DIM, _ROPE_BASE)
        x = jax.lax.fori_loop(0, self.config.layers, lambda i, x: entries(self.blocks, i)(x, count, angles), x)
        return jnp.tanh(self.out(x))

    def codes(self, digits: jax.Array) -> jax.Array:
        """Rounds the digits, and reads them as a number in base three whose first digit is the least."""
        return ((jnp.round(digits).astype(jnp.int32) + 1) * LEVELS ** jnp.arange(self.config.digits)).sum(axis=-1)


def windows(x: jax.Array, count: jax.Array, taps: int, dilation: int = 1) -> jax.Array:
    """Lays the inputs of a centred convolution side by side. Of x [steps, ..., width], `count` steps are not zeros."""
    reach, others = taps // 2 * dilation, [(0, 0)] * (x.ndim - 1)
    is_real = jnp.expand_dims(jnp.arange(len(x)) < count, range(1, x.ndim))
    padded = jnp.pad(jnp.where(is_real, x, 0), [(reach, reach), *others])
    return jnp.concatenate([padded[tap * dilation :][: len(x)] for tap in range(taps)], axis=-1)
