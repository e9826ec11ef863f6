import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnijax.pallas_kernels import PAGE_ROWS, HeadNorms, pack, paged_attention, paged_cache, rope_angles, rotate
from tests.pallas_kernels.oracle import assert_close, dense_attention, draw, segments_of


@functools.partial(jax.jit, static_argnames="implementation")
def step(query, key, value, cache, segments, page_table, implementation):
    packing = pack(segments, len(query), group=query.shape[1] // key.shape[1])
    return paged_attention(query, key, value, cache, jnp.int32(1), packing, page_table, implementation=implementation)


class Streams:
    """Feeds three streams on shuffled pages, and checks them against dense attention over each whole stream."""

    def __init__(self, implementation, heads, kv_heads, head_dim, dtype=jnp.bfloat16):
        self.implementation, self.dtype = implementation, dtype
        self.shapes = [(heads, head_dim), (kv_heads, head_dim), (kv_heads, head_dim)]
        self.rng = np.random.default_rng(0)
        self.pages = self.rng.permutation(15).reshape(3, 5).astype(np.int32)
        self.cache = (9 * draw(self.rng, paged_cache(2, 15, kv_heads * head_dim, dtype).shape)).astype(dtype)
        self.history = {slot: np.zeros((2, 0, kv_heads, head_dim), dtype) for slot in range(3)}

    def push(self, num_rows, *chunks):
        """Runs and checks one call. Each chunk is (slot, length)."""
        query, key, value = (draw(self.rng, (num_rows, *shape), self.dtype) for shape in self.shapes)
        segments = segments_of([(slot, self.history[slot].shape[1], length) for slot, length in chunks])
        table = self.pages[[slot for slot, _ in chunks]]
        expected_cache = np.array(self.cache)
        out, self.cache = step(query, key, value, self.cache, segments, table, self.implementation)
        out, row = np.asarray(out), 0
        for slot, length in chunks:
            if length:
                rows, new = slice(row, row + length), np.stack([key, value])
                page, within = np.divmod(self.history[slot].shape[1] + np.arange(length), PAGE_ROWS)
                expected_cache[1, self.pages[slot, page], within] = new[:, rows].swapaxes(0, 1).reshape(length, -1)
                self.history[slot] = np.concatenate([self.history[slot], new[:, rows]], axis=1)
                assert_close(out[rows], dense_attention(query[rows], *self.history[slot]))
                row += length
        assert not out[row:].any()
        assert np.array_equal(self.cache, expected_cache)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(4, 1, 128), (4, 2, 64), (3, 1, 64), (1, 1, 64), (14, 2, 64), (7, 1, 128)]
)
def test_ragged_prefill_then_decode(implementation, heads, kv_heads, head_dim):
    streams = Streams(implementation, heads, kv_heads, head_dim)
    streams.push(200, (2, 129), (0, 1), (1, 63))
    for _ in range(2):
        streams.push(3, (0, 1), (1, 1), (2, 1))


def test_prompt_in_chunks_beside_decode_rows_and_padding(implementation):
    streams = Streams(implementation, heads=2, kv_heads=1, head_dim=64)
    streams.push(128, (1, 100), (0, 0), (2, 7))
    streams.push(128, (2, 1), (1, 95), (0, 0))
    streams.push(128, (2, 0), (1, 0), (0, 0))


def test_one_row_at_the_published_head_counts(implementation):
    streams = Streams(implementation, heads=32, kv_heads=8, head_dim=128)
    streams.push(1, (1, 1))
    streams.push(1, (1, 1))


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "normed"), [(16, 4, 128, True), (8, 4, 64, False)])
def test_norms_and_rotation_on_the_way_in(implementation, heads, kv_heads, head_dim, normed):
    rng = np.random.default_rng(0)
    query, key, value = (draw(rng, (8, count, head_dim)) for count in (heads, kv_heads, kv_heads))
    gains = 1 + 0.1 * draw(rng, (2, head_dim), np.float32)
    cache, table = draw(rng, (2, 4, PAGE_ROWS, 2 * kv_heads * head_dim)), np.int32([[3, 0], [2, 1]])
    packing = pack(segments_of([(0, 62, 5), (1, 9, 1)]), 8, group=heads // kv_heads)
    angles, rest = rope_angles(packing.rows.position, head_dim, 1e4), (value, cache, jnp.int32(1), packing, table)
    prepared = [x.astype(np.float32) for x in (query, key)]
    if normed:
        prepared = [
            x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * g for x, g in zip(prepared, gains, strict=True)
        ]
    want = paged_attention(*(rotate(x, *angles).astype(key.dtype) for x in prepared), *rest, implementation="reference")
    norms = HeadNorms(*gains, 1e-6) if normed else None
    got = paged_attention(query, key, *rest, norms=norms, angles=angles, implementation=implementation)
    for actual, expected in zip(got, want, strict=True):
        assert_close(np.asarray(actual), np.asarray(expected, np.float64))


@given(st.lists(st.tuples(st.permutations([0, 1, 2]), st.tuples(*[st.integers(0, 40)] * 3)), min_size=1, max_size=5))
def test_any_chunking_in_float32(calls):
    streams = Streams("reference", heads=4, kv_heads=2, head_dim=8, dtype=jnp.float32)
    for slots, lengths in calls:
        streams.push(120, *zip(slots, lengths, strict=True))
