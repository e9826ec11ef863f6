"""The Hopper attention loop that the ring and paged kernels share: one warpgroup, one tile, one head.

Keys arrive by TMA, double buffered, and both products use `wgmma`. Sums are float32.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from omnijax.pallas_kernels.packing import PAGE_ROWS, TILE_ROWS, Tiles
from omnijax.pallas_kernels.tiled import MASKED

Ref = Any
Load = Callable[[Ref, Ref], None]

ROW_ALIGNMENT = 8
"""A block of keys must start at a multiple of this many rows: the height of a swizzled tile."""

_STAGES = 2


class Scratch(NamedTuple):
    """A block's shared memory."""

    query: Ref
    keys: Ref
    values: Ref
    weights: Ref  # `wgmma` could take these from registers, but jax 0.11's interpreter could not follow
    result: Ref
    block_ready: Ref


def scratch_types(head_dim: int, dtype: DTypeLike) -> Scratch:
    """What to allocate for `attend_tile`."""
    swizzled = (plgpu.TilingTransform((ROW_ALIGNMENT, 64)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
    return Scratch(
        query=plgpu.SMEM((TILE_ROWS, head_dim), dtype, transforms=swizzled),
        keys=plgpu.SMEM((_STAGES, PAGE_ROWS, head_dim), dtype, transforms=swizzled),
        values=plgpu.SMEM((_STAGES, PAGE_ROWS, head_dim), dtype, transforms=swizzled),
        weights=plgpu.SMEM((TILE_ROWS, PAGE_ROWS), dtype, transforms=swizzled),
        # Not swizzled, so that a copy can start at any row.
        result=plgpu.SMEM((TILE_ROWS, head_dim), dtype),
        block_ready=plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
    )


def read_tile(tile_table: Ref) -> Tiles:
    """This block's row of the tile table, as scalars."""
    index = lax.axis_index("tile")
    return Tiles(*(tile_table[index, field] for field in range(len(Tiles._fields))))


def score_indices() -> tuple[jax.Array, jax.Array]:
    """The query row and the key column of each score in a block."""
    shape, layout = (TILE_ROWS, PAGE_ROWS), plgpu.Layout.WGMMA
    row, column = (plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout) for axis in (0, 1))
    return row, column


def attend_tile(
    scratch: Scratch,
    query: Ref,
    num_blocks: jax.Array,
    fetch: Callable[[jax.Array, Load], None],
    visible: Callable[[jax.Array], jax.Array],
) -> None:
    """Leaves the attention of query [TILE_ROWS, head_dim] in `scratch.result`; zeros if there are no blocks.

    `fetch(i, load)` must call `load(keys, values)` once, with block i in global memory.
    `visible(i)` is the mask of that block's scores.
    """
    head_dim, dtype = scratch.query.shape[1], scratch.query.dtype
    scale = math.log2(math.e) / math.sqrt(head_dim)

    def start_loading(block: jax.Array, stage: jax.Array | int) -> None:
        def load(keys: Ref, values: Ref) -> None:
            plgpu.copy_gmem_to_smem(keys, scratch.keys.at[stage], scratch.block_ready.at[stage])
            plgpu.copy_gmem_to_smem(values, scratch.values.at[stage], scratch.block_ready.at[stage])

        pl.when(block < num_blocks)(lambda: fetch(block, load))

    def add_block(block: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, weighted = carry
        stage = lax.rem(block, _STAGES)
        plgpu.barrier_wait(scratch.block_ready.at[stage])
        scores = _matmul(scratch.query, scratch.keys.at[stage].transpose((1, 0)))
        scores = jnp.where(visible(block), scores * scale, MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights, decay = jnp.exp2(scores - by_row(new_peak, scores)), jnp.exp2(peak - new_peak)
        scratch.weights[...] = weights.astype(dtype)
        plgpu.commit_smem()
        weighted = weighted * by_row(decay, weighted) + _matmul(scratch.weights, scratch.values.at[stage])
        start_loading(block + _STAGES, stage)
        return new_peak, total * decay + weights.sum(axis=1), weighted

    for stage in range(_STAGES):
        start_loading(jnp.int32(stage), stage)
    # A tile starts at any row, which rules out a swizzled copy.
    scratch.query[...] = plgpu.load(query, layout=plgpu.Layout.WGMMA, optimized=False)
    plgpu.commit_smem()

    per_row = plgpu.Layout.WGMMA.reduce(1)
    empty = (
        plgpu.layout_cast(jnp.full(TILE_ROWS, MASKED, jnp.float32), per_row),
        plgpu.layout_cast(jnp.zeros(TILE_ROWS, jnp.float32), per_row),
        plgpu.layout_cast(jnp.zeros((TILE_ROWS, head_dim), jnp.float32), plgpu.Layout.WGMMA),
    )
    _, total, weighted = lax.fori_loop(0, num_blocks, add_block, empty)
    # A row that saw any key has a total of at least 1.
    scratch.result[...] = (weighted * by_row(1 / jnp.maximum(total, 1.0), weighted)).astype(dtype)
    plgpu.commit_smem()


def store_tile(scratch: Scratch, tile: Tiles, destination: Callable[[Any], Ref]) -> None:
    """Copies the tile's own rows of the result to `destination(rows)`; the rows after them are a neighbour's.

    A copy has a fixed size, so there is one for each binary digit of the row count.
    """

    def copy(size: int) -> None:
        done = tile.num_rows & ~(2 * size - 1)
        source = scratch.result.at[pl.ds(done, size)]
        plgpu.copy_smem_to_gmem(source, destination(pl.ds(tile.first + done, size)))

    for digit in range(TILE_ROWS.bit_length()):
        pl.when(tile.num_rows & (1 << digit) != 0)(functools.partial(copy, 1 << digit))
    plgpu.wait_smem_to_gmem(0)


def _matmul(left: Ref, right: Ref) -> jax.Array:
    def multiply(accumulator: Ref) -> jax.Array:
        plgpu.wgmma(accumulator, left, right)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def by_row(vector: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(vector, like.shape, [0])
