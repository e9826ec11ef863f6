import jax.numpy as jnp
import numpy as np
import pytest

from omnijax.pallas_kernels import Branch, add_and_normalise, normalise
from tests.pallas_kernels.oracle import assert_close, draw


@pytest.mark.parametrize(("width", "centred", "dtype"), [(768, True, jnp.bfloat16), (2560, False, jnp.float32)])
def test_against_float64(implementation, width, centred, dtype):
    rng = np.random.default_rng(0)
    x = 3 + draw(rng, (8, width), np.float32) * np.float32([[0.5], [1], [30], [1e4]] * 2)
    x[5] = 0
    weight, bias = 0.2 * draw(rng, (2, width), np.float32)
    want = x.astype(np.float64) - centred * x.mean(axis=1, keepdims=True, dtype=np.float64)
    want = want / np.sqrt((want**2).mean(axis=1, keepdims=True) + 1e-5) * weight + centred * bias
    got = normalise(x, weight, bias if centred else None, eps=1e-5, dtype=dtype, implementation=implementation)
    assert got.dtype == dtype
    assert_close(np.asarray(got), want)


def test_a_branch_is_added_first(implementation):
    rng = np.random.default_rng(0)
    x, branch = draw(rng, (8, 256), np.float32), draw(rng, (8, 256), jnp.bfloat16)
    offset, gate, weight, bias = draw(rng, (4, 256), np.float32)
    total, got = add_and_normalise(
        x, Branch(branch, offset, gate), weight, bias, eps=1e-5, implementation=implementation
    )
    want = x + gate * (branch.astype(np.float64) + offset)
    assert_close(np.asarray(total), want)
    want -= want.mean(axis=1, keepdims=True)
    assert_close(np.asarray(got), want / np.sqrt((want**2).mean(axis=1, keepdims=True) + 1e-5) * weight + bias)
