"""Owns the device state of one chain of stages, and queues steps on it without waiting for them."""

import bisect
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from omnijax.backend import runtime
from omnijax.backend.cuda.graphs import CAPTURE_ERRORS, Graphs
from omnijax.backend.program import Program, State
from omnijax.engine.batches import batch_of
from omnijax.engine.pace import Pace
from omnijax.engine.pipeline import GeneratorStage, Pipeline
from omnijax.engine.plan import GeneratorPlan, Plan, TransformPlan
from omnijax.engine.prefixes import Copy
from omnijax.engine.steps import StageState, copy_step, empty_state, step_of
from omnijax.engine.stream import Span

logger = logging.getLogger(__name__)

_TYPICAL_CHUNK = 4  # items
_NO_COPY = np.zeros(4, np.int32)
_COPIES_IN_FLIGHT = 64  # Past this many, the host waits for the oldest.

Result = Any
"""A step's output, which may not be there yet: a JAX array, or a `Pending` that acts like one."""


class Device:
    """Holds a program and a state for each stage of a chain. With `graphs`, `warm_up` captures the programs."""

    def __init__(self, chain: Pipeline, plan: Plan, *, graphs: bool = False) -> None:
        self._chain, self.stages, self.plan = chain, chain.stages, {name: plan[name] for name in chain.stages}
        self.edges = list(chain.edges)
        self._memory_owners = {edge.target: edge.source for edge in chain.edges if not edge.capacity}
        self.programs = {
            name: Program(f"{name}_step", step_of(stage), stage, keep=runtime.on_gpu(), graphs=graphs)
            for name, stage in chain.stages.items()
        }
        self.copiers = {
            name: Program(f"{name}_copy", copy_step, stage, keep=runtime.on_gpu(), graphs=graphs)
            for name, stage in chain.stages.items()
            if plan[name].kept
        }
        self._to_capture = list(chain.stages) if graphs else []
        self.graphs: dict[str, Graphs] = {}
        self._copy_graphs: dict[str, Graphs] = {}
        self.states: dict[str, StageState] = {}
        self.reset()

    @property
    def overlaps(self) -> bool:
        """Tells whether a transform's step runs beside the generator steps that follow it, and not before them."""
        return bool(self.graphs)

    def reset(self) -> None:
        """Makes the state anew, since a failed step may have consumed it. A graph's state cannot be consumed."""
        for name in self.graphs:
            self.run(name, []).block_until_ready()  # This fails if the device is lost.
        self.states = {name: self.states[name] for name in self.graphs}
        plain = [name for name in self.stages if name not in self.graphs]
        make = jax.jit(lambda: {name: empty_state(self._chain, name, self.plan[name]) for name in plain})
        self.states |= jax.block_until_ready(make())

    def run(self, name: str, spans: Sequence[Span], items: int = 0, segments: int = 0) -> Result:
        """Queues a step of the named stage, in a shape that also holds `items` and `segments`."""
        program, batch = self.programs[name], batch_of(self.stages[name], self.plan[name], spans, items, segments)
        if name in self.graphs:
            return program.replay(self.graphs[name], batch, after=self.graphs.get(self._ring_owner(name) or ""))
        state, result = program(self._state(name), batch)
        self._keep_state(name, state)
        result.copy_to_host_async()
        return result

    def copy(self, name: str, copy: Copy) -> None:
        """Queues a copy within the named stage's state, between that stage's last step and its next."""
        if name in self.graphs:
            self.copiers[name].replay(self._copy_graphs[name], np.array(copy, np.int32))
        else:
            own, _ = self.copiers[name](self.states[name].own, np.array(copy, np.int32))
            self.states[name] = self.states[name]._replace(own=own)

    def calls(self) -> list[tuple[Program, State, Any]]:
        """Returns an empty call of every shape of every program, as `compile_all` takes them."""
        copies = [(copier, self.states[name].own, _NO_COPY) for name, copier in self.copiers.items()]
        steps = [(self.programs[name], self._state(name), x) for name in self.stages for x in self._empty_batches(name)]
        return copies + steps

    def warm_up(self) -> None:
        """Captures what can be captured and runs every compiled shape once. Nothing else may use the GPU meanwhile."""
        while self._to_capture and (failed := self._capture(self._to_capture)):
            # Stages that share a state cannot pass it by way of the host, so they have graphs together or not at all.
            self._to_capture = [name for name in self._to_capture if name != failed and not self._memory_owners]
            self.reset()  # The failure may have freed a ring that the other graphs point to, so they go too.
        self._to_capture = []
        for name, plan in self.plan.items():
            if plan.kept:
                self.copy(name, Copy(0, 0))
            for shape in plan.shapes:
                self.run(name, [], *shape).block_until_ready()

    def measure_pace(self) -> Pace:
        """Times empty steps. It must follow `warm_up`, and nothing else may be running."""
        slots, step_s = min(plan.slots for plan in self.plan.values()), []
        counts = sorted({min(2**power, slots) for power in range(slots.bit_length() + 1)})
        for streams in counts:
            step_s.append(0.0)
            for name, plan in self.plan.items():
                generates = isinstance(plan, GeneratorPlan)
                size = min(streams if generates else _TYPICAL_CHUNK * streams, plan.buckets[-1])
                step_s[-1] += _seconds(self.run, name, [], size, size * generates) * streams / size
        if not runtime.on_gpu():  # A CPU pays for a bucket's padding, so five streams cost what eight do.
            step_s = [step_s[bisect.bisect_left(counts, streams + 1)] for streams in range(slots)]
            counts = list(range(1, slots + 1))
        frame_s = max((plan.item_s for plan in self.plan.values() if isinstance(plan, TransformPlan)), default=0)
        return Pace(counts, step_s, frame_s)

    def _capture(self, names: list[str]) -> str | None:
        """Captures all the named stages, or none. Returns the name of the one that could not be captured."""
        # A graph and a plain program have no order between them. So they share no ring, and the host passes frames on.
        self.edges = [
            edge._replace(via_host=True) if (edge.source in names) != (edge.target in names) else edge
            for edge in self._chain.edges
        ]
        graphs, copy_graphs = {}, {}
        for name in reversed(names):
            # The loop leaves a generator's result unread for a round, and a transform's for two, with one to spare.
            generates = isinstance(self.stages[name], GeneratorStage)
            # Someone is waiting for sound, so the kernels that make it go first.
            plays = isinstance(plan := self.plan[name], TransformPlan) and plan.item_s > 0
            graphs[name] = Graphs(urgent=plays, results_kept=3 if generates else 4)
            try:
                for batch in reversed(self._empty_batches(name)):  # Largest first, so host buffers are made once.
                    self._keep_state(name, self.programs[name].capture(graphs[name], self._state(name), batch))
                if name in self.copiers:
                    copy_graphs[name] = graphs[name].on_same_stream(results_kept=_COPIES_IN_FLIGHT)
                    own = self.copiers[name].capture(copy_graphs[name], self.states[name].own, _NO_COPY)
                    self.states[name] = self.states[name]._replace(own=own)
            except CAPTURE_ERRORS as error:
                logger.warning("The %s runs without CUDA graphs, much more slowly: %.300s", name, error)
                self.edges = list(self._chain.edges)
                return name
        self.graphs, self._copy_graphs = graphs, copy_graphs
        logger.info("Steps run as CUDA graphs: %s", ", ".join(names))
        return None

    def _empty_batches(self, name: str) -> list[Any]:
        return [batch_of(self.stages[name], self.plan[name], [], *shape) for shape in self.plan[name].shapes]

    def _ring_owner(self, name: str) -> str | None:
        """Returns the stage whose outgoing ring the named one reads, if it reads one."""
        rings = (edge for edge in self.edges if edge.capacity and not edge.via_host)
        return next((edge.source for edge in rings if edge.target == name), None)

    def _state(self, name: str) -> StageState:
        state, source = self.states[name], self._ring_owner(name)
        if owner := self._memory_owners.get(name):
            return state._replace(memory=self.states[owner].own)
        return state._replace(incoming=self.states[source].outgoing) if source else state

    def _keep_state(self, name: str, state: StageState) -> None:
        if owner := self._memory_owners.get(name):
            self.states[owner] = self.states[owner]._replace(own=state.memory)
            state = state._replace(memory=None)
        elif source := self._ring_owner(name):
            self.states[source] = self.states[source]._replace(outgoing=state.incoming)
            state = state._replace(incoming=self.states[name].incoming)
        self.states[name] = state


def _seconds(run: Callable[..., Result], *arguments: Any) -> float:
    """Returns the shorter time of two runs."""
    times = []
    for _ in range(2):
        started = time.monotonic()
        run(*arguments).block_until_ready()
        times.append(time.monotonic() - started)
    return min(times)
