"""Matrix products in 8-bit floats, with a scale for each row of both operands.

A scale for each row keeps a stream's result independent of the streams beside it.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from omnijax.models.layers import Linear
from omnijax.models.transformer import Layer, Transformer

_FP8 = jnp.float8_e4m3fn


class Fp8Linear(Linear):
    """A `Linear` made from another, in half the memory of bfloat16."""

    def __init__(self, source: Linear) -> None:
        self.dtype = source.weight.dtype
        weight, scale = _quantize_rows(source.weight[...])
        self.weight, self.scale, self.bias = nnx.Param(weight), nnx.Param(scale[..., 0]), source.bias

    def __call__(self, x: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
        x, scale = _quantize_rows(x)
        y = jnp.einsum("...i,oi->...o", x, self.weight[...], preferred_element_type=self.dtype)
        y = y * scale * self.scale[...]
        return (y if self.bias is None else y + self.bias[...]).astype(out_dtype or self.dtype)


def quantize_layers(transformer: Transformer) -> None:
    """Replaces the four products of every layer, in place.

    The layers are no longer stacked afterwards, since XLA would copy each 8-bit matrix out of its stack.
    """

    def quantize(layer: Layer) -> None:
        for name in ("qkv", "out", "up", "down"):
            setattr(layer, name, Fp8Linear(getattr(layer, name)))

    transformer.unstack(quantize)


def _quantize_rows(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, largest = x.astype(jnp.float32), float(jnp.finfo(_FP8).max)
    scale = jnp.maximum(jnp.abs(x).max(axis=-1, keepdims=True), 1e-20) / largest
    return (x / scale).astype(_FP8), scale
