"""Turns the scheduler's spans into a step's inputs, padded to a bucket.

They are put together as bytes. NumPy would take a call for each stream or field, and give up the GIL in many of them.
"""

import itertools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from omnijax.engine.plan import Plan
from omnijax.engine.request import SETTINGS
from omnijax.engine.scheduler import MAX_CHUNK_FRAMES, Span
from omnijax.engine.steps import ON_DEVICE, CodecInputs, TalkerInputs
from omnijax.models.sampling import Sampling
from omnijax.pallas_kernels import Segments

_PLACE = struct.Struct("4i")
_NO_SPAN = _PLACE.pack(0, 0, 0, -1) + b"".join(struct.pack(kind, kind == "f") for kind in SETTINGS.values())


def talker_inputs(
    spans: Sequence[Span], plan: Plan, num_codebooks: int, at_least: int = 0, streams: int = 0
) -> TalkerInputs:
    """Inputs of the smallest shape that holds the spans, `at_least` rows and `streams` segments."""
    size, count = plan.talker_shape(max(at_least, sum([span.length for span in spans])), max(streams, len(spans)))
    records = [
        _PLACE.pack(stream.slot, position, length, position + length - stream.prompt_rows) + stream.settings
        for stream, position, length in spans
    ]
    slot, position, length, frame_index, *settings = _columns(records, count, _NO_SPAN)
    fields = {name: column.view(kind) for (name, kind), column in zip(SETTINGS.items(), settings, strict=True)}
    width = 4 * plan.context_pages
    pages = [span.stream.pages.tobytes().ljust(width, b"\0") for span in spans]
    rows = _packed(spans, [span.stream.request.rows for span in spans], (size, 1 + num_codebooks))
    if any(span.stream.feed for span in spans):
        _feed_text(rows, spans)
    sampling = Sampling(frame_index=frame_index, **fields)
    return TalkerInputs(rows, Segments(slot, position, length), _table(pages, count, bytes(width)), sampling)


def codec_inputs(spans: Sequence[Span], plan: Plan, num_codebooks: int, at_least: int = 0) -> CodecInputs:
    """Inputs of the smallest bucket that holds the spans and `at_least` frames."""
    if not all(span.stream.streamed for span in spans):
        # A tail is padded to a whole chunk, so that `omnijax say` needs one codec program and not one for each length.
        at_least = max(at_least, MAX_CHUNK_FRAMES)
    size, count = plan.codec_shape(max(at_least, sum(span.length for span in spans)), len(spans))
    codes = _packed(spans, [span.stream.primer for span in spans], (size, num_codebooks))
    if spans and not spans[0].stream.steady:
        _send_frames(codes, spans)
    records = [_PLACE.pack(stream.slot, position, length, len(stream.primer)) for stream, position, length in spans]
    *segments, primer_frames = _columns(records, count, bytes(_PLACE.size))
    return CodecInputs(codes, Segments(*segments), primer_frames)


def _packed(spans: Sequence[Span], known: Sequence[np.ndarray], shape: tuple[int, int]) -> Any:
    packed, start = np.full(shape, ON_DEVICE, np.int32), 0
    for (_, position, length), values in zip(spans, known, strict=True):
        if position < len(values):
            part = values[position : position + length]
            packed[start : start + len(part)] = part
        start += length
    return packed


def _feed_text(rows: np.ndarray, spans: Sequence[Span]) -> None:
    for span, end in zip(spans, itertools.accumulate(span.length for span in spans), strict=True):
        if (feed := span.stream.feed) and 0 < span.frame_index <= len(feed.ids):
            rows[end - 1, 0] = feed.ids[span.frame_index - 1]


def _send_frames(codes: np.ndarray, spans: Sequence[Span]) -> None:
    for span, end in zip(spans, itertools.accumulate(span.length for span in spans), strict=True):
        first = span.position - len(span.stream.primer)
        if frames := span.stream.frames[max(first, 0) : max(first + span.length, 0)]:
            codes[end - len(frames) : end] = frames


def _table(records: list[bytes], count: int, padding: bytes) -> Any:
    """[count, words]"""
    return np.frombuffer(bytearray().join([*records, padding * (count - len(records))]), np.int32).reshape(count, -1)


def _columns(records: list[bytes], count: int, padding: bytes) -> Any:
    return _table(records, count, padding).T.copy()
