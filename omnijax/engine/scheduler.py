"""Decides which streams run in one chain of stages. It is plain Python over plain data, and touches no device.

The host runs a step ahead. When a stream turns out to have stopped, whatever was queued for it after that is ignored.
"""

import collections
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from omnijax.engine.admission import Occupancy, Queue, has_its_share
from omnijax.engine.pace import Pace
from omnijax.engine.pages import PagePool
from omnijax.engine.plan import GeneratorPlan, Plan, StagePlan, TransformPlan
from omnijax.engine.policies import STEPS_TO_DELIVER, GeneratorPolicy, Round, transform_policy
from omnijax.engine.prefixes import Copy, PrefixCache
from omnijax.engine.readers import Precedence
from omnijax.engine.request import Chunk, Event, Failed, Finished, RequestCancelledError
from omnijax.engine.stream import GeneratorProgress, ReaderProgress, Span, Stream
from omnijax.engine.turns import TurnCache
from omnijax.errors import OverloadedError

HOLD_S = 0.5
"""How long a finished request's slot may be kept for the one that follows it."""

PARKED_GRACE_S = 1.0
"""A stream that has waited for input for less than this keeps its slot, since a language model pauses too."""

_FIRST_AUDIO_ALLOWANCE_S = 0.1


class Scheduler:
    """Admits streams, has each stage's policy plan its steps, and turns results into events."""

    def __init__(self, plan: Plan) -> None:
        self.slots = min(each.slots for each in plan.values())
        self.generators = {name: GeneratorPolicy(x) for name, x in plan.items() if isinstance(x, GeneratorPlan)}
        self._transforms = {name: transform_policy(x) for name, x in plan.items() if isinstance(x, TransformPlan)}
        pools = {name: generator.pages for name, generator in self.generators.items()}
        self.prefixes = {name: _prefix_cache(each, pools.get(name)) for name, each in plan.items() if each.kept}
        self._precedence = {  # by the name of a generator that has a reader
            source: Precedence(pools[name].holders)
            for (source, _), (name, each) in itertools.pairwise(plan.items())
            if isinstance(each, GeneratorPlan) and each.source_pages
        }
        # A reader's step waits for its source's last one, so it is queued first, and the two run side by side.
        self._order = list(self.generators.items())[:: -1 if self._precedence else 1]
        self.pace: Pace | None = None  # With it, streams are admitted only while all can be kept from running dry.
        self.max_wait_s: float | None = None
        self.admits = True  # While it does not, the running streams end and the others wait.
        self.waiting = Queue()
        self.running: list[Stream] = []  # oldest first
        self.num_background = 0  # of the running
        self.suspended: set[Stream] = set()  # They have given up their place, and queue again when input comes.
        self.held: dict[Stream, float] = {}  # finished streams, and until when each keeps its slot
        self.free_slots = list(reversed(range(self.slots)))
        self.idle: set[Stream] = set()  # running streams that have been parked for longer than the grace
        self._events: list[tuple[Stream, Event]] = []
        self._recent_rounds_s: collections.deque[float] = collections.deque(maxlen=STEPS_TO_DELIVER)
        self._last_round_at, self._num_generating = 0.0, 0

    @property
    def capacity(self) -> int:
        """Returns how many streams may run while someone is listening."""
        return self.pace.capacity if self.pace else self.slots

    def enqueue(self, stream: Stream) -> None:
        """Adds a stream to those that wait for a slot."""
        self.waiting.add(stream)

    def append(self, stream: Stream, stage: str, items: np.ndarray, last: bool, max_frames: int | None) -> None:
        """Carries out `Handle.append`. Items that do not fit fail the stream."""
        if stream.closed:
            return
        try:
            progress = stream.stages[stage]
            if len(items) or last or max_frames is None:
                progress.append(items, last=last)
        except (KeyError, ValueError) as error:
            return self._close(stream, Failed(error))
        if max_frames is not None and isinstance(progress, GeneratorProgress):
            progress.max_frames = min(progress.max_frames, max_frames)
        if last and isinstance(progress, ReaderProgress):
            self._settle_reader(progress)
        if len(items) or last:
            stream.parked_at = math.inf
            self.idle.discard(stream)
            if stream in self.suspended:
                self.suspended.remove(stream)
                self.enqueue(stream)
        self._close_if_done(stream)

    def cancel(self, stream: Stream) -> None:
        """Carries out `Handle.cancel`."""
        if not stream.closed:
            self._close(stream, Failed(RequestCancelledError("the request was cancelled")))
        elif self.held.pop(stream, None) is not None:
            self._vacate(stream)

    def start_round(self, now: float) -> list[tuple[str, Copy]]:
        """Admits what fits, and returns the copies of prefixes, with their stages, that must run before the steps."""
        self._time_round(now)
        self._expire_holds(now)
        self._admit(now)
        self._refuse_overdue(now)
        return [(name, copy) for name, prefixes in self.prefixes.items() for copy in prefixes.next_copies()]

    def plan_steps(self, now: float) -> Iterator[tuple[str, list[Span]]]:
        """Yields the name and spans of each stage that has work in this round, generators first."""
        self._num_generating = 0
        for name, generator in self._order:
            generator.pages.leader_is_short = False
            if name not in self._precedence:
                spans = generator.next_step(self.capacity)
            elif prompt_rows := self._precedence[name].prompt_rows(now, self._num_generating):
                spans = generator.next_step(self.capacity, prompt_rows)
            else:
                continue
            if spans:
                self._num_generating = max(self._num_generating, len(spans))
                yield name, _in_flight(spans)
        this = Round(now, max(self._recent_rounds_s), bool(self._num_generating))
        for name, transform in self._transforms.items():
            running: Any = [stream.stages[name] for stream in self.running if name in stream.stages]
            if spans := transform.next_step(running, this):
                yield name, _in_flight(spans)
        self._note_parked(now)
        if any(generator.pages.leader_is_short for generator in self.generators.values()):
            self._suspend_one(parked_by=math.inf)

    def on_frame(self, span: Span, frame: np.ndarray, stop: bool) -> None:
        """Takes the result of a generator's span."""
        progress, position, length = span
        stream = progress.stream
        stream.spans_in_flight -= 1
        if stream.closed:
            return stream.unlink()
        if progress.finish_reason or position + length - progress.prompt_rows < progress.steps_replayed:
            return
        if stop:
            progress.finish("stop")
        elif progress.take(frame) and progress.is_wanted:
            self._events.append((stream, Chunk(progress.stage, frame[None])))
        if progress.finish_reason:
            if progress.reader:
                if progress.is_wanted:
                    self._events.append((stream, Chunk(progress.stage, frame[None][:0])))
                self._settle_reader(progress.reader)
            else:
                self._release(progress)
            if isinstance(progress, ReaderProgress):
                self._settle_reader(progress)
            self._close_if_done(stream)

    def on_output(self, span: Span, output: np.ndarray, now: float) -> None:
        """Takes the result of a transform's span. The frames that went into it must have been reported first."""
        progress, stream = span.progress, span.progress.stream
        stream.spans_in_flight -= 1
        if stream.closed:
            return stream.unlink()
        started = stream.dry_at if progress.delivered > progress.skipped else now
        if not len(output := progress.take(span.position, output)):
            return
        stream.dry_at = max(started, now) + len(output) * progress.plan.item_s / stream.request.speed
        stream.is_playing = True
        if progress.is_wanted:
            self._events.append((stream, Chunk(progress.stage, output)))
        if not progress.is_open:
            self._close_if_done(stream)

    def fail_running(self, error: Exception) -> None:
        """Ends every stream that has state on the device, and forgets the prefixes there."""
        for stream in list(self.running):
            self._close(stream, Failed(error))
        for prefixes in self.prefixes.values():
            prefixes.clear()

    def take_events(self) -> list[tuple[Stream, Event]]:
        """Returns the events since the last call, in order."""
        events, self._events = self._events, []
        return events

    def _settle_reader(self, reader: ReaderProgress) -> None:
        """Ends a reader that has nothing to read. Its source's pages are held until both have ended."""
        if not reader.is_done and reader.has_nothing_to_read:
            reader.finish("stop")
            self._release(reader)
        if reader.is_done and reader.source.is_done:
            self._release(reader.source)

    def _release(self, progress: GeneratorProgress) -> None:
        self.generators[progress.stage].pages.release(progress, keep_claim=progress.stream.request.holds_slot)

    def _time_round(self, now: float) -> None:
        round_s, self._last_round_at = now - self._last_round_at if self.running else 0, now
        if self.pace and self._num_generating and self.running:
            self.pace.record(self._num_generating, round_s)
        self._recent_rounds_s.append(round_s)  # Rounds with and without a transform differ, so a few are kept.

    def _expire_holds(self, now: float) -> None:
        for stream, until in list(self.held.items()):
            self.held[stream] = min(until, now + HOLD_S)
            if until < now:
                self.cancel(stream)

    def _refuse_overdue(self, now: float) -> None:
        if (most := self.max_wait_s) is not None:
            for stream in self.waiting.submitted_before(now - most):
                self._close(stream, Failed(OverloadedError(f"the server is busy: no slot came free in {most:g} s")))

    def _admit(self, now: float) -> None:
        while self.admits and self.waiting and (self.free_slots or self.idle):
            if (stream := self.waiting.choose(occupancy := self._occupancy())) is None:
                return
            gives_way = not stream.streamed and has_its_share(occupancy)
            spare_slots = self.waiting.reserved_slots * gives_way
            caches = [(self.generators[x.stage].pages, x) for x in stream.generators if not x.is_done]
            if self.free_slots and all(
                pages.has_room(progress, spare_slots * pages.typical) for pages, progress in caches
            ):
                for pages, progress in caches:
                    pages.admit(progress)
                self._start_running(stream, now)
            elif not self._suspend_one(parked_by=now - PARKED_GRACE_S):
                return

    def _occupancy(self) -> Occupancy:
        active = [stream.streamed for stream in self.running if not (stream.is_live and stream.parked)]
        active += [stream.streamed for stream in self.held]
        return Occupancy(sum(active), active.count(False), len(self.free_slots) + len(self.idle), self.capacity)

    def _start_running(self, stream: Stream, now: float) -> None:
        self.waiting.note_admitted(stream)
        self.running.append(stream)
        self.num_background += not stream.streamed
        stream.slot, stream.dry_at = self.free_slots.pop(), max(stream.dry_at, now + _FIRST_AUDIO_ALLOWANCE_S)
        stream.waited_s, stream.prefixes_awaited = stream.waited_s or max(now - stream.submitted_at, 0), 0
        for progress in stream.stages.values():
            if progress.prefix and not progress.is_done:
                self.prefixes[progress.stage].admit(progress)
        self._close_if_done(stream)

    def _note_parked(self, now: float) -> None:
        live = [stream for stream in self.running if stream.is_live]
        for stream in live:
            stream.parked_at = min(stream.parked_at, now) if stream.parked else math.inf
        self.idle = {stream for stream in live if stream.parked_at <= now - PARKED_GRACE_S}

    def _suspend_one(self, parked_by: float) -> bool:
        """Takes the slot and pages of the longest-parked live stream, and returns whether there was one.

        With no bound on `parked_by`, one that has been woken qualifies too: others may have grown into its reserve.
        """
        settled = (x for x in reversed(self.running) if x.is_live and not x.spans_in_flight)
        since = {stream: stream.parked_at if stream.parked else math.inf for stream in settled}
        if not since or since[stream := min(since, key=since.__getitem__)] > parked_by:
            return False
        is_idle = all(progress.awaits_input or progress.is_done for progress in stream.stages.values())
        self._stop_running(stream)
        self._vacate(stream)
        stream.slot, stream.follows, stream.parked_at = -1, True, math.inf
        for progress in stream.stages.values():
            progress.rewind()
        self.suspended.add(stream) if is_idle else self.enqueue(stream)
        return True

    def _close_if_done(self, stream: Stream) -> None:
        if all(progress.is_done for progress in stream.stages.values()):
            self._close(stream, Finished({x.stage: x.result() for x in stream.generators}, stream.waited_s))

    def _close(self, stream: Stream, event: Finished | Failed) -> None:
        stream.closed = True
        self._events.append((stream, event))
        if stream.slot < 0:
            (self.suspended if stream in self.suspended else self.waiting).remove(stream)
        else:
            self._stop_running(stream)
            if stream.request.holds_slot and isinstance(event, Finished):
                self.held[stream] = math.inf  # The next round starts its clock.
            else:
                self._vacate(stream)
        stream.unlink()

    def _stop_running(self, stream: Stream) -> None:
        self.running.remove(stream)
        self.num_background -= not stream.streamed
        self.idle.discard(stream)

    def _vacate(self, stream: Stream) -> None:
        """Frees a stream's slot and pages at once: steps that are still queued for them run before the next owner's."""
        self.free_slots.append(stream.slot)
        for name, progress in stream.stages.items():
            if isinstance(progress, GeneratorProgress):
                self.generators[name].pages.release(progress)
            if progress.prefix:
                self.prefixes[name].leave(progress)


def _prefix_cache(plan: StagePlan, pages: PagePool | None) -> PrefixCache | TurnCache:
    rewinds = isinstance(plan, GeneratorPlan) and plan.rewinds
    return TurnCache(plan, pages) if pages and rewinds else PrefixCache(plan, pages)


def _in_flight(spans: list[Span]) -> list[Span]:
    for progress, _, _ in spans:
        progress.stream.spans_in_flight += 1
    return spans
