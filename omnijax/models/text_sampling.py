"""Draws text tokens from a vocabulary that is too large to sort, and remembers what the penalties need."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.models.sampling import Sampling, draw, penalise, temper
from omnijax.pallas_kernels import Segments
from omnijax.pallas_kernels.packing import locate_rows

BYTES_PER_SCORE = 18
"""Drawing a token takes this much temporary memory for each score."""

_UNSEEN = 2**31 - 1
# Eight passes that each try seven limits find one to 4e-6, about the rounding of a score. Beyond the widest gap,
# a token is too unlikely ever to be drawn.
_WIDEST_GAP, _WAYS = 64, 8
_STEPS = (_WIDEST_GAP / _WAYS ** np.arange(1, 9)).astype(np.float32)


class TokenHistory(NamedTuple):
    """Holds what each stream has read, as [streams, vocabulary]. A step forgets all from its own position on."""

    first_row: jax.Array  # at which a token came, in the prompt or after it
    counts: jax.Array  # of the tokens that were drawn

    @classmethod
    def empty(cls, slots: int, size: int) -> "TokenHistory":
        """Returns the history of slots that have read nothing."""
        return cls(jnp.full((slots, size), _UNSEEN, jnp.int32), jnp.zeros((slots, size), jnp.uint16))

    def read(self, ids: jax.Array, segments: Segments, frame_index: jax.Array) -> tuple["TokenHistory", "TokenHistory"]:
        """Takes in the packed rows' ids. Returns the history of every slot, and that of each segment."""
        rows, first_row = locate_rows(segments, len(ids)), self.first_row[segments.slot]
        first_row = jnp.where(first_row < segments.position[:, None], first_row, _UNSEEN)
        first_row = first_row.at[rows.segment, ids].min(jnp.where(rows.valid, rows.position, _UNSEEN), mode="drop")
        is_last = jnp.arange(first_row.shape[1]) == ids[segments.end - 1, None]
        own = TokenHistory(first_row, jnp.where(frame_index[:, None] > 0, self.counts[segments.slot] + is_last, 0))
        slot = jnp.where(segments.length > 0, segments.slot, len(self.counts))
        return jax.tree.map(lambda old, new: old.at[slot].set(new, mode="drop"), self, own), own


def draw_token(
    logits: jax.Array, history: TokenHistory, sampling: Sampling, frequency: jax.Array, presence: jax.Array
) -> jax.Array:
    """Draws each stream's token after the three penalties, the temperature, top-k and top-p, in that order."""
    logits = penalise(logits, history.first_row < _UNSEEN, sampling.repetition_penalty)
    logits -= frequency[:, None] * history.counts + presence[:, None] * (history.counts > 0)
    return draw(likeliest(logits, sampling), sampling.temperature, sampling.noise(logits.shape[1]))


def likeliest(logits: jax.Array, sampling: Sampling) -> jax.Array:
    """Applies the temperature, and sets to -inf what top-k and then top-p drop."""
    gaps = -temper(logits, sampling.temperature)
    return jnp.where(gaps <= widest_kept(gaps, sampling.top_k, sampling.top_p)[:, None], -gaps, -jnp.inf)


def penalise_counts(scores: jax.Array, recent: jax.Array, penalty: jax.Array) -> jax.Array:
    """Applies each stream's penalty once for each time that an id is among `recent` [streams, any]. -1 is none."""
    factor = penalty[:, None] ** (recent[:, :, None] == jnp.arange(scores.shape[1])).sum(axis=1)
    return jnp.where(scores < 0, scores * factor, scores / factor)


def widest_kept(gaps: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
    """Returns how far below the best score, given each score's gap to it, top-k and then top-p reach. Ties stay."""
    by_count = least_reaching(gaps, jnp.ones_like(gaps), jnp.where(top_k > 0, top_k - 0.5, jnp.inf))
    mass = jnp.where(gaps <= by_count[:, None], jnp.exp(-gaps), 0)
    return jnp.minimum(by_count, least_reaching(gaps, mass, jnp.where(top_p < 1, top_p * mass.sum(axis=1), jnp.inf)))


def least_reaching(gaps: jax.Array, weights: jax.Array, wanted: jax.Array) -> jax.Array:
    """Returns the least gap within which the weights add up to more than `wanted`, in a fixed number of passes."""

    def add(first: Sequence[jax.Array], second: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        return tuple(map(jnp.add, first, second))

    def narrow(index: jax.Array, low: jax.Array) -> jax.Array:
        step = jnp.asarray(_STEPS)[index]
        within = tuple(jnp.where(gaps <= (low + way * step)[:, None], weights, 0) for way in range(1, _WAYS))
        sums = jax.lax.reduce(within, (np.float32(0),) * len(within), add, (1,))  # as one, so the scores are read once
        return low + step * sum(each <= wanted for each in sums)

    return jax.lax.fori_loop(0, len(_STEPS), narrow, jnp.zeros(len(gaps))) + _STEPS[-1]
