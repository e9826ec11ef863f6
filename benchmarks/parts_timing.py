"""Times the parts of Local v1.5 with random weights, each against the least time that the card allows.

The forms are "kernels" (as served: Hopper's kernels in a CUDA graph), "portable" (the kernels for other cards, in
a graph), "fp8" and "plain" (plain JAX, launched by XLA). Like `benchmarks.peer_timing`, it compiles everything,
creates FILE.ready, and times nothing until the --wait-for path exists.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import parts
from benchmarks.harness import report
from benchmarks.timing import milliseconds, profile
from omnijax.backend.cuda.graphs import Graphs
from omnijax.backend.program import Program, compile_all
from omnijax.convert.quantizing import load_quantized
from omnijax.families.random_models import random_tables
from omnijax.pallas_kernels import Implementation, use_implementation

FORMS: dict[str, Implementation] = {"kernels": "mosaic", "portable": "portable", "fp8": "mosaic", "plain": "reference"}
CASES = "codec:64x15 codec:64x1 codec:1x1 backbone:1 backbone:64 backbone:256 depth:1 depth:64 depth:256"
_FLOP_PER_S, _BYTES_PER_S = 657e12, {"H100": 3.0e12, "H200": 4.3e12}  # measured, and sustained


def prepare(form: str, part: parts.TimedCall) -> tuple[Program, Any, Any]:
    """What `compile_all` takes. The result is summed, so that copying it to the host is not timed."""

    def step(model: Any, state: Any, inputs: Any) -> tuple[Any, jax.Array]:
        with use_implementation(FORMS[form]):
            state, result = part.step(model, state, inputs)
        return state, result.astype(jnp.float32).mean()[None]

    return Program("part", step, part.model, graphs=form != "plain"), jax.eval_shape(part.make_state), part.inputs


def launcher(form: str, program: Program, part: parts.TimedCall) -> Callable[[], Any]:
    """A function that queues one call, over caches full of noise."""
    state, graphs = jax.tree.map(_noise, jax.eval_shape(part.make_state)), Graphs()
    if form != "plain":
        idle = part.inputs._replace(segments=part.inputs.segments._replace(length=0 * part.inputs.segments.length))
        state = program.capture(graphs, state, idle)

    def launch() -> Any:
        nonlocal state
        if form != "plain":
            return program.replay(graphs, part.inputs)
        state, result = program(state, part.inputs)
        return result

    return launch


def main() -> None:
    """Runs the cases in one form."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("form", choices=FORMS)
    parser.add_argument("--cases", nargs="+", default=CASES.split(), help="PART:CASE, as in benchmarks.parts")
    parser.add_argument("--profile", action="store_true", help="also say where each call's time goes")
    parser.add_argument("--json", type=Path, metavar="FILE", required=True)
    parser.add_argument("--wait-for", type=Path, metavar="PATH")
    args = parser.parse_args()

    chosen = {}
    for case in args.cases:
        name, size = case.split(":")
        chosen[case] = parts.PARTS[name](_model(args.form, codec=name == "codec"), size)
    calls = {case: prepare(args.form, part) for case, part in chosen.items()}
    compile_all(calls.values())
    Path(f"{args.json}.ready").touch()
    while args.wait_for and not args.wait_for.exists():
        time.sleep(0.02)

    bandwidth = next((rate for card, rate in _BYTES_PER_S.items() if card in jax.devices()[0].device_kind), np.nan)
    results: dict[str, Any] = {}
    for case, part in chosen.items():
        limit_s = max(part.flop / _FLOP_PER_S, part.bytes_read / bandwidth)
        results[case] = {
            "ms": milliseconds(launcher(args.form, calls[case][0], part)),
            "limit_ms": round(1000 * limit_s, 2),
        }
    report({"form": args.form, "cases": results}, args.json)
    if args.profile:  # Afterwards, since the profiler slows every later launch.
        for case, part in chosen.items():
            results[case]["profile_ms"] = profile(launcher(args.form, calls[case][0], part))
        report({"form": args.form, "cases": results}, args.json)


@functools.cache
def _model(form: str, *, codec: bool) -> Any:
    table = random_tables("local")[codec]
    if not codec and form == "fp8":
        return load_quantized(table, None, "bfloat16")
    model = table.load(None, "bfloat16")
    if codec and form != "plain":
        model.prepare_for_graphs()
    return model


def _noise(like: jax.ShapeDtypeStruct) -> jax.Array:
    """The card multiplies zeros faster than real values."""
    if not jnp.issubdtype(like.dtype, jnp.floating):
        return jnp.zeros(like.shape, like.dtype)
    return jnp.broadcast_to(np.random.default_rng(0).standard_normal(like.shape[-2:]).astype(like.dtype), like.shape)


if __name__ == "__main__":
    main()
