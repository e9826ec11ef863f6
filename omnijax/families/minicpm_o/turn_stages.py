"""Runs the thinker and the talker for a chat in turns, where the talker starts once the text is whole."""

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.backend.program import State
from omnijax.engine.pipeline import GeneratorStage, Rows
from omnijax.engine.plan import GeneratorPlan
from omnijax.engine.request import HAS_VECTOR
from omnijax.families.minicpm_o.talker import PENALISED_CODES, Talker, TalkerConfig
from omnijax.families.minicpm_o.thinker import Thinker
from omnijax.models.interfaces import Drawn
from omnijax.models.sampling import Sampling, draw, penalise, temper
from omnijax.models.text_sampling import BYTES_PER_SCORE, TokenHistory, draw_token, least_reaching, penalise_counts

_CONTEXT_ROWS = 16384  # twice the prompt that the authors allow by default
_LEAST_CODES, _LEAST_KEPT = 50, 3
_DROPPED = 1e4  # is taken from what the filters drop, so that something is left if the end is then masked
_STREAM = 0x9E3779B9  # Changes the seed, so that the codes' noise is not the text's.


class ThinkerStage(GeneratorStage):
    """Draws text tokens. A row is an id, and 0 or `HAS_VECTOR`.

    A frame is a token, and then the bits of the talker's input for the token before it. So a token that ends the reply
    is a frame too, and the stream stops once that has been fed. The extras are the frequency and presence penalties,
    the least number of tokens, and the two tokens that end a reply.
    """

    row_width, num_extras, rewinds, context_limit = 2, 5, True, _CONTEXT_ROWS

    def __init__(self, thinker: Thinker, talker: Talker | None) -> None:
        self.thinker, self.talker = thinker, talker
        self.max_rows, self.vector_width = thinker.config.max_rows, thinker.config.transformer.width
        self.frame_width = 1 + (talker.config.transformer.width if talker else 0)
        self.segment_bytes = BYTES_PER_SCORE * thinker.config.vocab_size

    def init_state(self, plan: GeneratorPlan) -> State:
        return self.thinker.backbone.empty_cache(plan.pages), TokenHistory.empty(
            plan.slots, self.thinker.config.vocab_size
        )

    def step(self, state: State, rows: Rows, sampling: Sampling) -> tuple[State, Drawn]:
        assert rows.vectors is not None
        assert rows.extras is not None
        (cache, histories), thinker, ids, last = state, self.thinker, rows.ids[:, 0], rows.segments.end - 1
        with jax.named_scope("backbone"):
            x = jnp.where(rows.ids[:, -1:] == HAS_VECTOR, rows.vectors, thinker.embed(ids))
            hidden, cache = thinker.backbone(x, cache, rows.segments, rows.page_table)

        with jax.named_scope("draw"):
            histories, history = histories.read(ids, rows.segments, sampling.frame_index)
            (frequency, presence, least), ends = rows.extras.T[:3], rows.extras[:, 3:].astype(jnp.int32)
            # The repetition penalty spares the prompt's tokens.
            scores = penalise(thinker.scores(hidden[last]), history.counts > 0, sampling.repetition_penalty)
            is_end = (jnp.arange(scores.shape[1]) == ends[:, :1]) | (jnp.arange(scores.shape[1]) == ends[:, 1:])
            scores = jnp.where(is_end & (sampling.frame_index < least)[:, None], -jnp.inf, scores)
            plain = sampling._replace(repetition_penalty=jnp.ones_like(sampling.repetition_penalty))
            token = draw_token(scores, history, plain, frequency, presence)
        frame = token[:, None]
        if self.talker is not None:
            condition = self.talker.condition(ids[last], hidden[last])
            frame = jnp.hstack([frame, jax.lax.bitcast_convert_type(condition, jnp.int32)])
        has_ended = (ids[last, None] == ends).any(axis=1) & (sampling.frame_index > 0)
        return (cache, histories), Drawn(jnp.column_stack([token, jnp.zeros_like(token)]), frame, has_ended)


class TalkerStage(GeneratorStage):
    """Draws codes. A row is a row of the table of text, the last codes with the newest first, and 0 or `HAS_VECTOR`.

    All but the last are one more than the id, and 0 for none.
    """

    row_width, frame_width = 2 + PENALISED_CODES, 1

    def __init__(self, talker: Talker) -> None:
        self.talker, self.max_rows, self.vector_width = talker, talker.config.max_rows, talker.config.transformer.width

    def init_state(self, plan: GeneratorPlan) -> State:
        return self.talker.backbone.empty_cache(plan.pages)

    def step(self, state: State, rows: Rows, sampling: Sampling) -> tuple[State, Drawn]:
        assert rows.vectors is not None
        talker, (text, code), last = self.talker, rows.ids.T[:2], rows.segments.end - 1
        with jax.named_scope("backbone"):
            x = jnp.where(text[:, None] > 0, talker.text(text - 1), talker.embed(code - 1))
            x = jnp.where(rows.ids[:, -1:] == HAS_VECTOR, rows.vectors, x)
            hidden, state = talker.backbone(x, state, rows.segments, rows.page_table)

        with jax.named_scope("draw"):
            recent = rows.ids[last, 1:-1]
            scores = code_scores(talker.scores(hidden[last]), recent - 1, sampling)
            noise = sampling._replace(seed_high=sampling.seed_high ^ jnp.uint32(_STREAM)).noise(scores.shape[1])
            code = draw(scores, sampling.temperature, noise)
        row = jnp.column_stack([jnp.zeros_like(code), code + 1, recent[:, :-1], jnp.zeros_like(code)])
        return state, Drawn(row, code[:, None], code == talker.config.end_code)


def code_scores(scores: jax.Array, recent: jax.Array, sampling: Sampling) -> jax.Array:
    """Returns what a code is drawn from. Top-p comes before top-k, and the first code is spared both."""
    scores = temper(penalise_counts(scores, recent, sampling.repetition_penalty), sampling.temperature)
    mass, ones, top_p, top_k = jax.nn.softmax(scores), jnp.ones_like(scores), sampling.top_p, sampling.top_k
    # One search finds how far below the best score each of the three rules reaches.
    wanted = (
        jnp.where(top_p < 1, top_p, jnp.inf),
        jnp.where(top_k > 0, top_k - 0.5, jnp.inf),
        ones[:, 0] * _LEAST_KEPT - 0.5,
    )
    reaches = least_reaching(jnp.tile(-scores, (3, 1)), jnp.concatenate([mass, ones, ones]), jnp.concatenate(wanted))
    by_mass, by_count, at_least = reaches.reshape(3, -1, 1)
    is_kept = (-scores <= jnp.minimum(jnp.maximum(by_mass, at_least), by_count)) | (sampling.frame_index == 0)[:, None]
    is_early_end = (jnp.arange(size := scores.shape[1]) == size - 1) & (sampling.frame_index < _LEAST_CODES)[:, None]
    return jnp.where(is_early_end, -jnp.inf, jnp.where(is_kept, scores, scores - _DROPPED))


def talker_rows(config: TalkerConfig, num_spoken: int) -> np.ndarray:
    """Returns the talker's prompt: a row for each spoken token's vector, the text's end, and the speech's start."""
    rows = np.zeros((num_spoken + 2, TalkerStage.row_width), np.int32)
    rows[:-2, -1], rows[-2:, 0] = HAS_VECTOR, (config.text_end_row + 1, config.start_row + 1)
    return rows
