"""Owns the device state of one chain of stages, and queues steps on it without waiting for them."""

import logging
from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np

from omnijax.backend import runtime
from omnijax.backend.cuda.graphs import CAPTURE_ERRORS, Graphs
from omnijax.backend.program import Program, State
from omnijax.engine.batches import batch_of, vector_blocks
from omnijax.engine.pipeline import GeneratorStage, Pipeline
from omnijax.engine.plan import GeneratorPlan, Plan, TransformPlan, WholePlan
from omnijax.engine.prefixes import Copy
from omnijax.engine.steps import StageState, empty_state, step_of
from omnijax.engine.stream import Span
from omnijax.engine.updates import Update, updates_of

logger = logging.getLogger(__name__)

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
        self.updates = {name: updates_of(name, each, plan[name], graphs=graphs) for name, each in chain.stages.items()}
        self._to_capture = list(chain.stages) if graphs else []
        self.graphs: dict[str, Graphs] = {}
        self._update_graphs: dict[Update, Graphs] = {}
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
        stage: Any = self.stages[name]
        program, batch = self.programs[name], batch_of(stage, self.plan[name], spans, items, segments)
        _, upload, opener = self.updates[name]
        if upload:
            for block in vector_blocks(spans, stage.vector_width):
                self._update(name, upload, block)
        if opener:
            for progress, position, _ in spans:
                slot, opening = progress.stream.slot, progress.input.opening
                if position == 0 and self._opened.get((name, slot)) != opening:
                    self._update(name, opener, (stage.opening_inputs(opening), np.array([slot], np.int32)))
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
        self._update(name, cast(Update, self.updates[name].copy), np.array(copy, np.int32))

    def calls(self) -> list[tuple[Program, State, Any]]:
        """Returns an empty call of every shape of every program, as `compile_all` takes them."""
        return [
            (update.program, getattr(self.states[name], update.part), inputs)
            for name in self.stages
            for update, inputs in self._empty_updates(name)
        ] + [(self.programs[name], self._state(name), x) for name in self.stages for x in self._empty_batches(name)]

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
            for update, inputs in self._empty_updates(name):
                self._update(name, update, inputs)
            for shape in plan.shapes:
                self.run(name, [], *shape).block_until_ready()

    def has_stale_weights(self) -> bool:
        """Tells whether a stage has been given weights that its program does not use yet."""
        return any(program.has_stale_weights() for program in self.programs.values())

    def reload_weights(self) -> None:
        """Takes the stages' weights again. Graphs hold the old ones' addresses, so they are captured anew."""
        for name, program in self.programs.items():
            program.reload_weights()
            for update in filter(None, self.updates[name]):
                update.program.reload_weights()
        self._opened.clear()
        if self.graphs:
            self._to_capture, self.graphs, self._update_graphs = list(self.graphs), {}, {}
            self.warm_up()

    def _update(self, name: str, update: Update, inputs: Any) -> None:
        if name in self.graphs:
            update.program.replay(self._update_graphs[update], inputs)
        else:
            part, _ = update.program(getattr(self.states[name], update.part), inputs)
            self.states[name] = self.states[name]._replace(**{update.part: part})

    def _capture(self, names: list[str]) -> str | None:
        """Captures all the named stages, or none. Returns the name of the one that could not be captured."""
        # A graph and a plain program have no order between them. So they share no ring, and the host passes frames on.
        self.edges = [
            edge._replace(via_host=True) if (edge.source in names) != (edge.target in names) else edge
            for edge in self._chain.edges
        ]
        graphs, update_graphs = {}, {}
        for name in reversed(names):
            # The loop leaves a generator's result unread for a round, and a transform's for two, with one to spare.
            generates = isinstance(self.stages[name], GeneratorStage)
            # Someone is waiting for sound, so the kernels that make it go first.
            plays = isinstance(plan := self.plan[name], TransformPlan) and plan.item_s > 0
            graphs[name] = Graphs(urgent=plays, results_kept=3 if generates else 4)
            try:
                for batch in reversed(self._empty_batches(name)):  # Largest first, so host buffers are made once.
                    self._keep_state(name, self.programs[name].capture(graphs[name], self._state(name), batch))
                for update in filter(None, self.updates[name]):
                    beside = update_graphs[update] = graphs[name].on_same_stream(results_kept=update.in_flight)
                    for inputs in update.empty_inputs:
                        part = update.program.capture(beside, getattr(self.states[name], update.part), inputs)
                        self.states[name] = self.states[name]._replace(**{update.part: part})
            except CAPTURE_ERRORS as error:
                logger.warning("The %s runs without CUDA graphs, much more slowly: %.300s", name, error)
                self.edges = list(self._chain.edges)
                return name
        self.graphs, self._update_graphs = graphs, update_graphs
        logger.info("Steps run as CUDA graphs: %s", ", ".join(names))
        return None

    def _empty_batches(self, name: str) -> list[Any]:
        return [batch_of(self.stages[name], self.plan[name], [], *shape) for shape in self.plan[name].shapes]

    def _empty_updates(self, name: str) -> list[tuple[Update, Any]]:
        return [(update, inputs) for update in self.updates[name] if update for inputs in update.empty_inputs]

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
