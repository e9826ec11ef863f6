"""Computes attention in which each row sees one run of the rows around it: its block, its window or its picture."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.pallas_kernels import tiled
from omnijax.pallas_kernels.dispatch import Implementation, choose, wgmma_obstacle
from omnijax.pallas_kernels.packing import ROW_ALIGNMENT, TILE_ROWS

_SCORES_AT_ONCE = 1 << 24


class Spans(NamedTuple):
    """Says that row i sees the rows from start[i] up to end[i]. Both are int32 [rows], and neither ever falls."""

    start: jax.Array
    end: jax.Array


def span_attention(
    qkv: jax.Array,
    spans: Spans,
    *,
    reach: int | None = None,
    block: int = 1,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Attends within spans, given each head's query, key and value side by side: qkv [rows, heads, 3, head_dim].

    Returns [rows, heads, head_dim], with zeros in the rows whose span is empty. All values must be finite.
    Two hints save work: no row sees one that is more than `reach` away, and spans start at multiples of `block`.
    """
    head_dim = qkv.shape[-1]
    kernel_dim = 128 if 64 < head_dim < 128 else head_dim
    chosen = choose("span_attention", implementation, wgmma_obstacle(jnp.empty((0, kernel_dim), qkv.dtype)))
    aligned = np.lcm(block, ROW_ALIGNMENT).item()
    tile_rows = TILE_ROWS // aligned * aligned or TILE_ROWS
    return _span_attention(qkv, spans, reach, tile_rows, head_dim if chosen == "reference" else kernel_dim, chosen)


@functools.partial(jax.jit, static_argnames=("reach", "tile_rows", "width", "implementation"))
def _span_attention(
    qkv: jax.Array, spans: Spans, reach: int | None, tile_rows: int, width: int, implementation: Implementation
) -> jax.Array:
    rows, head_dim = len(qkv), qkv.shape[-1]
    spare = -(-max(rows, TILE_ROWS) // tile_rows) * tile_rows - rows
    if width > head_dim:  # Zeros add nothing to a score, but the kernel scales it by the width.
        qkv = (qkv * np.array([[(width / head_dim) ** 0.5], [1], [1]], np.float32)).astype(qkv.dtype)
    qkv = jnp.pad(qkv, ((0, spare), (0, 0), (0, 0), (0, width - head_dim)))
    spans = Spans(*(jnp.pad(edge, (0, spare), constant_values=rows) for edge in spans))
    if implementation == "reference":
        return _reference(qkv, spans, len(qkv) if reach is None else reach, tile_rows)[:rows]

    from omnijax.pallas_kernels.spans_mosaic import span_kernel

    return span_kernel(qkv, *spans, tile_rows, implementation)[:rows, :, :head_dim]


def _reference(qkv: jax.Array, spans: Spans, reach: int, tile_rows: int) -> jax.Array:
    rows, heads, _, head_dim = qkv.shape
    keys = min(rows, tile_rows + 2 * reach)
    keys_values = tiled.join_keys_values(qkv[:, :, 1], qkv[:, :, 2])

    def attend(tile: tuple[jax.Array, ...]) -> jax.Array:
        first, query, start, end = tile
        near = jnp.clip(first - reach, 0, rows - keys) + jnp.arange(keys) if keys < rows else jnp.arange(rows)
        visible, query = (near >= start[:, None]) & (near < end[:, None]), query[None, :, :, None]
        seen = keys_values[near] if keys < rows else keys_values
        softmax = tiled.attend(tiled.empty_softmax(query), query, seen[None], visible[None])
        result = (softmax.weighted / softmax.total[..., None])[0, :, :, 0].swapaxes(0, 1)
        return jnp.where((start < end)[:, None, None], result, 0).astype(qkv.dtype)

    by_tile = (x.reshape(-1, tile_rows, *x.shape[1:]) for x in (qkv[:, :, 0], *spans))
    tiles, at_once = (jnp.arange(0, rows, tile_rows), *by_tile), max(_SCORES_AT_ONCE // (heads * tile_rows * keys), 1)
    return jax.lax.map(attend, tiles, batch_size=min(at_once, rows // tile_rows)).reshape(rows, heads, head_dim)
