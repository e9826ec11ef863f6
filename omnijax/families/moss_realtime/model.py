"""Implements the Realtime talker. Each row holds the next text token and the last frame, so it needs no whole text."""

import dataclasses

import jax
import jax.numpy as jnp

from omnijax.models.depth import Choose, Codes, draw_codes
from omnijax.models.forcing import AS_SERVED, Forced, LookUp, Operations, look_up
from omnijax.models.interfaces import Drawn, TalkerModel
from omnijax.models.layers import Init, entry
from omnijax.models.recipe import Recipe
from omnijax.models.sampling import Sampling, draw_code
from omnijax.models.transformer import DepthTransformer, PagedTransformer, TransformerConfig

_MARKS = 3  # after a codebook's codes come its pad, its start and its end


@dataclasses.dataclass(frozen=True, kw_only=True)
class RealtimeConfig:
    """Holds every size of a Realtime talker."""

    backbone: TransformerConfig
    depth: TransformerConfig
    vocab_size: int
    num_codebooks: int
    codebook_size: int
    max_rows: int
    reference_slot: int  # the text id of a reference's rows
    text_pad: int  # the text id of rows after the text has run out

    @property
    def table_size(self) -> int:
        """Returns the entries in a codebook's table: its codes, and the pad, start and end marks."""
        return self.codebook_size + _MARKS

    @property
    def audio_pad(self) -> int:
        """Returns the code that fills a text row. It adds nothing to the input."""
        return self.codebook_size

    @property
    def audio_start(self) -> int:
        """Returns the mark that codebook 0 holds in the row before the first frame."""
        return self.codebook_size + 1

    @property
    def audio_end(self) -> int:
        """Returns the mark that ends the speech when codebook 0 holds it."""
        return self.codebook_size + 2


class RealtimeTalker(TalkerModel):
    """Draws a frame's codes one after another, while it reads a text token at each step.

    Nothing keeps it from drawing a mark in place of a code. Such a frame is fed back, and is not played.
    """

    steady = False
    recipe = Recipe(averaging="labels")

    def __init__(self, config: RealtimeConfig, init: Init) -> None:
        self.config = config
        self.num_codebooks, self.codebook_size = config.num_codebooks, config.codebook_size
        self.max_rows = config.max_rows
        width = config.backbone.width
        self.text_table = init.matrix(config.vocab_size, width)
        self.audio_tables = init.matrix(config.num_codebooks, config.table_size, width)
        self.backbone = PagedTransformer(config.backbone, init)
        self.depth_tables = init.matrix(config.num_codebooks - 1, config.table_size, width)
        self.depth = DepthTransformer(config.depth, init)
        self.audio_heads = init.matrix(config.num_codebooks, config.table_size, width)

    def embed(self, rows: jax.Array, look_up: LookUp = look_up) -> jax.Array:
        codes = rows[:, 1:]
        audio = look_up(self.audio_tables[...], codes)
        audio = jnp.where((codes != self.config.audio_pad)[..., None], audio, 0)
        return self.text_table[...][rows[:, 0]] + audio.sum(axis=1, dtype=jnp.float32)

    def empty_history(self, slots: int) -> jax.Array:
        """Returns zeros for each code of each codebook. Drawing a code sets its entry to the frame count so far."""
        return jnp.zeros((slots, self.num_codebooks, self.config.table_size), jnp.int32)

    def draw_frame(self, hidden: jax.Array, history: jax.Array, sampling: Sampling) -> tuple[Drawn, jax.Array]:
        config, index = self.config, sampling.frame_index[:, None, None]
        history = jnp.where(index > 0, history, 0)
        window = index if sampling.repetition_window is None else sampling.repetition_window[:, None, None]
        seen = (history > jnp.maximum(index - window, 0)).astype(jnp.int32).swapaxes(0, 1)
        noise = sampling.noise(config.num_codebooks * config.table_size).reshape(history.shape).swapaxes(0, 1)
        codes = self.run_depth(
            hidden, lambda k, logits: draw_code(self.adjusted(logits, k), entry(seen, k), sampling, entry(noise, k))
        ).codes
        history = jnp.where(jax.nn.one_hot(codes, config.table_size, dtype=bool), index + 1, history)
        row = jnp.pad(codes, ((0, 0), (1, 0)), constant_values=config.text_pad)
        return Drawn(row, codes, codes[:, 0] == config.audio_end), history

    def force(self, hidden: jax.Array, rows: jax.Array, operations: Operations = AS_SERVED) -> Forced:
        earlier = operations.look_up(self.depth_tables[...], rows[:, 1:-1])
        outputs = operations.run_depth(self.depth, jnp.concatenate([hidden[:, None], earlier], axis=1))
        return Forced(operations.score_each(outputs, self.audio_heads[...]))

    @jax.named_scope("depth")
    def run_depth(self, hidden: jax.Array, choose: Choose) -> Codes:
        """Runs the depth transformer on hidden [streams, width]. `choose(k, logits)` gives codebook k's codes."""
        cache = self.depth.empty_cache(self.num_codebooks, len(hidden))
        return draw_codes(self.depth, hidden, cache, self.depth_tables[...], self.audio_heads[...], choose)
