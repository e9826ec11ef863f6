"""Checks the `linear` kernel against plain JAX at the sizes of Local v1.5, and times it, printing as it goes.

products: each matrix of the backbone, the depth model and the codec, in both forms of the kernel and in plain JAX.
steps:    the talker's and the codec's whole step, with the kernel and without.
tunings:  the products again, with each setting of the default tuning changed in turn.

Everything runs as a CUDA graph, in bfloat16 and in int8. No new work starts after --seconds. It exits with an error
if any kernel fails or disagrees. --dry-run runs a tiny model in the interpreter, where the times mean nothing.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from benchmarks import parts, parts_timing
from benchmarks.harness import report
from benchmarks.product_chains import Chain, chains_of
from benchmarks.timing import median_seconds
from omnijax.backend.cuda.graphs import Graphs
from omnijax.backend.program import Program, compile_all
from omnijax.convert.quantizing import int8_table
from omnijax.families.random_models import random_tables
from omnijax.families.registry import RANDOM_MODELS
from omnijax.models import transformer
from omnijax.pallas_kernels import Implementation, use_implementation, use_interpreter
from omnijax.pallas_kernels.dispatch import current_implementation, why_no_kernels
from omnijax.pallas_kernels.product import Tuning, block_rows

_PHASES = ("products", "steps", "tunings")
# The two sides may round a normed value to different neighbours in bfloat16. A wrong kernel is out by about 1.
_LARGEST_ERROR = 2**-8


class Bench(NamedTuple):
    """Holds the models, by the type of their weights, and how they are run."""

    models: dict[str, tuple[Any, Any]]  # the talker and the codec
    rows: list[int]
    form: Implementation
    graphs: bool


Trial = tuple[dict[str, Any], tuple[Program, Any, Any], Callable[[], dict[str, float]]]
"""Gives what is measured, the call that must be compiled for it, and the function that measures it."""


def product_trials(bench: Bench, chain: Chain, rows: int, forms: list[tuple[Implementation, Tuning]]) -> list[Trial]:
    """Returns the trials of one chain: plain JAX, and then each (implementation, tuning), which must agree with it."""
    inputs, results = np.zeros(1, np.int32), []

    def measure(program: Program) -> dict[str, float]:
        state, _ = program(jax.device_put(chain.state(rows)), inputs)
        results.append(np.array(state[1]))
        errors = np.linalg.norm(results[-1] - results[0], axis=1) / np.linalg.norm(results[0], axis=1)
        if not errors.max() < _LARGEST_ERROR:
            raise ArithmeticError(f"a row differs from plain JAX by {errors.max():.2g}")
        if bench.graphs:
            state = program.capture(graphs := Graphs(), state, inputs)
            seconds = median_seconds(lambda: program.replay(graphs, inputs))
        else:
            seconds = median_seconds(lambda: program(jax.device_put(chain.state(rows)), inputs)[1], rounds=1, calls=1)
        return {"error": float(f"{errors.max():.2g}"), "us": round(1e6 * seconds / chain.length, 2)}

    trials: list[Trial] = []
    plain: tuple[Implementation, Tuning | None] = ("reference", None)
    for form, tuning in (plain, *forms):
        program = Program("chain", chain.step(form, tuning), chain.weights, graphs=bench.graphs)
        about = {"matrix": chain.name, "rows": rows, "form": form} | (tuning._asdict() if tuning else {})
        trials.append((about, (program, chain.state(rows), inputs), functools.partial(measure, program)))
    return trials


def products(bench: Bench) -> Iterator[list[Trial]]:
    """Yields every matrix at its default tuning, for the fewest rows that it is given, in each form of the kernel."""
    for weights, models in bench.models.items():
        trials = []
        for chain in chains_of(weights, *models):
            rows = chain.rows_for(bench.rows[0])
            forms = [(form, chain.default_tuning(rows)) for form in dict.fromkeys((bench.form, "portable"))]
            trials += product_trials(bench, chain, rows, forms)
        yield trials


def tunings(bench: Bench) -> Iterator[list[Trial]]:
    """Yields each matrix at the tunings around its default: the fewest rows first, and the depth model last."""
    chains = [chain for weights, models in bench.models.items() for chain in chains_of(weights, *models)]
    cases = {(chain.name, rows := chain.rows_for(block_rows(n))): (chain, rows) for n in bench.rows for chain in chains}
    for chain, rows in sorted(cases.values(), key=lambda case: case[0].name.split()[1].startswith("depth")):
        yield product_trials(bench, chain, rows, [(bench.form, tuning) for tuning in chain.tunings(rows)])


def steps(bench: Bench) -> Iterator[list[Trial]]:
    """Yields the talker's step for each number of streams, and the codec's for one frame."""

    def trials(name: str, weights: str, calls: dict[int, parts.TimedCall], most_rows: int) -> Iterator[Trial]:
        first = next(iter(calls.values()))

        def step(*arguments: Any) -> tuple[Any, jax.Array]:
            # Patching the environment would upset the compilers that run meanwhile, on other threads.
            with use_implementation(bench.form), mock.patch.object(transformer, "linear_rows", return_value=most_rows):
                state, result = first.step(*arguments)
            return state, result.astype(np.float32).mean()[None]

        def measure(call: parts.TimedCall) -> dict[str, float]:
            launch = parts_timing.launcher("kernels" if bench.graphs else "plain", program, call)
            return {"ms": round(1e3 * (median_seconds(launch) if bench.graphs else median_seconds(launch, 1, 1)), 3)}

        program = Program(name, step, first.model, graphs=bench.graphs)
        for streams, call in calls.items():
            about = {"step": name, "weights": weights, "streams": streams, "kernel": most_rows > 0}
            yield about, (program, jax.eval_shape(call.make_state), call.inputs), functools.partial(measure, call)

    for index, name in enumerate(("talker", "codec")):
        group: list[Trial] = []
        for weights, models in bench.models.items():
            model = models[index]
            calls = {1: parts.codec(model, "1x1")} if index else {n: parts.step(model, str(n)) for n in bench.rows}
            group += [
                trial for most_rows in (0, max(*bench.rows, 64)) for trial in trials(name, weights, calls, most_rows)
            ]
        yield group


def run(trials: list[Trial]) -> Iterator[dict[str, Any]]:
    """Compiles the trials together, and yields each one's result. One that fails does not stop the others."""
    with contextlib.suppress(Exception):  # Whichever failed is compiled again alone below, and reported there.
        compile_all(call for _, call, _ in trials)
    for about, call, measure in trials:
        try:
            compile_all([call])
            yield about | measure()
        except Exception as error:
            yield about | {"failure": f"{type(error).__name__}: {error}"[:400]}


def load_models(*, tiny: bool) -> dict[str, tuple[Any, Any]]:
    """Returns the talker and the codec with random weights, in bfloat16 and in int8, as a server holds them."""
    local = RANDOM_MODELS["local"]
    if tiny:
        local = local._replace(talker=_shrunk(local.talker), codec=_shrunk(local.codec), codec_projections=frozenset())
    with mock.patch.dict(RANDOM_MODELS, local=local):
        tables: list[Any] = [*random_tables("local"), *map(int8_table, random_tables("local"))]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        models = list(pool.map(lambda table: table.load(None, "bfloat16"), tables))
    for codec in models[1::2]:
        codec.prepare_for_graphs()
    return {"bfloat16": (models[0], models[1]), "int8": (models[2], models[3])}


def _shrunk(config: Any) -> Any:
    """Returns a config with one codec stage in each half, and with the least sizes that the kernels take."""
    if "qwen3_config" in config:
        backbone = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
        backbone |= {"num_attention_heads": 2, "num_key_value_heads": 1}
        depth = {"n_embd": 128, "n_head": 2, "n_inner": 128}
        sizes = {"qwen3_config": config["qwen3_config"] | backbone, "gpt2_config": config["gpt2_config"] | depth}
        return config | sizes | {"n_vq": 2}
    stage = config["decoder_kwargs"][0] | {"d_model": 128, "num_heads": 2, "num_layers": 2, "dim_feedforward": 128}
    patch, samples = config["decoder_kwargs"][-1], 2 * config["downsample_rate"]
    encoder = [patch | {"patch_size": samples}, stage | {"input_dimension": samples, "output_dimension": 768}]
    decoder = [stage | {"input_dimension": 768, "output_dimension": samples}, encoder[0]]
    return config | {"encoder_kwargs": encoder, "decoder_kwargs": decoder}


def main() -> None:
    """Runs the phases in order, and prints a line of JSON for each result."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--phases", nargs="+", choices=_PHASES, default=_PHASES)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8, 16, 32, 64])
    parser.add_argument("--seconds", type=float, default=220)
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--json", type=Path)
    args, started = parser.parse_args(), time.monotonic()
    if not args.dry_run and (reason := why_no_kernels()):
        sys.exit(f"the kernels cannot be timed, since {reason}; try --dry-run")

    form = "mosaic" if args.dry_run else current_implementation()
    bench = Bench(load_models(tiny=args.dry_run), sorted(args.rows), form, not args.dry_run)
    phases = {"products": products, "steps": steps, "tunings": tunings}
    results, complete = [], True
    with use_interpreter() if args.dry_run else contextlib.nullcontext():
        for trials in (trials for phase in args.phases for trials in phases[phase](bench)):
            if not (complete := time.monotonic() - started < args.seconds):
                break
            for result in run(trials):
                print(f"{time.monotonic() - started:4.0f} s", json.dumps(result), flush=True)
                results.append(result)
    if args.json:
        report({"dry_run": args.dry_run, "complete": complete, "results": results}, args.json)
    if failures := sum("failure" in result for result in results):
        sys.exit(f"{failures} of {len(results)} trials failed")


if __name__ == "__main__":
    main()
