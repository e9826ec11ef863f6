"""The kernel finds its token without sorting, and must find the one that the sorted chain does."""

import functools
import itertools

import jax
import numpy as np
import pytest

from omnijax.models.sampling import Sampling, draw_code, draw_filtered

SETTINGS = list(itertools.product([0, 0.7, 1.7], [0, 1, 25, 5000], [1e-6, 0.8, 1]))


@pytest.mark.parametrize(
    ("levels", "size"), [(None, 1024), (3, 1024), (None, 1027)], ids=["distinct", "tied", "padded"]
)
def test_the_same_token_as_the_reference(backend, implementation, levels, size):
    if implementation == "reference" or backend == "portable interpreter":
        pytest.skip("nothing new to compare")
    rng = np.random.default_rng(0)
    temperature, top_k, top_p = np.array(SETTINGS[::2] if backend == "interpreter" else SETTINGS * 30, np.float32).T
    streams = len(top_k)
    logits = 2 * rng.standard_normal((streams, size), np.float32)
    logits = logits if levels is None else np.clip(logits.round(), -levels, levels)
    seeds, ones = np.arange(streams, dtype=np.uint32), np.ones(streams, np.float32)
    sampling = Sampling(temperature, top_k.astype(np.int32), top_p, 2 * ones, ones, seeds, seeds, seeds.view(np.int32))
    arguments = logits, rng.random(logits.shape) < 0.2, sampling, sampling.noise(size)
    got, want = (
        jax.jit(functools.partial(draw_code, implementation=i))(*arguments) for i in (implementation, "reference")
    )
    assert np.array_equal(got, want)


def test_logits_that_are_not_numbers_still_give_a_code(implementation):
    logits = np.zeros((3, 128), np.float32)
    logits[0], logits[1, 5], logits[2, 7] = np.nan, np.inf, np.nan
    ones, zeros = np.ones(3, np.float32), np.zeros(3, np.uint32)
    sampling = Sampling(ones, np.full(3, 25, np.int32), 0.8 * ones, ones, ones, zeros, zeros, zeros.view(np.int32))
    codes = np.asarray(draw_code(logits, logits > 9, sampling, sampling.noise(128), implementation))
    assert ((codes >= 0) & (codes < 128)).all()


@pytest.mark.parametrize(("levels", "size"), [(None, 4097), (3, 512)], ids=["padded", "tied"])
def test_the_same_token_where_the_filter_comes_first(backend, implementation, levels, size):
    if implementation == "reference" or backend == "portable interpreter":
        pytest.skip("nothing new to compare")
    rng = np.random.default_rng(0)
    temperature, top_k, top_p = np.array(SETTINGS if backend == "interpreter" else SETTINGS * 30, np.float32).T
    logits = 2 * rng.standard_normal((len(top_k), size), np.float32)
    logits = logits if levels is None else np.clip(logits.round(), -levels, levels)
    logits[0] = np.nan
    arguments = logits, temperature, top_k.astype(np.int32), top_p, rng.gumbel(size=logits.shape).astype(np.float32)
    got, want = (
        jax.jit(functools.partial(draw_filtered, implementation=i))(*arguments) for i in (implementation, "reference")
    )
    assert np.array_equal(got[1:], want[1:]) and 0 <= got[0] < size
