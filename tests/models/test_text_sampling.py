import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from omnijax.models.sampling import Sampling, truncate
from omnijax.models.text_sampling import TokenHistory, draw_token, widest_kept
from omnijax.pallas_kernels import Segments

_widest, _truncate, _read = jax.jit(widest_kept), jax.jit(truncate), jax.jit(TokenHistory.read)


@given(st.integers(0, 2**31), st.sampled_from([0.3, 2.0, 6.0]))
def test_it_keeps_what_sorting_keeps(seed, spread):
    rng = np.random.default_rng(seed)
    logits = (rng.standard_normal((8, 700)) * spread).astype(np.float32)
    top_k = rng.choice([0, 1, 2, 40, 699, 5000], 8).astype(np.int32)
    top_p = rng.choice([0, 0.1, 0.8, 0.95, 1], 8).astype(np.float32)
    gaps = logits.max(axis=1, keepdims=True) - logits
    kept = gaps <= np.asarray(_widest(gaps, top_k, top_p))[:, None]
    sorted_kept = np.isfinite(_truncate(-gaps, top_k, top_p))
    edge = np.max(gaps, axis=1, where=sorted_kept, initial=0, keepdims=True)
    is_a_tie = (gaps > edge) & (gaps < edge + 8e-6)  # at the precision of the search
    np.testing.assert_array_equal(kept & ~is_a_tie, sorted_kept)


def read(history, ids, position, frame_index):
    """Gives slot 1 these ids, beside a segment of padding."""
    segments = Segments(*jnp.array([[1, 0], [position, 0], [len(ids), 0]]))
    return _read(history, jnp.array([*ids, 7, 7, 7, 7][:4]), segments, jnp.array([frame_index, -1]))


def test_a_step_forgets_what_came_at_and_after_its_position():
    history, _ = read(TokenHistory.empty(2, 8), [1, 2, 3], 0, 0)
    history, _ = read(history, [4], 3, 1)
    history, own = read(history, [4], 4, 2)
    assert own.counts[0].tolist() == [0, 0, 0, 0, 2, 0, 0, 0]
    assert np.flatnonzero(own.first_row[0] < 100).tolist() == [1, 2, 3, 4]
    history, own = read(history, [5], 2, 0)
    assert np.flatnonzero(own.first_row[0] < 100).tolist() == [1, 2, 5]
    assert not history.counts.any()
    assert (history.first_row[0] > 100).all()


def test_each_penalty_counts_its_own_tokens():
    logits = jnp.tile(jnp.array([3.0, 2.8, 2.5, 2.0]), (4, 1))
    # Token 0 was drawn twice, token 1 once, and token 2 is only in the prompt.
    history = TokenHistory(jnp.tile(jnp.array([5, 6, 0, 2**31 - 1]), (4, 1)), jnp.tile(jnp.array([2, 1, 0, 0]), (4, 1)))
    zeros, words = jnp.zeros(4), jnp.zeros(4, jnp.uint32)
    sampling = Sampling(zeros, words, zeros + 1, jnp.array([1, 2, 1, 1.0]), zeros, words, words, words)
    drawn = jax.jit(draw_token)(logits, history, sampling, jnp.array([0, 0, 0.25, 0]), jnp.array([0, 0, 0, 0.6]))
    assert drawn.tolist() == [0, 3, 1, 2]
