"""The programs that the device runs: a stage's own step, with the reading and writing of its edges around it.

An item that the host knows is sent with the step. One that the device made stays there, and a marker is sent in its
place: so a frame reaches the next step, and the next stage, without visiting the host.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from omnijax.backend.program import State, Step
from omnijax.engine.pipeline import (
    GeneratorStage,
    Pipeline,
    Rows,
    SourceRows,
    Stage,
    TransformStage,
    Windows,
    WindowStage,
)
from omnijax.engine.plan import state_axes
from omnijax.engine.request import HAS_VECTOR
from omnijax.models.sampling import Sampling
from omnijax.pallas_kernels import Segments
from omnijax.pallas_kernels.packing import locate_rows

ON_DEVICE = -1
"""Stands for an id of the row that a generator drew last, or for a transform's item that lies in its edge."""

IN_EDGE = -2
"""Stands for an id of a generator's item that lies in its edge."""

UPLOADED_ROWS = 128
"""A request's vectors go to the device in blocks of this many, just before the step that takes them."""


class StageState(NamedTuple):
    """Holds all that one stage's program updates in place. A ring is [slots, capacity, frame width]."""

    incoming: jax.Array | None  # the ring of the edge that ends here, by frame index
    own: State
    next_row: jax.Array | None  # a generator's, [slots, row width]
    outgoing: jax.Array | None  # the ring of the edge that starts here
    memory: State = None  # the state of the stage whose edge ends here without a ring, which a step only reads
    vectors: jax.Array | None = None  # those of the next step's rows, in order


class GeneratorBatch(NamedTuple):
    """Holds the inputs of one generator step. A segment with a negative `sampling.frame_index` draws nothing."""

    rows: jax.Array  # [rows, row width]
    segments: Segments
    page_table: jax.Array  # [segments, context pages]
    sampling: Sampling
    source: SourceRows | None = None
    extras: jax.Array | None = None


class TransformBatch(NamedTuple):
    """Holds the inputs of one transform step."""

    items: jax.Array
    segments: Segments
    num_given: jax.Array  # [segments]: how many of a stream's items come before the first from the edge


class WindowBatch(NamedTuple):
    """Holds the inputs of one step over windows."""

    items: jax.Array
    windows: Windows


def empty_state(pipeline: Pipeline, name: str, plan: Any) -> StageState:
    """Returns the state that the named stage starts with, given its plan."""

    def ring(end: str) -> jax.Array | None:
        for edge in pipeline.edges:
            if getattr(edge, end) == name and edge.capacity:
                source: Any = pipeline.stages[edge.source]
                return jnp.zeros((plan.slots, edge.capacity, source.frame_width), jnp.int32)
        return None

    stage, with_kept = pipeline.stages[name], dataclasses.replace(plan, slots=plan.slots + plan.kept)
    next_row = jnp.zeros((with_kept.slots, stage.row_width), jnp.int32) if isinstance(stage, GeneratorStage) else None
    state = StageState(ring("target"), stage.init_state(with_kept), next_row, ring("source"))
    if isinstance(stage, GeneratorStage) and stage.vector_width:
        rows = plan.buckets[-1] + -plan.buckets[-1] % UPLOADED_ROWS
        return state._replace(vectors=jnp.zeros((rows, stage.vector_width), jnp.float32))
    return state


def step_of(stage: Stage) -> Step:
    """Returns the step function for a stage of this kind."""
    if isinstance(stage, WindowStage):
        return window_step
    return generator_step if isinstance(stage, GeneratorStage) else transform_step


def generator_step(stage: GeneratorStage, state: StageState, batch: GeneratorBatch) -> tuple[StageState, jax.Array]:
    """Completes the rows, runs the stage, and stores what it drew. Returns [segments, stop flag + frame]."""
    incoming, own, next_row, outgoing, memory, vectors = state
    assert next_row is not None
    segments, frame_index = batch.segments, batch.sampling.frame_index
    where = locate_rows(segments, len(batch.rows))
    own_rows = next_row[where.slot]
    ids = jnp.where(batch.rows == ON_DEVICE, own_rows, batch.rows)
    if incoming is not None:
        items = incoming[where.slot, (frame_index[where.segment] - 1) % incoming.shape[1]]
        ids = jnp.where(ids == IN_EDGE, jnp.zeros_like(ids).at[:, : items.shape[1]].set(items), ids)

    slot = jnp.where(frame_index >= 0, segments.slot, len(next_row))
    given = None if vectors is None else vectors[jnp.cumsum(batch.rows[:, -1] == HAS_VECTOR) - 1]
    rows = Rows(ids, segments, batch.page_table, slot, memory, batch.source, given, batch.extras)
    own, drawn = stage.step(own, rows, batch.sampling)
    next_row = next_row.at[slot].set(drawn.row, mode="drop")
    if outgoing is not None:
        outgoing = outgoing.at[slot, frame_index % outgoing.shape[1]].set(drawn.frame, mode="drop")
    return StageState(incoming, own, next_row, outgoing, memory, vectors), jnp.column_stack([drawn.stop, drawn.frame])


def transform_step(stage: TransformStage, state: StageState, batch: TransformBatch) -> tuple[StageState, jax.Array]:
    """Completes the items from the edge, and runs the stage. Returns the segments' output, end to end."""
    items, ring = batch.items, state.incoming
    if ring is not None:
        where = locate_rows(batch.segments, len(items))
        waiting = ring[where.slot, (where.position - batch.num_given[where.segment]) % ring.shape[1]]
        items = jnp.where(items == ON_DEVICE, waiting, items)
    own, output = stage.step(state.own, items, batch.segments)
    return state._replace(own=own), output


def window_step(stage: WindowStage, state: StageState, batch: WindowBatch) -> tuple[StageState, jax.Array]:
    """Runs a stage on windows. Returns each one's output, padded to the longest that there can be."""
    own, output = stage.step(state.own, *batch)
    return state._replace(own=own), output


def open_step(stage: WindowStage, own: State, inputs: tuple[Any, jax.Array]) -> tuple[State, jax.Array]:
    """Readies a slot, which is given after the stage's inputs, for a stream's windows. Its output means nothing."""
    return stage.open(own, *inputs), inputs[1] + 1


def upload_step(stage: Stage, vectors: jax.Array, block: tuple[jax.Array, jax.Array]) -> tuple[State, jax.Array]:
    """Stores a block of vectors, given after its first row as int32 [1]. Its output means nothing."""
    first, values = block
    return jax.lax.dynamic_update_slice_in_dim(vectors, values, first[0], 0), first + 1


def copy_step(stage: Stage, own: State, copy: jax.Array) -> tuple[State, jax.Array]:
    """Carries out a `Copy`, given as int32 [4], on a stage's own state. Its output means nothing."""
    arrays, structure = jax.tree.flatten(own)
    for index, (axis, is_paged) in enumerate(state_axes(stage) or ()):
        source, target = copy[2:] if is_paged else copy[:2]
        part = jax.lax.dynamic_slice_in_dim(arrays[index], source, 1, axis)
        # Fused with the read, the write could not be made in place, and XLA would copy the whole array.
        part, array = jax.lax.optimization_barrier((part, arrays[index]))
        arrays[index] = jax.lax.dynamic_update_slice_in_dim(array, part, target, axis)
    return jax.tree.unflatten(structure, arrays), copy + 1
