"""Computes matrix products in 8-bit floats, with a scale for each row of both operands.

A scale for each row keeps a stream's result independent of the streams beside it.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from omnijax.models.layers import Linear

_FP8 = jnp.float8_e4m3fn


class Fp8Linear(Linear):
    """Computes a `Linear` in half the memory of bfloat16, from a matrix that `quantize_rows` has split up."""

    def __init__(self, weight: jax.Array, scale: jax.Array, bias: nnx.Param | None, dtype: DTypeLike) -> None:
        self.dtype = dtype
        self.weight, self.scale, self.bias = nnx.Param(weight), nnx.Param(scale), bias

    def __call__(self, x: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
        x, scale = quantize_rows(x)
        y = jnp.einsum("...i,oi->...o", x, self.weight[...], preferred_element_type=self.dtype)
        y = y * scale * self.scale[...]
        return (y if self.bias is None else y + self.bias[...]).astype(out_dtype or self.dtype)


def quantize_rows(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns x [..., width] as 8-bit floats, and the float32 scale [..., 1] of each row, on the host for NumPy's."""
    x, largest = x.astype(jnp.float32), float(jnp.finfo(_FP8).max)
    scale = abs(x).max(axis=-1, keepdims=True).clip(min=1e-20) / largest
    return (x / scale).astype(_FP8), scale
