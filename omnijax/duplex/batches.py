"""Turns the scheduler's steps into the arrays that the programs take, padded to the shapes that are compiled."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from omnijax.duplex.choosing import Choices
from omnijax.duplex.context import Move
from omnijax.duplex.model import Facts
from omnijax.duplex.options import DuplexOptions
from omnijax.duplex.plan import DuplexPlan
from omnijax.duplex.scheduler import Hear, Shift, Talk, Think
from omnijax.duplex.steps import HearBatch, ShiftBatch, TalkBatch, ThinkBatch
from omnijax.engine.plan import bucket_for
from omnijax.engine.steps import UPLOADED_ROWS
from omnijax.models.sampling import Sampling
from omnijax.pallas_kernels import PAGE_ROWS, Segments

NO_SHIFT = Shift(np.zeros(0, np.int32), Move(0, 0, 0))

_DRAWS_PER_UNIT = 512  # A draw's noise depends on its unit's index times this, plus its own.
_NO_SAMPLING, _SAMPLING_TYPES = (0, 0, 1, 1, 0, 0, 0, 0), "fifffIIi"
_NO_CHOICE, _CHOICE_TYPES = (-1, 0, 0, 0, 0, 0, 1), "iiiiiif"


def hear_batches(step: Hear, plan: DuplexPlan, facts: Facts, least: int = 0) -> Iterator[HearBatch]:
    """Yields the calls of the audio encoder, each for at least `least` units."""
    for first in range(0, max(len(step.units), 1), plan.hearers[-1]):
        units = step.units[first : first + plan.hearers[-1]]
        size = bucket_for(max(len(units), least), plan.hearers)
        samples: Any = _table([work.push.samples for _, work in units], size, facts.unit_samples, "f")
        yield HearBatch(samples, *_columns([(call.slot, work.index) for call, work in units], (0, -1), "ii", size))


def think_batch(step: Think, plan: DuplexPlan, facts: Facts, least: int = 0) -> ThinkBatch:
    """Returns a step of the thinker, with at least `least` rows."""
    rows = bucket_for(max(sum(len(span.read.ids) for span in step.spans), least), plan.rows)
    size, samplings, choices = min(rows, plan.segments), list[tuple](), list[tuple]()
    for call, _, _, work, draw, forced in step.spans:
        if not work:
            samplings.append(_NO_SAMPLING)
            choices.append(_NO_CHOICE)
            continue
        options = work.options
        drawing = options.temperature, options.top_k, options.top_p, options.repetition_penalty
        samplings.append(_sampling(drawing, options, work.index, draw))
        rules = options.character_cap, options.length_penalty
        choices.append((draw, forced, call.in_turn, work.index == 0, call.first_output(work), *rules))
    segments = [(span.call.slot, span.read.position, len(span.read.ids)) for span in step.spans]
    return ThinkBatch(
        _packed([span.read.ids for span in step.spans], rows),
        Segments(*_columns(segments, (0, 0, 0), "iii", size)),
        _table([span.pages for span in step.spans], size, plan.context_pages),
        Sampling(*_columns(samplings, _NO_SAMPLING, _SAMPLING_TYPES, size)),
        Choices(*_columns(choices, _NO_CHOICE, _CHOICE_TYPES, size)),
        _packed([facts.controls], len(facts.controls)),
    )


def vector_blocks(step: Think) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the vectors of a step's rows in the blocks that `upload_step` takes."""
    if parts := [span.read.vectors for span in step.spans if span.read.vectors is not None]:
        vectors = np.concatenate(parts)
        for first in range(0, len(vectors), UPLOADED_ROWS):
            block = vectors[first : first + UPLOADED_ROWS]
            yield np.array([first], np.int32), np.pad(block, ((0, UPLOADED_ROWS - len(block)), (0, 0)))


def talk_batch(step: Talk, plan: DuplexPlan, facts: Facts) -> TalkBatch:
    """Returns a step of the talker."""
    size, turns, samplings = plan.talkers, [each.turn for each in step.talkers], []
    for _, work, _, _ in step.talkers:
        each = work.options
        drawing = each.talker_temperature, each.talker_top_k, each.talker_top_p, each.talker_repetition_penalty
        samplings.append(_sampling(drawing, each, work.index, len(work.codes)))
    segments = [(call.slot, turn.position, len(turn.unread)) for call, _, turn, _ in step.talkers]
    recent = [([-1] * facts.penalised_codes + turn.recent_codes)[-facts.penalised_codes :] for turn in turns]
    ids, sources = _columns([row for turn in turns for row in turn.unread], (0, 0), "ii", plan.talker_rows)
    return TalkBatch(
        ids,
        sources,
        Segments(*_columns(segments, (0, 0, 0), "iii", size)),
        _table([turn.pages for turn in turns], size, plan.turn_pages),
        Sampling(*_columns(samplings, _NO_SAMPLING, _SAMPLING_TYPES, size)),
        _packed([[each.first_end for each in step.talkers]], size),
        _table(recent, size, facts.penalised_codes),
        _table([], size, facts.unit_codes),
    )


def shift_batch(step: Shift, plan: DuplexPlan) -> ShiftBatch:
    """Returns a move of some rows."""
    source, target, count = step.move

    def places(first: int, padding: int) -> Any:
        page, row = np.divmod(np.arange(first, first + count, dtype=np.int32), PAGE_ROWS)
        return np.pad(step.pages[page] * PAGE_ROWS + row, (0, plan.moved_rows - count), constant_values=padding)

    return ShiftBatch(places(source, 0), places(target, -1), _packed([[target - source]], 1))


def _sampling(drawing: tuple[float, int, float, float], options: DuplexOptions, unit: int, draw: int) -> tuple:
    temperature, *rest = drawing
    index = (unit * _DRAWS_PER_UNIT + draw) % 2**30
    return 0 if options.greedy else temperature, *rest, 0, options.seed >> 32, options.seed & 0xFFFFFFFF, index


def _columns(rows: Sequence[tuple], padding: tuple, types: str, size: int) -> list[Any]:
    padded = [*rows, *[padding] * (size - len(rows))]
    return [np.array(column, kind) for column, kind in zip(zip(*padded, strict=True), types, strict=True)]


def _table(rows: Sequence[Any], height: int, width: int, kind: str = "i") -> Any:
    table = np.zeros((height, width), kind)
    for line, row in zip(table, rows, strict=False):
        line[: len(row)] = row
    return table


def _packed(parts: Sequence[Any], size: int) -> Any:
    return _table([np.concatenate(parts)] if parts else [], 1, size)[0]
