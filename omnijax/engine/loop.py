"""The serving loop of one chain: a thread that keeps the device one round ahead of the results that it hands out."""

import atexit
import collections
import contextlib
import functools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from omnijax.engine.batches import fits_batch
from omnijax.engine.client import Handle, Load
from omnijax.engine.device import Device, Result
from omnijax.engine.request import Chunk, Failed, Request, Sink
from omnijax.engine.scheduler import PARKED_GRACE_S, Scheduler
from omnijax.engine.stream import Span, Stream, WindowProgress
from omnijax.errors import EngineError

logger = logging.getLogger(__name__)

_POLL_S = 0.0004
_IDLE_POLL_S = 0.05  # for the scheduler's time limits, which wake nobody
STUCK_S = 120  # A device whose round takes longer counts as lost.


class _Step(NamedTuple):
    """Holds a step that the device has been given."""

    spans: list[Span]
    result: Result
    generates: bool


class Loop:
    """Takes requests from any thread. Its own thread lives only while there is work, so it needs no closing."""

    def __init__(self, device: Device) -> None:
        self.device, self.scheduler = device, Scheduler(device.plan)
        self.max_queue: int | None = None  # Past this many requests waiting for a slot, `submit` refuses.
        self._lock = threading.Lock()
        self._sinks: dict[Stream, Sink] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._transforming: collections.deque[_Step] = collections.deque()
        self._looping = self._stopping = self._is_drained = self.device_lost = False
        self._round_at = 0.0

    def load(self) -> Load:
        """Returns the current request counts and capacity."""
        scheduler, generators = self.scheduler, self.scheduler.generators
        pools = [each.pages for each in generators.values()]
        return Load(
            requests=len(self._sinks) - len(scheduler.suspended),
            running=len(scheduler.running),
            idle=len(scheduler.idle),
            capacity=scheduler.capacity,
            slots=scheduler.slots,
            max_queue=-1 if self.max_queue is None else self.max_queue,
            pages=sum(pool.size for pool in pools),
            free_pages=sum(pool.num_free for pool in pools),
            lost_devices=int(self.device_lost or (self._looping and time.monotonic() - self._round_at > STUCK_S)),
            background_running=scheduler.num_background,
            background_waiting=scheduler.waiting.num_background,
            shared_rows=sum(each.num_skipped for name, each in scheduler.prefixes.items() if name in generators),
        )

    def submit(self, request: Request, sink: Sink) -> "StreamHandle":
        """Queues a request, or raises if it is malformed or there is no room for it."""
        stream = Stream(request, self.device.plan, self.device.edges, time.monotonic())
        for name, given in request.inputs.items():
            if not fits_batch(self.device.stages[name], given, opens=bool(self.device.updates[name].open)):
                raise ValueError(f"the input of {name} has the wrong shape")
        with self._lock:
            if self._stopping:
                raise EngineError("the program is ending")
            if self.device_lost:
                raise EngineError("the device failed and could not be set up again; restart the program")
            if not request.follows:
                self.load().check_room(streamed=request.streamed)
            if not self._looping:
                self._round_at = time.monotonic()
                LoopThread(self).start()
                self._looping = True
            self._sinks[stream] = sink
        self.post(functools.partial(self.scheduler.enqueue, stream))
        return StreamHandle(self, stream)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Waits for the running requests to end, and keeps the device free of others until the block has."""
        self._is_drained = self.scheduler.admits = False
        patient_until = time.monotonic() + PARKED_GRACE_S  # A cancellation may be on its way.
        try:
            while self._looping and not self._is_drained:
                if self.scheduler.idle and time.monotonic() > patient_until and self._inbox.empty():
                    raise EngineError("the weights cannot change while a stream waits for more input; end it first")
                time.sleep(_POLL_S)
            yield
        finally:
            self.scheduler.admits = True

    def use_changed_weights(self) -> None:
        """Takes up weights that have been assigned to the stages, and drops the prefixes. The loop must be paused."""
        if self.device.has_stale_weights():
            for prefixes in self.scheduler.prefixes.values():
                prefixes.clear()
            self.device.reload_weights()

    def post(self, message: Callable[[], None]) -> None:
        """Has the loop's thread call `message` before its next round. With no thread there is no stream to act on.

        It takes no lock, since the garbage collector may cancel an abandoned request on any thread, at any time.
        """
        if self._looping:
            self._inbox.put(message)

    def stop(self) -> None:
        """Lets the thread end after this round, and takes no further request."""
        self._stopping = True

    def run(self) -> None:
        """Queues and reads rounds until nothing is left to do."""
        queued: list[_Step] = []
        while self._read_inbox(busy=bool(queued)):
            previous, self._round_at = queued, time.monotonic()
            try:
                queued = self._queue_round()
                self._read_round(previous)
                # While a generator has work, one transform step may go on beside it.
                may_go_on = self.device.overlaps and any(step.generates for step in queued)
                while self._transforming and (len(self._transforming) > may_go_on or self._output_is_ready()):
                    self._read_output()
            except Exception as error:
                queued = []
                self._recover(error)
            self._deliver()
            if not queued and not previous:
                self._is_drained = not (self.scheduler.admits or self.scheduler.running or self.scheduler.held)
                with contextlib.suppress(queue.Empty):
                    self._inbox.get(timeout=_IDLE_POLL_S)()

    def _read_inbox(self, *, busy: bool) -> bool:
        """Acts on the posted messages. Returns False, and gives the thread up, when there is nothing left to do."""
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        with self._lock:
            self._looping = not self._stopping and bool(busy or self._sinks or self.scheduler.held)
            return self._looping

    def _queue_round(self) -> list[_Step]:
        for name, copy in self.scheduler.start_round(now := time.monotonic()):
            self.device.copy(name, copy)
        return [
            _Step(spans, self.device.run(name, spans), name in self.scheduler.generators)
            for name, spans in self.scheduler.plan_steps(now)
        ]

    def _read_round(self, steps: list[_Step]) -> None:
        for step in steps:
            if not step.generates:
                self._transforming.append(step)
                continue
            while self._transforming and not step.result.is_ready():
                self._read_output() if self._output_is_ready() else time.sleep(_POLL_S)
            drawn = np.array(step.result)
            for span, frame, stop in zip(step.spans, drawn[:, 1:], drawn[:, 0].tolist(), strict=False):
                self.scheduler.on_frame(span, frame, stop)

    def _output_is_ready(self) -> bool:
        return self._transforming[0].result.is_ready()

    def _read_output(self) -> None:
        step = self._transforming.popleft()
        output, start, now = np.asarray(step.result, copy=False), 0, time.monotonic()
        if stride := isinstance(step.spans[0].progress, WindowProgress) and output.shape[1]:
            output = output.reshape(-1, *output.shape[2:])
        for span in step.spans:
            # A copy, or a slow listener's chunk would keep the whole batch alive. NumPy's own would give up the GIL,
            # and wait to get it back, for every chunk.
            chunk = np.frombuffer(bytearray(output[start : start + span.length].data), output.dtype)
            self.scheduler.on_output(span, chunk.reshape(-1, *output.shape[1:]), now)
            start += stride or span.length
        self._deliver()

    def _deliver(self) -> None:
        """Passes the scheduler's events to their sinks. A sink that raises ends its own request, and no other."""
        for stream, event in self.scheduler.take_events():
            is_last = not isinstance(event, Chunk)
            if (sink := self._sinks.pop(stream, None) if is_last else self._sinks.get(stream)) is None:
                continue
            try:
                sink(event)
            except Exception as error:
                logger.exception("A request's sink failed, so the request is ended")
                self.scheduler.cancel(stream)
                if self._sinks.pop(stream, None):
                    with contextlib.suppress(Exception):
                        sink(Failed(error))

    def _recover(self, cause: Exception) -> None:
        self._transforming.clear()
        logger.error("A step failed, and its requests are ended", exc_info=cause)
        self.scheduler.fail_running(EngineError(f"a device step failed: {type(cause).__name__}: {str(cause)[:300]}"))
        try:
            self.device.reset()
        except Exception:
            logger.exception("The device state could not be made again")
            self.device_lost = True


class StreamHandle(Handle):
    """Steers a request in this process, as a `Handle`."""

    def __init__(self, loop: Loop, stream: Stream) -> None:
        self._loop, self._stream = loop, stream

    def append(self, stage: str, items: np.ndarray, *, last: bool = False, max_frames: int | None = None) -> None:
        append = self._loop.scheduler.append
        self._loop.post(functools.partial(append, self._stream, stage, np.array(items), last, max_frames))

    def cancel(self) -> None:
        self._loop.post(functools.partial(self._loop.scheduler.cancel, self._stream))


class LoopThread(threading.Thread):
    """Calls a loop's `run`, and its `stop` if the program ends first."""

    def __init__(self, loop: Any) -> None:
        super().__init__(name="omnijax-engine", daemon=True)
        self.loops = [loop]

    def run(self) -> None:
        self.loops[0].run()
        # This may free a whole model. Once `run` has returned, `_stop_loops` would not find the thread to wait for it.
        self.loops.clear()


@atexit.register
def _stop_loops() -> None:
    """Ends every loop, since a thread that is inside XLA when the interpreter shuts down would abort the process."""
    for thread in threading.enumerate():
        if isinstance(thread, LoopThread):
            for loop in list(thread.loops):
                loop.stop()
            thread.join()
