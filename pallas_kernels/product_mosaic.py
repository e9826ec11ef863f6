"""Implements `linear` as a kernel.

The tensor cores want 64 rows on the left, and take far fewer columns on the right. So the matrix goes on the left,
and a thread block's sums are transposed: [BLOCK_OUTPUTS, rows].
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from omnijax.pallas_kernels.activations import KERNEL_ACTIVATIONS
from omnijax.pallas_kernels.common_mosaic import Ref, by_column, by_row, kernel, store
from omnijax.pallas_kernels.product import BLOCK_OUTPUTS, STEP_INPUTS, LinearWeights, Tuning, block_rows, finish
from omnijax.pallas_kernels.product_cores_mosaic import CORES

_SUMS, _TRANSPOSED = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA_TRANSPOSED
# Half a warp holds a row, so a row's sum needs no shared memory.
_ROW_PER_HALF_WARP = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 64), (2, 64), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


def linear_kernel(
    x: jax.Array,
    weights: LinearWeights,
    layer: jax.Array | None,
    residual: jax.Array | None,
    activation: str | None,
    gated: bool,
    dtype: jnp.dtype,
    tuning: Tuning,
    implementation: str,
) -> jax.Array:
    """Computes `linear` for rows that fill whole blocks. Without a norm, x must be bfloat16."""
    halves, splits, rows = 1 + gated, tuning.splits, block_rows(len(x))
    width, steps = weights.matrix.shape[-2] // halves, x.shape[1] // STEP_INPUTS // splits
    core_type, normed = CORES[implementation], weights.norm_weight is not None
    activate = KERNEL_ACTIVATIONS[activation] if activation else None

    def own_rows() -> Any:
        return pl.ds(lax.axis_index("rows") * rows, rows)

    def own_outputs(half: int) -> Any:
        return pl.ds(half * width + lax.axis_index("outputs") * BLOCK_OUTPUTS, BLOCK_OUTPUTS)

    def own_inputs(step: jax.Array | int) -> Any:
        return pl.ds((lax.axis_index("split") * steps + step) * STEP_INPUTS, STEP_INPUTS)

    def matrix_tiles(matrix: Ref, step: jax.Array | int) -> list[Ref]:
        return [matrix.at[own_outputs(half), own_inputs(step)] for half in range(halves)]

    def prefetch(x: Ref, weights: Any, layer: Ref, *_: Ref) -> None:
        # The kernel before may not have written `layer` yet. A wrong guess costs only time, and it is read again.
        matrix = weights.matrix
        matrix = matrix if layer is None else matrix.at[jnp.clip(layer[0], 0, matrix.shape[0] - 1)]

        @pl.loop(0, min(tuning.prefetch, steps))
        def _step(step: jax.Array) -> None:
            for tile in matrix_tiles(matrix, step):
                plgpu.async_prefetch(tile)

    def multiply(x: Ref, weights: Any, layer: Ref, residual: Ref, out: Ref, *memory: Ref) -> None:
        x, weights = x.at[own_rows()], _of_layer(weights, layer)
        rows_tile = None if normed else lambda step: x.at[:, own_inputs(step)]
        core = core_type(memory, functools.partial(matrix_tiles, weights.matrix), rows_tile, steps)
        if normed:
            core.keep_rows(_normalised(x, weights, [own_inputs(step) for step in range(steps)]))
        zeros = plgpu.layout_cast(jnp.zeros((BLOCK_OUTPUTS, rows), jnp.float32), _SUMS)
        sums = lax.fori_loop(0, steps, core.add_step, [zeros] * halves)
        if splits == 1:
            write_result(sums, weights, residual, out)
        else:
            for half, part in enumerate(sums):
                store(out.at[lax.axis_index("split"), own_outputs(half), own_rows()], part)

    def add_splits(parts: Ref, weights: Any, layer: Ref, residual: Ref, out: Ref) -> None:
        def total(half: int) -> jax.Array:
            loaded = (_load(parts.at[split, own_outputs(half), own_rows()], _SUMS) for split in range(splits))
            return functools.reduce(jnp.add, loaded)

        write_result([total(half) for half in range(halves)], _of_layer(weights, layer), residual, out)

    def write_result(sums: Sequence[jax.Array], weights: Any, residual: Ref, out: Ref) -> None:
        def read(vector: Ref, half: int) -> jax.Array:
            return by_row(_load(vector.at[own_outputs(half)], _SUMS.reduce(1)), sums[0])

        y = plgpu.layout_cast(plgpu.layout_cast(finish(sums, weights, read, activate), _SUMS), _TRANSPOSED)
        if residual is not None:
            y += _load(residual.at[own_rows(), own_outputs(0)].transpose((1, 0)), _TRANSPOSED)
        store(out.at[own_rows(), own_outputs(0)].transpose((1, 0)), y.astype(dtype))

    result = jax.ShapeDtypeStruct((len(x), width), dtype)
    parts = jax.ShapeDtypeStruct((splits, halves * width, len(x)), jnp.float32)
    grid, hopper = (len(x) // rows, width // BLOCK_OUTPUTS), implementation == "mosaic"
    shared = weights, None if layer is None else layer[None], residual
    y = kernel(
        multiply,
        "linear",
        hopper=hopper,
        early=prefetch if tuning.prefetch else None,
        out_type=result if splits == 1 else parts,
        scratch_types=core_type.scratch_types(
            weights.matrix.dtype, halves, rows, min(tuning.stages, steps), steps if normed else None
        ),
        grid=(*grid, splits),
        grid_names=("rows", "outputs", "split"),
    )(x, *shared)
    if splits == 1:
        return y
    return kernel(add_splits, "add_splits", hopper=hopper, out_type=result, grid=grid, grid_names=("rows", "outputs"))(
        y, *shared
    )


def _of_layer(weights: Any, layer: Ref) -> Any:
    """Returns the references to one layer's weights, or with no `layer` the weights as they are."""
    return weights if layer is None else jax.tree.map(lambda stack: stack.at[layer[0]], weights)


def _load(ref: Ref, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)


def _normalised(x: Ref, weights: Any, wanted: Sequence[Any]) -> Any:
    """Yields the `wanted` runs of columns of the norm of x, in bfloat16. No more than a run is in registers at once."""
    width, layout = x.shape[1], _ROW_PER_HALF_WARP

    def row_mean(term: Any) -> jax.Array:
        terms = (term(pl.ds(start, STEP_INPUTS)) for start in range(0, width, STEP_INPUTS))
        return functools.reduce(jnp.add, terms).sum(axis=1) * (1 / width)

    mean = None if weights.norm_bias is None else row_mean(lambda columns: _load(x.at[:, columns], layout))

    def centred(columns: Any) -> jax.Array:
        y = _load(x.at[:, columns], layout)
        return y if mean is None else y - by_row(mean, y)

    gain = lax.rsqrt(row_mean(lambda columns: jnp.square(centred(columns))) + weights.norm_eps)
    for columns in wanted:
        y = centred(columns)
        y = y * by_row(gain, y) * by_column(_load(weights.norm_weight.at[columns], layout.reduce(0)), y)
        if weights.norm_bias is not None:
            y += by_column(_load(weights.norm_bias.at[columns], layout.reduce(0)), y)
        yield y.astype(jnp.bfloat16)
