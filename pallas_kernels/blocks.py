"""Computes attention for a stream that comes in blocks, whose rows see each other and all earlier blocks."""

import functools

import jax
import jax.numpy as jnp

from omnijax.pallas_kernels import tiled
from omnijax.pallas_kernels.dispatch import Implementation, choose, wgmma_obstacle
from omnijax.pallas_kernels.packing import PAGE_ROWS, TILE_ROWS, Tiles


def block_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    memory: jax.Array,
    layer: jax.Array,
    slot: jax.Array,
    position: jax.Array,
    *,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Writes each block to its slot from `position` on, and attends its queries over that slot up to the block's end.

    query, key and value are [blocks, rows, heads, head_dim], and `memory` is as `cross_memory` makes it. A block whose
    slot is negative is padding, and gives zeros. Returns the result and the memory, whose other rows must be finite.
    """
    too_long = f"the kernel takes blocks of up to {TILE_ROWS} rows" if query.shape[1] > TILE_ROWS else None
    chosen = choose("block_attention", implementation, wgmma_obstacle(value) or too_long)
    return _block_attention(query, key, value, memory, layer, slot, position, chosen)


@functools.partial(jax.jit, static_argnames="implementation")
def _block_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    memory: jax.Array,
    layer: jax.Array,
    slot: jax.Array,
    position: jax.Array,
    implementation: Implementation,
) -> tuple[jax.Array, jax.Array]:
    blocks, rows, _, head_dim = query.shape
    fresh = jnp.concatenate([key, value], axis=2).reshape(blocks, rows, -1).astype(memory.dtype)
    places = jnp.where(slot < 0, memory.shape[1], slot)[:, None], position[:, None] + jnp.arange(rows)
    memory = memory.at[layer, *places].set(fresh, mode="drop")
    if implementation == "reference":
        return _reference(query, memory, layer, slot, position + rows), memory
    from omnijax.pallas_kernels.paged_mosaic import paged_kernel

    # To the paged kernel, a block is one row that stands at the block's end, with a query head for each of its rows.
    grouped = jnp.pad(query.swapaxes(1, 2), ((0, 0), (0, 0), (0, TILE_ROWS - rows), (0, 0)))
    index, zero, pages = jnp.arange(blocks), jnp.zeros_like(slot), memory.shape[2] // PAGE_ROWS
    tiles = Tiles(index * TILE_ROWS, zero + TILE_ROWS, zero, index, slot, position + rows - 1)
    as_pages = memory.reshape(len(memory), -1, PAGE_ROWS, memory.shape[-1])
    tables = jnp.stack(tiles, axis=1), jnp.maximum(slot, 0)[:, None] * pages + jnp.arange(pages)
    result = paged_kernel(grouped.reshape(blocks, -1, head_dim), as_pages, layer, *tables, implementation)
    return result.reshape(grouped.shape)[:, :, :rows].swapaxes(1, 2), memory


def _reference(query: jax.Array, memory: jax.Array, layer: jax.Array, slot: jax.Array, end: jax.Array) -> jax.Array:
    pages, grouped = memory.reshape(*memory.shape[:2], -1, PAGE_ROWS, memory.shape[-1]), query[:, :, :, None]

    def add_page(index: jax.Array, softmax: tiled.Softmax) -> tiled.Softmax:
        visible = index * PAGE_ROWS + jnp.arange(PAGE_ROWS) < end[:, None, None]
        visible = jnp.broadcast_to(visible, (*query.shape[:2], PAGE_ROWS))
        return tiled.attend(softmax, grouped, pages[layer, jnp.maximum(slot, 0), index], visible)

    used = jnp.max(jnp.where(slot < 0, 0, -(-end // PAGE_ROWS)))
    softmax = jax.lax.fori_loop(0, used, add_page, tiled.empty_softmax(grouped))
    result = (softmax.weighted / softmax.total[..., None])[:, :, :, 0].swapaxes(1, 2)
    return jnp.where(slot[:, None, None, None] < 0, 0, result).astype(query.dtype)
