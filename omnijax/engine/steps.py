"""The engine's two device steps. Each takes rows or frames of many streams, packed end to end.

A row or frame that the host knows is sent with the step. One that the device made stays there, and
is sent as `ON_DEVICE`: so frames reach the codec, and the next step, without visiting the host. The host may
also send a row's text id alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from omnijax.engine.plan import Plan
from omnijax.engine.scheduler import WAITING_FRAMES
from omnijax.models.interfaces import CodecModel, State, TalkerModel
from omnijax.models.sampling import Sampling
from omnijax.pallas_kernels import Segments
from omnijax.pallas_kernels.packing import locate_rows

ON_DEVICE = -1


class TalkerState(NamedTuple):
    """All that the talker keeps between steps."""

    pages: jax.Array
    history: State
    next_row: jax.Array  # [slots, 1 + Q]
    frames: jax.Array  # [slots, WAITING_FRAMES, Q]: a ring, by frame index


class TalkerInputs(NamedTuple):
    """One talker step. A segment with a negative `sampling.frame_index` draws nothing."""

    rows: jax.Array  # [rows, 1 + Q]
    segments: Segments
    page_table: jax.Array  # [segments, context pages]
    sampling: Sampling


class CodecInputs(NamedTuple):
    """One codec step."""

    codes: jax.Array  # [frames, Q]
    segments: Segments
    primer_frames: jax.Array  # [segments]: how far a stream's codec position is ahead of its frame index


def empty_talker_state(talker: TalkerModel, plan: Plan) -> TalkerState:
    """State for `plan.slots` streams."""
    return TalkerState(
        pages=talker.backbone.empty_cache(plan.pages),
        history=talker.empty_history(plan.slots),
        next_row=jnp.zeros((plan.slots, 1 + talker.num_codebooks), jnp.int32),
        frames=jnp.zeros((plan.slots, WAITING_FRAMES, talker.num_codebooks), jnp.int32),
    )


def talker_step(talker: TalkerModel, state: TalkerState, inputs: TalkerInputs) -> tuple[TalkerState, jax.Array]:
    """Advances the backbone and draws a frame from each segment's last row. Returns [segments, stop + Q]."""
    segments, frame_index = inputs.segments, inputs.sampling.frame_index
    own_rows = state.next_row[locate_rows(segments, len(inputs.rows)).slot]
    rows = jnp.where(inputs.rows == ON_DEVICE, own_rows, inputs.rows)
    with jax.named_scope("backbone"):
        hidden, pages = talker.backbone(talker.embed(rows), state.pages, segments, inputs.page_table)
    state = state._replace(history=talker.read_rows(state.history, rows, segments))
    history = jax.tree.map(lambda x: x[segments.slot], state.history)
    drawn, history = talker.draw_frame(hidden[segments.end - 1], history, inputs.sampling)

    slot = jnp.where(frame_index >= 0, segments.slot, len(state.next_row))
    state = TalkerState(
        pages=pages,
        history=jax.tree.map(lambda old, new: old.at[slot].set(new, mode="drop"), state.history, history),
        next_row=state.next_row.at[slot].set(drawn.row, mode="drop"),
        frames=state.frames.at[slot, frame_index % WAITING_FRAMES].set(drawn.frame, mode="drop"),
    )
    return state, jnp.column_stack([drawn.stop, drawn.frame])


def codec_step(
    codec: CodecModel, state: tuple[jax.Array, State], inputs: CodecInputs, *, pcm16: bool
) -> tuple[tuple[jax.Array, State], jax.Array]:
    """Decodes to audio [frames, hop, channels]. The state is the talker's `frames` and the decoder's own."""
    frames, decoder_state = state
    where = locate_rows(inputs.segments, len(inputs.codes))
    drawn = frames[where.slot, (where.position - inputs.primer_frames[where.segment]) % WAITING_FRAMES]
    codes = jnp.where(inputs.codes == ON_DEVICE, drawn, inputs.codes)
    audio, decoder_state = codec.decode(codes, decoder_state, inputs.segments)
    if pcm16:
        audio = jnp.clip(jnp.rint(audio * 32768), -32768, 32767).astype(jnp.int16)
    return (frames, decoder_state), audio
