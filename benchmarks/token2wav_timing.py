"""Times Qwen2.5-Omni's flow, vocoder and encoders with random weights, each as a CUDA graph on a GPU.

A case is PART:COUNT. `flow` and `vocoder` take that many streaming windows, each of which makes 0.48 s of speech.
`vision` takes the cells of a square image, and `hearing` chunks of 2 s.
"""

import argparse
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.timing import launch_of, report_cases
from omnijax.backend import runtime
from omnijax.backend.program import Program, compile_all
from omnijax.convert.config_file import ConfigFile
from omnijax.families.qwen_omni.hearing import hearing_table
from omnijax.families.qwen_omni.sizes import OMNI_7B
from omnijax.families.qwen_omni.token2wav_weights import token2wav_table
from omnijax.families.qwen_omni.vision import vision_table
from omnijax.families.random_models import RandomTable
from omnijax.pallas_kernels import Segments

CASES = "flow:1 flow:16 vocoder:1 vocoder:16 vision:1024 hearing:8"


@functools.cache
def _model(table: Callable[[ConfigFile], Any]) -> Any:
    return RandomTable(table(ConfigFile(OMNI_7B, "7B")).make, {}).load(None, "bfloat16")


def call_of(part: str, count: int) -> tuple[Any, Callable[..., jax.Array], tuple[Any, ...]]:
    """Returns a case's model, its function of the model and the inputs, and the inputs."""
    rng = np.random.default_rng(0)
    noise: Any = functools.partial(rng.standard_normal, dtype=np.float32)
    if part in ("vision", "hearing"):
        model = _model(vision_table if part == "vision" else hearing_table)
        if part == "vision":
            side = math.isqrt(count) * model.config.cell
            items = model.config.items(rng.integers(0, 256, (2, side, side, 3), np.uint8), np.zeros(3), np.ones(3))
        else:
            items = noise((count, *model.item_shape))
            items[..., -1] = 1
        segments = Segments(*np.array([[0], [0], [len(items)]], np.int32))
        return model, lambda model, *inputs: model.step((), *inputs)[1], (items, segments)
    model = _model(token2wav_table)
    config, sizes = model.config, model.windows
    if part == "vocoder":
        frames = sizes.kept_frames + (sizes.chunk_codes + sizes.ahead_codes) * sizes.repeats
        lengths = np.full(count, sizes.kept_frames + sizes.chunk_codes * sizes.repeats, np.int32)
        return model.vocoder, type(model.vocoder).__call__, (noise((count, frames, config.mel_dim)), lengths)
    codes = rng.integers(0, config.dit.codes, (count, sizes.codes), np.int32)
    start, voices = noise((count, sizes.frames, config.mel_dim)), noise((count, config.voice_width))
    inputs = codes, start, np.full(count, sizes.codes, np.int32), voices
    return model, lambda model, *inputs: model.solve(*inputs, "euler"), inputs


def _step(function: Callable[..., jax.Array], model: Any, state: Any, inputs: Any) -> tuple[Any, jax.Array]:
    return state, function(model, *inputs).mean()[None]  # so that copying the result to the host is not timed


def main() -> None:
    """Compiles the cases side by side, and then times each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=CASES.split())
    parser.add_argument("--profile", action="store_true", help="also say where each call's time goes")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()

    calls = {}
    for case in args.cases:
        part, count = case.split(":")
        model, function, inputs = call_of(part, int(count))
        calls[case] = Program(part, functools.partial(_step, function), model, graphs=runtime.on_gpu()), (), inputs
    compile_all(calls.values())
    launches = {case: launch_of(program, [()], inputs, inputs) for case, (program, _, inputs) in calls.items()}
    report_cases(launches, args.json, profiled=args.profile)


if __name__ == "__main__":
    main()
