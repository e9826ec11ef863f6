"""Computes RMS norm or layer norm in one pass over the rows."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from omnijax.pallas_kernels.dispatch import Implementation, choose


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeadNorms:
    """Holds the weights, float32 [head_dim], of the RMS norms over each head of the queries and the keys."""

    query: jax.Array
    key: jax.Array
    eps: float = dataclasses.field(metadata={"static": True})


class Branch(NamedTuple):
    """Stands for gate * (output + bias), which a layer adds to its input. Both vectors are float32 [width]."""

    output: jax.Array
    bias: jax.Array
    gate: jax.Array


def normalise(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    *,
    eps: float,
    dtype: DTypeLike = jnp.float32,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Applies layer norm to the last axis of x, or RMS norm if `bias` is None. Computes in float32; returns `dtype`."""
    return _normalise(x, None, weight, bias, eps, jnp.dtype(dtype), _choose(x, implementation))[1]


def add_and_normalise(
    x: jax.Array,
    branch: Branch,
    weight: jax.Array,
    bias: jax.Array | None,
    *,
    eps: float,
    dtype: DTypeLike = jnp.float32,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the float32 sum of x and a residual branch, and what `normalise` makes of that sum."""
    return _normalise(x, branch, weight, bias, eps, jnp.dtype(dtype), _choose(x, implementation))


def _choose(x: jax.Array, implementation: Implementation | None) -> Implementation:
    suits = x.ndim == 2 and len(x) % 4 == 0 and x.shape[1] % 128 == 0
    return choose("normalise", implementation, None if suits else "the kernel takes [4 m, 128 n]", quiet=True)


@functools.partial(jax.jit, static_argnames=("eps", "dtype", "implementation"))
def _normalise(
    x: jax.Array,
    branch: Branch | None,
    weight: jax.Array,
    bias: jax.Array | None,
    eps: float,
    dtype: jnp.dtype,
    implementation: str,
) -> tuple[jax.Array, jax.Array]:
    if implementation != "reference":
        from omnijax.pallas_kernels.norm_mosaic import norm_kernel

        return norm_kernel(x, branch, weight, bias, eps, dtype, implementation)
    total = x = x.astype(jnp.float32) if branch is None else x + branch.gate * (branch.output + branch.bias)
    if bias is not None:
        x -= x.mean(axis=-1, keepdims=True)
    x = x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * weight
    return total, (x if bias is None else x + bias).astype(dtype)
