"""Defines the talker, which follows the thinker's rows and draws a speech code from each of the reply's."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from omnijax.backend.program import State
from omnijax.engine.pipeline import GeneratorStage, Rows
from omnijax.engine.plan import GeneratorPlan
from omnijax.families.qwen_omni.thinker import CONTEXT_ROWS, Stack, StackConfig
from omnijax.models.interfaces import Drawn
from omnijax.models.layers import Init, Linear, project
from omnijax.models.sampling import Sampling, draw_code
from omnijax.pallas_kernels import PAGE_ROWS
from omnijax.pallas_kernels.packing import locate_rows

_BANNED = -1e30
_STREAM = 0x9E3779B9  # Changes the seed, so that the codes' noise is not the text's.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TalkerConfig:
    """Describes the talker, and the ids that frame its input."""

    stack: StackConfig
    input_width: int  # the thinker's
    num_codes: int  # that the vocoder knows
    pad_code: int
    start_code: int
    end_code: int
    text_pad: int  # These two are rows of the thinker's table.
    text_end: int


class Talker(nnx.Module):
    """Holds the talker's weights."""

    def __init__(self, config: TalkerConfig, init: Init) -> None:
        self.config, width = config, config.stack.transformer.width
        self.code_table = init.matrix(config.stack.vocab_size, config.input_width)
        self.from_thinker = Linear(config.input_width, width, init, bias=True)
        self.backbone = Stack(config.stack, init)
        self.code_head = init.matrix(config.stack.vocab_size, width)


class TalkerStage(GeneratorStage):
    """Draws codes. A row is a code, a text id, the thinker's row, three positions and the largest position so far.

    The first two are one more than the id, and 0 for none. A text id takes the place of the thinker's row. After the
    thinker's last row comes the text's end, and then its padding. The state is the cache, and the codes that are used.
    """

    row_width, frame_width, rewinds, context_limit = 7, 1, True, CONTEXT_ROWS

    def __init__(self, talker: Talker, text_table: nnx.Param) -> None:
        self.talker, self.text_table, self.max_rows = talker, text_table, talker.config.stack.max_rows

    def init_state(self, plan: GeneratorPlan) -> State:
        used = jnp.zeros((plan.slots, self.talker.config.stack.vocab_size), bool)
        return self.talker.backbone.empty_cache(plan.pages), used

    def step(self, state: State, rows: Rows, sampling: Sampling) -> tuple[State, Drawn]:
        (cache, all_used), talker, config, segments = state, self.talker, self.talker.config, rows.segments
        with jax.named_scope("backbone"):
            hidden, cache = talker.backbone.read(self._embed(rows), rows.ids[:, 3:6], cache, rows)

        with jax.named_scope("draw"):
            last, codes = rows.ids[segments.end - 1], jnp.arange(config.stack.vocab_size)
            used = (all_used[segments.slot] | (codes == last[:, :1] - 1)) & (sampling.frame_index > 0)[:, None]
            logits = project(hidden[segments.end - 1], talker.code_head[...], jnp.float32)
            logits = jnp.where((codes <= config.num_codes) | (codes == config.end_code), logits, _BANNED)
            noise = sampling._replace(seed_high=sampling.seed_high ^ jnp.uint32(_STREAM)).noise(len(codes))
            code = draw_code(logits, used, sampling, noise)
        row = jnp.column_stack([code + 1, jnp.zeros_like(code), last[:, 2] + 1, *[last[:, 6] + 1] * 4])
        state = cache, all_used.at[rows.drawing_slot].set(used, mode="drop")
        return state, Drawn(row, code[:, None], code == config.end_code)

    def _embed(self, rows: Rows) -> jax.Array:
        assert rows.source
        config, (code, text, index) = self.talker.config, rows.ids[:, :3].T
        segment = locate_rows(rows.segments, len(code)).segment
        beyond = index - rows.source.num_rows[segment]
        text = jnp.select([text > 0, beyond == 0, beyond > 0], [text, config.text_end + 1, config.text_pad + 1], 0)
        note = rows.memory.notes[rows.source.page_table[segment, index // PAGE_ROWS], index % PAGE_ROWS]

        def looked_up(table: nnx.Param, ids: jax.Array) -> jax.Array:
            return jnp.where(ids[:, None] > 0, table[...][ids - 1].astype(jnp.float32), 0)

        own = looked_up(self.text_table, text) + looked_up(self.talker.code_table, code)
        return self.talker.from_thinker(own, jnp.float32) + jnp.where(text[:, None] > 0, 0, note)
