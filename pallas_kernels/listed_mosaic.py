"""Implements `listed_attention` as a kernel. It reads each listed page where it lies."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from omnijax.pallas_kernels import flash_mosaic as flash
from omnijax.pallas_kernels.common_mosaic import Ref, kernel
from omnijax.pallas_kernels.cores_mosaic import CORES, Load
from omnijax.pallas_kernels.packing import Tiles


def listed_kernel(
    query: jax.Array,
    cache: jax.Array,
    layer: jax.Array,
    keys: tuple[jax.Array, ...],
    tile_rows: int,
    implementation: str,
) -> jax.Array:
    """Attends with query [sequences, rows, heads, head_dim], whose rows cut into whole tiles. `keys` is a `KeyList`."""
    (sequences, rows, heads, head_dim), core_type = query.shape, CORES[implementation]
    width = heads * head_dim

    def body(queries: Ref, cache: Ref, layer: Ref, keys: tuple[Ref, ...], out: Ref, *memory: Ref) -> None:
        core, head, first = core_type(*memory), lax.axis_index("head"), lax.axis_index("tile") * tile_rows
        (pages, starts, ends, num_parts), sequence, layer_index = keys, lax.div(first, rows), layer[0]

        def fetch(block: jax.Array, load: Load) -> None:
            page = pages[sequence, block]
            columns = (pl.ds(start + head * head_dim, head_dim) for start in (0, width))
            load(*(cache.at[layer_index, page, :, part] for part in columns))

        def visible(block: jax.Array, row: jax.Array) -> tuple[jax.Array, jax.Array]:
            # Rows after the tile's own are thrown away. But if `row` goes unused, Mosaic finds no layouts.
            return row * 0 + starts[sequence, block], jnp.where(row < tile_rows, row * 0 + ends[sequence, block], 0)

        tile, columns = Tiles(first, jnp.int32(tile_rows), *[jnp.int32(0)] * 4), pl.ds(head * head_dim, head_dim)
        shift = flash.attend_tile(core, queries.at[:, columns], tile, num_parts[sequence], fetch, visible)
        core.copy_out(core.result.at[pl.ds(shift, tile_rows)], out.at[pl.ds(first, tile_rows), columns])
        core.end()

    result = kernel(
        body,
        "listed_attention",
        hopper=implementation == "mosaic",
        out_type=jax.ShapeDtypeStruct((sequences * rows, width), query.dtype),
        scratch_types=core_type.scratch_types(head_dim, query.dtype),
        grid=(sequences * rows // tile_rows, heads),
        grid_names=("tile", "head"),
    )(query.reshape(-1, width), cache, layer[None], keys)
    return result.reshape(query.shape)
