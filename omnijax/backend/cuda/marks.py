"""Ends a program with a call back into Python, the mark, through which a CUDA graph of the program is captured.

A capture cannot be started from outside: around each run, JAX records and waits for events on the same stream.
XLA initialises the mark before it launches any of the program's work, and executes it after the last.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from omnijax.backend.cuda import driver, ffi, memory

_MARK = "omnijax_mark"
_NO_WORK = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")
# The mark's result overlaps temporaries that are dead by then. Its size keeps the temporary block of even the smallest
# program apart from the pool's many small gaps, which `memory.offset_in_block` needs to steer it.
_RESULT_BYTES = 1 << 20


@dataclasses.dataclass
class Observation:
    """Holds what the mark saw of one run. The mark fills it in on whichever thread runs the program."""

    record: bool  # whether the run is recorded as a graph, in place of being run
    stream: int = 0
    address: int = 0  # of the mark's result, which lies somewhere in the run's temporary block
    graph: int = 0
    recording: bool = False
    allocations: int = 0  # how many the pool had made when the recording began
    error: Exception | None = None


_observations: list[Observation] = []
_handlers: list[Any] = []  # XLA keeps only their addresses


@contextlib.contextmanager
def observing(*, record: bool) -> Iterator[Observation]:
    """Collects what the mark sees of the program that is called inside. The caller must wait for it there.

    With `record` the program is recorded and not run, and the caller owns the graph unless an exception is raised.
    """
    _observations.append(seen := Observation(record))
    try:
        yield seen
    except BaseException:
        if seen.graph:
            driver.destroy_graph(seen.graph)
        raise
    finally:
        _observations.clear()
        if seen.recording:  # The run failed before the mark, and JAX's stream would run nothing ever again.
            with contextlib.suppress(driver.DriverError):
                driver.use_context_of(seen.stream)
                driver.destroy_graph(driver.end_capture(seen.stream))


def marked(run: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that calls a step, `run`, and then the mark. It compiles only if `register` has succeeded."""

    def with_mark(*arguments: Any) -> Any:
        state, output = run(*arguments)
        # Without the barrier XLA may give the mark a view of an output that is a slice, and copy that out afterwards.
        results = state, jax.lax.optimization_barrier(output)
        # Its own result is never read. It lives beside all the others, so XLA must put it in temporary memory.
        unread = jax.ShapeDtypeStruct((_RESULT_BYTES,), jnp.uint8)
        jax.ffi.ffi_call(_MARK, unread, has_side_effect=True)(*jax.tree.leaves(results))
        return results

    with_mark.__name__ = run.__name__
    return with_mark


def obstacle(text: str) -> str | None:
    """Returns why a graph would not hold all of a program's work or memory, or None. `text` is its optimised HLO."""
    for line in text.splitlines():
        if " conditional(" in line or (" while(" in line and "known_trip_count" not in line):
            return "the program has a branch or a loop that the device decides"
    if re.search(r"\]\{[\d,]*:[^{}]*S\([1-9]\d*\)", text):
        return "the program uses a second memory space, which has a temporary block of its own"
    after_mark, _, later = text.partition(f'custom_call_target="{_MARK}"')[2].partition("\n}")
    if "\nENTRY " in later:
        return "XLA has fused the mark with other work"
    for line in after_mark.splitlines()[1:]:
        if (found := re.search(r"(\S+) = .*? ([a-z-]+)\(", line)) and found[2] not in _NO_WORK:
            return f"XLA runs {found[1]} after the mark"
    return None


@functools.cache
def register() -> str | None:
    """Makes the mark known to XLA, which a marked program needs before it loads. Returns why that failed, or None."""
    # Asking starts the backend. Before that JAX would put the registration off, and a refusal would fail the start.
    platform = "CUDA" if jax.default_backend() == "gpu" else "cpu"
    errors: list[Exception] = []

    def on_error(error: Exception) -> None:
        errors[:] = [error]
        for seen in _observations:
            seen.error = seen.error or error

    handlers = {"initialize": ffi.handler(_on_start, on_error), "execute": ffi.handler(_on_end, on_error)}
    _handlers.append(handlers)
    stages: Any = {stage: jax.ffi.pycapsule(handler) for stage, handler in handlers.items()}
    try:
        jax.ffi.register_ffi_target(_MARK, stages, platform=platform)
    except Exception as error:  # Its type depends on the plugin and on the version of JAX.
        errors.append(error)
    return f"XLA does not accept the call that captures graphs: {errors[0]}" if errors else None


def _on_start(frame: ffi.CallFrame) -> None:
    for seen in _observations:
        if seen.record:
            seen.stream, seen.allocations = ffi.stream_of(frame), memory.count_allocations()
            driver.use_context_of(seen.stream)
            driver.begin_capture(seen.stream)
            seen.recording = True


def _on_end(frame: ffi.CallFrame) -> None:
    for seen in _observations:
        if seen.recording:
            seen.recording = False
            seen.graph = driver.end_capture(seen.stream)
            if memory.count_allocations() != seen.allocations:
                raise memory.CaptureError("the program allocates scratch memory while it runs")
        seen.address = ffi.result_address(frame)
