"""Turns the scheduler's spans into a step's inputs, padded to a bucket. NumPy, on the host."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from omnijax.engine.plan import Plan
from omnijax.engine.scheduler import MAX_CHUNK_FRAMES, Span
from omnijax.engine.steps import ON_DEVICE, CodecInputs, TalkerInputs
from omnijax.models.sampling import Sampling
from omnijax.pallas_kernels import Segments


def talker_inputs(
    spans: Sequence[Span], plan: Plan, num_codebooks: int, at_least: int = 0, streams: int = 0
) -> TalkerInputs:
    """Inputs of the smallest shape that holds the spans, `at_least` rows and `streams` segments."""
    size, count = plan.talker_shape(max(at_least, sum(span.length for span in spans)), max(streams, len(spans)))
    requests = [span.stream.request for span in spans]
    page_table: Any = np.zeros((count, plan.context_pages), np.int32)
    for pages, span in zip(page_table, spans, strict=False):
        pages[: len(span.stream.pages)] = span.stream.pages
    sampling = Sampling(
        temperature=_column([r.temperature for r in requests], count, np.float32, 1),
        top_k=_column([r.top_k for r in requests], count),
        top_p=_column([r.top_p for r in requests], count, np.float32, 1),
        repetition_penalty=_column([r.repetition_penalty for r in requests], count, np.float32, 1),
        stop_temperature=_column([r.stop_temperature for r in requests], count, np.float32, 1),
        seed_high=_column([r.seed >> 32 for r in requests], count, np.uint32),
        seed_low=_column([r.seed & 0xFFFFFFFF for r in requests], count, np.uint32),
        frame_index=_column([span.frame_index for span in spans], count, padding=-1),
        repetition_window=_column([r.repetition_window for r in requests], count),
        num_codebooks=_column([r.num_codebooks for r in requests], count),
    )
    rows = _packed(spans, [r.rows for r in requests], (size, 1 + num_codebooks))
    if any(r.feed for r in requests):
        _feed_text(rows, spans)
    return TalkerInputs(rows, _segments(spans, count), page_table, sampling)


def codec_inputs(spans: Sequence[Span], plan: Plan, num_codebooks: int, at_least: int = 0) -> CodecInputs:
    """Inputs of the smallest bucket that holds the spans and `at_least` frames."""
    if not all(span.stream.streamed for span in spans):
        # A tail is padded to a whole chunk, so that `omnijax say` needs one codec program and not one for each length.
        at_least = max(at_least, MAX_CHUNK_FRAMES)
    size, count = plan.codec_shape(max(at_least, sum(span.length for span in spans)), len(spans))
    primers = [span.stream.primer for span in spans]
    codes = _packed(spans, primers, (size, num_codebooks))
    if spans and not spans[0].stream.steady:
        _send_frames(codes, spans)
    return CodecInputs(codes, _segments(spans, count), _column([len(primer) for primer in primers], count))


def _packed(spans: Sequence[Span], known: Sequence[np.ndarray], shape: tuple[int, int]) -> Any:
    packed, start = np.full(shape, ON_DEVICE, np.int32), 0
    for span, values in zip(spans, known, strict=True):
        if span.position < len(values):
            part = values[span.position : span.position + span.length]
            packed[start : start + len(part)] = part
        start += span.length
    return packed


def _feed_text(rows: np.ndarray, spans: Sequence[Span]) -> None:
    for span, end in zip(spans, itertools.accumulate(span.length for span in spans), strict=True):
        if (feed := span.stream.request.feed) and 0 < span.frame_index <= len(feed.ids):
            rows[end - 1, 0] = feed.ids[span.frame_index - 1]


def _send_frames(codes: np.ndarray, spans: Sequence[Span]) -> None:
    for span, end in zip(spans, itertools.accumulate(span.length for span in spans), strict=True):
        first = span.position - len(span.stream.primer)
        if frames := span.stream.frames[max(first, 0) : max(first + span.length, 0)]:
            codes[end - len(frames) : end] = frames


def _segments(spans: Sequence[Span], count: int) -> Segments:
    return Segments(
        slot=_column([span.stream.slot for span in spans], count),
        position=_column([span.position for span in spans], count),
        length=_column([span.length for span in spans], count),
    )


def _column(values: Sequence[float], count: int, dtype: type = np.int32, padding: int = 0) -> Any:
    column: np.ndarray = np.full(count, padding, dtype)
    column[: len(values)] = values
    return column
