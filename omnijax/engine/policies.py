"""Decides what goes into one step, for each kind of stage."""

import bisect
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from omnijax.engine.admission import BACKGROUND_SHARE
from omnijax.engine.pages import PagePool
from omnijax.engine.plan import GeneratorPlan, TransformPlan, WholePlan, WindowPlan, bucket_for
from omnijax.engine.stream import GeneratorProgress, Span, Stream, TransformProgress, WindowProgress
from omnijax.pallas_kernels import PAGE_ROWS

STEPS_TO_DELIVER = 3
"""A chunk that misses this round is queued in the next, and handed out after the one after."""

_BUSY_STREAMS = 24
_SPACING_STREAMS = (_BUSY_STREAMS, 96)  # From each of these on, one more round passes between a transform's calls.
_PROMPT_SPREAD_STEPS = 2
_PROMPT_ROWS_PER_STREAM = 5  # in a busy step; a cloned sentence needs about 3
_ROWS_WORTH_A_STEP = 2000  # one stream's wait of a step, in the time that a row takes
_LONG_PROMPT = 512  # rows or items. A new listener's longer one takes the room that others leave.
_OVERLOAD = 1 / 16  # what background streams may add to a device that listeners fill
_GATHER_S = 0.04
# Among windows, a stream that is not playing ranks with a player that has this much sound left.
_NEWCOMER_LEAD_S, _BACKGROUND_LEAD_S = 0.15, 1.0
_OPENINGS_IN_A_STEP = 4  # Each adds to the step's time, and the players wait for them all.
_DRY_AT = operator.attrgetter("stream.dry_at")

# How much a stream needs a transform's next step. An enum's members would be looked up too slowly for every stream.
_SPARE = 0  # It has items that could fill a call's padding.
_BULK = 1  # It has a complete chunk that nobody is listening to, or a long primer.
_GROWN = 2  # Its next chunk is complete.
_SOON = 3  # Its first or last output waits.
_NOW = 4  # Its player is about to run dry.


class Round(NamedTuple):
    """Describes the round that is being planned, in which each stage may take one step."""

    now: float
    round_s: float  # how long a round has lately taken
    generating: bool  # whether a generator has a step in it


class GeneratorPolicy:
    """Gives a row to every stream that is generating, and fills the rest of a bucket with prompt rows."""

    def __init__(self, plan: GeneratorPlan) -> None:
        self._plan, self.pages = plan, PagePool(plan)
        self._steps, self._background_turn, self._overload = 0, 0, 0.0

    def next_step(self, capacity: int, prompt_rows: int = 2**30) -> list[Span]:
        """Returns the spans of the next step, driest player first, and counts them as queued.

        While someone is listening, background streams take turns in what the listeners leave of `capacity`.
        The step is sized for at most `prompt_rows` rows of prompts.
        """
        self._steps += 1
        ready = [holder for holder in self.pages.holders if holder.can_step()]
        ready = sorted(ready if len(ready) <= capacity else self._rationed(ready, capacity), key=_DRY_AT)
        generating = [(each, 1) for each in ready if each.rows_queued >= each.prompt_rows]
        reading = [each for each in ready if each.rows_queued < each.prompt_rows]
        if self._steps % BACKGROUND_SHARE:  # Now and then the oldest prompt goes first, whatever it is.
            reading.sort(key=_can_wait)
        prompts = [(each, min(each.prompt_rows, each.stop_at) - each.rows_queued) for each in reading]
        total = len(generating) + min(sum(left for _, left in prompts), prompt_rows)
        room, spans = self._rows_to_fill(total, len(generating)), []
        for progress, wanted in generating + prompts:
            end = progress.rows_queued + (length := wanted if wanted < room else room)
            if length and (end <= len(progress.pages) * PAGE_ROWS or self.pages.grow(progress, end)):
                spans.append(Span(progress, progress.rows_queued, length))
                progress.queue(end)
                room -= length
        return spans

    def _rationed(self, ready: list[GeneratorProgress], capacity: int) -> list[GeneratorProgress]:
        listeners = [each for each in ready if each.stream.streamed]
        background = [each for each in ready if not each.stream.streamed]
        if not listeners or not background:
            return ready
        extra, self._overload = divmod(self._overload + _OVERLOAD * capacity, 1)
        count, first = max(capacity - len(listeners), int(extra)), self._background_turn % len(background)
        self._background_turn = first + count
        return listeners + (background[first:] + background[:first])[:count]

    def _rows_to_fill(self, wanted: int, generating: int) -> int:
        """Chooses a bucket. Padding slows every stream, and a smaller bucket holds back one prompt by a step."""
        buckets = self._plan.buckets
        if generating >= _BUSY_STREAMS:
            # Requests end, and so arrive, in bunches. Spread out, their prompts ride on weights that are read anyway.
            spread = (wanted - generating) // _PROMPT_SPREAD_STEPS
            wanted = min(wanted, generating + max(_PROMPT_ROWS_PER_STREAM * generating, spread))
        larger = bucket_for(min(wanted, buckets[-1]), buckets)
        smaller = max((size for size in buckets if generating < size <= wanted), default=larger)
        return smaller if (larger - wanted) * generating > _ROWS_WORTH_A_STEP else larger


class TransformPolicy:
    """Takes the waiting items of the streams that need a chunk, as far as they fit.

    A codec's call has a fixed cost of about a hundred frames. So a busy engine lets rounds pass between calls,
    unless a player would run dry, and fills each call's bucket exactly.
    """

    def __init__(self, plan: TransformPlan) -> None:
        self._plan, self._rounds_since_step = plan, 0

    def next_step(self, running: Sequence[TransformProgress], this: Round) -> list[Span]:
        """Returns the spans of the next step, neediest first, and counts them as queued. There may be none."""
        self._rounds_since_step += 1
        plan, spacing = self._plan, 1 + bisect.bisect(_SPACING_STREAMS, len(running))
        due_by, alone = this.now + STEPS_TO_DELIVER * this.round_s, len(running) == 1
        needs, items = {}, [0] * (_NOW + 1)
        for progress in running:
            if (waiting := progress.num_waiting) > 0:
                needs[progress] = need = self._need(progress, waiting, due_by, alone)
                items[need] += waiting
        items = [sum(items[least:]) for least in range(len(items))]
        largest = plan.buckets[-1]
        can_wait = self._rounds_since_step < spacing and this.generating and items[_SOON] < largest
        if not items[_BULK] or (can_wait and not items[_NOW]):
            return []
        self._rounds_since_step = 0
        least, (room, max_spans) = _BULK, plan.shapes[-1]
        if spacing > 1:
            filled = max((size for size in plan.buckets if size <= items[_BULK]), default=0)
            pressing = min(sum(need >= _SOON for need in needs.values()), max_spans)
            room, max_spans = plan.shape_for(min(max(filled, items[_SOON]), largest), pressing)
            least = _SPARE
        due, spans = [progress for progress, need in needs.items() if need >= least], []
        due.sort(key=lambda p: (-needs[p], p.stream.dry_at if needs[p] > _SPARE else -p.num_waiting))
        for progress in due[:max_spans]:
            if length := min(room, progress.num_waiting):
                spans.append(Span(progress, progress.position, length))
                progress.position += length
                room -= length
        return spans

    def _need(self, progress: TransformProgress, waiting: int, due_by: float, alone: bool) -> int:
        """Ranks a stream. One whose player would run dry before `due_by` cannot wait for a later step."""
        plan, stream, position = self._plan, progress.stream, progress.position
        made = position - progress.skipped
        # A lone stream is left to the rules below, so that its bytes never depend on timing.
        if (
            stream.streamed
            and made > 0
            and not alone
            and stream.dry_at + (position - progress.delivered) * plan.item_s < due_by
        ):
            return _NOW
        if made < 0 and progress.skipped > _LONG_PROMPT and not stream.follows:
            return _BULK
        if made < stream.streamed or not (progress.source and progress.source.can_step()):
            return _SOON
        # As a rule 1, 2, 4 ... items: each chunk may take as long to make as all those before it take to play.
        grown = waiting >= plan.max_chunk or (stream.streamed and waiting > made * plan.chunk_growth)
        return _SPARE if not grown else _GROWN if stream.streamed else _BULK


class PiecePolicy:
    """Packs whole pieces of the streams' input into the stage's one shape, the streams taking turns.

    A stream is cut at fixed places and each piece is padded to whole blocks, so its output never depends on the load.
    """

    def __init__(self, plan: TransformPlan) -> None:
        self._plan, self._last_step_at = plan, -math.inf
        self._turns: dict[TransformProgress, float] = {}  # when each stream came, or last had a piece taken

    def next_step(self, running: Sequence[TransformProgress], this: Round) -> list[Span]:
        """Returns the spans of the next step, and counts them as queued. There may be none."""
        plan, room, spans = self._plan, self._plan.max_chunk, []
        self._turns = {progress: self._turns.get(progress, self._last_step_at) for progress in running}
        ready = [each for each in running if each.num_waiting >= (plan.max_chunk if each.is_open else 1)]
        for progress in sorted(ready, key=lambda each: (self._turns[each], each.position)):
            length = -(-min(progress.num_waiting, plan.max_chunk) // plan.block) * plan.block
            if length <= room:
                spans.append(Span(progress, progress.position, length))
                room -= length
        # A call costs the same however full it is, so one that closely follows another waits for more to carry.
        all_new = len(spans) == len(ready) and not any(span.position for span in spans)
        may_grow = all_new and room and len(running) < plan.slots
        if not spans or (may_grow and this.now < self._last_step_at + _GATHER_S):
            return []
        self._last_step_at = this.now
        for progress, _, length in spans:
            progress.position += length
            self._turns[progress] = this.now
        return spans


class WholePolicy:
    """Gives each request a step of its own, in the order of their coming."""

    def next_step(self, running: Sequence[TransformProgress], this: Round) -> list[Span]:
        """Returns the span of the next step, if there is one, and counts it as queued."""
        for progress in running:
            if (length := progress.num_waiting) > 0 and not progress.is_open:
                progress.position += length
                return [Span(progress, progress.position - length, length)]
        return []


class WindowPolicy:
    """Keeps one step under way, so that the generators never wait for it and windows gather meanwhile.

    A window costs much arithmetic, so a step is never padded: those that do not fill a bucket go into the next.
    """

    def __init__(self, plan: WindowPlan) -> None:
        self._plan, self._under_way = plan, list[tuple[Stream, WindowProgress]]()
        self._opened: dict[int, Any] = {}  # by slot. The device does not repeat the opening that a slot already has.

    def next_step(self, running: Sequence[Any], this: Round) -> list[Span]:
        """Returns a window for each of the streams that need one most, and counts them as queued. There may be none."""
        if any(not stream.closed and each.delivered < each.promised for stream, each in self._under_way):
            return []

        def due_at(progress: WindowProgress) -> float:
            if not progress.stream.streamed:
                return this.now + _BACKGROUND_LEAD_S
            return progress.stream.dry_at if progress.stream.is_playing else this.now + _NEWCOMER_LEAD_S

        # The first sound is short. On a busy device it would end before the next window's items had come.
        head_start = 2 * self._plan.max_chunk + self._plan.overlap.ahead if len(running) >= _BUSY_STREAMS else 0
        begun = (each for each in running if each.position or each.num_items > head_start or not each.is_open)
        ready = sorted((each for each in begun if each.num_waiting > 0), key=due_at)
        openers = [x for x in ready if not x.position and self._opened.get(x.stream.slot) != x.input.opening]
        put_off = set(openers[_OPENINGS_IN_A_STEP:])
        ready = [each for each in ready if each not in put_off]
        chosen = ready[: max((size for size in self._plan.buckets if size <= len(ready)), default=len(ready))]
        self._under_way = [(each.stream, each) for each in chosen]
        self._opened |= {each.stream.slot: each.input.opening for each in chosen}
        return [each.queue_window() for each in chosen]


def transform_policy(plan: TransformPlan) -> TransformPolicy | PiecePolicy | WholePolicy | WindowPolicy:
    """Returns the policy for a transform with this plan."""
    if isinstance(plan, WindowPlan):
        return WindowPolicy(plan)
    if isinstance(plan, WholePlan):
        return WholePolicy()
    return PiecePolicy(plan) if plan.block else TransformPolicy(plan)


def _can_wait(progress: GeneratorProgress) -> bool:
    """Tells whether a prompt is background, or so long that it would keep many new listeners waiting."""
    return not progress.stream.streamed or (progress.prompt_rows > _LONG_PROMPT and not progress.stream.follows)
