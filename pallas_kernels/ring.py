"""Sliding-window attention for streams, over one ring of keys and values per slot."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from omnijax.pallas_kernels import tiled
from omnijax.pallas_kernels.dispatch import Implementation, choose, wgmma_obstacle
from omnijax.pallas_kernels.packing import PAGE_ROWS, ROW_ALIGNMENT, Packing
from omnijax.pallas_kernels.rope import Angles


def ring_cache(layers: int, slots: int, window: int, width: int, dtype: DTypeLike) -> jax.Array:
    """Empty rings [layers, slots, window rounded up to whole pages, 2 * width]; width is heads * head_dim."""
    return jnp.zeros((layers, slots, -(-window // PAGE_ROWS) * PAGE_ROWS, 2 * width), dtype)


def ring_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    cache: jax.Array,
    layer: jax.Array,
    packing: Packing,
    *,
    window: int,
    angles: Angles | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Query i sees key j of its own stream exactly when 0 <= i - j < window.

    query, key and value are packed [rows, heads, head_dim]; query and key are rotated by `angles`, if given.
    Returns the result in the same shape, with zeros in padding rows, and the cache with the new rows in `layer`.

    The ring is read before it is written, so a segment may be longer than the window. What a ring
    holds is worked out from positions alone: a slot needs no clearing, as long as its values are finite.
    """
    chosen = choose("ring_attention", implementation, wgmma_obstacle(value))
    return _ring_attention(query, key, value, cache, layer, packing, angles, window, chosen)


@functools.partial(jax.jit, static_argnames=("window", "implementation"))
def _ring_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    cache: jax.Array,
    layer: jax.Array,
    packing: Packing,
    angles: Angles | None,
    window: int,
    implementation: Implementation,
) -> tuple[jax.Array, jax.Array]:
    keys = tiled.rotated(key, angles, cache.dtype)
    fresh = tiled.join_keys_values(keys, value)
    if implementation != "reference":
        from omnijax.pallas_kernels.ring_mosaic import ring_kernel

        # Where the three are slices of one product, XLA undoes the joining and copies nothing.
        qkv = jnp.concatenate([query, key, value], axis=1).astype(cache.dtype)
        result = ring_kernel(qkv, keys, angles, cache, layer, packing.tile_table, window, implementation)
    else:
        result = _reference(tiled.rotated(query, angles, cache.dtype), fresh, cache, layer, packing, window)

    # Without the barrier XLA may schedule the write first, and copy the whole cache to keep the old one.
    result, cache = jax.lax.optimization_barrier((result, cache))
    rows, (_, slots, ring_rows, _) = packing.rows, cache.shape
    if implementation != "reference" and cache.shape[3] % 256 == 0 and len(query) % ROW_ALIGNMENT == 0:
        from omnijax.pallas_kernels.ring_write_mosaic import ring_write_kernel

        return result, ring_write_kernel(qkv, keys, cache, layer, rows, implementation)
    slot = jnp.where(rows.valid & (rows.remaining < ring_rows), rows.slot, slots)
    return result, cache.at[layer, slot, rows.position % ring_rows].set(fresh, mode="drop")


def _reference(
    query: jax.Array, fresh: jax.Array, cache: jax.Array, layer: jax.Array, packing: Packing, window: int
) -> jax.Array:
    (tiles, tiled_query, position), softmax = tiled.gather_queries(query, packing, query.shape[1])

    def in_window(key_position: jax.Array) -> jax.Array:
        distance = position[:, :, None] - key_position[:, None, :]
        return (distance >= 0) & (distance < window)

    ring_rows = cache.shape[2]
    newest = tiles.position[:, None] - 1
    held = newest - (newest - jnp.arange(ring_rows)) % ring_rows
    visible = in_window(held) & (held >= 0)[:, None]
    softmax = tiled.attend(softmax, tiled_query, cache[layer, tiles.slot], visible)

    span = min(len(query), window - 1 + position.shape[1])
    offset = jnp.maximum(tiles.offset - window + 1, 0)[:, None] + jnp.arange(span)
    near = fresh.at[(tiles.first - tiles.offset)[:, None] + offset].get(mode="clip")
    softmax = tiled.attend(softmax, tiled_query, near, in_window(tiles.position[:, None] + offset))
    return tiled.scatter_results(softmax, tiles, query)
