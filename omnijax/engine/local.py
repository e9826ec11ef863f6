"""The engine that runs a pipeline on this process's device."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, Protocol

from omnijax.backend import progress
from omnijax.backend.program import Program, State, compile_all
from omnijax.engine.admission import BACKGROUND_SHARE
from omnijax.engine.client import EngineClient, EngineInfo, Handle, Line, Load
from omnijax.engine.device import Device
from omnijax.engine.loop import Loop
from omnijax.engine.pipeline import Pipeline
from omnijax.engine.plan import Plan, TransformPlan, context_rows
from omnijax.engine.request import Request, Sink
from omnijax.engine.timing import measure_pace
from omnijax.models.interfaces import CodecFormat

_COUNTS_OF_REQUESTS = "requests", "running", "background_running", "background_waiting"


class LiveChain(Protocol):
    """Holds conversations, which have no end of their own, with a state, a scheduler and a thread of its own."""

    def connect(self, opening: Any, sink: Callable[[Any], None]) -> Line:
        """Does what `EngineClient.connect` does."""

    def add_load(self, load: Load) -> Load:
        """Returns an engine's load with the fields about conversations filled in."""

    def calls(self) -> list[tuple[Program, State, Any]]:
        """Returns an empty call of every shape of every program, as `compile_all` takes them."""

    def warm_up(self) -> None:
        """Captures what can be captured, and runs every shape once. Nothing else may use the GPU meanwhile."""

    def use_changed_weights(self) -> None:
        """Takes up weights that have been assigned to the model, or raises if conversations are using the old ones."""


class LocalEngine(EngineClient):
    """Gives each chain of a pipeline a loop of its own, so that chains which share nothing never wait for each other.

    The load and the queue's limits are those of the first chain. Where a later one makes the sound, requests go on to
    it, so its own count too and it sets the pace. With `graphs`, `warm_up` captures the steps as CUDA graphs, and
    nothing else in the process may use the GPU while it does.
    """

    def __init__(
        self, pipeline: Pipeline, plan: Plan, audio: CodecFormat | None = None, *, graphs: bool = False
    ) -> None:
        self.info, self._graphs = EngineInfo(audio, context_rows(plan)), graphs
        self._changing_weights = threading.Lock()
        self.live: LiveChain | None = None
        self.loops = [Loop(Device(chain, plan, graphs=graphs)) for chain in pipeline.chains()]
        self._paced = next(filter(_makes_sound, self.loops), self.loops[0])
        for loop in self.loops[1:]:  # Those on the side have few slots, and short jobs need some.
            loop.scheduler.waiting.reserved_slots = 0 if loop is self._paced else loop.scheduler.slots // 2

    def take_over(self, other: "LocalEngine") -> None:
        """Runs another model's chains after its own, so that one client reaches both. No stage's name may recur."""
        self.loops += other.loops

    @property
    def makes_sound(self) -> bool:
        """Tells whether a chain's output is played, so that it has a pace to keep."""
        return _makes_sound(self._paced)

    def load(self) -> Load:
        load = self.loops[0].load()
        if self._paced is not self.loops[0]:
            later = self._paced.load()
            sums = {name: getattr(load, name) + getattr(later, name) for name in _COUNTS_OF_REQUESTS}
            load = load._replace(**sums, capacity=min(load.capacity, later.capacity))
            load = load._replace(running=min(load.running, load.slots))
        load = self.live.add_load(load) if self.live else load
        return load._replace(lost_devices=1) if any(loop.load().lost_devices for loop in self.loops[1:]) else load

    def submit(self, request: Request, sink: Sink) -> Handle:
        for loop in self.loops:
            if request.inputs.keys() <= loop.device.stages.keys():
                return loop.submit(request, sink)
        raise ValueError(f"this pipeline has no chain with the stages {', '.join(request.inputs)}")

    def connect(self, opening: Any, sink: Callable[[Any], None]) -> Line:
        return self.live.connect(opening, sink) if self.live else super().connect(opening, sink)

    def warm_up(self) -> None:
        calls = [call for loop in self.loops for call in loop.device.calls()][::-1]  # The slowest are last.
        compile_all([*(self.live.calls() if self.live else ()), *calls])
        for done, loop in enumerate(self.loops):
            progress.note("warming up", done, len(self.loops))
            loop.device.warm_up()
            for prefixes in loop.scheduler.prefixes.values() if self._graphs else ():
                prefixes.clear()  # A capture that fails makes the state anew.
        if self.live:
            self.live.warm_up()

    def use_changed_weights(self) -> bool:
        if changed := any(loop.device.has_stale_weights() for loop in self.loops):
            self.change_weights(lambda: None)
        return changed

    def change_weights(self, assign: Callable[[], None]) -> None:
        """Lets the running requests end, calls `assign`, and gives all later requests the weights that it leaves."""
        with self._changing_weights, contextlib.ExitStack() as stack:
            for loop in self.loops:  # A capture needs the whole GPU.
                stack.enter_context(loop.paused())
            assign()
            if self.live:
                self.live.use_changed_weights()
            for loop in self.loops:
                loop.use_changed_weights()

    def limit_queue(self, max_queue: int | None, max_wait_s: float | None = None) -> None:
        """Refuses a request when that many wait for a slot, or once it has waited that long."""
        self.loops[0].max_queue, self.loops[0].scheduler.max_wait_s = max_queue, max_wait_s

    def reserve_for_listeners(self) -> None:
        """Keeps some slots free of background work, so that a listener who comes can start at once."""
        for scheduler in (self.loops[0].scheduler, self._paced.scheduler):
            scheduler.waiting.reserved_slots = -(-scheduler.slots // BACKGROUND_SHARE)

    def admit_by_pace(self) -> None:
        """Times the device, and from then on admits only the streams that it can keep ahead of their players."""
        self._paced.scheduler.pace = measure_pace(self._paced.device)

    def program_texts(self) -> list[str]:
        """Returns the optimised HLO of everything that has been compiled so far."""
        return [text for loop in self.loops for program in loop.device.programs.values() for text in program.texts()]


def _makes_sound(loop: Loop) -> bool:
    return any(isinstance(plan, TransformPlan) and plan.item_s for plan in loop.device.plan.values())
