"""Computes attention with no order among the keys, which lie in listed runs of rows anywhere in a paged cache."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from omnijax.pallas_kernels import tiled
from omnijax.pallas_kernels.dispatch import Implementation, choose, wgmma_obstacle
from omnijax.pallas_kernels.packing import PAGE_ROWS, ROW_ALIGNMENT, TILE_ROWS


class KeyList(NamedTuple):
    """Lists the parts of pages that each sequence sees. It is made once and shared by all layers."""

    page: jax.Array  # int32 [sequences, parts]
    start: jax.Array  # within the page
    end: jax.Array
    num_parts: jax.Array  # int32 [sequences]


def list_keys(start: jax.Array, end: jax.Array, most_parts: int) -> KeyList:
    """Cuts runs of cache rows [sequences, runs] at the pages' edges. Rows are counted on from page to page.

    A run that does not end after its start is empty. A sequence's runs may touch `most_parts` pages together.
    """
    first = start // PAGE_ROWS
    pages = jnp.where(end > start, (end - 1) // PAGE_ROWS + 1 - first, 0)
    part, after = jnp.arange(most_parts), jnp.cumsum(pages, axis=1)
    in_run = (part[:, None] < after[:, None]) & (part[:, None] >= (after - pages)[:, None])
    page, start, end = (jnp.sum(in_run * x[:, None], axis=2) for x in (first + pages - after, start, end))
    page = jnp.where(part < after[:, -1:], page + part, 0)
    start, end = (jnp.clip(edge - page * PAGE_ROWS, 0, PAGE_ROWS) for edge in (start, end))
    return KeyList(page, start, end, after[:, -1])


def listed_attention(
    query: jax.Array, cache: jax.Array, layer: jax.Array, keys: KeyList, *, implementation: Implementation | None = None
) -> jax.Array:
    """Attends every query [sequences, rows, heads, head_dim] over all of its sequence's keys in a `paged_cache`.

    A sequence with no keys gives zeros. The other rows of a listed page must be finite.
    """
    chosen = choose("listed_attention", implementation, wgmma_obstacle(query))
    return _listed_attention(query, cache, layer, keys, chosen)


@functools.partial(jax.jit, static_argnames="implementation")
def _listed_attention(
    query: jax.Array, cache: jax.Array, layer: jax.Array, keys: KeyList, implementation: Implementation
) -> jax.Array:
    if implementation == "reference":
        return _reference(query, cache, layer, keys)

    from omnijax.pallas_kernels.listed_mosaic import listed_kernel

    sequences, rows = query.shape[:2]
    tile_rows = min(rows + -rows % ROW_ALIGNMENT, TILE_ROWS)
    if sequences * tile_rows < TILE_ROWS:  # A whole tile is always read.
        tile_rows = TILE_ROWS
    padded = jnp.pad(query, ((0, 0), (0, -rows % tile_rows), (0, 0), (0, 0)))
    return listed_kernel(padded, cache, layer, tuple(keys), tile_rows, implementation)[:, :rows]


def _reference(query: jax.Array, cache: jax.Array, layer: jax.Array, keys: KeyList) -> jax.Array:
    grouped, row = query[:, :, :, None], jnp.arange(PAGE_ROWS)

    def add_part(part: jax.Array, softmax: tiled.Softmax) -> tiled.Softmax:
        visible = (row >= keys.start[:, part, None]) & (row < keys.end[:, part, None])
        return tiled.attend(softmax, grouped, cache[layer, keys.page[:, part]], visible[:, None])

    softmax = jax.lax.fori_loop(0, keys.num_parts.max(), add_part, tiled.empty_softmax(grouped))
    result = (softmax.weighted / softmax.total[..., None])[:, :, :, 0].swapaxes(1, 2)
    return jnp.where(keys.num_parts[:, None, None, None] > 0, result, 0).astype(query.dtype)
