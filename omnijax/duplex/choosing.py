"""Draws a unit's tokens and codes on the device. Every setting is data, so none causes a compilation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from omnijax.duplex.call import ANY_WORD, FREE
from omnijax.duplex.model import FORBIDDEN, Controls
from omnijax.models.sampling import Sampling, draw, draw_code
from omnijax.models.text_sampling import likeliest, penalise_counts
from omnijax.pallas_kernels.dispatch import current_implementation

_BANNED = -1e30
_CODES_STREAM = 0x9E3779B9  # Changes the seed, so that the codes' noise is not the text's.


class Choices(NamedTuple):
    """Says how each segment chooses its token, besides its `Sampling`. Every field is [segments]."""

    draw: jax.Array  # counted from the unit's first; negative where none is wanted
    forced: jax.Array  # a token, `FREE` or `ANY_WORD`
    in_turn: jax.Array  # as the unit began
    is_first_unit: jax.Array
    first_output: jax.Array
    character_cap: jax.Array
    length_penalty: jax.Array


class Chosen(NamedTuple):
    """Holds what the rules remember of each conversation."""

    token: jax.Array  # the last
    characters: jax.Array  # of the unit's text so far
    history: jax.Array  # [conversations, penalised tokens], oldest first, with -1 for none


def kept_scores(
    scores: jax.Array,
    history: jax.Array,
    vocabulary: jax.Array,
    turn_end: jax.Array | int,
    sampling: Sampling,
    length_penalty: jax.Array,
) -> jax.Array:
    """Returns the logits from which a token is drawn, after the penalties, the temperature, top-k and top-p."""
    rows, size = jnp.arange(len(scores))[:, None], scores.shape[1]
    seen = jnp.zeros(scores.shape, bool).at[rows, jnp.where(history < 0, size, history)].set(True, mode="drop")
    scores = jnp.where(seen, scores / sampling.repetition_penalty[:, None], scores)  # whatever its sign
    lowered = jnp.where(scores > 0, scores / length_penalty[:, None], scores * length_penalty[:, None])
    scores = jnp.where(jnp.arange(size) == turn_end, lowered, scores)
    return likeliest(jnp.where(vocabulary == FORBIDDEN, _BANNED, scores), sampling)


def ends_chunk(scores: jax.Array, chunk_end: jax.Array | int, temperature: jax.Array, noise: jax.Array) -> jax.Array:
    """Tells whether a draw from the raw scores gives `chunk_end`, given Gumbel noise [segments, 2]."""
    own, others = scores[:, chunk_end], jnp.where(jnp.arange(scores.shape[1]) == chunk_end, -jnp.inf, scores)
    by_chance = own + noise[:, 0] > jax.nn.logsumexp(others, axis=1) + noise[:, 1]
    return jnp.where(temperature > 0, by_chance, own > others.max(axis=1))


def choose_token(
    scores: jax.Array, last: Chosen, vocabulary: jax.Array, controls: Controls, sampling: Sampling, choices: Choices
) -> Chosen:
    """Applies the rules of a unit to each segment's scores. Where the unit has already ended, nothing changes."""

    def terminates(token: jax.Array) -> jax.Array:
        return jnp.isin(token, jnp.stack(controls.terminators))

    is_first, is_free = choices.draw == 0, choices.forced == FREE
    history = jnp.where((is_first & (choices.is_first_unit > 0))[:, None], -1, last.history)
    noise = sampling.noise(2 + scores.shape[1])
    logits = kept_scores(scores, history, vocabulary, controls.turn_end, sampling, choices.length_penalty)
    drawn = draw(logits, sampling.temperature, noise[:, 2:]).astype(jnp.int32)
    ends = is_free & ends_chunk(scores, controls.chunk_end, sampling.temperature, noise[:, :2])
    is_remembered = (choices.forced < 0) & ~ends
    history = jnp.where(is_remembered[:, None], jnp.column_stack([history[:, 1:], drawn]), history)

    in_turn = jnp.where(is_first, choices.in_turn > 0, last.token != controls.turn_end)
    token = jnp.where((drawn == controls.listen) & in_turn, controls.go_on, drawn)
    characters = jnp.where(is_first, 0, last.characters + vocabulary[drawn])
    ends |= (choices.character_cap > 0) & (characters >= choices.character_cap)
    word = jnp.where(terminates(drawn) | (drawn == controls.turn_end), 0, drawn)
    forced = jnp.where(choices.forced == ANY_WORD, word, choices.forced)
    new = Chosen(jnp.where(is_free, jnp.where(ends, controls.chunk_end, token), forced), characters, history)
    goes_on = is_first | ((choices.draw > 0) & ~terminates(last.token))
    return jax.tree.map(lambda x, old: jnp.where(goes_on, x.T, old.T).T, new, last)


def code_scores(scores: jax.Array, recent: jax.Array, penalty: jax.Array, may_end: jax.Array) -> jax.Array:
    """Returns the talker's scores after the penalty. Its last class ends the speech."""
    is_masked = (jnp.arange(scores.shape[1]) == scores.shape[1] - 1) & ~may_end[:, None]
    return jnp.where(is_masked, _BANNED, penalise_counts(scores, recent, penalty))


def choose_code(scores: jax.Array, recent: jax.Array, may_end: jax.Array, sampling: Sampling) -> jax.Array:
    """Draws each segment's code."""
    scores = code_scores(scores, recent, sampling.repetition_penalty, may_end)
    noise = sampling._replace(seed_high=sampling.seed_high ^ jnp.uint32(_CODES_STREAM)).noise(scores.shape[1])
    if current_implementation() == "reference":  # which would sort, and spend most of the step on that
        return draw(likeliest(scores, sampling), sampling.temperature, noise).astype(jnp.int32)
    return draw_code(scores, jnp.zeros(scores.shape, bool), sampling, noise).astype(jnp.int32)
