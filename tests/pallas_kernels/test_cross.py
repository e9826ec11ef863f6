import jax.numpy as jnp
import numpy as np
import pytest

from omnijax.pallas_kernels import cross, cross_attention, cross_memory, dense_attention, pack
from tests.pallas_kernels.oracle import assert_close, draw, segments_of


def attention(query, key, value, causal=False):
    query, key, value = (np.asarray(x, np.float64) for x in (query, key, value))
    scores = np.einsum("qhd,khd->hqk", query, key) / np.sqrt(query.shape[-1])
    weights = np.exp(scores) * (np.tri(len(query)) if causal else 1)
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), value)


@pytest.mark.parametrize("chunks", [[(2, 7, 1), (0, 0, 5), (1, 0, 0)], [(1, 3, 1), (0, 9, 1), *6 * [(0, 0, 0)]]])
def test_each_row_reads_its_own_slot_and_nothing_past_the_last_row(implementation, chunks):
    rng, rows = np.random.default_rng(0), 100
    memory, query = draw(rng, cross_memory(2, 3, rows, 128, jnp.bfloat16).shape), draw(rng, (8, 2, 64))
    packing = pack(segments_of(chunks), len(query))
    got = np.asarray(cross_attention(query, memory, jnp.int32(1), packing, rows=rows, implementation=implementation))
    slots = [slot for slot, _, length in chunks for _ in range(length)]
    for row, slot in enumerate(slots):
        key, value = memory[1, slot, :rows].reshape(rows, 2, 2, 64).swapaxes(0, 1)
        assert_close(got[row : row + 1], attention(query[row : row + 1], key, value))
    assert not got[len(slots) :].any()


def test_the_plain_form_for_a_gpu_equals_that_for_a_cpu():
    rng, packing = np.random.default_rng(0), pack(segments_of([(1, 0, 3), (0, 9, 1)]), 6)
    arguments = (
        jnp.array(draw(rng, (6, 2, 8), np.float32)),
        jnp.array(draw(rng, (1, 2, 128, 32), np.float32)),
        0,
        packing,
    )
    np.testing.assert_allclose(cross._reference(*arguments, 70), cross._row_by_row(*arguments, 70), atol=1e-5)


@pytest.mark.parametrize("implementation", ["reference", pytest.param(None, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("queries", "keys", "causal"), [(64, 64, True), (64, 1500, False), (150, 150, False)])
def test_whole_sequences(implementation, queries, keys, causal):
    rng = np.random.default_rng(0)
    query, key, value = (draw(rng, (2, rows, 3, 64)) for rows in (queries, keys, keys))
    got = np.asarray(dense_attention(query, key, value, causal=causal, implementation=implementation))
    for index in range(2):
        assert_close(got[index], attention(query[index], key[index], value[index], causal))
