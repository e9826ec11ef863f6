"""Implements `span_attention` as a kernel. A tile reads only the blocks of keys that some row of it sees."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from omnijax.pallas_kernels import flash_mosaic as flash
from omnijax.pallas_kernels.common_mosaic import Ref, kernel
from omnijax.pallas_kernels.cores_mosaic import CORES, Load
from omnijax.pallas_kernels.packing import PAGE_ROWS, ROW_ALIGNMENT, TILE_ROWS, Tiles


def span_kernel(qkv: jax.Array, start: jax.Array, end: jax.Array, tile_rows: int, implementation: str) -> jax.Array:
    """Attends over qkv [rows, heads, 3, head_dim], which is at least one block long and cuts into whole tiles."""
    (num_rows, heads, _, head_dim), core_type = qkv.shape, CORES[implementation]

    def body(qkv: Ref, start: Ref, end: Ref, out: Ref, *memory: Ref) -> None:
        core, head, first = core_type(*memory), lax.axis_index("head"), lax.axis_index("tile") * tile_rows
        queries, keys, values = (pl.ds((3 * head + part) * head_dim, head_dim) for part in range(3))
        first_block = lax.div(start[first], ROW_ALIGNMENT)
        num_blocks = pl.cdiv(end[first + tile_rows - 1] - first_block * ROW_ALIGNMENT, PAGE_ROWS)
        loaded = pl.ds(jnp.minimum(first, num_rows - TILE_ROWS), TILE_ROWS)  # the rows that `attend_tile` reads
        per_row = plgpu.Layout.WGMMA.reduce(1)
        edges = [plgpu.load(edge.at[loaded], layout=per_row, optimized=False) for edge in (start, end)]

        def key_rows(block: jax.Array) -> tuple[jax.Array, jax.Array]:
            """Returns where a block should start, and where it must to stay within the rows."""
            wanted = first_block + block * (PAGE_ROWS // ROW_ALIGNMENT)
            return wanted * ROW_ALIGNMENT, jnp.minimum(wanted, (num_rows - PAGE_ROWS) // ROW_ALIGNMENT) * ROW_ALIGNMENT

        def fetch(block: jax.Array, load: Load) -> None:
            rows = pl.ds(key_rows(block)[1], PAGE_ROWS)
            load(qkv.at[rows, keys], qkv.at[rows, values])

        def visible(block: jax.Array, row: jax.Array) -> tuple[jax.Array, jax.Array]:
            wanted, read = key_rows(block)
            low, high = edges if jnp.ndim(row) else (start[first + row], end[first + row])
            # Rows after the tile's own are thrown away. But if `row` goes unused, Mosaic finds no layouts.
            return jnp.maximum(low, wanted) - read, jnp.where(row < tile_rows, high - read, 0)

        tile = Tiles(first, jnp.int32(tile_rows), *[jnp.int32(0)] * 4)
        shift = flash.attend_tile(core, qkv.at[:, queries], tile, num_blocks, fetch, visible)
        columns = pl.ds(head * head_dim, head_dim)
        core.copy_out(core.result.at[pl.ds(shift, tile_rows)], out.at[pl.ds(first, tile_rows), columns])
        core.end()

    result = kernel(
        body,
        "span_attention",
        hopper=implementation == "mosaic",
        out_type=jax.ShapeDtypeStruct((num_rows, heads * head_dim), qkv.dtype),
        scratch_types=core_type.scratch_types(head_dim, qkv.dtype),
        grid=(num_rows // tile_rows, heads),
        grid_names=("tile", "head"),
    )(qkv.reshape(num_rows, -1), start, end)
    return result.reshape(num_rows, heads, head_dim)
