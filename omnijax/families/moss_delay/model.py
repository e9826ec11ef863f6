"""Implements the Delay talkers (MOSS-TTS, TTSD, SoundEffect, VoiceGenerator), which draw a whole row in one pass.

Codebook k runs k rows late, so a frame lies along a diagonal of Q rows. A block of speech opens with `audio_start`,
goes on with `speaking` rows, lets its codebooks run out over Q `closing` rows, and ends with `audio_end`.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from omnijax.models.forcing import AS_SERVED, Forced, LookUp, Operations, look_up
from omnijax.models.interfaces import Drawn, TalkerModel
from omnijax.models.layers import Init
from omnijax.models.sampling import Sampling, best_of, draw, draw_code, temper
from omnijax.models.transformer import PagedTransformer, TransformerConfig
from omnijax.pallas_kernels import Segments
from omnijax.pallas_kernels.packing import locate_rows

_TEXT_TOP_K = 50


@dataclasses.dataclass(frozen=True, kw_only=True)
class DelayTokens:
    """Holds the ids that frame a prompt and a block of speech."""

    text_pad: int
    turn_start: int
    turn_end: int
    audio_start: int
    audio_end: int
    user_slot: int
    speaking: int
    closing: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class DelayConfig:
    """Holds every size of a Delay talker. The pad is the code after a codebook's last, and has a learnt embedding."""

    backbone: TransformerConfig
    tokens: DelayTokens
    vocab_size: int
    num_codebooks: int
    codebook_size: int
    max_rows: int


class DelayHistory(NamedTuple):
    """Holds what each stream has read, the prompt included."""

    recent: jax.Array  # [slots, Q, 1 + Q]: the last Q rows, oldest first
    seen: jax.Array  # [slots, 2, codebook size]: the codes of codebook 0, and those of all the others pooled


class DelayTalker(TalkerModel):
    """Draws a text id and every codebook's code from one hidden state.

    Where a stream is within its block can be read off its last Q rows, so it keeps no counters.
    """

    steady = False

    def __init__(self, config: DelayConfig, init: Init) -> None:
        self.config = config
        self.num_codebooks, self.codebook_size = config.num_codebooks, config.codebook_size
        self.max_rows = config.max_rows
        width = config.backbone.width
        self.text_table = init.matrix(config.vocab_size, width)
        self.audio_tables = init.matrix(config.num_codebooks, config.codebook_size + 1, width)
        self.backbone = PagedTransformer(config.backbone, init)
        self.text_head = init.matrix(config.vocab_size, width)
        self.audio_heads = init.matrix(config.num_codebooks, config.codebook_size, width)  # The pad is never drawn.

    def embed(self, rows: jax.Array, look_up: LookUp = look_up) -> jax.Array:
        audio = look_up(self.audio_tables[...], rows[:, 1:])
        return self.text_table[...][rows[:, 0]] + audio.sum(axis=1, dtype=jnp.float32)

    def empty_history(self, slots: int) -> DelayHistory:
        count = self.num_codebooks
        return DelayHistory(
            jnp.zeros((slots, count, 1 + count), jnp.int32), jnp.zeros((slots, 2, self.codebook_size), bool)
        )

    def read_rows(self, history: DelayHistory, rows: jax.Array, segments: Segments) -> DelayHistory:
        count, nowhere = self.num_codebooks, len(history.seen)
        slot = jnp.where(segments.length > 0, segments.slot, nowhere)
        place = segments.length[:, None] + jnp.arange(count)  # among the old rows, followed by the segment's
        kept = history.recent[segments.slot[:, None], jnp.minimum(place, count - 1)]
        kept = jnp.where(segments.position[:, None, None] > 0, kept, self.codebook_size)
        new = rows[jnp.maximum(segments.end[:, None] - count + jnp.arange(count), 0)]
        recent = history.recent.at[slot].set(jnp.where(place[..., None] < count, kept, new), mode="drop")

        where = locate_rows(segments, len(rows))
        seen = history.seen.at[jnp.where(segments.position == 0, slot, nowhere)].set(False, mode="drop")
        owner, pool = jnp.where(where.valid, where.slot, nowhere)[:, None], jnp.minimum(jnp.arange(count), 1)
        return DelayHistory(recent, seen.at[owner, pool, rows[:, 1:]].set(True, mode="drop"))

    def logits(self, hidden: jax.Array, operations: Operations = AS_SERVED) -> tuple[jax.Array, jax.Array]:
        """Returns the logits of the text id, [streams, vocabulary], and of the codes, [streams, Q, codebook size]."""
        heads = self.audio_heads[...]
        audio = operations.score(hidden, heads.reshape(-1, heads.shape[-1]))
        return operations.score(hidden, self.text_head[...]), audio.reshape(len(hidden), *heads.shape[:2])

    def force(self, hidden: jax.Array, rows: jax.Array, operations: Operations = AS_SERVED) -> Forced:
        text_logits, logits = self.logits(hidden, operations)
        return Forced(logits, text_logits, rows[:, 0])

    @jax.named_scope("heads")
    def draw_frame(self, hidden: jax.Array, history: DelayHistory, sampling: Sampling) -> tuple[Drawn, DelayHistory]:
        tokens, count, size = self.config.tokens, self.num_codebooks, self.codebook_size
        text_logits, audio_logits = self.logits(hidden)
        audio_logits = jax.vmap(self.adjusted, in_axes=(1, 0), out_axes=1)(audio_logits, jnp.arange(count))
        text_noise, noise = jnp.split(sampling.noise(_TEXT_TOP_K + count * size), [_TEXT_TOP_K], axis=1)

        def trailing_rows(*ids: int) -> jax.Array:
            """Counts how many of the last rows in succession have one of these ids."""
            matches = jnp.isin(history.recent[:, ::-1, 0], jnp.array(ids))
            return jnp.min(jnp.where(matches, count, jnp.arange(count)), axis=1, keepdims=True)

        opened = trailing_rows(tokens.audio_start, tokens.speaking, tokens.closing)
        closed = trailing_rows(tokens.closing)
        seen = history.seen[:, jnp.minimum(jnp.arange(count), 1)]
        for_each_codebook = jax.tree.map(lambda x: jnp.repeat(x, count), sampling)
        codes = draw_code(
            audio_logits.reshape(-1, size), seen.reshape(-1, size), for_each_codebook, noise.reshape(-1, size)
        )
        sounding = (closed <= jnp.arange(count)) & (jnp.arange(count) < opened)
        codes = jnp.where(sounding, codes.reshape(-1, count), size)

        text = self._draw_text(text_logits, opened > 0, sampling, text_noise)
        text = jnp.where(closed[:, 0] == count, tokens.audio_end, jnp.where(closed[:, 0] > 0, tokens.closing, text))
        last_rows = jnp.concatenate([history.recent[:, 1:, 1:], codes[:, None]], axis=1)
        frame = jnp.diagonal(last_rows, axis1=1, axis2=2)
        return Drawn(jnp.column_stack([text, codes]), frame, text == tokens.turn_end), history

    def _draw_text(self, logits: jax.Array, in_block: jax.Array, sampling: Sampling, noise: jax.Array) -> jax.Array:
        """Draws each stream's text id from those allowed inside a block of speech, or outside one."""
        tokens, ids, step = self.config.tokens, jnp.arange(self.config.vocab_size), sampling.frame_index[:, None]
        inside = (ids == tokens.speaking) | ((ids == tokens.closing) & (step > 0))
        outside = ~jnp.isin(ids, jnp.array([tokens.text_pad, tokens.speaking, tokens.closing, tokens.audio_end]))
        outside &= (ids != tokens.turn_end) | (step > self.num_codebooks)
        best, best_ids = best_of(jnp.where(jnp.where(in_block, inside, outside), logits, -jnp.inf), _TEXT_TOP_K)
        temperature = sampling.stop_temperature
        winner = draw(temper(best, temperature), temperature, noise)
        return jnp.take_along_axis(best_ids, winner[:, None], axis=1)[:, 0]
