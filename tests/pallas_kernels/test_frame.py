import jax
import jax.numpy as jnp
import numpy as np
import pytest

from omnijax.pallas_kernels import frame_attention, frame_cache, rope_angles, rotate
from tests.pallas_kernels.oracle import assert_close, dense_attention, draw

BASE = 1e6
step = jax.jit(frame_attention, static_argnames=("rope_base", "implementation"))


@pytest.fixture
def implementation(implementation):
    if implementation == "portable":
        pytest.skip("this kernel has no portable form")
    return implementation


def rotated(x):
    """Applies RoPE to x [positions, heads, head_dim], as multiplication by a complex number."""
    low, high = np.split(np.asarray(x, np.float64), 2, axis=-1)
    angles = np.arange(len(x))[:, None, None] * BASE ** (-np.arange(low.shape[-1]) / low.shape[-1])
    turned = (low + 1j * high) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=-1)


def run_frame(qkv, cache, implementation):
    outputs = []
    for position in range(qkv.shape[1]):
        where = jnp.int32(1), jnp.int32(position)
        out, cache = step(*qkv[:, position], cache, *where, rope_base=BASE, implementation=implementation)
        outputs.append(out)
    return np.stack(outputs), cache


@pytest.mark.parametrize(
    ("streams", "heads", "head_dim", "dtype"),
    [(1, 32, 80, jnp.bfloat16), (3, 32, 80, jnp.bfloat16), (5, 4, 64, jnp.bfloat16), (2, 32, 80, jnp.float32)],
)
def test_equals_recomputing_the_whole_prefix(implementation, streams, heads, head_dim, dtype):
    qkv = draw(np.random.default_rng(0), (3, 12, streams, heads, head_dim), dtype)
    out, cache = run_frame(qkv, frame_cache(2, 12, streams, heads, head_dim, dtype), implementation)
    for stream in range(streams):
        query, key, value = qkv[:, :, stream]
        assert_close(out[:, stream], dense_attention(rotated(query), rotated(key), value))
    assert not np.asarray(cache[0]).any()


def test_a_new_frame_remembers_nothing(implementation):
    earlier, qkv = draw(np.random.default_rng(1), (2, 3, 4, 2, 32, 80))
    empty = frame_cache(2, 4, 2, 32, 80, jnp.bfloat16)
    expected, _ = run_frame(qkv, empty, implementation)
    _, used = run_frame(earlier, empty, implementation)
    for cache in (used, jnp.full_like(empty, jnp.nan)):
        assert np.array_equal(run_frame(qkv, cache, implementation)[0], expected)


def test_rounded_angles_are_those_of_the_other_attentions(implementation):
    x, cache = draw(np.random.default_rng(0), (1, 14, 64), jnp.float32), frame_cache(1, 10, 1, 14, 64, jnp.float32)
    where = jnp.int32(0), jnp.int32(9)
    _, cache = frame_attention(x, x, x, cache, *where, rope_base=1e6, rounded_rope=True, implementation=implementation)
    wanted = rotate(x, *rope_angles(where[1], 64, 1e6, rounded=True))
    np.testing.assert_allclose(cache[0, 9, 0, :14], wanted[0], atol=1e-6)
