"""The small programs that change one part of a stage's state between its steps."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from omnijax.backend import runtime
from omnijax.backend.program import Program, Step
from omnijax.engine.pipeline import GeneratorStage, Stage, WindowStage
from omnijax.engine.plan import StagePlan
from omnijax.engine.steps import UPLOADED_ROWS, copy_step, open_step, upload_step

_COPIES_IN_FLIGHT, _UPLOADS_IN_FLIGHT = 64, 16


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """Describes one such program. It runs in order with its stage's steps, and nobody reads its output."""

    program: Program
    part: str  # the field of `StageState` that it changes
    empty_inputs: list[Any]  # that change nothing, in each of their shapes
    in_flight: int  # Past this many launches, the host waits for the oldest.


class Updates(NamedTuple):
    """Holds the updates of one stage, with None for those that it does not need."""

    copy: Update | None  # of a shared prefix, from one slot or page to another
    upload: Update | None  # of a request's vectors
    open: Update | None  # of a slot, for a stream's windows


def updates_of(name: str, stage: Stage, plan: StagePlan, *, graphs: bool) -> Updates:
    """Returns the updates that the named stage needs."""

    def program(kind: str, step: Step) -> Program:
        return Program(f"{name}_{kind}", step, stage, keep=runtime.on_gpu(), graphs=graphs)

    copy = upload = opener = None
    first = np.zeros(1, np.int32)
    if plan.kept:
        copy = Update(program("copy", copy_step), "own", [np.zeros(4, np.int32)], _COPIES_IN_FLIGHT)
    if isinstance(stage, GeneratorStage) and stage.vector_width:
        block = np.zeros((UPLOADED_ROWS, stage.vector_width), np.float32)
        upload = Update(program("upload", upload_step), "vectors", [(first, block)], _UPLOADS_IN_FLIGHT)
    if isinstance(stage, WindowStage) and (openings := stage.empty_openings()):
        opener = Update(program("open", open_step), "own", [(each, first) for each in openings], _UPLOADS_IN_FLIGHT)
    return Updates(copy, upload, opener)
