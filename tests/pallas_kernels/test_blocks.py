import jax.numpy as jnp
import numpy as np

from omnijax.pallas_kernels import cross_memory
from omnijax.pallas_kernels.blocks import block_attention
from tests.pallas_kernels.oracle import assert_close, dense_attention, draw


def test_a_block_sees_itself_and_its_slots_earlier_rows_and_writes_nothing_else(implementation):
    rng, slots, positions = np.random.default_rng(0), np.array([2, -1, 0]), np.array([100, 50, 0])
    before = draw(rng, cross_memory(2, 3, 150, 128, jnp.bfloat16).shape)
    query, key, value = (draw(rng, (3, 50, 2, 64)) for _ in range(3))
    got, after = block_attention(
        query, key, value, before, jnp.int32(1), slots, positions, implementation=implementation
    )
    got, expected = np.asarray(got), before.copy()
    for block in (0, 2):
        seen = expected[1, slots[block], : positions[block] + 50].reshape(-1, 2, 2, 64)
        seen[-50:, 0], seen[-50:, 1] = key[block], value[block]
        alone = [dense_attention(row[None], seen[:, 0], seen[:, 1])[0] for row in query[block]]
        assert_close(got[block], np.stack(alone))
    assert not got[1].any()
    np.testing.assert_array_equal(after, expected)
