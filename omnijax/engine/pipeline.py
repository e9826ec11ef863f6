"""The two kinds of stage, and how stages are joined into a pipeline.

A stage is a module, so it holds weights and no state. Its step takes the items of many streams packed end to end.
"""

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
from flax import nnx

from omnijax.backend.program import State
from omnijax.models.interfaces import Drawn
from omnijax.models.sampling import Sampling
from omnijax.pallas_kernels import Segments

if TYPE_CHECKING:
    from omnijax.engine.plan import GeneratorPlan, TransformPlan


class SourceRows(NamedTuple):
    """Says where each segment's stream lies in the paged state of the generator that is being read."""

    page_table: jax.Array  # [segments, that generator's context pages]
    num_rows: jax.Array  # [segments]: how many it has. A step needs more only once there will be no more.


class Rows(NamedTuple):
    """Holds the packed input of a generator's step."""

    ids: jax.Array  # [rows, row width]
    segments: Segments
    page_table: jax.Array  # [segments, context pages]
    drawing_slot: jax.Array  # [segments]: each segment's slot, or one past the last where its prompt goes on
    memory: State = None  # the state of the stage before it, if an edge without a ring joins them
    source: "SourceRows | None" = None  # if that stage is a generator
    vectors: jax.Array | None = None  # [rows, vector width]: the request's, in rows that end in `HAS_VECTOR`
    extras: jax.Array | None = None  # float32 [segments, number of extras]


class GeneratorStage(nnx.Module, abc.ABC):
    """Feeds on its own output, a row at a time, and keeps what it has read in a paged cache.

    If its input may be left open, a frame must equal the last ids of the next row: a stream that has given up its
    slot is read again from its items and frames.
    """

    row_width: int
    frame_width: int
    max_rows: int
    frame_limit: int | None = None  # A frame that holds an id this high is not passed on. It needs `Edge.via_host`.
    vector_width: int = 0  # of the vectors that a request may give for rows of its prompt
    num_extras: int = 0  # how many numbers of the stage's own a request gives beside its sampling settings
    segment_bytes: int = 0  # the temporary memory that one segment of a step takes, if that is large
    context_limit: int | None = None  # how many rows a stream may have, in place of the plan's usual limit
    rewinds: bool = False
    """Says that a step ignores all that its slot holds of rows at and after its segment's position.

    The state after a prompt then serves for any beginning of that prompt, and requests give `marks`, not `shared`.
    """

    @abc.abstractmethod
    def init_state(self, plan: "GeneratorPlan") -> State:
        """Returns an empty state of `plan.slots` slots and `plan.pages` pages."""

    @abc.abstractmethod
    def step(self, state: State, rows: Rows, sampling: Sampling) -> tuple[State, Drawn]:
        """Reads the rows, and draws from the last row of each segment."""


class Chunking(NamedTuple):
    """Says how a transform's input is cut into calls."""

    most: int  # A stream's chunks grow to this many items.
    # With a block, every chunk has `most` items, but for the last, which is padded to whole blocks. Every call has
    # the same shape too, so a result never depends on the load or on the input's length.
    block: int = 0
    # With sizes, a call takes all the items of one request, and the stage has no state. A request that is larger than
    # the last size is compiled for when it comes, and runs without a graph.
    sizes: tuple[int, ...] = ()


class TransformStage(nnx.Module, abc.ABC):
    """Maps each input item to one output item, and may remember the items before it."""

    chunking: Chunking
    item_shape: tuple[int, ...]  # of the input
    item_dtype: str = "int32"  # or "float32"
    item_s: float = 0  # how long one item of the output plays; 0 if it is not sound
    item_bytes: int = 0  # the temporary memory that one item of a call takes, if that is large beside the weights

    @abc.abstractmethod
    def init_state(self, plan: "TransformPlan") -> State:
        """Returns an empty state of `plan.slots` slots."""

    @abc.abstractmethod
    def step(self, state: State, items: jax.Array, segments: Segments) -> tuple[State, jax.Array]:
        """Transforms the items. A segment that starts at position 0 ignores what its slot held."""


class Overlap(NamedTuple):
    """Says how many items a window has on each side of its own chunk."""

    past: int
    ahead: int
    lag: int = 0  # how many items the output of any window but the last ends before its chunk does


class Windows(NamedTuple):
    """Describes one window of each of several streams. Every field has the axis of the windows first."""

    slot: jax.Array
    position: jax.Array  # of the chunk's first item
    total: jax.Array  # the stream's items so far; 0 in padding. A window that reaches the last of them is the last.
    settings: jax.Array  # uint32 [windows, number of settings]
    noise: jax.Array  # float32 [windows, items, noise width]: the request's for each item, or NaN


class WindowStage(TransformStage):
    """Works on overlapping windows, each around a chunk of `chunking.most` items, which come by way of the host.

    A window runs once an item beyond its end has come, or the input has ended. `item_bytes` is that of one window.
    """

    overlap: Overlap
    num_settings: int = 0
    noise_width: int = 0

    def empty_openings(self) -> list[Any]:
        """Returns inputs of `open` that change nothing, in each of their shapes. By default a stage has no openings."""
        return []

    def opening_inputs(self, opening: Any) -> Any:
        """Returns the inputs of `open` for a request's `opening`, in the shape of one of `empty_openings`."""
        raise NotImplementedError

    def open(self, state: State, inputs: Any, slot: jax.Array) -> State:
        """Readies a slot, int32 [1], before a stream's first window, unless it was last opened with the same."""
        raise NotImplementedError

    @abc.abstractmethod
    def step(self, state: State, items: jax.Array, segments: Any) -> tuple[State, jax.Array]:
        """Transforms items [windows, past + chunk + ahead, ...], which `segments`, a `Windows`, describes.

        Returns [windows, lag + chunk + ahead, ...]. Each window's output begins where that of the one before ended.
        """


Stage = GeneratorStage | TransformStage


class Edge(NamedTuple):
    """Carries a generator's frames to the next stage, through a ring on the device for each slot.

    An edge from a transform has no ring. Its target, a generator, starts once the transform has taken all of a
    stream's items, and is given the transform's state as `Rows.memory`.

    Between two generators, an edge without a ring makes the target a reader, which is given the source's state
    likewise. A reader's prompt is longer than its source's. It takes row i of it once the source has taken its own
    row i, and draws frame k once the source has fed its own frame k back, or has ended. If the source ends without
    feeding any back, the reader draws nothing.
    """

    source: str
    target: str
    capacity: int = 0  # in frames. A full ring pauses its source.
    via_host: bool = False  # The host looks at each frame and sends it on, a step later.


class Pipeline(NamedTuple):
    """Names a model's stages and joins them. A source is listed before its target, and the main stages come first."""

    stages: Mapping[str, Stage]
    edges: Sequence[Edge] = ()

    def chains(self) -> list["Pipeline"]:
        """Splits the pipeline into runs of joined stages. Those of one chain share a request's slot number."""
        chains: list[tuple[dict[str, Stage], list[Edge]]] = []
        for name, stage in self.stages.items():
            edge = next((edge for edge in self.edges if edge.target == name), None)
            if edge and chains and edge.source == list(chains[-1][0])[-1]:
                _check(edge, self.stages[edge.source], stage)
                chains[-1][0][name] = stage
                chains[-1][1].append(edge)
            else:
                chains.append(({name: stage}, []))
        if sum(len(edges) for _, edges in chains) < len(self.edges):
            raise ValueError("every edge must join a stage to the one that is listed after it")
        return [Pipeline(*chain) for chain in chains]


def _check(edge: Edge, source: Stage, target: Stage) -> None:
    if not isinstance(source, GeneratorStage):
        if edge.capacity or edge.via_host or not isinstance(target, GeneratorStage):
            raise ValueError(f"{edge.source} is a transform, so its edge must end at a generator, and has no ring")
    elif edge.capacity < 1:
        if edge.via_host or not isinstance(target, GeneratorStage):
            raise ValueError(f"{edge.source} is a generator, so its edge must have a capacity")
    elif isinstance(target, WindowStage):
        if not edge.via_host or edge.capacity <= 2 * target.chunking.most + target.overlap.ahead:
            raise ValueError(f"{edge.target} takes windows, so its edge needs via_host and room for more than two")
    elif source.frame_limit is not None and not edge.via_host:
        raise ValueError(f"{edge.source} holds some frames back, so its edge needs via_host")
