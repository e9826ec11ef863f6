"""Times full and LoRA training steps of talkers at their published sizes, with random weights and rows.

It needs no network. The models compile side by side, and then each has the device to itself.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import resource
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from benchmarks.harness import report
from omnijax.backend import runtime
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.table import NameTable
from omnijax.families.random_models import RandomTable
from omnijax.families.registry import RANDOM_MODELS, family_of
from omnijax.training.loss import Batch
from omnijax.training.settings import TrainingSettings
from omnijax.training.step import Steps
from omnijax.training.weights import initial_value, weights_of

_LORA_RANKS = {"full": 0, "lora": 16}


class Job:
    """Holds one model's training step, and a random batch in which each sequence is one example."""

    def __init__(self, config: ConfigFile, settings: TrainingSettings, devices: Sequence[jax.Device]) -> None:
        self.settings = settings.with_defaults(dtype="float32" if devices[0].platform == "cpu" else "bfloat16")
        self.table: NameTable = family_of(config).table(config, ())
        self.steps, talker = Steps(self.table, self.settings, devices), self.table.abstract("float32")
        sequences, length = settings.batch_size, settings.sequence_rows or 0
        rows = np.random.default_rng(0).integers(
            talker.codebook_size, size=(sequences, length + 1, 1 + talker.num_codebooks)
        )
        positions = np.tile(np.arange(length), (sequences, 1))
        self.batch = Batch(
            *(x.astype(np.int32) for x in (rows[:, :-1], rows[:, 1:], np.ones_like(positions), positions))
        )

    def traced(self) -> Any:
        """Traces the step, with shapes in place of all its arrays."""
        steps = self.steps
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=steps.by_row), self.batch)
        return steps.train.trace(steps.state_shapes, steps.frozen_shapes, batch, np.int32(0))

    @functools.cached_property
    def compiled(self) -> Any:
        """Returns the compiled step."""
        return self.traced().lower().compile()

    def measure(self) -> dict[str, Any]:
        """Trains a few steps, and returns their speed, memory and losses. The first step is not timed."""
        steps, dtype = self.steps, self.settings.dtype or "float32"
        made = weights_of(self.table, RandomTable(self.table.make, {}).load(None, dtype))
        frozen = {path: jax.device_put(made.pop(path), like.sharding) for path, like in steps.frozen_shapes.items()}
        state = steps.first_state(
            lambda path, shape: (
                np.asarray(made.pop(path), np.float32) if path in made else initial_value(path, shape, 0)
            )
        )
        clocks, losses = [], []
        for step in range(self.settings.steps or 0):
            state, metrics = jax.block_until_ready(
                self.compiled(state, frozen, steps.place(self.batch), np.int32(step))
            )
            clocks.append((time.perf_counter(), time.process_time()))
            losses.append(round(float(metrics.loss), 4))
        (step_s, cpu_s), peak = np.median(np.diff(clocks, axis=0), axis=0).tolist(), runtime.peak_bytes()
        return {
            "devices": jax.device_count(),
            "dtype": dtype,
            "step_s": round(step_s, 3),
            "step_cpu_s": round(cpu_s, 2),
            "rows_per_second": round(self.batch.examples.size / step_s),
            "peak_memory_gb": round((peak or _peak_host_bytes()) / 1e9, 1),
            "losses": losses,
        }

    def plan(self) -> dict[str, Any]:
        """Returns the memory that XLA sets aside for the step. Nothing is run."""
        memory = self.compiled.memory_analysis()
        total = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        return {
            "state_gb": round(total / 1e9, 1),
            "planned_memory_gb": round((total + memory.temp_size_in_bytes) / 1e9, 1),
        }


_jobs: list[Job] = []  # the one of this process


def _compile(config: ConfigFile, settings: TrainingSettings, card: Path | None) -> float:
    """Compiles this process's job for its devices, or for a card that need not be there. Returns the seconds."""
    started = time.perf_counter()
    if card:
        jax.config.update("jax_platforms", "cpu")
        jax.devices()  # Finds the CUDA plugin.
        devices = topologies.get_topology_desc(
            platform="cuda", target_config=card.read_text(), topology="1x1x1"
        ).devices
    else:
        runtime.claim_free_gpu_memory()
        devices = jax.devices()
    _jobs.append(job := Job(config, settings, devices))
    assert job.compiled
    return round(time.perf_counter() - started, 1)


def _finish(*, runs: bool) -> dict[str, Any]:
    return _jobs[0].measure() if runs else _jobs[0].plan()


def _peak_host_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def results_of(
    configs: Mapping[str, ConfigFile], settings: TrainingSettings, card: Path | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each model's figures, or its error. Each has a process of its own, and so its own peak memory."""
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(concurrent.futures.ProcessPoolExecutor(1, spawn)) for name in configs}
        compiling = {name: pool.submit(_compile, configs[name], settings, card) for name, pool in pools.items()}
        concurrent.futures.wait(compiling.values())  # XLA times its kernels on the GPU as it compiles.
        for name, pool in pools.items():
            try:
                result = {"compile_s": compiling[name].result(), **pool.submit(_finish, runs=not card).result()}
            except (jax.errors.JaxRuntimeError, concurrent.futures.BrokenExecutor) as error:
                result = {"error": f"{error!s:.500}"}
            yield name, result
            pool.shutdown()


def main() -> None:
    """Measures each kind of training of each model, and reports after every one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=RANDOM_MODELS, default=["local"], help="put the largest last")
    parser.add_argument("--config", type=Path, help="another talker's config.json, in place of --models")
    parser.add_argument("--kinds", nargs="+", choices=_LORA_RANKS, default=["lora", "full"])
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--sequence-rows", type=int, default=1024)
    parser.add_argument("--steps", type=int, choices=range(2, 100), default=5, metavar="2..99")
    parser.add_argument("--no-remat", action="store_true")
    parser.add_argument(
        "--compile-for", type=Path, help="XLA's description of a card (.txtpb); needs ptxas, and no GPU"
    )
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    configs = {name: ConfigFile(RANDOM_MODELS[name].talker, name) for name in args.models}
    if args.config:
        configs = {args.config.stem: ConfigFile.read(args.config)}
    if len(configs) > 1:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    sizes = {"batch_size": args.batch_size, "sequence_rows": args.sequence_rows, "remat": not args.no_remat}
    results = sizes | {"compiled_for": args.compile_for and args.compile_for.stem}
    for kind in args.kinds:
        settings = TrainingSettings(lora_rank=_LORA_RANKS[kind], steps=args.steps, **sizes)
        for name, result in results_of(configs, settings, args.compile_for):
            results.setdefault(name, {})[kind] = result
            report(results, args.json)


if __name__ == "__main__":
    main()
