"""`smooth_snake` against float64."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from omnijax.pallas_kernels import Snake, smooth_snake, use_interpreter
from tests.pallas_kernels.test_programs import needs_kernels

_LOW_PASS = np.sinc((np.arange(12) - 5.5) / 2) * np.kaiser(12, 4.6638)


def exact(x, frequency, gain):
    """Treats one channel of one signal as BigVGAN's paper does: fill in zeros, filter, activate, filter, thin out."""
    taps, spread = _LOW_PASS / _LOW_PASS.sum(), np.zeros(2 * len(x) + 19)
    spread[::2] = np.pad(x, 5, "edge")
    fast = 2 * np.convolve(spread, taps)[15:-15]
    return np.convolve(np.pad(fast + gain * np.sin(frequency * fast) ** 2, (5, 6), "edge"), taps, "valid")[::2]


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-5), ("bfloat16", 0.03)])
def test_against_float64(backend, implementation, dtype, bound):
    """The lengths end at, before and after the edge of a thread's run. In bfloat16, values of 4 round by 0.016."""
    rng, lengths = np.random.default_rng(0), np.array([0, 1, 15, 16, 17, 19, 32], np.int32)
    x, snake = jnp.asarray(rng.standard_normal((7, 32, 22)), dtype), Snake(*rng.uniform(0.2, 2, (2, 22)).astype("f4"))
    # The interpreter stores a block's results by writing the whole array, which it would call a race.
    with use_interpreter() if backend.endswith("interpreter") else contextlib.nullcontext():
        got = smooth_snake(x, lengths, snake, dtype, implementation=implementation)
    want, x = np.zeros(x.shape), np.asarray(x, np.float64)
    for signal, channel in np.ndindex(7, 22):
        if length := lengths[signal]:
            want[signal, :length, channel] = exact(x[signal, :length, channel], *(each[channel] for each in snake))
    assert got.dtype == dtype
    np.testing.assert_allclose(np.asarray(got, np.float64), want, atol=bound)


@needs_kernels
@pytest.mark.parametrize("implementation", ["mosaic", "portable"])
def test_it_lowers_for_cuda(implementation):
    def run(x, lengths, snake):
        return smooth_snake(x, lengths, snake, x.dtype, implementation=implementation)

    arguments = jnp.zeros((1, 576, 768), jnp.bfloat16), np.zeros(1, np.int32), Snake(*np.ones((2, 768), np.float32))
    assert "mosaic_gpu" in jax.jit(run).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
