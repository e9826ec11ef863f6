"""Computes the depth transformer's attention within one frame, with RoPE and the cache write in the same step."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from omnijax.pallas_kernels.dispatch import Implementation, choose, current_implementation
from omnijax.pallas_kernels.packing import TILE_ROWS
from omnijax.pallas_kernels.rope import rope_angles, rotate


def frame_cache(layers: int, positions: int, streams: int, heads: int, head_dim: int, dtype: DTypeLike) -> jax.Array:
    """Returns an empty cache [layers, positions, key or value, streams * heads in whole tiles, head_dim]."""
    return jnp.zeros((layers, positions, 2, -(-streams * heads // TILE_ROWS) * TILE_ROWS, head_dim), dtype)


def frame_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    cache: jax.Array,
    layer: jax.Array,
    position: jax.Array,
    *,
    rope_base: float,
    rounded_rope: bool = False,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Rotates query and key to `position`, stores key and value, and attends over positions 0 to `position`.

    query, key and value are [streams, heads, head_dim]; all streams are at the same position. Returns the
    result in that shape, and the cache. Later positions have no effect, whatever they hold, so a new frame
    just starts again at position 0.
    """
    head_dim = query.shape[-1]
    obstacle = f"the kernel takes heads in multiples of 16, not {head_dim}" if head_dim % 16 else None
    if (implementation or current_implementation()) == "portable":
        obstacle = "the kernel is for Hopper"
    chosen = choose("frame_attention", implementation, obstacle)
    return _frame_attention(query, key, value, cache, layer, position, rope_base, rounded_rope, chosen)


@functools.partial(jax.jit, static_argnames=("rope_base", "rounded", "implementation"))
def _frame_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    cache: jax.Array,
    layer: jax.Array,
    position: jax.Array,
    rope_base: float,
    rounded: bool,
    implementation: Implementation,
) -> tuple[jax.Array, jax.Array]:
    streams, heads, head_dim = query.shape
    # Every head of every stream is a problem of its own: one row.
    qkv = (
        jnp.concatenate([query, key, value], axis=1)
        .reshape(streams, 3, -1)
        .swapaxes(0, 1)
        .reshape(3, streams * heads, head_dim)
    )
    qkv = jnp.pad(qkv, ((0, 0), (0, cache.shape[3] - streams * heads), (0, 0)))
    if implementation == "mosaic":
        from omnijax.pallas_kernels.frame_mosaic import frame_kernel

        result, cache = frame_kernel(qkv, cache, layer, position, rope_base, rounded)
    else:
        result, cache = _reference(qkv, cache, layer, position, rope_base, rounded)
    return result[: streams * heads].reshape(query.shape), cache


def _reference(
    qkv: jax.Array, cache: jax.Array, layer: jax.Array, position: jax.Array, rope_base: float, rounded: bool
) -> tuple[jax.Array, jax.Array]:
    head_dim = qkv.shape[-1]
    query, key = rotate(qkv[:2], *rope_angles(position, head_dim, rope_base, rounded=rounded))
    cache = cache.at[layer, position].set(jnp.stack([key.astype(cache.dtype), qkv[2]]))
    visible = jnp.arange(cache.shape[1]) <= position
    keys, values = jnp.unstack(jnp.where(visible[:, None, None, None], cache[layer], 0), axis=1)
    scores = jnp.sum(query * keys, axis=-1) * head_dim**-0.5
    weights = jax.nn.softmax(scores, axis=0, where=visible[:, None])
    return jnp.sum(weights[..., None] * values, axis=0).astype(qkv.dtype), cache
