"""Owns the device state of an engine's conversations, and queues steps on it without waiting for them."""

import logging
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from omnijax.backend import runtime
from omnijax.backend.cuda.graphs import CAPTURE_ERRORS, Graphs
from omnijax.backend.program import Program, State
from omnijax.duplex import batches, steps
from omnijax.duplex.model import DuplexModel
from omnijax.duplex.plan import DuplexPlan
from omnijax.duplex.scheduler import Hear, Shift, Step, Talk, Think
from omnijax.engine.device import Result
from omnijax.engine.steps import UPLOADED_ROWS, upload_step

logger = logging.getLogger(__name__)

PARTS = {
    "talk": ("outputs", "talker"),
    "think": ("heard", "uploaded", "cache", "chosen", "outputs", "vocabulary"),
    "hear": ("hearing", "heard"),
    "shift": ("cache",),
    "upload": ("uploaded",),
}
"""Names the parts of the state that each program takes."""

_RESULTS_KEPT = 12  # Past this many launches of one program, the host waits for the oldest.


def make_programs(model: DuplexModel, *, graphs: bool = False) -> dict[str, Program]:
    """Returns the programs by name, slowest to compile first."""
    backbone = model.thinker.backbone
    made: dict[str, Any] = {
        "talk": (steps.talk_step, model.talker),
        "think": (steps.think_step, model.thinker),
        "hear": (steps.hear_step, model.hearing),
        "shift": (steps.shift_step, backbone),
        "upload": (_upload_step, backbone),
    }
    keep = runtime.on_gpu()
    return {name: Program(f"duplex_{name}", *each, keep=keep, graphs=graphs) for name, each in made.items() if each[1]}


def empty_batches(model: DuplexModel, plan: DuplexPlan) -> Iterator[tuple[str, Any]]:
    """Yields each program's name with a batch that changes nothing, for each of its shapes from the largest down."""
    facts = model.facts
    if model.talker:
        yield "talk", batches.talk_batch(Talk([]), plan, facts)
    yield from (("think", batches.think_batch(Think([]), plan, facts, rows)) for rows in reversed(plan.rows))
    yield from (("hear", next(batches.hear_batches(Hear([]), plan, facts, size))) for size in reversed(plan.hearers))
    yield "shift", batches.shift_batch(batches.NO_SHIFT, plan)
    yield "upload", (np.zeros(1, np.int32), np.zeros((UPLOADED_ROWS, model.thinker.backbone.config.width), np.float32))


class Device:
    """Runs the programs in order, on one stream. With `graphs`, `warm_up` captures them all, or none."""

    def __init__(self, model: DuplexModel, plan: DuplexPlan, *, graphs: bool = False) -> None:
        self._model, self._plan, self._captures = model, plan, graphs
        self.programs = make_programs(model, graphs=graphs)
        self.graphs: dict[str, Graphs] = {}
        self.state: dict[str, State] = {}
        self.reset()

    def reset(self) -> None:
        """Makes the state anew, since a failed step may have consumed it. A graph's state cannot be consumed."""
        if self.graphs:
            self.run(Think([])).block_until_ready()  # This fails if the device is lost.
            return
        self.state = {}
        self.state = jax.block_until_ready(jax.jit(lambda: steps.empty_state(self._model, self._plan))())
        self.state["vocabulary"] = jax.numpy.array(self._model.vocabulary())

    def run(self, step: Step) -> Result:
        """Queues a step."""
        plan, facts = self._plan, self._model.facts
        if isinstance(step, Hear):
            return [self.launch("hear", batch) for batch in batches.hear_batches(step, plan, facts)][-1]
        if isinstance(step, Talk):
            return self.launch("talk", batches.talk_batch(step, plan, facts))
        if isinstance(step, Shift):
            return self.launch("shift", batches.shift_batch(step, plan))
        for block in batches.vector_blocks(step):
            self.launch("upload", block)
        return self.launch("think", batches.think_batch(step, plan, facts))

    def launch(self, name: str, batch: Any) -> Result:
        """Queues one call of the named program."""
        if self.graphs:
            return self.programs[name].replay(self.graphs[name], batch)
        state, result = self.programs[name](self._parts(name), batch)
        self.state.update(zip(PARTS[name], state, strict=True))
        result.copy_to_host_async()
        return result

    def calls(self) -> list[tuple[Program, State, Any]]:
        """Returns an empty call of every shape of every program, as `compile_all` takes them."""
        return [(self.programs[name], self._parts(name), x) for name, x in empty_batches(self._model, self._plan)]

    def warm_up(self) -> None:
        """Captures the programs if it can, and runs every shape once. Nothing else may use the GPU meanwhile."""
        if self._captures:
            self._captures = False
            try:
                self.graphs = self._capture()
                logger.info("Conversations run as CUDA graphs: %s", ", ".join(self.graphs))
            except CAPTURE_ERRORS as error:
                logger.warning("Conversations run without CUDA graphs, much more slowly: %.300s", error)
            if not self.graphs:  # only now, since the error held on to the old state
                self.reset()
        for name, batch in empty_batches(self._model, self._plan):
            self.launch(name, batch).block_until_ready()

    def _capture(self) -> dict[str, Graphs]:
        first, graphs = Graphs(urgent=True, results_kept=_RESULTS_KEPT), dict[str, Graphs]()
        for name, batch in empty_batches(self._model, self._plan):
            if name not in graphs:
                graphs[name] = first.on_same_stream(results_kept=_RESULTS_KEPT) if graphs else first
            state = self.programs[name].capture(graphs[name], self._parts(name), batch)
            self.state.update(zip(PARTS[name], state, strict=True))
        return graphs

    def _parts(self, name: str) -> tuple[State, ...]:
        return tuple(self.state[part] for part in PARTS[name])


def _upload_step(module: Any, state: Any, block: Any) -> tuple[State, jax.Array]:
    vectors, output = upload_step(module, state[0], block)
    return (vectors,), output
