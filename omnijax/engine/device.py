"""Owns the device state of one chain of stages, and queues steps on it without waiting for them."""

import bisect
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np

from omnijax.backend import runtime
from omnijax.backend.cuda.graphs import CAPTURE_ERRORS, Graphs
from omnijax.backend.program import Program, State
from omnijax.engine.batches import batch_of, vector_blocks
from omnijax.engine.pace import Pace
from omnijax.engine.pipeline import GeneratorStage, Pipeline, WindowStage
from omnijax.engine.plan import GeneratorPlan, Plan, TransformPlan, WholePlan, WindowPlan
from omnijax.engine.prefixes import Copy
from omnijax.engine.readers import MAX_ROUNDS_PER_SOURCE_STEP
from omnijax.engine.steps import UPLOADED_ROWS, StageState, copy_step, empty_state, open_step, step_of, upload_step
from omnijax.engine.stream import Span

logger = logging.getLogger(__name__)

_TYPICAL_CHUNK = 4  # items
_NO_COPY = np.zeros(4, np.int32)
_COPIES_IN_FLIGHT = 64  # Past this many, the host waits for the oldest.
_UPLOADS_IN_FLIGHT = 16
_WINDOWS_SHARE = 8  # About one stream in this many has a window in a call.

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
        self._vector_widths = {
            name: stage.vector_width
            for name, stage in chain.stages.items()
            if isinstance(stage, GeneratorStage) and stage.vector_width
        }
        self.uploaders = {
            name: Program(f"{name}_upload", upload_step, chain.stages[name], keep=runtime.on_gpu(), graphs=graphs)
            for name in self._vector_widths
        }
        self._no_openings = {
            name: [(inputs, np.zeros(1, np.int32)) for inputs in openings]
            for name, stage in chain.stages.items()
            if isinstance(stage, WindowStage) and (openings := stage.empty_openings())
        }
        self.openers = {
            name: Program(f"{name}_open", open_step, chain.stages[name], keep=runtime.on_gpu(), graphs=graphs)
            for name in self._no_openings
        }
        self._to_capture = list(chain.stages) if graphs else []
        self.graphs: dict[str, Graphs] = {}
        self._copy_graphs: dict[str, Graphs] = {}
        self._upload_graphs: dict[str, Graphs] = {}
        self._open_graphs: dict[str, Graphs] = {}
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
        self._opened: dict[tuple[str, int], Any] = {}  # by stage and slot
        plain = [name for name in self.stages if name not in self.graphs]
        make = jax.jit(lambda: {name: empty_state(self._chain, name, self.plan[name]) for name in plain})
        self.states |= jax.block_until_ready(make())

    def run(self, name: str, spans: Sequence[Span], items: int = 0, segments: int = 0) -> Result:
        """Queues a step of the named stage, in a shape that also holds `items` and `segments`."""
        program, batch = self.programs[name], batch_of(self.stages[name], self.plan[name], spans, items, segments)
        if name in self.uploaders:
            for block in vector_blocks(spans, self._vector_widths[name]):
                self._upload(name, block)
        for progress, position, _ in spans if name in self.openers else ():
            slot, opening, stage = progress.stream.slot, progress.input.opening, cast(WindowStage, self.stages[name])
            if position == 0 and self._opened.get((name, slot)) != opening:
                self._open(name, (stage.opening_inputs(opening), np.array([slot], np.int32)))
                self._opened[name, slot] = opening
        is_outsize = isinstance(plan := self.plan[name], WholePlan) and len(batch.items) > plan.buckets[-1]
        if name in self.graphs and not is_outsize:
            return program.replay(self.graphs[name], batch, after=self.graphs.get(self._runs_after(name) or ""))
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
        uploads = [(each, self.states[name].vectors, self._no_upload(name)) for name, each in self.uploaders.items()]
        opens = [
            (each, self.states[name].own, x) for name, each in self.openers.items() for x in self._no_openings[name]
        ]
        return copies + uploads + opens + steps

    def warm_up(self) -> None:
        """Captures what can be captured and runs every compiled shape once. Nothing else may use the GPU meanwhile."""
        while self._to_capture and (failed := self._capture(self._to_capture)):
            # Stages that share a state cannot pass it by way of the host, so they have graphs together or not at all.
            sharing = {*self._memory_owners, *self._memory_owners.values()}
            dropped = sharing if failed in sharing else {failed}
            self._to_capture = [name for name in self._to_capture if name not in dropped]
            self.reset()  # The failure may have freed a ring that the other graphs point to, so they go too.
        self._to_capture = []
        for name, plan in self.plan.items():
            if plan.kept:
                self.copy(name, Copy(0, 0))
            if name in self.uploaders:
                self._upload(name, self._no_upload(name))
            for inputs in self._no_openings.get(name, ()):
                self._open(name, inputs)
            for shape in plan.shapes:
                self.run(name, [], *shape).block_until_ready()

    def has_stale_weights(self) -> bool:
        """Tells whether a stage has been given weights that its program does not use yet."""
        return any(program.has_stale_weights() for program in self.programs.values())

    def reload_weights(self) -> None:
        """Takes the stages' weights again. Graphs hold the old ones' addresses, so they are captured anew."""
        for program in (*self.programs.values(), *self.copiers.values(), *self.uploaders.values()):
            program.reload_weights()
        if self.graphs:
            self._to_capture, self.graphs, self._copy_graphs, self._upload_graphs = list(self.graphs), {}, {}, {}
            self.warm_up()

    def measure_pace(self) -> Pace:
        """Times empty steps. It must follow `warm_up`, and nothing else may be running."""
        slots, step_s = min(plan.slots for plan in self.plan.values()), []
        counts = sorted({min(2**power, slots) for power in range(slots.bit_length() + 1)})
        for streams in counts:
            step_s.append(sum(self._round_share_s(name, streams) for name in self.plan))
        if not runtime.on_gpu():  # A CPU pays for a bucket's padding, so five streams cost what eight do.
            step_s = [step_s[bisect.bisect_left(counts, streams + 1)] for streams in range(slots)]
            counts = list(range(1, slots + 1))
        frame_s = max((plan.item_s for plan in self.plan.values() if isinstance(plan, TransformPlan)), default=0)
        return Pace(counts, step_s, frame_s)

    def _round_share_s(self, name: str, streams: int) -> float:
        """Returns the time that the named stage takes for one frame of each of that many streams."""
        if isinstance(plan := self.plan[name], WindowPlan):
            size = min(max(streams // _WINDOWS_SHARE, 1), plan.buckets[-1])
            return _seconds(self.run, name, [], size, size) * streams / (size * plan.max_chunk)
        generates = isinstance(plan, GeneratorPlan)
        size = min(streams if generates else _TYPICAL_CHUNK * streams, plan.buckets[-1])
        rounds = MAX_ROUNDS_PER_SOURCE_STEP if generates and name in self._memory_owners.values() else 1
        return _seconds(self.run, name, [], size, size * generates) * streams / size / rounds

    def _upload(self, name: str, block: Any) -> None:
        if name in self.graphs:
            self.uploaders[name].replay(self._upload_graphs[name], block)
        else:
            vectors, _ = self.uploaders[name](self.states[name].vectors, block)
            self.states[name] = self.states[name]._replace(vectors=vectors)

    def _open(self, name: str, inputs: Any) -> None:
        if name in self.graphs:
            self.openers[name].replay(self._open_graphs[name], inputs)
        else:
            own, _ = self.openers[name](self.states[name].own, inputs)
            self.states[name] = self.states[name]._replace(own=own)

    def _no_upload(self, name: str) -> Any:
        return np.zeros(1, np.int32), np.zeros((UPLOADED_ROWS, self._vector_widths[name]), np.float32)

    def _capture(self, names: list[str]) -> str | None:
        """Captures all the named stages, or none. Returns the name of the one that could not be captured."""
        # A graph and a plain program have no order between them. So they share no ring, and the host passes frames on.
        self.edges = [
            edge._replace(via_host=True) if (edge.source in names) != (edge.target in names) else edge
            for edge in self._chain.edges
        ]
        graphs, copy_graphs, upload_graphs, open_graphs = {}, {}, {}, {}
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
                if name in self.uploaders:
                    uploads = upload_graphs[name] = graphs[name].on_same_stream(results_kept=_UPLOADS_IN_FLIGHT)
                    vectors = self.uploaders[name].capture(uploads, self.states[name].vectors, self._no_upload(name))
                    self.states[name] = self.states[name]._replace(vectors=vectors)
                if name in self.openers:
                    open_graphs[name] = graphs[name].on_same_stream(results_kept=_UPLOADS_IN_FLIGHT)
                    for inputs in self._no_openings[name]:
                        own = self.openers[name].capture(open_graphs[name], self.states[name].own, inputs)
                        self.states[name] = self.states[name]._replace(own=own)
            except CAPTURE_ERRORS as error:
                logger.warning("The %s runs without CUDA graphs, much more slowly: %.300s", name, error)
                self.edges = list(self._chain.edges)
                return name
        self.graphs, self._copy_graphs, self._upload_graphs = graphs, copy_graphs, upload_graphs
        self._open_graphs = open_graphs
        logger.info("Steps run as CUDA graphs: %s", ", ".join(names))
        return None

    def _empty_batches(self, name: str) -> list[Any]:
        return [batch_of(self.stages[name], self.plan[name], [], *shape) for shape in self.plan[name].shapes]

    def _ring_owner(self, name: str) -> str | None:
        """Returns the stage whose outgoing ring the named one reads, if it reads one."""
        rings = (edge for edge in self.edges if edge.capacity and not edge.via_host)
        return next((edge.source for edge in rings if edge.target == name), None)

    def _runs_after(self, name: str) -> str | None:
        """Returns the stage whose last queued step may write what the named one's next step reads."""
        plan = self.plan[name]
        is_reader = isinstance(plan, GeneratorPlan) and plan.source_pages
        return self._memory_owners[name] if is_reader else self._ring_owner(name)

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
