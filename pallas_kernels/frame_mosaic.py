"""Implements `frame_attention` as a kernel. It uses no tensor cores, since each row has a single query."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from omnijax.pallas_kernels.common_mosaic import Ref, by_row, kernel
from omnijax.pallas_kernels.packing import TILE_ROWS
from omnijax.pallas_kernels.rope import rope_frequencies


def frame_kernel(
    qkv: jax.Array, cache: jax.Array, layer: jax.Array, position: jax.Array, rope_base: float, rounded: bool
) -> tuple[jax.Array, jax.Array]:
    """Rotates queries and keys to `position`, stores keys and values, and attends over positions 0 to `position`.

    qkv is [3, rows, head_dim], with a row for each head of each stream. Returns [rows, head_dim] and the cache.
    """
    _, num_rows, head_dim = qkv.shape
    half = head_dim // 2
    low, high = pl.ds(0, half), pl.ds(half, half)
    layout = plgpu.Layout.WGMMA

    def load(ref: Ref) -> jax.Array:
        return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)

    def store(x: jax.Array, staged: Ref, destination: Ref) -> None:
        # By way of shared memory: a warp's values do not fill whole cache lines, and jax 0.12 refuses such a store.
        staged[...] = x.astype(staged.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged, destination)

    def body(qkv: Ref, angles: Ref, layer: Ref, position: Ref, cache: Ref, out: Ref, *staged: Ref) -> None:
        rows = pl.ds(lax.axis_index("tile") * TILE_ROWS, TILE_ROWS)
        layer, position = layer[0], position[0]
        cos, sin = (
            lax.broadcast_in_dim(
                plgpu.load(angles.at[position, part], layout=layout.reduce(0), optimized=False),
                (TILE_ROWS, half),
                [1],
            )
            for part in (0, 1)
        )

        def rotated(part: int) -> tuple[jax.Array, jax.Array]:
            first, second = load(qkv.at[part, rows, low]), load(qkv.at[part, rows, high])
            return first * cos - second * sin, first * sin + second * cos

        query_low, query_high = rotated(0)

        def score(key_low: jax.Array, key_high: jax.Array) -> jax.Array:
            return jnp.sum(query_low * key_low + query_high * key_high, axis=1) * head_dim**-0.5

        def add_position(earlier: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            peak, total, weighted = carry
            scores = score(*(load(cache.at[layer, earlier, 0, rows, part]) for part in (low, high)))
            values = load(cache.at[layer, earlier, 1, rows])
            new_peak = jnp.maximum(peak, scores)
            weight, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            weighted = weighted * by_row(decay, values) + values * by_row(weight, values)
            return new_peak, total * decay + weight, weighted

        key_low, key_high = rotated(1)
        value = load(qkv.at[2, rows])
        store(jnp.concatenate([key_low, key_high], axis=1), staged[0], cache.at[layer, position, 0, rows])
        store(value, staged[1], cache.at[layer, position, 1, rows])

        ones = plgpu.layout_cast(jnp.ones(TILE_ROWS, jnp.float32), layout.reduce(1))
        _, total, weighted = lax.fori_loop(0, position, add_position, (score(key_low, key_high), ones, value))
        store(weighted / by_row(total, weighted), staged[2], out.at[rows])
        plgpu.wait_smem_to_gmem(0)

    frequencies = rope_frequencies(head_dim, rope_base, rounded=rounded)
    turns = np.arange(cache.shape[1], dtype=np.float32)[:, None] * frequencies
    angles = np.stack([np.cos(turns), np.sin(turns)], axis=1)
    if rounded:
        angles = angles.astype(jnp.bfloat16).astype(np.float32)
    cache_ref = jax.new_ref(cache)
    result = kernel(
        body,
        "frame_attention",
        hopper=True,
        out_type=jax.ShapeDtypeStruct((num_rows, head_dim), qkv.dtype),
        scratch_types=[plgpu.SMEM((TILE_ROWS, head_dim), qkv.dtype)] * 3,
        grid=(num_rows // TILE_ROWS,),
        grid_names=("tile",),
    )(qkv, angles, layer[None], position[None], cache_ref)
    return result, jax.freeze(cache_ref)
