"""Times one part for `benchmarks.audio8_parts`: a form of the codec, the talker's step, or some convolutions."""

import argparse
import dataclasses
import functools
import json
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import parts, parts_timing, timing
from omnijax.backend import runtime
from omnijax.backend.program import GPU_COMPILER_OPTIONS, Program, compile_all
from omnijax.convert.table import parameters_of
from omnijax.engine.batches import batch_of
from omnijax.engine.pipeline import Pipeline
from omnijax.engine.plan import GeneratorPlan, TransformPlan
from omnijax.engine.stages import CODEC, TALKER, DecoderStage, TalkerStage
from omnijax.engine.steps import empty_state, generator_step, transform_step
from omnijax.families.random_models import random_tables
from omnijax.pallas_kernels import PAGE_ROWS, ConvWeights, Snake, convolve
from omnijax.pallas_kernels.convolution import ConvTuning, convolve_obstacle

Timer = Callable[[], dict[str, Any]]
"""Times one case that has been compiled."""

_SWEPT_FRAMES = 256
_STEPS = {384: 256, 192: 1024, 96: 2048}  # in a frame, by the width of the decoder's block
_TUNINGS = [
    (128, 96, 64, 3),
    (128, 96, 96, 3),
    (128, 96, 32, 4),
    (128, 48, 96, 3),
    (128, 128, 64, 3),
    (64, 192, 64, 2),
    (64, 96, 96, 2),
]


def calm_codec() -> Any:
    """Returns the random codec with real snakes, and with weights small enough that its tanh hides no error."""
    table = random_tables("audio8")[1]
    paths = parameters_of(shapes := table.abstract("bfloat16"))
    fixed: dict[str, Any] = {path: 1.0 for path in paths if path.endswith(("frequency", "gain"))}
    fixed |= {path: lambda x: x / 4 for path in paths if path.startswith("decoder") and "narrow.weight" in path}
    fixed[f"decoder.layers.{len(shapes.decoder.layers) - 1}.weight"] = lambda x: x / 16
    codec = dataclasses.replace(table, fixed=fixed).load(None, "bfloat16")
    codec.prepare_for_graphs()
    return codec


def codec_call(codec: Any, case: str) -> parts.TimedCall:
    """Returns the engine's codec step for STREAMSxFRAMES."""
    streams, frames = map(int, case.split("x"))
    stage, plan = (
        DecoderStage(codec, codec.format.num_codebooks),
        TransformPlan(slots=streams, buckets=(streams * frames,)),
    )
    inputs = batch_of(stage, plan, [], segments=streams)
    inputs.items[:] = np.random.default_rng(0).integers(1024, size=inputs.items.shape)
    inputs.segments.slot[:], inputs.segments.length[:] = np.arange(streams), frames
    inputs.segments.position[:] = parts.CODEC_POSITION
    return parts.TimedCall(
        transform_step, stage, lambda: empty_state(Pipeline({CODEC: stage}), CODEC, plan), inputs, 0, 0
    )


def talker_call(talker: Any, case: str) -> parts.TimedCall:
    """Returns the engine's talker step for STREAMS, with the default sampling, in a server's bucket."""
    streams, pages, stage = int(case), parts.CONTEXT_ROWS // PAGE_ROWS, TalkerStage(talker)
    slots = max(streams, 16)
    plan = GeneratorPlan(slots=slots, buckets=(slots,), pages=slots * pages, context_pages=pages)
    inputs = batch_of(stage, plan, [], segments=slots)
    inputs.rows[:] = np.random.default_rng(0).integers(1024, size=inputs.rows.shape)
    inputs.page_table[:] = np.arange(plan.pages).reshape(slots, -1)
    inputs.segments.slot[:] = inputs.sampling.seed_low[:] = np.arange(slots)
    inputs.segments.position[:streams], inputs.segments.length[:streams] = parts.CONTEXT_ROWS - 1, 1
    for name, value in {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "frame_index": 1}.items():
        getattr(inputs.sampling, name)[:streams] = value
    return parts.TimedCall(
        generator_step, stage, lambda: empty_state(Pipeline({TALKER: stage}), TALKER, plan), inputs, 0, 0
    )


def step_timers(calls: dict[str, parts.TimedCall], path: Path | None) -> tuple[dict[str, Timer], dict[str, Timer]]:
    """Compiles the steps as a server runs them. Returns their timers and profilers, and saves their sound by `path`."""
    form = "kernels" if runtime.on_gpu() else "plain"
    prepared = {case: parts_timing.prepare(form, call) for case, call in calls.items()}
    heard = {case: Program("heard", call.step, call.model) for case, call in list(calls.items())[:1] if path}
    compile_all([*prepared.values(), *((program, *prepared[case][1:]) for case, program in heard.items())])
    launcher = functools.cache(lambda case: parts_timing.launcher(form, prepared[case][0], calls[case]))

    def timed(case: str) -> dict[str, Any]:
        if case in heard:
            np.save(f"{path}.{case}.npy", np.asarray(heard[case](calls[case].make_state(), calls[case].inputs)[1]))
        return {"ms": timing.milliseconds(launcher(case))}

    def profiled(case: str) -> dict[str, Any]:
        return {"profile_ms": timing.profile(launcher(case))}

    return {x: functools.partial(timed, x) for x in calls}, {x: functools.partial(profiled, x) for x in calls}


def sweep_timers(width: int) -> dict[str, Timer]:
    """Compiles the three kinds of convolution of the decoder's block of that width, in each form and tuning."""
    rng, steps, timers = np.random.default_rng(0), _STEPS[width], dict[str, Timer]()
    stride = steps // _STEPS.get(2 * width, 32)

    def normal(*shape: int, scale: float = 1) -> jax.Array:
        return jnp.asarray(scale * rng.standard_normal(shape, np.float32), jnp.bfloat16)

    def signal(*shape: int) -> jax.Array:
        return jnp.tile(normal(1, *shape), (_SWEPT_FRAMES, 1, 1))

    def weights(outputs: int, taps: int, inputs: int, **more: Any) -> ConvWeights:
        before = Snake(jnp.ones(inputs), jnp.ones(inputs)) if taps > 1 else None
        matrix = normal(outputs, taps, inputs, scale=(taps * inputs) ** -0.5)
        return ConvWeights(matrix=matrix, bias=jnp.zeros(outputs), before=before, **more)

    x, after = signal(steps, width), Snake(jnp.ones(width), jnp.ones(width))
    kinds = {
        "wide": (x, weights(width, 7, width, dilation=9, after=after), signal(54, width), None),
        "narrow": (x, weights(width, 1, width), None, x + 1),
        "up": (signal(steps // stride, 2 * width), weights(stride * width, 2, 2 * width), signal(1, 2 * width), None),
    }
    for kind, arguments in kinds.items():
        sizes = arguments[0].shape[1], len(arguments[1].matrix), arguments[0].shape[2]
        ways: list[tuple[str, ConvTuning | None]] = [("product", None)]
        if runtime.on_gpu() and not convolve_obstacle(arguments[0], arguments[1].matrix, x.dtype):
            ways += [("kernel", ConvTuning(*t)) for t in _TUNINGS if not np.remainder(sizes, t[:3]).any()]
        plain = _compiled_convolution(None, arguments)
        for form, tuning in ways:
            name = " ".join(map(str, (kind, form, *(tuning or ()))))
            try:
                timers[name] = functools.partial(_time_convolution, _compiled_convolution(tuning, arguments), plain)
            except Exception as error:
                timers[name] = functools.partial(dict, error=f"{error!r:.300}")
    return timers


def _compiled_convolution(tuning: ConvTuning | None, arguments: tuple) -> Callable[[], jax.Array]:
    way = functools.partial(convolve, tuning=tuning, implementation=None if tuning else "reference")
    run = jax.jit(lambda x, w, earlier, residual: way(x, w, earlier=earlier, residual=residual))
    compiled = run.lower(*arguments).compile(GPU_COMPILER_OPTIONS if runtime.on_gpu() else None)
    return functools.partial(compiled, *arguments)


def _time_convolution(run: Callable[[], jax.Array], plain: Callable[[], jax.Array]) -> dict[str, Any]:
    got, wanted = (np.asarray(f())[-2:].astype(np.float32) for f in (run, plain))
    started = time.perf_counter()
    [run() for _ in range(20)][-1].block_until_ready()
    ms, error = 50 * (time.perf_counter() - started), np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
    return {"ms": round(ms, 3), "difference": round(float(error), 4)}


def main() -> None:
    """Compiles the part, waits for its turn, and rewrites the results file after each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("product", "kernel", "talker", "sweep"))
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--wait-for", type=Path)
    args = parser.parse_args()
    if args.part == "sweep":
        timers, profilers = sweep_timers(int(args.cases[0])), dict[str, Timer]()
    elif args.part == "talker":
        talker = random_tables("audio8")[0].load(None, "bfloat16")
        timers, profilers = step_timers({case: talker_call(talker, case) for case in args.cases}, None)
    else:
        codec = calm_codec()
        if args.part == "product":
            mock.patch("omnijax.pallas_kernels.convolution.convolve_obstacle", return_value="it is left out").start()
        timers, profilers = step_timers({case: codec_call(codec, case) for case in args.cases}, args.json)
    Path(f"{args.json}.ready").touch()
    while args.wait_for and not args.wait_for.exists():
        time.sleep(0.02)
    results: dict[str, dict[str, Any]] = {case: {} for case in timers}
    for case, measure in [*timers.items(), *profilers.items()]:  # The profiler slows every later launch.
        try:
            results[case] |= measure()
        except Exception:
            results[case]["error"] = traceback.format_exc()[-600:]
        args.json.write_text(json.dumps({"cases": results}))


if __name__ == "__main__":
    main()
