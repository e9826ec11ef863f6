import jax.numpy as jnp
import numpy as np
import pytest

from omnijax.pallas_kernels import Spans, span_attention
from tests.pallas_kernels.oracle import assert_close, draw

_BLOCK = np.arange(120) // 24
CASES = {
    # A clip of 100 frames in blocks of 24 that look back, whose last block is short and whose last tile is padding.
    "blocks": (np.maximum(_BLOCK - 1, 0) * 24, np.minimum(_BLOCK * 24 + 24, 100), 64, {"reach": 48, "block": 24}),
    # Pictures of 3, 70 and 20 rows, and 7 rows of padding, with heads that the kernel must widen.
    "pictures": (np.repeat([0, 3, 73, 93], [3, 70, 20, 7]), np.repeat([3, 73, 93, 93], [3, 70, 20, 7]), 80, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_against_float64(implementation, case):
    start, end, head_dim, hints = CASES[case]
    qkv = draw(np.random.default_rng(0), (len(start), 2, 3, head_dim), jnp.bfloat16)
    spans = Spans(start.astype(np.int32), end.astype(np.int32))
    got = span_attention(qkv, spans, **hints, implementation=implementation)

    want, (query, key, value) = np.zeros(got.shape), np.moveaxis(qkv.astype(np.float64), 2, 0)
    for row in np.flatnonzero(start < end):
        seen = slice(start[row], end[row])
        weights = np.exp(np.einsum("hd,khd->hk", query[row], key[seen]) / np.sqrt(head_dim))
        want[row] = np.einsum("hk,khd->hd", weights / weights.sum(axis=1, keepdims=True), value[seen])
    assert_close(np.asarray(got), want)
