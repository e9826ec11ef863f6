"""Decides what each device step holds. Plain Python over plain data: it never touches the device.

The host runs a step ahead, so a stream's counts include work whose result is not known yet. When
a stream turns out to have stopped, whatever was queued for it after that point is ignored.
"""

import collections
import enum
import itertools
import operator

import numpy as np

from omnijax.engine.pace import Pace
from omnijax.engine.plan import Plan, bucket_for
from omnijax.engine.request import Generation
from omnijax.engine.stream import Span, Stream
from omnijax.errors import OverloadedError
from omnijax.pallas_kernels import PAGE_ROWS

__all__ = ["MAX_CHUNK_FRAMES", "WAITING_FRAMES", "Scheduler", "Span", "Stream"]

MAX_CHUNK_FRAMES = 16
WAITING_FRAMES = 64
"""How many drawn frames a slot can hold until the codec takes them."""

_STEPS_TO_DELIVER = 3  # a chunk that misses this step is queued in the next, and handed out after the one after
_FIRST_AUDIO_ALLOWANCE_S = 0.1
_BUSY_STREAMS = 24
_MAX_STEPS_PER_CODEC_CALL = 2
_PROMPT_ROWS_PER_STREAM = 5  # in a busy step; a cloned sentence needs about 3
_ROWS_WORTH_A_STEP = 2000  # one stream's wait of a step, in the time that a row takes
_DRY_AT = operator.attrgetter("dry_at")


class _Need(enum.IntEnum):
    """How much a stream needs the codec."""

    SPARE = 0  # it has frames that could fill a call's padding
    GROWN = 1  # its next chunk is complete
    SOON = 2  # its first or last audio waits
    NOW = 3  # its player is about to run dry


class Scheduler:
    """Admits in order of arrival, and then serves first the stream whose player is closest to running dry."""

    def __init__(self, plan: Plan, frame_s: float | None) -> None:
        """`frame_s` is a frame's duration, or None if there is no codec."""
        self.plan, self._frame_s = plan, frame_s or 0.0
        self._last_step_at = self._step_s = 0.0
        self._recent_steps_s: collections.deque[float] = collections.deque(maxlen=_STEPS_TO_DELIVER)
        self._steps_since_codec = self._talking = 0
        self.pace: Pace | None = None  # with it, streams are admitted only while all can be kept from running dry
        self.max_wait_s: float | None = None
        self.waiting: collections.deque[Stream] = collections.deque()
        self.running: list[Stream] = []  # oldest first
        self.free_slots = list(reversed(range(plan.slots)))
        self.free_pages = list(reversed(range(plan.pages)))
        self._closed: list[tuple[Stream, Generation | Exception | None]] = []

    @property
    def capacity(self) -> int:
        """How many streams may run while someone is listening."""
        return self.pace.capacity if self.pace else self.plan.slots

    def enqueue(self, stream: Stream) -> None:
        """Adds a stream to those that wait for a slot."""
        followers = sum(1 for _ in itertools.takewhile(lambda other: other.follows, self.waiting))
        self.waiting.insert(followers if stream.follows else len(self.waiting), stream)

    def plan_talker(self, now: float) -> list[Span]:
        """A row for every stream that is speaking, then as many prompt rows as fill a bucket."""
        self._time_step(now)
        self._drop_cancelled()
        self._admit(now)
        self._refuse_overdue(now)
        ready = sorted(filter(self._can_talk, self.running), key=_DRY_AT)
        speaking = [(stream, 1) for stream in ready if stream.rows_queued >= stream.prompt_rows]
        prompts = [(stream, left) for stream in ready if (left := stream.prompt_rows - stream.rows_queued) > 0]
        room, spans = self._rows_to_fill(len(speaking) + sum(left for _, left in prompts), len(speaking)), []
        for stream, wanted in speaking + prompts:
            end = stream.rows_queued + (length := wanted if wanted < room else room)
            if length and (end <= len(stream.pages) * PAGE_ROWS or self._grow(stream, end)):
                spans.append(Span(stream, stream.rows_queued, length))
                stream.rows_queued = end
                stream.frames_queued += stream.steady and end >= stream.prompt_rows
                room -= length
        self._talking = len(spans)
        return spans

    def plan_codec(self, now: float) -> list[Span]:
        """The waiting frames of the streams that need a chunk, as far as they fit.

        A call has a fixed cost of about a hundred frames. So a busy engine lets a step pass between calls,
        unless a player would run dry, and fills each call's bucket exactly.
        """
        self._steps_since_codec += 1
        spacing = min(1 + len(self.running) // _BUSY_STREAMS, _MAX_STEPS_PER_CODEC_CALL)
        needs, frames = {}, [0] * len(_Need)
        for stream in self.running if self._frame_s else ():
            if stream.frames_queued and (waiting := stream.frames_waiting) > 0:
                needs[stream] = need = self._need(stream, waiting, now)
                frames[need] += waiting
        frames = [sum(frames[least:]) for least in range(len(frames))]
        largest = self.plan.frame_buckets[-1]
        can_wait = self._steps_since_codec < spacing and self._talking and frames[_Need.SOON] < largest
        if not frames[_Need.GROWN] or (can_wait and not frames[_Need.NOW]):
            return []
        self._steps_since_codec = 0
        least, (room, max_spans) = _Need.GROWN, self.plan.codec_shapes[-1]
        if spacing > 1:
            filled = max((size for size in self.plan.frame_buckets if size <= frames[_Need.GROWN]), default=0)
            pressing = min(sum(need >= _Need.SOON for need in needs.values()), max_spans)
            room, max_spans = self.plan.codec_shape(min(max(filled, frames[_Need.SOON]), largest), pressing)
            least = _Need.SPARE
        due, spans = [stream for stream, need in needs.items() if need >= least], []
        due.sort(key=lambda s: (-needs[s], s.dry_at if needs[s] > _Need.SPARE else -s.frames_waiting))
        for stream in due[:max_spans]:
            if length := min(room, stream.frames_waiting):
                spans.append(Span(stream, stream.codec_position, length))
                stream.codec_position += length
                room -= length
        return spans

    def on_frame(self, span: Span, frame: np.ndarray, stop: bool) -> None:
        """Takes the result of a talker span."""
        stream = span.stream
        steps = span.position + span.length - stream.prompt_rows + 1
        if stream.closed or stream.finish_reason or steps <= 0:
            return
        if not stop:
            stream.take(frame)
        if stop or steps >= stream.max_steps or len(stream.frames) >= stream.max_frames or stream.loops:
            stream.finish_reason = "stop" if stop else "length"
            stream.frames_queued = len(stream.frames)
            self._release_pages(stream)
            self._close_if_done(stream)

    def on_audio(self, span: Span, audio: np.ndarray, now: float) -> None:
        """Takes a codec span's audio [frames, hop, channels]. The frames in it must have been reported first."""
        stream = span.stream
        first = span.position - len(stream.primer)
        audio = audio[max(-first, 0) : max(len(stream.frames) - first, 0)]
        if stream.closed or not len(audio):
            return
        started = stream.dry_at if stream.frames_delivered else now
        stream.dry_at = max(started, now) + len(audio) * self._frame_s / stream.speed
        stream.frames_delivered += len(audio)
        stream.sink(audio.reshape(-1, audio.shape[-1]))
        self._close_if_done(stream)

    def fail_running(self, error: Exception) -> None:
        """Ends every stream that has state on the device."""
        for stream in list(self.running):
            self._close(stream, error)

    def take_closed(self) -> list[tuple[Stream, Generation | Exception | None]]:
        """The streams that ended since the last call, each with its last event; None if it was cancelled."""
        closed, self._closed = self._closed, []
        return closed

    def _drop_cancelled(self) -> None:
        for stream in [stream for stream in (*self.waiting, *self.running) if stream.cancelled]:
            self._close(stream, None)

    def _refuse_overdue(self, now: float) -> None:
        if (most := self.max_wait_s) is not None:
            newcomers = (stream for stream in self.waiting if not stream.follows)
            for stream in list(itertools.takewhile(lambda s: now - s.submitted_at > most, newcomers)):
                self._close(stream, OverloadedError(f"the server is busy: no slot came free in {most:g} s"))

    def _admit(self, now: float) -> None:
        while self.waiting and self.free_slots:
            stream = self.waiting[0]
            if self._is_at_capacity(stream):
                return
            # A spare page for each stream that is speaking keeps newcomers from starving them.
            if not self._grow(stream, stream.prompt_rows, spare=sum(bool(s.pages) for s in self.running)):
                return
            stream.slot, stream.dry_at = self.free_slots.pop(), now + _FIRST_AUDIO_ALLOWANCE_S
            stream.waited_s = max(now - stream.submitted_at, 0)
            self.running.append(self.waiting.popleft())

    def _is_at_capacity(self, newcomer: Stream) -> bool:
        if len(self.running) < (capacity := self.capacity):
            return False
        active = [stream for stream in self.running if not stream.parked]
        return len(active) >= capacity and any(stream.streamed for stream in (newcomer, *active))

    def _grow(self, stream: Stream, rows: int, spare: int = 0) -> bool:
        """Gives the stream pages for `rows`, if that leaves the oldest stream enough to reach a full context.

        So the oldest can always finish, and what it frees lets the next one finish: no deadlock, and no eviction.
        """
        missing = -(-rows // PAGE_ROWS) - len(stream.pages)
        if missing <= 0:
            return True
        oldest = next((other for other in self.running if other.pages), stream)
        reserved = 0 if oldest is stream else self.plan.context_pages - len(oldest.pages) + spare
        if len(self.free_pages) - missing < reserved:
            return False
        stream.pages.extend(self.free_pages.pop() for _ in range(missing))
        return True

    def _can_talk(self, stream: Stream) -> bool:
        # A queued codec step may not have read its frames yet, since it can run beside the talker.
        if self._frame_s and stream.frames_queued - stream.frames_delivered >= WAITING_FRAMES:
            return False
        return not stream.finish_reason and stream.rows_queued < stream.max_rows and not (stream.feed and stream.parked)

    def _time_step(self, now: float) -> None:
        """Steps with and without a codec call differ, so this is the longest of the last few."""
        if self.pace and self._talking and self.running:
            self.pace.record(self._talking, now - self._last_step_at)
        self._recent_steps_s.append(now - self._last_step_at if self.running else 0)
        self._step_s, self._last_step_at = max(self._recent_steps_s), now

    def _rows_to_fill(self, wanted: int, speaking: int) -> int:
        """Padding slows every stream that is speaking, and a smaller bucket holds back one prompt by a step."""
        buckets = self.plan.row_buckets
        if speaking >= _BUSY_STREAMS:
            # Requests end, and so arrive, in bunches. Spread out, their prompts ride on weights that are read anyway.
            wanted = min(
                wanted,
                speaking + max(_PROMPT_ROWS_PER_STREAM * speaking, (wanted - speaking) // _MAX_STEPS_PER_CODEC_CALL),
            )
        larger = bucket_for(min(wanted, buckets[-1]), buckets)
        smaller = max((size for size in buckets if speaking < size <= wanted), default=larger)
        return smaller if (larger - wanted) * speaking > _ROWS_WORTH_A_STEP else larger

    def _need(self, stream: Stream, waiting: int, now: float) -> _Need:
        decoded = stream.codec_position - len(stream.primer)
        # A lone stream is left to the rule below, so that its bytes never depend on timing.
        if stream.streamed and decoded > 0 and len(self.running) > 1:
            buffered_s = stream.dry_at - now + (decoded - stream.frames_delivered) * self._frame_s
            if buffered_s < _STEPS_TO_DELIVER * self._step_s:
                return _Need.NOW
        if decoded < stream.streamed or not self._can_talk(stream):
            return _Need.SOON
        # As a rule 1, 2, 4 ... frames: each chunk may take as long to make as all those before it take to play.
        grown = waiting >= MAX_CHUNK_FRAMES or (stream.streamed and waiting > decoded * self.plan.chunk_growth)
        return _Need.GROWN if grown else _Need.SPARE

    def _close_if_done(self, stream: Stream) -> None:
        if stream.finish_reason and (not self._frame_s or stream.frames_delivered == len(stream.frames)):
            frames = np.array(stream.frames, np.int32).reshape(-1, stream.request.primer.shape[1])
            self._close(stream, Generation(frames, stream.finish_reason))

    def _close(self, stream: Stream, event: Generation | Exception | None) -> None:
        # Steps still queued for this slot run before any step of its next owner, so it can be reused at once.
        stream.closed = True
        self._release_pages(stream)
        if stream.slot < 0:
            self.waiting.remove(stream)
        else:
            self.running.remove(stream)
            self.free_slots.append(stream.slot)
        self._closed.append((stream, event))

    def _release_pages(self, stream: Stream) -> None:
        self.free_pages += stream.pages
        del stream.pages[:]
