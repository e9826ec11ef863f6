"""Implements the Local talker (MOSS-TTS-Local-Transformer-v1.5): a Qwen3 backbone, and a depth transformer."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from omnijax.models.depth import Choose, draw_codes
from omnijax.models.forcing import AS_SERVED, Forced, LookUp, Operations, look_up
from omnijax.models.interfaces import Drawn, TalkerModel
from omnijax.models.layers import Init, Linear, entry
from omnijax.models.recipe import Recipe
from omnijax.models.sampling import Sampling, draw, draw_code, temper
from omnijax.models.transformer import DepthTransformer, PagedTransformer, TransformerConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalTokens:
    """Holds the ids that frame a prompt."""

    turn_start: int
    turn_end: int
    audio_start: int
    audio_end: int
    user_slot: int  # the text id of a reference's rows
    assistant_slot: int  # the text id of spoken rows
    audio_pad: int  # the code in a text row; it has no row in the tables


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalConfig:
    """Holds every size of a Local talker."""

    backbone: TransformerConfig
    depth: TransformerConfig
    tokens: LocalTokens
    vocab_size: int
    num_codebooks: int
    codebook_size: int
    max_rows: int
    tied_heads: bool
    tied_stop_head: bool = False  # whether it is two rows of the text table, all of which the authors' loss then scores


class DepthPass(NamedTuple):
    """Holds the depth transformer's results for one frame of each stream."""

    codes: jax.Array  # [streams, Q]
    logits: jax.Array  # [streams, Q, codebook size]
    outputs: jax.Array  # [streams, Q, width]
    stop_logits: jax.Array  # [streams, 2]: go on, stop


class LocalTalker(TalkerModel):
    """Draws the stop decision and then the codes of a frame, one after another."""

    recipe = Recipe(learning_rate=2e-5, adam_epsilon=1e-4)

    def __init__(self, config: LocalConfig, init: Init) -> None:
        self.config = config
        self.num_codebooks, self.codebook_size = config.num_codebooks, config.codebook_size
        self.max_rows = config.max_rows
        width = config.backbone.width
        self.text_table = init.matrix(config.vocab_size, width)
        self.audio_tables = init.matrix(config.num_codebooks, config.codebook_size, width)
        self.audio_heads = None if config.tied_heads else init.matrix(config.num_codebooks, config.codebook_size, width)
        self.backbone = PagedTransformer(config.backbone, init)
        self.depth = DepthTransformer(config.depth, init)
        self.stop_head = Linear(width, 2, init)

    def embed(self, rows: jax.Array, look_up: LookUp = look_up) -> jax.Array:
        codes = rows[:, 1:]
        audio = look_up(self.audio_tables[...], codes)
        audio = jnp.where((codes != self.config.tokens.audio_pad)[..., None], audio, 0)
        return self.text_table[...][rows[:, 0]] + audio.sum(axis=1, dtype=jnp.float32)

    def empty_history(self, slots: int) -> jax.Array:
        """Returns an empty record of the codes that each codebook has drawn, for the repetition penalty."""
        return jnp.zeros((slots, self.num_codebooks, self.codebook_size), bool)

    def draw_frame(self, hidden: jax.Array, history: jax.Array, sampling: Sampling) -> tuple[Drawn, jax.Array]:
        seen = history & (sampling.frame_index > 0)[:, None, None]
        stop_noise, noise = jnp.split(sampling.noise(2 + self.num_codebooks * self.codebook_size), [2], axis=1)
        noise, repeated = (x.swapaxes(0, 1) for x in (noise.reshape(seen.shape), seen.astype(jnp.int32)))
        frame = self.run_depth(
            hidden, lambda k, logits: draw_code(self.adjusted(logits, k), entry(repeated, k), sampling, entry(noise, k))
        )
        stop = draw(temper(frame.stop_logits, sampling.stop_temperature), sampling.stop_temperature, stop_noise)
        row = jnp.pad(frame.codes, ((0, 0), (1, 0)), constant_values=self.config.tokens.assistant_slot)
        return Drawn(row, frame.codes, stop == 1), seen | jax.nn.one_hot(frame.codes, self.codebook_size, dtype=bool)

    def force(self, hidden: jax.Array, rows: jax.Array, operations: Operations = AS_SERVED) -> Forced:
        tables = self.audio_tables[...]
        earlier = operations.look_up(tables[:-1], rows[:, 1:-1])
        outputs = operations.run_depth(self.depth, jnp.concatenate([hidden[:, None], earlier], axis=1))
        return Forced(operations.score_each(outputs, self._heads()), *self._score_text(outputs[:, 0], rows, operations))

    @jax.named_scope("depth")
    def run_depth(self, hidden: jax.Array, choose: Choose) -> DepthPass:
        """Runs the depth transformer on hidden [streams, width]. `choose(k, logits)` gives codebook k's codes."""
        cache = self.depth.empty_cache(self.num_codebooks, len(hidden))
        frame = draw_codes(self.depth, hidden, cache, self.audio_tables[...], self._heads(), choose)
        return DepthPass(frame.codes, frame.logits, frame.outputs, self.stop_head(frame.first_output, jnp.float32))

    def _score_text(self, output: jax.Array, rows: jax.Array, operations: Operations) -> tuple[jax.Array, jax.Array]:
        """Returns the logits of the rows' text ids, and which of them each row has."""
        tokens, ids = self.config.tokens, rows[:, 0]
        if self.config.tied_stop_head:
            return operations.score(output, self.text_table[...]), ids
        choice = jnp.select([ids == tokens.assistant_slot, ids == tokens.audio_end], [0, 1], -1)
        return self.stop_head(output, jnp.float32), choice

    def _heads(self) -> jax.Array:
        return (self.audio_tables if self.audio_heads is None else self.audio_heads)[...]
