"""Implements `normalise` as a kernel. A warp holds a whole row, so its sums need no shared memory and no barrier."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from omnijax.pallas_kernels.common_mosaic import Ref, by_column, by_row, kernel, store
from omnijax.pallas_kernels.norm import Branch

_WARPS = 4
_ROW_PER_WARP = plgpu.Layout.TILED(plgpu.Tiling(((_WARPS, 128), (4,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def norm_kernel(
    x: jax.Array,
    branch: Branch | None,
    weight: jax.Array,
    bias: jax.Array | None,
    eps: float,
    dtype: jnp.dtype,
    implementation: str,
) -> tuple[jax.Array, jax.Array]:
    """Returns x [rows, width] plus `branch`, and each of those rows' layer norm, or RMS norm if `bias` is None."""
    width, vectors = x.shape[1], [weight] if bias is None else [weight, bias]

    def body(x: Ref, branch: Branch | None, vectors: list[Ref], out: Ref, *total: Ref) -> None:
        rows = pl.ds(lax.axis_index("rows") * _WARPS, _WARPS)

        def load_rows(ref: Ref) -> jax.Array:
            return plgpu.load(ref.at[rows], layout=_ROW_PER_WARP, optimized=False).astype(jnp.float32)

        def load_vector(ref: Ref) -> jax.Array:
            return by_column(plgpu.load(ref, layout=_ROW_PER_WARP.reduce(0), optimized=False), y)

        y = load_rows(x)
        gain, *offset = map(load_vector, vectors)
        if branch is not None:
            y += load_vector(branch.gate) * (load_rows(branch.output) + load_vector(branch.bias))
            store(total[0].at[rows], y)
        if offset:
            y -= by_row(y.sum(axis=1) * (1 / width), y)
        y = y * by_row(lax.rsqrt((y * y).sum(axis=1) * (1 / width) + eps), y) * gain
        store(out.at[rows], (y + offset[0] if offset else y).astype(dtype))

    out, *total = kernel(
        body,
        "normalise",
        hopper=implementation == "mosaic",
        out_type=[jax.ShapeDtypeStruct(x.shape, each) for each in (dtype, jnp.float32)[: 1 + (branch is not None)]],
        grid=(len(x) // _WARPS,),
        grid_names=("rows",),
    )(x, branch, vectors)
    return total[0] if total else x, out
