"""Chooses Whisper's next token on the device: the language, the controls after it, and then text and times.

All that the rules need to know of a stream travels in its rows, so they keep no state of their own.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.families.whisper.tokens import Controls
from omnijax.models.interfaces import Drawn
from omnijax.models.sampling import Sampling, draw, temper


class Row(NamedTuple):
    """Names the ids of a decoder's row. Only the first is embedded."""

    token: Any
    language: Any = 0  # its token; 0 to detect it
    timed: Any = 0  # whether times are drawn
    count: Any = 0  # of the text and time tokens so far
    time: Any = 0  # the last time token; 0 before the first
    is_open: Any = 0  # whether a time has begun a segment, and none has ended it


class Frame(NamedTuple):
    """Names the ids that a step gives the host. The last two are the bits of float32s."""

    token: Any
    log_probability: Any
    no_speech: Any  # a probability, which means something at the first step


def draw_token(logits: jax.Array, row: Row, sampling: Sampling, controls: Controls) -> Drawn:
    """Draws from logits [streams, vocabulary] the token that follows each stream's last row.

    The end token is a frame too, since its probability counts. A stream stops at the step after it.
    """
    c, index = controls, jnp.arange(logits.shape[1])
    scores = _allowed(logits, Row(*(field[:, None] for field in row)), c)
    token = draw(temper(scores, sampling.temperature), sampling.temperature, sampling.noise(len(index)))
    log_probability = jnp.take_along_axis(jax.nn.log_softmax(scores), token[:, None], axis=1)[:, 0]
    no_speech = jnp.exp(logits[:, c.no_speech] - jax.nn.logsumexp(logits, axis=1))

    # Before the text come: start, [language, task,] [untimed].
    step = sampling.frame_index - 2 * bool(c.languages)
    is_control = step < 1 - row.timed
    token = jnp.where(is_control, jnp.where(step == 0, c.untimed, c.transcribe), token)
    if c.languages:
        languages = np.array([language for _, language in c.languages])
        detected = jnp.asarray(languages)[logits[:, languages].argmax(axis=1)]
        token = jnp.where(sampling.frame_index == 0, jnp.where(row.language > 0, row.language, detected), token)

    is_time = (token >= c.first_time) & (row.timed > 0)
    following = row._replace(
        token=token,
        count=row.count + ~is_control,
        time=jnp.where(is_time, token, row.time),
        is_open=row.is_open ^ is_time,
    )
    bits = (jax.lax.bitcast_convert_type(x, jnp.int32) for x in (log_probability * ~is_control, no_speech))
    return Drawn(jnp.stack(following, axis=1), jnp.stack([token, *bits], axis=1), row.token == c.end)


def _allowed(logits: jax.Array, row: Row, c: Controls) -> jax.Array:
    """Sets to -inf the scores of the tokens that may not follow. The fields of `row` are [streams, 1]."""
    index = np.arange(logits.shape[1])
    is_time, is_first, timed = index >= c.first_time, row.count == 0, row.timed > 0
    banned = np.isin(index, c.suppressed) | (is_first & np.isin(index, c.suppressed_first))

    # A segment is a time, text and a later time. The next begins no earlier than that, unless the window ends.
    after_time, is_open = row.token >= c.first_time, row.is_open > 0
    no_times = after_time & is_open
    no_text = (after_time & ~is_open & (index < c.end)) | is_first
    too_early, too_late = index < row.time + is_open, is_first & (index > c.first_time + c.latest_first_time)
    banned |= timed & jnp.where(is_time, no_times | too_early | too_late, no_text | (index == c.untimed))
    scores = jnp.where(banned, -jnp.inf, logits)

    # A time is drawn wherever all times together are likelier than any one other token.
    times, others = scores[:, c.first_time :], scores[:, : c.first_time]
    wants_time = timed & (jax.nn.logsumexp(times, axis=1, keepdims=True) > others.max(axis=1, keepdims=True))
    return jnp.where(wants_time & ~is_time, -jnp.inf, scores)
