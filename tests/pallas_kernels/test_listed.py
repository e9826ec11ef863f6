import jax.numpy as jnp
import numpy as np

from omnijax.pallas_kernels.listed import list_keys, listed_attention
from tests.pallas_kernels.oracle import assert_close, draw


def test_against_float64(implementation):
    # Runs that cross a page, share one, are empty or backwards; a sequence with no keys; and one whole page.
    runs = np.array([[[60, 130], [9, 9], [3, 20]], [[5, 2], [0, 0], [7, 7]], [[0, 0], [128, 192], [0, 0]]], np.int32)
    rng = np.random.default_rng(0)
    query, cache = draw(rng, (3, 21, 2, 64), jnp.bfloat16), draw(rng, (2, 3, 64, 256), jnp.bfloat16)
    keys = list_keys(runs[..., 0], runs[..., 1], 5)
    got = listed_attention(query, cache, jnp.int32(1), keys, implementation=implementation)

    want, rows = np.zeros(got.shape), cache[1].astype(np.float64).reshape(-1, 2, 2, 64)
    for sequence in (0, 2):
        key, value = np.concatenate([rows[start:end] for start, end in runs[sequence]]).swapaxes(0, 1)
        weights = np.exp(np.einsum("qhd,khd->qhk", query[sequence].astype(np.float64), key) / 8)
        want[sequence] = np.einsum("qhk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), value)
    assert_close(np.asarray(got), want)
