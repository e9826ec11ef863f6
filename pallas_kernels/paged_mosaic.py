"""The Hopper kernel of `paged_attention`."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from omnijax.pallas_kernels import flash_mosaic as flash
from omnijax.pallas_kernels.flash_mosaic import Ref
from omnijax.pallas_kernels.packing import PAGE_ROWS, TILE_ROWS


def paged_kernel(
    query: jax.Array, cache: jax.Array, layer: jax.Array, tile_table: jax.Array, page_table: jax.Array
) -> jax.Array:
    """Attention of query [rows, heads, head_dim] over a cache that already holds this call's rows."""
    num_rows, heads, head_dim = query.shape
    width = cache.shape[-1] // 2
    kv_heads = width // head_dim
    group = heads // kv_heads

    def body(query: Ref, cache: Ref, layer: Ref, table: Ref, pages: Ref, out: Ref, *memory: Ref) -> None:
        scratch, tile, layer_index = flash.Scratch(*memory), flash.read_tile(table), layer[0]
        head = lax.axis_index("head")

        def fetch(block: jax.Array, load: flash.Load) -> None:
            page = pages[tile.segment, block]
            columns = (pl.ds(start + head * head_dim, head_dim) for start in (0, width))
            load(*(cache.at[layer_index, page, :, part] for part in columns))

        def visible(block: jax.Array) -> jax.Array:
            # key position <= position + (offset + row) // group, without the division.
            row, key = flash.score_indices()
            return (key + (block * PAGE_ROWS - tile.position)) * group <= row + tile.offset

        @pl.when(tile.num_rows > 0)
        def _attend() -> None:
            last_query = tile.position + lax.div(tile.offset + tile.num_rows - 1, group)
            num_blocks = jnp.where(tile.slot < 0, 0, lax.div(last_query, PAGE_ROWS) + 1)
            flash.attend_tile(scratch, query.at[head, pl.ds(tile.first, TILE_ROWS)], num_blocks, fetch, visible)
            flash.store_tile(scratch, tile, lambda rows: out.at[head, rows])

    grouped = query.reshape(num_rows, kv_heads, group, head_dim).swapaxes(0, 1).reshape(kv_heads, -1, head_dim)
    # Whole tiles are read even where a segment ends, so the queries are padded to keep that in bounds.
    grouped = jnp.pad(grouped, ((0, 0), (0, TILE_ROWS), (0, 0)))
    result = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(grouped.shape, query.dtype),
        scratch_types=flash.scratch_types(head_dim, query.dtype),
        grid=(len(tile_table), kv_heads),
        grid_names=("tile", "head"),
        kernel_name="paged_attention",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(grouped, cache, layer[None], tile_table, page_table)
    result = result[:, : num_rows * group].reshape(kv_heads, num_rows, group, head_dim)
    return result.swapaxes(0, 1).reshape(query.shape)
