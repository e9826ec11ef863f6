"""The memory plan: how many slots and pages fit, and which shapes are compiled."""

import dataclasses
import functools
from typing import Any

import jax

from omnijax.errors import DeviceMemoryError
from omnijax.models.interfaces import CodecModel, TalkerModel
from omnijax.pallas_kernels import PAGE_ROWS

MAX_CONTEXT_ROWS = 8192
"""Prompt and speech together: about ten minutes. It sets the width of the page table that every step is sent."""

_MIN_CONTEXT_PAGES = 16
_FEWER_SEGMENTS = 128
_SMALL_TALKER_BYTES = 128 << 20
_CPU_CACHE_BYTES = 256 << 20  # A CPU's memory is other programs' too.
_TYPICAL_PAGES = 6  # a cloned voice and ten seconds of speech, with some to spare
# A GPU takes as long over a few rows as over one, so its buckets are sparse at the small end.
_GPU_ROW_BUCKETS: tuple[int, ...] = (16, 64, 128, 256, 384, 512, 768, 1024)
_GPU_FRAME_BUCKETS = (2, 16, 64, 128, 256, 512)
_CPU_ROW_BUCKETS: tuple[int, ...] = (1, 2, 4, 8, 16, 64, 128, 256, 512, 1024)
_LEAST_PROMPT_BUCKET = 16
_CPU_FRAME_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """Every size of an engine's state and programs."""

    slots: int
    pages: int
    context_pages: int  # the most that one stream may hold
    row_buckets: tuple[int, ...]
    frame_buckets: tuple[int, ...]
    chunk_growth: float = 1  # how much longer than one frame a chunk is, for each frame before it

    @property
    def context_rows(self) -> int:
        """The most rows that one stream may have."""
        return self.context_pages * PAGE_ROWS

    @functools.cached_property
    def talker_shapes(self) -> list[tuple[int, int]]:
        """(rows, segments) of each talker program. Every segment draws a frame, so a spare one is not free."""
        limits = (min(_FEWER_SEGMENTS, self.slots), self.slots)
        return sorted({(rows, min(rows, limit)) for rows in self.row_buckets for limit in limits})

    @functools.cached_property
    def codec_shapes(self) -> list[tuple[int, int]]:
        """(frames, segments) of each codec program. In a large call, chunks average more than four frames."""
        return [(frames, min(frames, self.slots, max(frames // 4, 32))) for frames in self.frame_buckets]

    def talker_shape(self, rows: int, segments: int) -> tuple[int, int]:
        """The smallest of `talker_shapes` that holds that much."""
        return next(shape for shape in self.talker_shapes if shape[0] >= rows and shape[1] >= segments)

    def codec_shape(self, frames: int, segments: int) -> tuple[int, int]:
        """The smallest of `codec_shapes` that holds that much."""
        return next(shape for shape in self.codec_shapes if shape[0] >= frames and shape[1] >= segments)


def num_bytes(tree: Any) -> int:
    """The size of a pytree of arrays or of their shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def is_small(talker: TalkerModel) -> bool:
    """Whether a CPU can run several of its streams faster than speech."""
    return num_bytes(talker) < _SMALL_TALKER_BYTES


def make_plan(
    talker: TalkerModel, codec: CodecModel | None, free_bytes: int, *, max_streams: int, gpu: bool, exact: bool = False
) -> Plan:
    """Fits the weights and up to `max_streams` slots into `free_bytes`; with `exact`, that many or an error.

    The models may be abstract, so that this can refuse before anything is loaded or compiled.
    """
    page = num_bytes(jax.eval_shape(lambda: talker.backbone.empty_cache(1)))
    slot = num_bytes(jax.eval_shape(lambda: (talker.empty_history(1), codec and codec.empty_decoder_state(1))))
    weights = num_bytes((talker, codec))
    # A step's temporaries grow with the model and, through the buckets, with the number of slots.
    fixed = weights + weights // 8 + num_bytes(jax.eval_shape(lambda: codec and codec.empty_encoder_state(1)))
    slot += slot // 8
    typical_slot = slot + _TYPICAL_PAGES * page

    wanted_context = -(-min(talker.max_rows, MAX_CONTEXT_ROWS) // PAGE_ROWS)
    least_slots = max_streams if exact else 1
    needed = fixed + least_slots * typical_slot + min(wanted_context, _MIN_CONTEXT_PAGES) * page
    if free_bytes < needed:
        advice = "a lower --max-streams" if least_slots > 1 else "--dtype bfloat16"
        raise DeviceMemoryError(
            f"this model needs {needed / 1e9:.1f} GB for {least_slots} stream{'s' * (least_slots > 1)} "
            f"({weights / 1e9:.1f} GB of it weights), and {free_bytes / 1e9:.1f} GB are free; "
            f"free some memory, or use {advice} or a larger device"
        )
    context_pages = min(wanted_context, (free_bytes - fixed - least_slots * typical_slot) // page)
    slots = min(max_streams, (free_bytes - fixed - context_pages * page) // typical_slot)
    # Long speech may take up to a third of the memory, which leaves room for a second model in the process.
    generous = min(free_bytes // 3, free_bytes if gpu else _CPU_CACHE_BYTES) // page
    useful_pages = min(slots * context_pages, max(context_pages + slots * _TYPICAL_PAGES, generous))

    rows, frames = (_GPU_ROW_BUCKETS, _GPU_FRAME_BUCKETS) if gpu else (_CPU_ROW_BUCKETS, _CPU_FRAME_BUCKETS)
    if not gpu:  # Every program costs a CPU memory too, and no step needs more single rows than there are streams.
        rows = tuple(size for size in rows if size < 2 * slots or size >= _LEAST_PROMPT_BUCKET)
    return Plan(
        slots=slots,
        pages=min(useful_pages, (free_bytes - fixed - slots * slot) // page),
        context_pages=context_pages,
        # Room for a row of every stream and for prompts beside them.
        row_buckets=_up_to(rows, max(8 * slots, 512) if gpu else max(4 * slots, 128)),
        # Streams make a frame a step, continuations bring as much again, and a busy GPU lets steps pass between calls.
        frame_buckets=_up_to(frames, max(8 * slots, 64) if gpu else max(2 * slots, 16)),
        # Chunks that double must be made at twice the speed of speech, which a CPU manages only for a small talker.
        chunk_growth=1 if gpu or is_small(talker) else 1 / 8,
    )


def bucket_for(size: int, buckets: tuple[int, ...]) -> int:
    """The smallest bucket that holds `size`."""
    return next(bucket for bucket in buckets if bucket >= size)


def _up_to(buckets: tuple[int, ...], size: int) -> tuple[int, ...]:
    return buckets[: buckets.index(bucket_for(min(size, buckets[-1]), buckets)) + 1]
