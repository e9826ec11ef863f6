"""The Hopper kernel of `ring_attention`. It reads each ring where it lies, a page at a time."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from omnijax.pallas_kernels import flash_mosaic as flash
from omnijax.pallas_kernels.flash_mosaic import Ref
from omnijax.pallas_kernels.packing import PAGE_ROWS, TILE_ROWS


def ring_kernel(
    query: jax.Array, fresh: jax.Array, cache: jax.Array, layer: jax.Array, tile_table: jax.Array, window: int
) -> jax.Array:
    """Attention of query [rows, heads, head_dim] over the rings, then the call's own `fresh` cache rows."""
    num_rows, heads, head_dim = query.shape
    width, ring_pages = heads * head_dim, cache.shape[2] // PAGE_ROWS

    def body(query: Ref, fresh: Ref, cache: Ref, layer: Ref, table: Ref, out: Ref, *memory: Ref) -> None:
        scratch, tile, layer_index = flash.Scratch(*memory), flash.read_tile(table), layer[0]
        column = lax.axis_index("head") * head_dim
        head, value_head = pl.ds(column, head_dim), pl.ds(width + column, head_dim)

        first_query = tile.position + tile.offset
        oldest_key = jnp.maximum(first_query - window + 1, 0)
        first_page = lax.div(oldest_key, PAGE_ROWS)
        old_blocks = jnp.where(oldest_key < tile.position, pl.cdiv(tile.position, PAGE_ROWS) - first_page, 0)
        segment_row = tile.first - tile.offset
        first_fresh = lax.div(segment_row + jnp.maximum(oldest_key - tile.position, 0), flash.ROW_ALIGNMENT)
        fresh_blocks = pl.cdiv(tile.first + tile.num_rows - first_fresh * flash.ROW_ALIGNMENT, PAGE_ROWS)

        def fresh_row(block: jax.Array) -> jax.Array:
            return (first_fresh + (block - old_blocks) * (PAGE_ROWS // flash.ROW_ALIGNMENT)) * flash.ROW_ALIGNMENT

        def fetch(block: jax.Array, load: flash.Load) -> None:
            @pl.when(block < old_blocks)
            def _from_ring() -> None:
                rows = pl.ds(lax.rem(first_page + block, ring_pages) * PAGE_ROWS, PAGE_ROWS)
                load(*(cache.at[layer_index, tile.slot, rows, part] for part in (head, value_head)))

            @pl.when(block >= old_blocks)
            def _from_this_call() -> None:
                rows = pl.ds(fresh_row(block), PAGE_ROWS)
                load(fresh.at[rows, head], fresh.at[rows, value_head])

        def visible(block: jax.Array) -> jax.Array:
            old = block < old_blocks
            fresh_key = tile.position + fresh_row(block) - segment_row
            first_key = jnp.where(old, (first_page + block) * PAGE_ROWS, fresh_key)
            # From the segment's start on, a ring page is a lap out of date; before it, fresh rows are a neighbour's.
            boundary = tile.position - first_key
            start, end = jnp.where(old, 0, boundary), jnp.where(old, boundary, PAGE_ROWS)
            row, key = flash.score_indices()
            distance = row - key + (first_query - first_key)
            return (distance >= 0) & (distance < window) & (key >= start) & (key < end)

        @pl.when(tile.num_rows > 0)
        def _attend() -> None:
            num_blocks = jnp.where(tile.slot < 0, 0, old_blocks + fresh_blocks)
            flash.attend_tile(scratch, query.at[pl.ds(tile.first, TILE_ROWS), head], num_blocks, fetch, visible)
            flash.store_tile(scratch, tile, lambda rows: out.at[rows, head])

    # Whole tiles are read even where a segment ends, so the operands are padded to keep that in bounds.
    spare = ((0, TILE_ROWS + -num_rows % flash.ROW_ALIGNMENT), (0, 0))
    result = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((max(num_rows, TILE_ROWS), width), query.dtype),
        scratch_types=flash.scratch_types(head_dim, query.dtype),
        grid=(len(tile_table), heads),
        grid_names=("tile", "head"),
        kernel_name="ring_attention",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(jnp.pad(query.reshape(num_rows, width), spare), jnp.pad(fresh, spare), cache, layer[None], tile_table)
    return result[:num_rows].reshape(query.shape)
