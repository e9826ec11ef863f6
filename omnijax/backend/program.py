"""Compiles a step function once for each shape of its inputs, and makes it cheap to launch."""

import concurrent.futures
import functools
import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from omnijax.backend import executables, progress, runtime
from omnijax.backend.cuda import marks
from omnijax.backend.cuda.graphs import CaptureError, Graphs, Pending
from omnijax.backend.executables import Executable
from omnijax.errors import InputError

logger = logging.getLogger(__name__)

State = Any
"""A state is a pytree of arrays with room for every slot. Only the module that made it looks inside."""

Step = Callable[[Any, State, Any], tuple[State, Any]]
"""A step maps (model, state, inputs) to (state, outputs)."""

GPU_COMPILER_OPTIONS: dict[str, Any] = {
    # Tuning Triton's matrix products takes over a minute a program, and cuBLAS is as fast in a batch.
    "xla_gpu_enable_triton_gemm": False,
    # Timing cuBLAS's choices would run beside other compilations, and make the sound differ from start to start.
    "xla_gpu_autotune_level": 0,
    # The caches fill the memory on purpose. XLA would try to make room by computing products twice, and gain none.
    "xla_disable_hlo_passes": "rematerialization",
}
GRAPH_COMPILER_OPTIONS: dict[str, Any] = {
    # A capture takes plain launches on one stream.
    "xla_gpu_enable_command_buffer": "",
    "xla_disable_hlo_passes": "rematerialization,dynamic-slice-copy-fusion-async-wrapper",
}
_ALIGNMENT = 64  # words. XLA may hand a kernel a slice as it lies, and Mosaic wants 256 bytes.


class UsersFunction(nnx.Module):
    """Holds a function from outside the package, for a model to call. A program that traces one is never kept."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.call = lambda *arguments: function(*arguments)  # JAX hashes this, which not every callable allows.


class Program:
    """Runs a step function over a model, compiled once for each shape of its inputs.

    The weights are flattened once, the state is donated, and the inputs travel as a single buffer.
    Inputs are a pytree of NumPy arrays with 4-byte elements. With `keep`, compiled shapes stay on disk under
    `name`, which must then stand for one step function of this package. With `graphs`, shapes can be captured
    and replayed; the step must then have a single output. It can be called plainly even if a capture fails.
    """

    def __init__(self, name: str, step: Step, model: nnx.Module, *, keep: bool = False, graphs: bool = False) -> None:
        self._name, self._step = name, step
        self._graph_obstacle = marks.register() if graphs else f"{name} was built without graphs=True"
        self._graphs = not self._graph_obstacle
        # Changes to a user's own code would go unnoticed.
        kinds = {type(node) for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)}
        is_ours = UsersFunction not in kinds and all(x.__module__.startswith(("omnijax.", "flax.")) for x in kinds)
        self._keep = keep and is_ours
        self._model, self._variables = model, _variables_of(model)
        self._weights, self._model_structure = jax.tree.flatten(model)
        self._compiled: dict[tuple, jax.stages.Compiled] = {}
        self._shape_obstacles: dict[tuple, str | None] = {}
        self._compiling = threading.Lock()

    def __call__(self, state: State, inputs: Any) -> tuple[State, Any]:
        """Queues the step and returns (state, outputs). A shape that is new is compiled first."""
        if (key := _shapes(inputs)) not in self._compiled:
            with self._compiling:
                compile_all([(self, state, inputs)])
        return self._compiled[key](self._weights, state, _to_words(inputs))

    def has_stale_weights(self) -> bool:
        """Tells whether some of the model's variables have been assigned or replaced since its weights were taken."""
        return any(owner[name].get_raw_value() is not value for owner, name, value in self._variables)

    def reload_weights(self) -> None:
        """Takes the model's weights again if they are stale. Nothing is compiled, so shapes and dtypes must stay."""
        if not self.has_stale_weights():
            return
        weights = jax.tree.leaves(self._model)
        for old, new in zip(self._weights, weights, strict=True):
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise InputError(f"a weight of {old.dtype} {list(old.shape)} became {new.dtype} {list(new.shape)}")
        self._weights, self._variables = jax.device_put(weights), _variables_of(self._model)

    def capture(self, graphs: Graphs, state: State, inputs: Any) -> State:
        """Adds the compiled shape of `inputs` to `graphs`, and returns the state.

        Running the step on `inputs` must leave the state as it is. From then on the state belongs to the graphs, and
        must be kept but not used. A failure raises one of `CAPTURE_ERRORS` and may consume the state.
        """
        key = _shapes(inputs)
        if obstacle := self._graph_obstacle or self._shape_obstacles[key]:
            raise CaptureError(obstacle)
        return graphs.capture(key, self._compiled[key], self._weights, state, _to_words(inputs))

    def replay(self, graphs: Graphs, inputs: Any, after: Graphs | None = None) -> Pending:
        """Queues the step as a graph that `capture` added to `graphs`, to start after the last launch of `after`."""
        leaves = jax.tree.leaves(inputs)  # A list is quicker to walk again.
        return graphs.launch(_shapes(leaves), _to_words(leaves), after)

    def lower(self, state: State, inputs: Any, platform: str | None = None) -> jax.stages.Lowered:
        """Traces and lowers the step for the shape of `inputs`. The weights and the state may be abstract."""
        leaves, structure = jax.tree.flatten(inputs)
        starts = _word_offsets(leaves)

        def run(weights: list[jax.Array], state: State, words: jax.Array) -> tuple[State, Any]:
            unpacked = [
                jax.lax.bitcast_convert_type(words[start : start + leaf.size], leaf.dtype).reshape(leaf.shape)
                for leaf, start in zip(leaves, starts, strict=False)
            ]
            return self._step(
                jax.tree.unflatten(self._model_structure, weights), state, jax.tree.unflatten(structure, unpacked)
            )

        run.__name__ = self._name
        traced = jax.jit(marks.marked(run) if self._graphs else run, donate_argnums=1).trace(
            self._weights, state, _to_words(inputs)
        )
        return traced.lower(lowering_platforms=(platform,) if platform else None)

    def _compile(self, lowered: jax.stages.Lowered, file: Path | None) -> Executable:
        """Compiles one shape and saves it to `file`. If XLA refuses the options for graphs, it does without them."""
        if not runtime.on_gpu():
            executable = Executable(lowered.compile())
        elif not self._graphs:
            executable = Executable(lowered.compile(GPU_COMPILER_OPTIONS))
        else:
            try:
                executable = Executable(lowered.compile(GPU_COMPILER_OPTIONS | GRAPH_COMPILER_OPTIONS))
            except jax.errors.JaxRuntimeError as error:
                obstacle = f"XLA does not compile {self._name} with the options for CUDA graphs: {error}"
                executable = Executable(lowered.compile(GPU_COMPILER_OPTIONS), obstacle)
                logger.warning("%.300s. It was compiled again without them.", obstacle)
                if "INVALID_ARGUMENT" not in str(error):
                    file = None  # A passing failure, such as a lack of memory, must not cost later starts their graphs.
        executables.save(file, executable)
        if not runtime.on_gpu():
            runtime.release_host_memory()
        return executable

    def _add(self, key: tuple, executable: Executable) -> None:
        self._shape_obstacles[key] = executable.graph_obstacle
        self._compiled[key] = executable.compiled

    def _cache_file(self, state: State, inputs: Any) -> Path | None:
        if not self._keep:
            return None
        return executables.path_for(
            f"{self._name} {self._graphs} {self._model_structure}", (self._weights, state, inputs)
        )

    def texts(self) -> list[str]:
        """Returns the optimised HLO of every shape that has been compiled so far."""
        return [compiled.as_text() or "" for compiled in self._compiled.values()]


@functools.cache
def jitted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `jax.jit` of a function, with the options that a program's step is compiled with."""
    return jax.jit(function, compiler_options=GPU_COMPILER_OPTIONS if runtime.on_gpu() else None)


def compile_all(calls: Iterable[tuple[Program, State, Any]]) -> None:
    """Loads or compiles each (program, state, inputs). Tracing holds the GIL, so only compiling runs beside it."""
    missing = {(program, _shapes(inputs)): (state, inputs) for program, state, inputs in calls}
    missing = {(program, key): call for (program, key), call in missing.items() if key not in program._compiled}
    files = [program._cache_file(*call) for (program, _), call in missing.items()]
    # For a CPU, one compilation keeps several cores busy and takes half a gigabyte.
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count() if runtime.on_gpu() else 1) as pool:
        pending, finished = {}, itertools.count(1)

        def count_one(_: object = None) -> None:
            progress.note("compiling", next(finished), len(missing))

        progress.note("compiling", 0, len(missing))
        for (program, key), file, kept in zip(missing, files, pool.map(executables.load, files), strict=True):
            if kept is not None:
                program._add(key, kept)
                count_one()
            else:
                pending[program, key] = pool.submit(program._compile, program.lower(*missing[program, key]), file)
                pending[program, key].add_done_callback(count_one)
        for (program, key), future in pending.items():
            program._add(key, future.result())


def _variables_of(model: nnx.Module) -> list[tuple[dict[str, Any], str, Any]]:
    """Returns the attributes of each variable's module, its name among them, and the value that it has now."""
    owners = (vars(node) for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Module))
    return [
        (x, name, each.get_raw_value()) for x in owners for name, each in x.items() if isinstance(each, nnx.Variable)
    ]


def _shapes(inputs: Any) -> tuple:
    return tuple(leaf.shape for leaf in jax.tree.leaves(inputs))


def _to_words(inputs: Any) -> np.ndarray:
    """Packs the inputs into one int32 buffer, each at an aligned offset."""
    parts: list[Any] = []
    for leaf in jax.tree.leaves(inputs):
        parts += np.ascontiguousarray(leaf), bytes(4 * (-leaf.size % _ALIGNMENT))
    return np.frombuffer(b"".join(parts), np.int32)


def _word_offsets(leaves: list[np.ndarray]) -> list[int]:
    return list(itertools.accumulate((leaf.size + -leaf.size % _ALIGNMENT for leaf in leaves), initial=0))
