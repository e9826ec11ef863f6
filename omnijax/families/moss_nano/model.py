"""Implements the Nano talker: Local's design on a GPT-2 backbone, with its own depth position for the stop decision."""

import jax
import jax.numpy as jnp

from omnijax.families.moss_local.model import DepthPass, LocalTalker
from omnijax.models.depth import Choose, draw_codes
from omnijax.models.forcing import AS_SERVED, Forced, Operations
from omnijax.models.interfaces import Drawn
from omnijax.models.recipe import Recipe
from omnijax.models.sampling import Sampling


class NanoTalker(LocalTalker):
    """Draws frames as the Local talker does, but lets a stream use only its first codebooks.

    The other codebooks then hold the pad, in the stream's rows and its frames.
    """

    recipe = Recipe()

    def prepare_for_cpu(self) -> None:
        # XLA would copy each matrix out of its stack, and a CPU's time goes into reading them.
        self.backbone.unstack()
        self.depth.unstack()

    def draw_frame(self, hidden: jax.Array, history: jax.Array, sampling: Sampling) -> tuple[Drawn, jax.Array]:
        drawn, history = super().draw_frame(hidden, history, sampling)
        if sampling.num_codebooks is None:
            return drawn, history
        used = jnp.arange(1 + self.num_codebooks) <= sampling.num_codebooks[:, None]
        row = jnp.where(used, drawn.row, self.config.tokens.audio_pad)
        return Drawn(row, row[:, 1:], drawn.stop), history

    def force(self, hidden: jax.Array, rows: jax.Array, operations: Operations = AS_SERVED) -> Forced:
        tables, text_table = self.audio_tables[...], self.text_table[...]
        slot = jnp.broadcast_to(text_table[self.config.tokens.assistant_slot], hidden.shape)
        earlier = operations.look_up(tables[:-1], rows[:, 1:-1])
        outputs = operations.run_depth(self.depth, jnp.concatenate([hidden[:, None], slot[:, None], earlier], axis=1))
        return Forced(operations.score_each(outputs[:, 1:], tables), *self._score_text(outputs[:, 0], rows, operations))

    @jax.named_scope("depth")
    def run_depth(self, hidden: jax.Array, choose: Choose) -> DepthPass:
        cache = self.depth.empty_cache(1 + self.num_codebooks, len(hidden))
        decision, cache = self.depth(hidden, cache, jnp.int32(0))
        slot = jnp.broadcast_to(self.text_table[...][self.config.tokens.assistant_slot], hidden.shape)
        tables = self.audio_tables[...]
        frame = draw_codes(self.depth, slot.astype(jnp.float32), cache, tables, tables, choose, first_position=1)
        return DepthPass(frame.codes, frame.logits, frame.outputs, self.stop_head(decision, jnp.float32))
