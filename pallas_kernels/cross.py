"""Computes attention over a memory: keys and values that each slot was given whole, such as an encoder's output."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from omnijax.pallas_kernels import tiled
from omnijax.pallas_kernels.dispatch import Implementation, choose, runs_on_a_cpu, wgmma_obstacle
from omnijax.pallas_kernels.packing import PAGE_ROWS, Packing, Tiles


def cross_memory(layers: int, slots: int, rows: int, width: int, dtype: DTypeLike) -> jax.Array:
    """Returns an empty memory [layers, slots, rows in whole pages, 2 * width]. A row is all keys, then all values."""
    return jnp.zeros((layers, slots, rows + -rows % PAGE_ROWS, 2 * width), dtype)


def cross_attention(
    query: jax.Array,
    memory: jax.Array,
    layer: jax.Array,
    packing: Packing,
    *,
    rows: int,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Attends each packed query [rows, heads, head_dim] over the first `rows` rows of its slot's memory.

    Returns the result, with zeros in padding rows. The memory's other rows must be finite.
    """
    chosen = choose("cross_attention", implementation, wgmma_obstacle(query))
    return _cross_attention(query, memory, layer, packing, rows, chosen)


@functools.partial(jax.jit, static_argnames=("rows", "implementation"))
def _cross_attention(
    query: jax.Array, memory: jax.Array, layer: jax.Array, packing: Packing, rows: int, implementation: Implementation
) -> jax.Array:
    if implementation == "reference":
        return (_row_by_row if runs_on_a_cpu() else _reference)(query, memory, layer, packing, rows)
    from omnijax.pallas_kernels.paged_mosaic import paged_kernel

    # To the paged kernel, each query is a stream of its own that stands at the memory's last row.
    slot, pages = packing.rows.slot, memory.shape[2] // PAGE_ROWS
    row, zero = jnp.arange(len(query)), jnp.zeros_like(slot)
    tiles = Tiles(row, zero + 1, zero, row, jnp.where(packing.rows.valid, slot, -1), zero + rows - 1)
    as_pages = memory.reshape(len(memory), -1, PAGE_ROWS, memory.shape[-1])
    page_table = slot[:, None] * pages + jnp.arange(pages)
    return paged_kernel(query, as_pages, layer, jnp.stack(tiles, axis=1), page_table, implementation)


def _reference(query: jax.Array, memory: jax.Array, layer: jax.Array, packing: Packing, rows: int) -> jax.Array:
    (tiles, tiled_query, position), softmax = tiled.gather_queries(query, packing, query.shape[1])

    def add_page(index: jax.Array, softmax: tiled.Softmax) -> tiled.Softmax:
        visible = jnp.broadcast_to(index * PAGE_ROWS + jnp.arange(PAGE_ROWS) < rows, (*position.shape, PAGE_ROWS))
        return tiled.attend(softmax, tiled_query, pages[layer, jnp.maximum(tiles.slot, 0), index], visible)

    pages = memory.reshape(*memory.shape[:2], -1, PAGE_ROWS, memory.shape[-1])
    return tiled.scatter_results(jax.lax.fori_loop(0, pages.shape[2], add_page, softmax), tiles, query)


def _row_by_row(query: jax.Array, memory: jax.Array, layer: jax.Array, packing: Packing, rows: int) -> jax.Array:
    """Does what `_reference` does in a third of a CPU's time: it skips padding, and its blocks stay in the cache."""
    shape, width = query.shape[1:], memory.shape[-1] // 2
    size = math.gcd(memory.shape[2], 2 * PAGE_ROWS)
    starts = jnp.arange(0, memory.shape[2], size)

    def attend(row: jax.Array, results: jax.Array) -> jax.Array:
        def block(start: jax.Array, column: int) -> jax.Array:
            part = jax.lax.dynamic_slice(memory, (layer, packing.rows.slot[row], start, column), (1, 1, size, width))
            return part.reshape(size, *shape).astype(jnp.float32)

        def add_values(total: jax.Array, each: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            return total + (block(each[0], width) * each[1][..., None]).sum(axis=0), None

        scaled = query[row].astype(jnp.float32) * shape[-1] ** -0.5
        scores = jax.lax.map(lambda start: (block(start, 0) * scaled).sum(axis=-1), starts)
        visible = (starts[:, None] + jnp.arange(size) < rows)[..., None]
        weights = jax.nn.softmax(jnp.where(visible, scores, tiled.MASKED), axis=(0, 1))
        return results.at[row].set(jax.lax.scan(add_values, jnp.zeros(shape), (starts, weights))[0].astype(query.dtype))

    return jax.lax.fori_loop(0, packing.rows.valid.sum(), attend, jnp.zeros_like(query))
