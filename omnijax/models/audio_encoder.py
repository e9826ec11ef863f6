"""Defines the encoder of log-mel features: two convolutions, stored positions and a transformer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from omnijax.models.layers import Init, Linear
from omnijax.models.mel import LogMel
from omnijax.models.transformer import Transformer, TransformerConfig

TAPS, STRIDE = 3, 2


@dataclasses.dataclass(frozen=True)
class AudioEncoderConfig:
    """Describes an encoder whose window has `rows` rows, each made from two frames of features."""

    mel: LogMel
    transformer: TransformerConfig
    rows: int

    @property
    def row_samples(self) -> int:
        """Returns how many samples make one row."""
        return STRIDE * self.mel.hop

    @property
    def window_samples(self) -> int:
        """Returns how many samples make a whole window."""
        return self.rows * self.row_samples


class AudioEncoder(nnx.Module):
    """Encodes windows of sound, in which every row attends to every other. Another `stack` may attend otherwise."""

    def __init__(self, config: AudioEncoderConfig, init: Init, stack: type[Transformer] = Transformer) -> None:
        width, self.config = config.transformer.width, config
        self.first = Linear(TAPS * config.mel.bins, width, init, bias=True)
        self.second = Linear(TAPS * width, width, init, bias=True)
        self.positions = init.in_float32().matrix(config.rows, width)
        self.transformer: Any = stack(config.transformer, init)
        # cuBLAS applies a bias and GELU inside the product only if that bias has the product's dtype.
        layers: Any = self.transformer.layers
        layers.up.bias = init.stacked(config.transformer.layers).matrix(config.transformer.ffn_width)

    def __call__(self, samples: jax.Array) -> jax.Array:
        """Encodes samples [windows, window samples] to float32 [windows, rows, width]."""
        return self.transformer.whole(self.convolve(self.config.mel(samples)) + self.positions[...])[0]

    def convolve(self, features: jax.Array, frames: jax.Array | None = None) -> jax.Array:
        """Turns features [clips, frames, bins] into rows [clips, half the frames, width], which lack positions.

        With `frames`, only so many of each clip's are real, and the rest must be zeros.
        """
        hidden = jax.nn.gelu(self.first(_taps(features, 1), jnp.float32), approximate=False)
        if frames is not None:
            hidden = jnp.where(jnp.arange(hidden.shape[1])[:, None] < frames[:, None, None], hidden, 0)
        return jax.nn.gelu(self.second(_taps(hidden, STRIDE), jnp.float32), approximate=False)


def _taps(x: jax.Array, stride: int) -> jax.Array:
    """Lays each output's inputs side by side, with zeros beyond the ends, so that a convolution is one product."""
    padded = jnp.pad(x, ((0, 0), (1, 1), (0, 0)))
    return jnp.concatenate([padded[:, tap : tap + x.shape[1] : stride] for tap in range(TAPS)], axis=-1)
