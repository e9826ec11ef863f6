"""Serves an engine's conversations: a thread that queues their steps, and hands out their results."""

import collections
import contextlib
import functools
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from omnijax.backend import runtime
from omnijax.backend.program import Program, State
from omnijax.duplex.call import Call
from omnijax.duplex.device import Device
from omnijax.duplex.messages import Interrupt, Opening, Push, Retune
from omnijax.duplex.model import DuplexModel, Vocoders
from omnijax.duplex.pace import measure_capacity
from omnijax.duplex.plan import DuplexPlan, usual_pages
from omnijax.duplex.scheduler import Scheduler, Sounding, Step, Talk
from omnijax.engine.client import Line, Load
from omnijax.engine.device import Result
from omnijax.engine.local import LiveChain
from omnijax.engine.loop import STUCK_S, LoopThread
from omnijax.engine.request import Failed, RequestCancelledError
from omnijax.errors import EngineError, OmnijaxError

logger = logging.getLogger(__name__)

_STEPS_AHEAD = 2
_GPU_POLL_S, _CPU_POLL_S, _IDLE_POLL_S = 0.0001, 0.001, 0.05


class DuplexLoop(LiveChain):
    """Takes conversations from any thread. Its state is made when first needed, and its thread lives while any is open.

    With `paced`, none is admitted while units are slow, and a GPU takes only as many as `warm_up` times it to carry.
    """

    def __init__(self, model: DuplexModel, plan: DuplexPlan, *, graphs: bool = False, paced: bool = False) -> None:
        self.model, self.plan, self._graphs, self._paced = model, plan, graphs, paced
        self._lock, self._inbox = threading.Lock(), queue.SimpleQueue[tuple[Call, Any, float]]()
        self._programs: set[Program] = set()  # none until the state has been made
        self._open: set[Call] = set()
        self._queued: collections.deque[tuple[Step, Result]] = collections.deque()
        self._sounding: Sounding | None = None
        self._looping = self._stopping = self._device_lost = False
        self._release_at = math.inf  # of the next sound that the scheduler holds back
        self._round_at, self._poll_s = 0.0, _GPU_POLL_S if runtime.on_gpu() else _CPU_POLL_S

    @functools.cached_property
    def device(self) -> Device:
        """Returns the state and the programs, but for the vocoders'."""
        return Device(self.model, self.plan, graphs=self._graphs)

    @functools.cached_property
    def vocoders(self) -> Vocoders | None:
        """Returns the pool of vocoders, which run beside the other steps."""
        return self.model.vocoders(self.plan.vocoders, graphs=self._graphs) if self.model.talker else None

    @functools.cached_property
    def scheduler(self) -> Scheduler:
        """Returns the scheduler, which only the loop's thread may change."""
        return Scheduler(self.plan, self.model.facts, self.vocoders)

    def add_load(self, load: Load) -> Load:
        if not self._programs:
            return load._replace(max_conversations=self.plan.slots)
        scheduler = self.scheduler
        is_lost = self._device_lost or (self._looping and time.monotonic() - self._round_at > STUCK_S)
        return load._replace(
            lost_devices=load.lost_devices or int(is_lost),
            conversations=sum(not call.is_closed for call in list(self._open)),
            max_conversations=scheduler.capacity(time.monotonic()),
            speaking=sum(call.turn is not None for call in scheduler.calls[:]),
            units=scheduler.units,
            late_units=scheduler.delays.late_units,
            deferred_turns=scheduler.deferred_turns,
        )

    def connect(self, opening: Opening, sink: Callable[[Any], None]) -> Line:
        call = Call(opening, self.model.facts, sink)
        with self._lock:
            if self._stopping:
                raise EngineError("the program is ending")
            if self._device_lost:
                raise EngineError("the device failed and could not be set up again; restart the program")
            if not self._looping:
                self._set_up()
                self._round_at = time.monotonic()
                LoopThread(self).start()
                self._looping = True
            self._open.add(call)
        self._inbox.put((call, opening, time.monotonic()))
        return _Line(self._inbox, call)

    def calls(self) -> list[tuple[Program, State, Any]]:
        return self.device.calls() + (self.vocoders.calls() if self.vocoders else [])

    def warm_up(self) -> None:
        if self._open:  # Only the loop's thread may touch the state now.
            return
        self._set_up()
        self.device.warm_up()
        if self.vocoders:
            self.vocoders.warm_up()
        fitting = min((self.plan.pages - self.plan.lent_pages) // usual_pages(self.model.facts), self.plan.slots)
        logger.info("Memory for %d conversations, or %d with the default window", self.plan.slots, fitting)
        if self._paced:
            self._paced, capacity = False, self.plan.slots
            if runtime.on_gpu():  # A CPU is other programs' too, so a timing now would say little.
                capacity = measure_capacity(self.connect, self.model, self.plan)
                logger.info("Conversations that can be kept in real time: about %d", capacity)
            self.scheduler.start_pacing(capacity)

    def use_changed_weights(self) -> None:
        if not any(program.has_stale_weights() for program in self._programs):
            return
        with self._lock:
            if self.device.graphs or any(not call.is_closed for call in self._open):
                raise EngineError("the weights were changed while conversations or CUDA graphs hold the old ones")
            for program in self._programs:
                program.reload_weights()
            if self.vocoders:
                self.vocoders.reset()  # The voices were primed with the old ones.

    def stop(self) -> None:
        """Lets the thread end after this round, and takes no further conversation."""
        self._stopping = True

    def run(self) -> None:
        """Queues steps and reads their results until no conversation is open."""
        while self._goes_on():
            self._round_at = time.monotonic()
            try:
                self._wait()
                for _ in range(self._inbox.qsize()):
                    self._act(*self._inbox.get())
                self._read_results()
                self._release_at = self.scheduler.release_sounds(time.monotonic())
                self._queue_steps()
            except Exception as error:
                self._recover(error)
            self._deliver()

    def _set_up(self) -> None:
        """Makes the state on the caller's thread, so that a lack of memory is the caller's error."""
        if not self._programs and self.scheduler:
            self._programs = {program for program, _, _ in self.calls()}

    def _goes_on(self) -> bool:
        with self._lock:
            self._looping = not self._stopping and bool(self._open or self._queued or self._sounding)
            return self._looping

    def _wait(self) -> None:
        """Returns once there may be something to do."""
        if self._queued and not self._sounding:
            self._queued[0][1].block_until_ready()
        elif self._sounding:
            while self._inbox.empty() and not self._sounding.sounds.is_ready() and not self._step_is_ready():
                time.sleep(self._poll_s)
        else:
            with contextlib.suppress(queue.Empty):
                self._act(*self._inbox.get(timeout=min(_IDLE_POLL_S, max(self._release_at - time.monotonic(), 0))))

    def _step_is_ready(self) -> bool:
        return bool(self._queued) and self._queued[0][1].is_ready()

    def _act(self, call: Call, message: Any, sent_at: float) -> None:
        if call.has_ended:
            return
        if isinstance(message, Opening):
            try:
                self.scheduler.open(call, sent_at)
            except OmnijaxError as error:
                self.scheduler.close(call, error)
        elif isinstance(message, Push):
            call.push(message, sent_at)
        elif isinstance(message, Interrupt):
            self.scheduler.interrupt(call, sent_at)
        elif isinstance(message, Retune):
            call.options = message.options
        else:
            self.scheduler.close(call, RequestCancelledError("the conversation has been closed"))

    def _read_results(self) -> None:
        while self._step_is_ready():
            step, result = self._queued.popleft()
            self.scheduler.on_result(step, np.asarray(result), time.monotonic())
        if self._sounding and self._sounding.sounds.is_ready():
            sounding, self._sounding = self._sounding, None
            self.scheduler.on_sounds(sounding, time.monotonic())

    def _queue_steps(self) -> None:
        self._sounding = self._sounding or self.scheduler.launch_sounds()
        # The units that come while the talker works are heard together afterwards.
        while len(self._queued) < _STEPS_AHEAD and not (self._queued and isinstance(self._queued[-1][0], Talk)):
            if (step := self.scheduler.next_step(time.monotonic())) is None:
                return
            self._queued.append((step, self.device.run(step)))

    def _deliver(self) -> None:
        """Passes the scheduler's events to their sinks. A sink that raises ends its own conversation, and no other."""
        while self.scheduler.events:
            call, event = self.scheduler.events.popleft()
            if isinstance(event, Failed):
                with self._lock:
                    self._open.discard(call)
            try:
                call.sink(event)
            except Exception:
                logger.exception("A conversation's sink failed, so the conversation is ended")
                _Line(self._inbox, call).close()

    def _recover(self, cause: Exception) -> None:
        self._queued.clear()
        self._sounding = None
        logger.error("A step failed, and every conversation is ended", exc_info=cause)
        error = EngineError(f"a device step failed: {type(cause).__name__}: {str(cause)[:300]}")
        for call in list(self._open):
            self.scheduler.close(call, error)
        try:
            self.device.reset()
            if self.vocoders:
                self.vocoders.reset()
        except Exception:
            logger.exception("The device state could not be made again")
            self._device_lost = True


class _Line(Line):
    """Posts to the loop without a lock, since the garbage collector may close a conversation on any thread."""

    def __init__(self, inbox: queue.SimpleQueue[tuple[Call, Any, float]], call: Call) -> None:
        self._inbox, self._call = inbox, call

    def send(self, message: Any) -> None:
        if not self._call.has_ended:
            self._inbox.put((self._call, message, time.monotonic()))

    def close(self) -> None:
        self._call.is_closed = True
        self.send(None)
