"""Plans a pipeline's memory: how many slots and pages fit, and which shapes are compiled."""

import abc
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from omnijax.engine.pipeline import GeneratorStage, Overlap, Pipeline, Stage, TransformStage, WindowStage
from omnijax.errors import DeviceMemoryError
from omnijax.pallas_kernels import PAGE_ROWS

MAX_CONTEXT_ROWS = 8192
"""Prompt and speech together: about ten minutes. It sets the width of the page table that every step is sent."""

TYPICAL_PAGES = 6
"""A cloned voice and ten seconds of speech fill this many pages, with some to spare, if a frame lasts 80 ms."""

_TYPICAL_FRAME_S = 0.08
_CALLS_SHARE = 4  # A transform's calls take at most one part in this many of the memory that the weights leave.
_MIN_CONTEXT_PAGES = 16
_FEWER_SEGMENTS = 128
_SMALL_GENERATOR_BYTES = 128 << 20
_CPU_CACHE_BYTES = 256 << 20  # A CPU's memory is other programs' too.
_KEPT_BY_A_GENERATOR, _KEPT_BY_A_TRANSFORM = 256, 32  # prefixes, at most
_KEPT_SHARE = 16  # A stage's prefixes take at most one part in this many of the memory that the weights leave.
_MAX_SIDE_SLOTS = 8
_LARGE_MODELS_TEMPORARIES = 1_400_000_000  # bytes
# A GPU takes as long over a few rows as over one, so its buckets are sparse at the small end.
_GPU_ROW_BUCKETS: tuple[int, ...] = (16, 64, 128, 256, 384, 512, 768, 1024)
_GPU_ITEM_BUCKETS = (2, 16, 64, 128, 256, 384, 512)
_CPU_ROW_BUCKETS: tuple[int, ...] = (1, 2, 4, 8, 16, 64, 128, 256, 512, 1024)
_LEAST_PROMPT_BUCKET = 16
_GPU_WINDOW_BUCKETS = (1, 4, 16)  # They are few, because a vocoder compiles slowly.
_CPU_ITEM_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StagePlan(abc.ABC):
    """Holds every size of one stage's state and programs. The scheduler knows a stage by its plan alone."""

    slots: int
    buckets: tuple[int, ...]  # the numbers of rows or items that a step is compiled for
    kept: int = 0  # how many slots, after those of the streams, hold shared prefixes

    @property
    @abc.abstractmethod
    def shapes(self) -> list[tuple[int, int]]:
        """Lists the (rows or items, segments) of each program, smallest first."""

    def shape_for(self, size: int, segments: int) -> tuple[int, int]:
        """Returns the smallest of `shapes` that holds that much."""
        return next(shape for shape in self.shapes if shape[0] >= size and shape[1] >= segments)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GeneratorPlan(StagePlan):
    """Adds the sizes of a generator's cache and frames."""

    pages: int
    context_pages: int  # the most that one stream may hold
    frame_width: int = 1
    frame_limit: int | None = None
    typical_pages: int = TYPICAL_PAGES  # of one stream
    rewinds: bool = False  # as the stage does
    source_pages: int = 0  # of a reader: the most that one stream may hold in its source

    @property
    def context_rows(self) -> int:
        """Returns the most rows that one stream may have."""
        return self.context_pages * PAGE_ROWS

    @functools.cached_property
    def shapes(self) -> list[tuple[int, int]]:
        # Every segment draws a frame, so a spare one is not free.
        limits = (min(_FEWER_SEGMENTS, self.slots), self.slots)
        return sorted({(rows, min(rows, limit)) for rows in self.buckets for limit in limits})


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformPlan(StagePlan):
    """Adds how a transform's chunks grow, and how long they play."""

    max_chunk: int = 16
    chunk_growth: float = 1  # how much longer than one item a chunk is, for each item before it
    item_s: float = 0
    block: int = 0  # as in `Chunking`

    @functools.cached_property
    def shapes(self) -> list[tuple[int, int]]:
        if self.block:
            return [(self.max_chunk, min(self.slots, self.max_chunk // self.block))]
        # In a large call, chunks average more than four items.
        return [(items, min(items, self.slots, max(items // 4, 32))) for items in self.buckets]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WindowPlan(TransformPlan):
    """Adds the sizes of a transform's windows. Its buckets count windows."""

    overlap: Overlap

    @functools.cached_property
    def shapes(self) -> list[tuple[int, int]]:
        return [(windows, windows) for windows in self.buckets]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WholePlan(TransformPlan):
    """Holds the sizes of a transform that takes each request whole, in a call of its own."""

    @functools.cached_property
    def shapes(self) -> list[tuple[int, int]]:
        return [(items, 1) for items in self.buckets]

    def shape_for(self, size: int, segments: int) -> tuple[int, int]:
        """Returns the smallest of `shapes` that holds `size`, or past them all one of two sizes in each octave."""
        power = 1 << (size - 1).bit_length()
        return bucket_for(size, (*self.buckets, power * 3 // 4, power)), 1


Plan = Mapping[str, StagePlan]
"""The plan of each stage of a pipeline, by name."""


def num_bytes(tree: Any) -> int:
    """Returns the size of a pytree of arrays or of their shapes. An array that it holds twice counts once."""
    return sum({id(leaf): leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree)}.values())


def is_small(pipeline: Pipeline) -> bool:
    """Tells whether a CPU can run several streams of the pipeline's generators faster than speech."""
    generators = [stage for stage in pipeline.stages.values() if isinstance(stage, GeneratorStage)]
    return num_bytes(generators) < _SMALL_GENERATOR_BYTES


def context_rows(plan: Plan) -> int:
    """Returns the most rows that one stream may have in the first generator, or 0 if there is none."""
    return next((each.context_rows for each in plan.values() if isinstance(each, GeneratorPlan)), 0)


def make_plan(pipeline: Pipeline, free_bytes: int, *, max_streams: int, gpu: bool, exact: bool = False) -> Plan:
    """Fits the weights and up to `max_streams` slots into `free_bytes`; with `exact`, that many or an error.

    The stages may be abstract, so that this can refuse before anything is loaded or compiled.
    """
    stages = list(pipeline.stages.values())
    # Those with blocks or sizes work on the side, as an encoder does, and need few slots.
    side = [stage for stage in stages if isinstance(stage, TransformStage) and any(stage.chunking[1:])]
    batched = [stage for stage in stages if stage not in side]
    weights, page = num_bytes(stages), max(_state_bytes(batched, slots=0, pages=1), 1)
    side_slot = max(_state_bytes(side, slots=1, pages=0), 1)
    side_slots = max(min(max_streams // 8, (free_bytes - weights) // _KEPT_SHARE // side_slot, _MAX_SIDE_SLOTS), 2)
    # A step's temporaries grow with the model and, through the buckets, with the number of slots.
    # Those of a large model do not shrink with int8 weights, and capturing a graph briefly needs more.
    fixed = weights + max(weights // 8, min(weights // 4, _LARGE_MODELS_TEMPORARIES) * gpu) + side_slots * side_slot
    transforms = [stage for stage in stages if isinstance(stage, TransformStage)]
    call_room = (free_bytes - weights) // _CALLS_SHARE
    for each in transforms:  # Every shape has temporary memory of its own.
        fixed += each.item_bytes * sum(_item_buckets(each, max_streams, call_room, gpu=gpu))
    frame_s = max((stage.item_s for stage in transforms), default=0) or _TYPICAL_FRAME_S
    typical_pages = max(round(TYPICAL_PAGES * _TYPICAL_FRAME_S / frame_s), TYPICAL_PAGES)
    slot = _state_bytes(batched, slots=1, pages=0) * 9 // 8
    generators = [stage for stage in stages if isinstance(stage, GeneratorStage)]
    slot += sum(stage.segment_bytes for stage in generators) * (len(_GPU_ROW_BUCKETS) + 1 if gpu else 1)
    typical_slot = slot + typical_pages * page

    wanted_context = pages_for(max(min(x.max_rows, x.context_limit or MAX_CONTEXT_ROWS) for x in generators))
    least_slots = max_streams if exact else 1
    needed = fixed + least_slots * typical_slot + min(wanted_context, _MIN_CONTEXT_PAGES) * page
    if free_bytes < needed:
        advice = "a lower --max-streams" if least_slots > 1 else "--dtype bfloat16, --quantize int8"
        raise DeviceMemoryError(
            f"this model needs {needed / 1e9:.1f} GB for {least_slots} stream{'s' * (least_slots > 1)} "
            f"({weights / 1e9:.1f} GB of it weights), and {free_bytes / 1e9:.1f} GB are free; "
            f"free some memory, or use {advice} or a larger device"
        )
    context_pages = min(wanted_context, (free_bytes - fixed - least_slots * typical_slot) // page)
    kept = dict.fromkeys(pipeline.stages, 0)
    for name, stage in pipeline.stages.items():
        if stage in batched and not isinstance(stage, WindowStage) and state_axes(stage) is not None:
            spare = free_bytes - fixed - least_slots * typical_slot - context_pages * page
            room = min(spare, (free_bytes - fixed) // _KEPT_SHARE, free_bytes if gpu else _CPU_CACHE_BYTES)
            most = _KEPT_BY_A_GENERATOR if isinstance(stage, GeneratorStage) else _KEPT_BY_A_TRANSFORM
            size = max(_state_bytes([stage], slots=1, pages=0), 1)
            kept[name] = min(room // size, most)
            fixed += kept[name] * size
    slots = min(max_streams, (free_bytes - fixed - context_pages * page) // typical_slot)
    # Long speech may take up to a third of the memory, which leaves room for a second model in the process.
    generous = min(free_bytes // 3, free_bytes if gpu else _CPU_CACHE_BYTES) // page
    useful_pages = min(slots * context_pages, max(context_pages + slots * typical_pages, generous))
    pages = min(useful_pages, (free_bytes - fixed - slots * slot) // page)
    # Chunks that double must be made at twice the speed of speech, which a CPU manages only for a small model.
    growth = 1 if gpu or is_small(pipeline) else 1 / 8
    plans = {
        name: _generator_plan(stage, slots, pages, context_pages, typical_pages, gpu=gpu)
        if isinstance(stage, GeneratorStage)
        else _transform_plan(stage, side_slots if stage in side else slots, growth, call_room, gpu=gpu)
        for name, stage in pipeline.stages.items()
    }
    for edge in pipeline.edges:
        source, target = plans[edge.source], plans[edge.target]
        if not edge.capacity and isinstance(source, GeneratorPlan) and isinstance(target, GeneratorPlan):
            plans[edge.target] = dataclasses.replace(target, source_pages=source.context_pages)
    return {name: dataclasses.replace(plan, kept=kept[name]) for name, plan in plans.items()}


def state_axes(stage: Stage) -> list[tuple[int, bool]] | None:
    """Returns, for each array of a stage's state, the axis that has its slots or pages, and whether they are pages.

    It returns None if some array has no such axis, since one stream's state could then not be copied.
    """
    base, *grown = (jax.tree.leaves(_abstract_state(stage, *sizes)) for sizes in ((2, 2), (3, 2), (2, 3)))
    axes = []
    for array, *others in zip(base, *grown, strict=True):
        changes = [
            (axis, is_paged, sizes)
            for is_paged, other in zip((False, True), others, strict=True)
            for axis, sizes in enumerate(zip(array.shape, other.shape, strict=True))
            if sizes[0] != sizes[1]
        ]
        if len(changes) != 1 or changes[0][2] != (2, 3):
            return None
        axes.append(changes[0][:2])
    return axes


def pages_for(rows: int) -> int:
    """Returns how many pages hold that many rows."""
    return -(-rows // PAGE_ROWS)


def bucket_for(size: int, buckets: tuple[int, ...]) -> int:
    """Returns the smallest bucket that holds `size`."""
    return next(bucket for bucket in buckets if bucket >= size)


def half_octave_bucket(size: int, least: int) -> int:
    """Returns the smallest of 8, 12, 16, 24, 32, 48 ... that holds `size`, starting at `least`, a power of two."""
    power = 1 << (max(size, least) - 1).bit_length()
    return power * 3 // 4 if least < size <= power * 3 // 4 else power


def _generator_plan(
    stage: GeneratorStage, slots: int, pages: int, context_pages: int, typical_pages: int, *, gpu: bool
) -> GeneratorPlan:
    # A step has room for a row of every stream, and for prompts beside them.
    if gpu:
        buckets = _up_to(_GPU_ROW_BUCKETS, max(8 * slots, 512))
    else:  # Every program costs a CPU memory too, and no step needs more single rows than there are streams.
        useful = tuple(size for size in _CPU_ROW_BUCKETS if size < 2 * slots or size >= _LEAST_PROMPT_BUCKET)
        buckets = _up_to(useful, max(4 * slots, 128))
    return GeneratorPlan(
        slots=slots,
        buckets=buckets,
        pages=pages,
        context_pages=min(context_pages, pages_for(stage.max_rows)),
        frame_width=stage.frame_width,
        frame_limit=stage.frame_limit,
        typical_pages=typical_pages,
        rewinds=stage.rewinds,
    )


def _transform_plan(stage: TransformStage, slots: int, growth: float, room: int, *, gpu: bool) -> TransformPlan:
    most, buckets = stage.chunking.most, _item_buckets(stage, slots, room, gpu=gpu)
    if isinstance(stage, WindowStage):
        return WindowPlan(slots=slots, buckets=buckets, max_chunk=most, item_s=stage.item_s, overlap=stage.overlap)
    if stage.chunking.sizes:
        return WholePlan(slots=slots, buckets=buckets, max_chunk=most)
    if block := stage.chunking.block:
        return TransformPlan(slots=slots, buckets=buckets, max_chunk=most, item_s=stage.item_s, block=block)
    return TransformPlan(slots=slots, buckets=buckets, max_chunk=most, chunk_growth=growth, item_s=stage.item_s)


def _item_buckets(stage: TransformStage, slots: int, room: int, *, gpu: bool) -> tuple[int, ...]:
    """Returns the sizes of a transform's calls. Those larger than one chunk must fit into `room` bytes together."""
    if stage.chunking.block or stage.chunking.sizes:
        return stage.chunking.sizes or (stage.chunking.most,)
    if isinstance(stage, WindowStage):  # A CPU gains nothing from company.
        useful = [size for size in _GPU_WINDOW_BUCKETS if gpu and size <= slots]
        return (1, *(size for size in useful[1:] if stage.item_bytes * 2 * size <= room))
    # Streams make a frame a step, continuations bring as much again, and a busy GPU lets steps pass between calls.
    sizes, largest = (_GPU_ITEM_BUCKETS, max(8 * slots, 64)) if gpu else (_CPU_ITEM_BUCKETS, max(2 * slots, 16))
    buckets = _up_to(sizes, largest)
    while max(buckets[:-1], default=0) >= stage.chunking.most and stage.item_bytes * sum(buckets) > max(room, 0):
        buckets = buckets[:-1]
    return buckets


def _state_bytes(stages: Sequence[Stage], *, slots: int, pages: int) -> int:
    return sum(num_bytes(_abstract_state(stage, slots, pages)) for stage in stages)


def _abstract_state(stage: Stage, slots: int, pages: int) -> Any:
    if isinstance(stage, GeneratorStage):
        plan = GeneratorPlan(slots=slots, buckets=(), pages=pages, context_pages=pages)
        return jax.eval_shape(lambda: stage.init_state(plan))
    return jax.eval_shape(lambda: stage.init_state(TransformPlan(slots=slots, buckets=()))) if slots else None


def _up_to(buckets: tuple[int, ...], size: int) -> tuple[int, ...]:
    return buckets[: buckets.index(bucket_for(min(size, buckets[-1]), buckets)) + 1]
