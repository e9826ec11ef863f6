"""Defines the thinker, which writes the text, and keeps for the talker what it has made of every row."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from omnijax.backend.program import State
from omnijax.engine.pipeline import GeneratorStage, Rows
from omnijax.engine.plan import GeneratorPlan
from omnijax.engine.request import HAS_VECTOR
from omnijax.models.interfaces import Drawn
from omnijax.models.layers import Init, Linear, project
from omnijax.models.sampling import Sampling
from omnijax.models.text_sampling import BYTES_PER_SCORE, TokenHistory, draw_token
from omnijax.models.transformer import PagedTransformer, TransformerConfig
from omnijax.pallas_kernels import PAGE_ROWS, rope_angles
from omnijax.pallas_kernels.packing import locate_rows

CONTEXT_ROWS = 32768


@dataclasses.dataclass(frozen=True, kw_only=True)
class StackConfig:
    """Describes a language model whose positions have three axes: time, height and width."""

    transformer: TransformerConfig
    sections: tuple[int, ...]  # how many of a head's pairs each axis turns
    vocab_size: int
    max_rows: int


class Stack(PagedTransformer):
    """Runs rows at positions of their own, which after an image are no longer their places in the cache."""

    def __init__(self, config: StackConfig, init: Init) -> None:
        super().__init__(config.transformer, init)
        self.sections = config.sections

    def read(self, x: jax.Array, positions: jax.Array, cache: jax.Array, rows: Rows) -> tuple[jax.Array, jax.Array]:
        """Runs x [rows, width] at positions [rows, 3], and returns the output with the new cache."""
        axes = np.repeat(np.arange(3), self.sections)
        pick = functools.partial(jnp.sum, axis=1, where=axes == np.arange(3)[:, None])
        cos, sin = map(pick, rope_angles(positions, self.config.head_dim, self.config.rope_base))
        return self(x, cache, rows.segments, rows.page_table, angles=(cos, sin))


class Thinker(nnx.Module):
    """Holds the language model's weights."""

    def __init__(self, config: StackConfig, init: Init) -> None:
        self.config, width = config, config.transformer.width
        self.text_table, self.text_head = (init.matrix(config.vocab_size, width) for _ in range(2))
        self.backbone = Stack(config, init)


class ThinkerState(NamedTuple):
    """Holds what the thinker keeps of its streams."""

    cache: jax.Array
    history: TokenHistory
    notes: jax.Array | None  # [pages, page rows, the talker's width]: each row as the talker takes it, less the bias


class ThinkerStage(GeneratorStage):
    """Draws text tokens. A row is an id, three positions, the largest position so far, and 0 or `HAS_VECTOR`.

    Its extras are the frequency and presence penalties, and the least number of tokens.
    """

    row_width, frame_width, num_extras, rewinds, context_limit = 6, 1, 3, True, CONTEXT_ROWS

    def __init__(self, thinker: Thinker, end_token: int, to_talker: Linear | None) -> None:
        self.thinker, self.end_token, self.to_talker = thinker, end_token, to_talker
        self.max_rows, self.vector_width = thinker.config.max_rows, thinker.config.transformer.width
        self.segment_bytes = BYTES_PER_SCORE * thinker.config.vocab_size

    def init_state(self, plan: GeneratorPlan) -> State:
        thinker, to_talker = self.thinker, self.to_talker
        notes = None if to_talker is None else jnp.zeros((plan.pages, PAGE_ROWS, to_talker.weight.shape[0]))
        history = TokenHistory.empty(plan.slots, thinker.config.vocab_size)
        return ThinkerState(thinker.backbone.empty_cache(plan.pages), history, notes)

    def step(self, state: State, rows: Rows, sampling: Sampling) -> tuple[State, Drawn]:
        assert rows.vectors is not None
        assert rows.extras is not None
        (cache, histories, notes), thinker, last = state, self.thinker, rows.segments.end - 1
        ids, is_medium = rows.ids[:, 0], rows.ids[:, -1:] == HAS_VECTOR
        text = jnp.where(is_medium, 0, thinker.text_table[...][ids].astype(jnp.float32))
        with jax.named_scope("backbone"):
            hidden, cache = thinker.backbone.read(
                jnp.where(is_medium, rows.vectors, text), rows.ids[:, 1:4], cache, rows
            )
        if self.to_talker is not None:
            where = locate_rows(rows.segments, len(ids))
            page = jnp.where(where.valid, rows.page_table[where.segment, where.position // PAGE_ROWS], len(notes))
            noted = project(hidden + text, self.to_talker.weight[...], jnp.float32)
            notes = notes.at[page, where.position % PAGE_ROWS].set(noted, mode="drop")

        with jax.named_scope("draw"):
            histories, history = histories.read(ids, rows.segments, sampling.frame_index)
            logits = project(hidden[last], thinker.text_head[...], jnp.float32)
            frequency, presence, least = rows.extras.T
            is_early = (jnp.arange(logits.shape[1]) == self.end_token) & (sampling.frame_index < least)[:, None]
            token = draw_token(jnp.where(is_early, -jnp.inf, logits), history, sampling, frequency, presence)
        row = jnp.column_stack([token, *[rows.ids[last, 4] + 1] * 4, jnp.zeros_like(token)])
        return ThinkerState(cache, histories, notes), Drawn(row, token[:, None], token == self.end_token)
