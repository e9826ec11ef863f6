"""Turns the scheduler's spans into a step's inputs, padded to a bucket.

They are put together as bytes. NumPy would take a call for each stream or field, and give up the GIL in many of them.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from omnijax.engine.pipeline import GeneratorStage, SourceRows, Stage, TransformStage, Windows, WindowStage
from omnijax.engine.plan import GeneratorPlan
from omnijax.engine.request import HAS_VECTOR, SETTINGS
from omnijax.engine.steps import IN_EDGE, ON_DEVICE, UPLOADED_ROWS, GeneratorBatch, TransformBatch, WindowBatch
from omnijax.engine.stream import GeneratorProgress, Span
from omnijax.models.sampling import Sampling
from omnijax.pallas_kernels import Segments

_PLACE = struct.Struct("4i")
_NO_SPAN = _PLACE.pack(0, 0, 0, -1) + b"".join(struct.pack(kind, kind == "f") for kind in SETTINGS.values())


def fits_batch(stage: Stage, given: Any, *, opens: bool) -> bool:
    """Tells whether a request's input has the stage's shapes. If not, it would make a step fail for other requests."""
    item_shape = given.items.shape[1:]
    if isinstance(stage, GeneratorStage):
        row_shape = (stage.row_width,)
        fits = given.rows.shape[1:] == row_shape and len(item_shape) == 1 and item_shape <= row_shape
        if fits and (stage.vector_width or given.vectors is not None):
            count = np.count_nonzero(given.rows[:, -1] == HAS_VECTOR)
            fits = not count if given.vectors is None else given.vectors.shape == (count, stage.vector_width)
        return fits and len(given.extras) == stage.num_extras
    if isinstance(stage, WindowStage):
        return (
            item_shape == stage.item_shape
            and len(given.settings) == 4 * stage.num_settings
            and (given.noise is None or given.noise.shape[1:] == (stage.noise_width,))
            and (given.opening is not None) == opens
        )
    return item_shape == stage.item_shape


def batch_of(stage: Stage, plan: Any, spans: Sequence[Span], items: int = 0, segments: int = 0) -> Any:
    """Returns a step's inputs, in the smallest shape that holds the spans and at least `items` and `segments`."""
    if isinstance(stage, WindowStage):
        return _window_batch(stage, spans, plan.shape_for(items, max(segments, len(spans)))[1])
    items, segments = max(items, sum([span.length for span in spans])), max(segments, len(spans))
    if isinstance(stage, GeneratorStage):
        return _generator_batch(stage, plan, spans, *plan.shape_for(items, segments))
    if not all(span.progress.stream.streamed for span in spans):
        # A tail is padded to a whole chunk, so that `omnijax say` needs one codec program and not one for each length.
        items = max(items, min(plan.max_chunk, plan.buckets[-1]))
    return _transform_batch(stage, spans, *plan.shape_for(items, segments))


def vector_blocks(spans: Sequence[Span], width: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the inputs of each upload that a generator's step needs first. Most steps need none."""
    parts = [
        progress.input.vectors[slice(*np.searchsorted(progress.vector_rows, [first, first + length]))]
        for progress, first, length in spans
        if first < progress.prompt_rows and len(progress.vector_rows)
    ]
    count = sum(map(len, parts))
    if count:
        vectors = np.concatenate([*parts, np.zeros((-count % UPLOADED_ROWS, width))], dtype=np.float32)
        for first in range(0, count, UPLOADED_ROWS):
            yield np.array([first], np.int32), vectors[first : first + UPLOADED_ROWS]


def _generator_batch(
    stage: GeneratorStage, plan: GeneratorPlan, spans: Sequence[Span], size: int, count: int
) -> GeneratorBatch:
    records = [
        _PLACE.pack(progress.stream.slot, position, length, position + length - progress.prompt_rows)
        + progress.settings
        for progress, position, length in spans
    ]
    slot, position, length, frame_index, *settings = _columns(records, count, _NO_SPAN)
    fields = {name: column.view(kind) for (name, kind), column in zip(SETTINGS.items(), settings, strict=True)}
    pages = _page_table((span.progress for span in spans), count, plan.context_pages)

    rows: Any = np.full((size, stage.row_width), ON_DEVICE, np.int32)
    start = 0
    for progress, first, num_rows in spans:
        if first < progress.prompt_rows:
            rows[start : start + num_rows] = progress.input.rows[first : first + num_rows]
        elif (index := first - progress.prompt_rows) < progress.num_items or index < progress.steps_replayed:
            _fill_row(rows[start], progress, index)
        start += num_rows
    batch = GeneratorBatch(rows, Segments(slot, position, length), pages, Sampling(frame_index=frame_index, **fields))
    if plan.source_pages:
        pages = _page_table((span.progress.source for span in spans), count, plan.source_pages)
        counts: Any = np.array([span.progress.source_rows for span in spans] + [0] * (count - len(spans)), np.int32)
        batch = batch._replace(source=SourceRows(pages, counts))
    if stage.num_extras:
        extras = _table([span.progress.extras for span in spans], count, bytes(4 * stage.num_extras))
        batch = batch._replace(extras=extras.view(np.float32))
    return batch


def _page_table(holders: Iterable[GeneratorProgress], count: int, pages: int) -> Any:
    return _table([holder.pages.tobytes().ljust(4 * pages, b"\0") for holder in holders], count, bytes(4 * pages))


def _fill_row(row: np.ndarray, progress: GeneratorProgress, index: int) -> None:
    """Writes what the host knows of the row that follows frame `index`."""
    if index < progress.steps_replayed:  # What was heard counts, even if rounding now draws something else.
        row[-len(progress.drawn[index]) :] = progress.drawn[index]
    if index < len(progress.items):
        row[: len(progress.items[index])] = progress.items[index]
    elif progress.source and index < progress.num_items:
        row[: progress.source.plan.frame_width] = IN_EDGE


def _transform_batch(stage: TransformStage, spans: Sequence[Span], size: int, count: int) -> TransformBatch:
    items: Any = np.full((size, *stage.item_shape), ON_DEVICE if stage.item_dtype == "int32" else 0, stage.item_dtype)
    records, start = [], 0
    for progress, position, length in spans:
        first = position - progress.num_given
        if first < 0:
            given = progress.input.items[position : position + length]
            items[start : start + len(given)] = given
        if later := progress.items[max(first, 0) : max(first + length, 0)]:
            place = start + max(-first, 0)
            items[place : place + len(later)] = later
        records.append(_PLACE.pack(progress.stream.slot, position, length, progress.num_given))
        start += length
    *segments, num_given = _columns(records, count, bytes(_PLACE.size))
    return TransformBatch(items, Segments(*segments), num_given)


def _window_batch(stage: WindowStage, spans: Sequence[Span], count: int) -> WindowBatch:
    width = stage.overlap.past + stage.chunking.most + stage.overlap.ahead
    items: Any = np.zeros((count, width, *stage.item_shape), np.int32)
    noise: Any = np.full((count, width, stage.noise_width), np.nan, np.float32)
    records = []
    for index, (progress, position, _) in enumerate(spans):
        start = position - stage.overlap.past
        for target, given in ((items, progress.items), (noise, progress.input.noise)):
            if given is not None and len(part := given[max(start, 0) : start + width]):
                target[index, max(-start, 0) :][: len(part)] = part
        records.append(_PLACE.pack(progress.stream.slot, position, progress.num_items, 0) + progress.input.settings)
    table = _table(records, count, bytes(_PLACE.size + 4 * stage.num_settings))
    slot, position, total = table[:, :3].T
    return WindowBatch(items, Windows(slot, position, total, table[:, 4:].view(np.uint32), noise))


def _table(records: list[bytes], count: int, padding: bytes) -> Any:
    """Returns the records, padded to `count`, as int32 [count, words]."""
    return np.frombuffer(bytearray().join([*records, padding * (count - len(records))]), np.int32).reshape(count, -1)


def _columns(records: list[bytes], count: int, padding: bytes) -> Any:
    return _table(records, count, padding).T.copy()
