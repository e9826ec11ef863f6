"""Launches a compiled program as a server would, times it, and says where its time goes."""

import collections
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.harness import report
from omnijax.backend import runtime
from omnijax.backend.cuda.graphs import Graphs
from omnijax.backend.program import Program, State

Launch = Callable[[], Any]
"""Queues one call, and returns its result without waiting for it."""

_KINDS = {
    "nvjet": "matrix products",
    "gemm": "matrix products",
    "linear_mosaic": "matrix products",
    "add_splits": "matrix products",
    "_attention": "attention",
    "_write": "cache writes",
    "normalise": "norms",
    "draw_": "sampling",
    "convolve": "fused convolutions",
    "concatenate": "joining",
}


def launch_of(program: Program, state: list[State], inputs: Any, empty: Any) -> Launch:
    """Returns a launch, which on a GPU is a CUDA graph captured with the inputs `empty`.

    The state is the only item of its list and is replaced there, so several launches can share it.
    """

    def call() -> jax.Array:
        state[0], result = program(state[0], inputs)
        return result

    if not runtime.on_gpu():
        return call
    state[0] = program.capture(graphs := Graphs(), state[0], empty)
    return functools.partial(program.replay, graphs, inputs)


def median_seconds(launch: Launch, rounds: int = 3, calls: int = 8) -> float:
    """Returns the time of one call, as the median over rounds of calls that are queued back to back."""
    if not np.isfinite(np.asarray(launch())).all():
        raise FloatingPointError("the result is not finite")
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        [launch() for _ in range(calls)][-1].block_until_ready()
        times.append((time.perf_counter() - started) / calls)
    return statistics.median(times)


def milliseconds(launch: Launch) -> float:
    """Returns the time of one call of a model's part, as it is reported."""
    return round(1000 * median_seconds(launch, calls=6), 2)


def profile(launch: Launch) -> dict[str, float]:
    """Returns one call's milliseconds by kind of kernel. Where kernels overlap, the time goes to the earlier one."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            launch().block_until_ready()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = [line for plane in data.planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name]
    events = sorted((e.start_ns, e.start_ns + e.duration_ns, e.name) for line in lines for e in line.events)
    totals, now = collections.defaultdict[str, float](float), 0.0
    for start, end, name in events:
        totals[next((kind for word, kind in _KINDS.items() if word in name), "other")] += max(end - max(start, now), 0)
        now = max(now, end)
    return {kind: round(total / 1e6, 2) for kind, total in totals.items()}


def report_cases(launches: Mapping[str, Launch], path: Path | None, *, profiled: bool, **facts: Any) -> None:
    """Times each case, and reports the times after `facts`. With `profiled`, it reports again with the profiles."""
    cases: dict[str, Any] = {case: {"ms": milliseconds(launch)} for case, launch in launches.items()}
    report({**facts, "cases": cases}, path)
    if profiled:  # Afterwards, since the profiler slows every later launch.
        for case, launch in launches.items():
            cases[case]["profile_ms"] = profile(launch)
        report({**facts, "cases": cases}, path)
