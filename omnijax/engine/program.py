"""A step function compiled once for each shape of its inputs, and made cheap to launch."""

import concurrent.futures
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from flax import nnx

from omnijax import runtime
from omnijax.models.interfaces import State

Step = Callable[[Any, State, Any], tuple[State, Any]]
"""(model, state, inputs) -> (state, outputs)"""

GPU_COMPILER_OPTIONS: dict[str, Any] = {
    # Tuning Triton's matrix products takes over a minute a program, and cuBLAS is as fast in a batch.
    "xla_gpu_enable_triton_gemm": False,
}


class Program:
    """The weights are flattened once, the state is donated, and the inputs travel as a single buffer.

    Inputs are a pytree of NumPy arrays with 4-byte elements.
    """

    def __init__(self, name: str, step: Step, model: nnx.Module) -> None:
        self._name, self._step = name, step
        self._weights, self._model_structure = jax.tree.flatten(model)
        self._compiled: dict[tuple, jax.stages.Compiled] = {}
        self._compiling = threading.Lock()

    def __call__(self, state: State, inputs: Any) -> tuple[State, Any]:
        """Queues the step, compiling it first if this shape is new."""
        if (key := _shapes(inputs)) not in self._compiled:
            with self._compiling:
                if key not in self._compiled:
                    self._compiled[key] = _compile(self.lower(state, inputs))
        return self._compiled[key](self._weights, state, _to_words(inputs))

    def lower(self, state: State, inputs: Any, platform: str | None = None) -> jax.stages.Lowered:
        """Traces the step. The weights and the state may be abstract."""
        leaves, structure = jax.tree.flatten(inputs)
        ends = np.cumsum([leaf.size for leaf in leaves])

        def run(weights: list[jax.Array], state: State, words: jax.Array) -> tuple[State, Any]:
            unpacked = [
                jax.lax.bitcast_convert_type(words[end - leaf.size : end], leaf.dtype).reshape(leaf.shape)
                for leaf, end in zip(leaves, ends, strict=True)
            ]
            return self._step(
                jax.tree.unflatten(self._model_structure, weights), state, jax.tree.unflatten(structure, unpacked)
            )

        run.__name__ = self._name
        traced = jax.jit(run, donate_argnums=1).trace(self._weights, state, _to_words(inputs))
        return traced.lower(lowering_platforms=(platform,) if platform else None)

    def texts(self) -> list[str]:
        """The optimised HLO of everything compiled so far."""
        return [compiled.as_text() or "" for compiled in self._compiled.values()]


def compile_all(calls: Iterable[tuple[Program, State, Any]]) -> None:
    """Compiles each (program, state, inputs). Tracing holds the GIL, so only compiling runs beside it."""
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        pending = [
            (program, _shapes(inputs), pool.submit(_compile, program.lower(state, inputs)))
            for program, state, inputs in calls
            if _shapes(inputs) not in program._compiled
        ]
        for program, key, future in pending:
            program._compiled[key] = future.result()


def _compile(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    return lowered.compile(GPU_COMPILER_OPTIONS if runtime.on_gpu() else None)


def _shapes(inputs: Any) -> tuple:
    return tuple(leaf.shape for leaf in jax.tree.leaves(inputs))


def _to_words(inputs: Any) -> np.ndarray:
    return np.concatenate([leaf.reshape(-1).view(np.int32) for leaf in jax.tree.leaves(inputs)])
