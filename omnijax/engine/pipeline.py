"""The two kinds of stage, and how stages are joined into a pipeline.

A stage is a module, so it holds weights and no state. Its step takes the items of many streams packed end to end.
"""

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
from flax import nnx

from omnijax.backend.program import State
from omnijax.models.interfaces import Drawn
from omnijax.models.sampling import Sampling
from omnijax.pallas_kernels import Segments

if TYPE_CHECKING:
    from omnijax.engine.plan import GeneratorPlan, TransformPlan


class Rows(NamedTuple):
    """Holds the packed input of a generator's step."""

    ids: jax.Array  # [rows, row width]
    segments: Segments
    page_table: jax.Array  # [segments, context pages]
    drawing_slot: jax.Array  # [segments]: each segment's slot, or one past the last where its prompt goes on
    memory: State = None  # the state of the transform before it, if an edge joins them


class GeneratorStage(nnx.Module, abc.ABC):
    """Feeds on its own output, a row at a time, and keeps what it has read in a paged cache.

    If its input may be left open, a frame must equal the last ids of the next row: a stream that has given up its
    slot is read again from its items and frames.
    """

    row_width: int
    frame_width: int
    max_rows: int
    frame_limit: int | None = None  # A frame that holds an id this high is not passed on. It needs `Edge.via_host`.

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


Stage = GeneratorStage | TransformStage


class Edge(NamedTuple):
    """Carries a generator's frames to the next stage, through a ring on the device for each slot.

    An edge from a transform has no ring. Its target, a generator, starts once the transform has taken all of a
    stream's items, and is given the transform's state as `Rows.memory`.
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
        raise ValueError(f"{edge.source} is a generator, so its edge must have a capacity")
    elif source.frame_limit is not None and not edge.via_host:
        raise ValueError(f"{edge.source} holds some frames back, so its edge needs via_host")
