"""The engine that runs a pipeline on this process's device."""

import contextlib
import threading
from collections.abc import Callable

from omnijax.backend import progress
from omnijax.backend.program import compile_all
from omnijax.engine.admission import BACKGROUND_SHARE
from omnijax.engine.client import EngineClient, EngineInfo, Handle, Load
from omnijax.engine.device import Device
from omnijax.engine.loop import Loop
from omnijax.engine.pipeline import Pipeline
from omnijax.engine.plan import Plan, TransformPlan, context_rows
from omnijax.engine.request import Request, Sink
from omnijax.models.interfaces import CodecFormat


class LocalEngine(EngineClient):
    """Gives each chain of a pipeline a loop of its own, so that chains which share nothing never wait for each other.

    The load, the queue's limits and the pace are those of the first chain. With `graphs`, `warm_up` captures the
    steps as CUDA graphs, and nothing else in the process may use the GPU while it does.
    """

    def __init__(
        self, pipeline: Pipeline, plan: Plan, audio: CodecFormat | None = None, *, graphs: bool = False
    ) -> None:
        self.info, self._graphs = EngineInfo(audio, context_rows(plan)), graphs
        self._changing_weights = threading.Lock()
        self.loops = [Loop(Device(chain, plan, graphs=graphs)) for chain in pipeline.chains()]
        for scheduler in (loop.scheduler for loop in self.loops[1:]):  # They have few slots, and short jobs need some.
            scheduler.waiting.reserved_slots = scheduler.slots // 2

    def take_over(self, other: "LocalEngine") -> None:
        """Runs another model's chains after its own, so that one client reaches both. No stage's name may recur."""
        self.loops += other.loops

    @property
    def makes_sound(self) -> bool:
        """Tells whether the first chain's output is played, so that it has a pace to keep."""
        return any(isinstance(plan, TransformPlan) and plan.item_s for plan in self.loops[0].device.plan.values())

    def load(self) -> Load:
        load = self.loops[0].load()
        return load._replace(lost_devices=1) if any(loop.load().lost_devices for loop in self.loops[1:]) else load

    def submit(self, request: Request, sink: Sink) -> Handle:
        for loop in self.loops:
            if request.inputs.keys() <= loop.device.stages.keys():
                return loop.submit(request, sink)
        raise ValueError(f"this pipeline has no chain with the stages {', '.join(request.inputs)}")

    def warm_up(self) -> None:
        compile_all([call for loop in self.loops for call in loop.device.calls()][::-1])  # The slowest are last.
        for done, loop in enumerate(self.loops):
            progress.note("warming up", done, len(self.loops))
            loop.device.warm_up()
            for prefixes in loop.scheduler.prefixes.values() if self._graphs else ():
                prefixes.clear()  # A capture that fails makes the state anew.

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
            for loop in self.loops:
                loop.use_changed_weights()

    def limit_queue(self, max_queue: int | None, max_wait_s: float | None = None) -> None:
        """Refuses a request when that many wait for a slot, or once it has waited that long."""
        self.loops[0].max_queue, self.loops[0].scheduler.max_wait_s = max_queue, max_wait_s

    def reserve_for_listeners(self) -> None:
        """Keeps some slots free of background work, so that a listener who comes can start at once."""
        scheduler = self.loops[0].scheduler
        scheduler.waiting.reserved_slots = -(-scheduler.slots // BACKGROUND_SHARE)

    def admit_by_pace(self) -> None:
        """Times the device, and from then on admits only the streams that it can keep ahead of their players."""
        self.loops[0].scheduler.pace = self.loops[0].device.measure_pace()

    def program_texts(self) -> list[str]:
        """Returns the optimised HLO of everything that has been compiled so far."""
        return [text for loop in self.loops for program in loop.device.programs.values() for text in program.texts()]
