"""Times Whisper with random weights and a fixed number of tokens, beside transformers, on one device.

Each side runs in a process of its own, one after the other, and needs no network. omnijax's times run from samples on
the host to tokens on the host. transformers is given its features ready on the device.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import report


def time_batches(side: str, run: Callable[[int], object], batches: list[int]) -> dict[int, float]:
    """Returns the median milliseconds for each number of clips, after a run that is not counted, and prints them."""
    medians = {}
    for batch in batches:
        times = []
        for _ in range(1 + (7 if batch == 1 else 2)):
            started = time.perf_counter()
            run(batch)
            times.append(1000 * (time.perf_counter() - started))
        medians[batch] = round(statistics.median(times[1:]), 1)
        print(
            json.dumps({side: batch, "ms": medians[batch], "clips_per_s": 1000 * batch // medians[batch]}), flush=True
        )
    return medians


def ours(args: argparse.Namespace, graphs: bool) -> dict[int, float]:
    """Times omnijax as the server runs it, or without `graphs` as `load_transcriber` does by default."""
    import omnijax
    from omnijax.listening.steps import start
    from omnijax.serving.launch import freeze_gc

    started, batches = time.perf_counter(), args.batches if graphs else [1]
    streams = max(batches)
    ears = omnijax.load_transcriber(args.model, args.dtype, max_streams=streams, for_server=graphs, random_weights=True)
    if graphs:
        ears.warm_up()
        print(f"omnijax is ready in {time.perf_counter() - started:.0f} s", flush=True)
    clip = np.random.default_rng(0).uniform(-0.1, 0.1, ears.listener.window_samples).astype(np.float32)

    def run(batch: int) -> None:
        running = [start(ears.engine, ears.listener.greedy_tokens(clip, "en", most=args.tokens)) for _ in range(batch)]
        if any(len(each.result()) != args.tokens for each in running):
            raise RuntimeError("a clip did not get all of its tokens")

    freeze_gc()
    return time_batches("omnijax" if graphs else "omnijax without graphs", run, batches)


def theirs(args: argparse.Namespace, files: dict[str, Any]) -> dict[int, float]:
    """Times `generate` with PyTorch's fused attention."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", getattr(torch, args.dtype)
    config = transformers.WhisperConfig(**files["config.json"], pad_token_id=files["config.json"]["eos_token_id"])
    with torch.device(device):
        model = transformers.AutoModelForSpeechSeq2Seq.from_config(config, dtype=dtype, attn_implementation="sdpa")
    controls = {name: getattr(config, name) for name in ("eos_token_id", "pad_token_id", "decoder_start_token_id")}
    generation = files["generation_config.json"]
    untimed = generation["no_timestamps_token_id"]
    # A time token would make `generate` decode the rest of the window again.
    suppressed = [*generation["suppress_tokens"], *range(untimed, config.vocab_size)]
    model.eval().generation_config = transformers.GenerationConfig(
        **{**generation, "suppress_tokens": suppressed}, **controls, task_to_id={"transcribe": untimed - 4}
    )
    features = torch.randn(max(args.batches), config.num_mel_bins, 3000, device=device, dtype=dtype)

    def run(batch: int) -> None:
        if model.generate(features[:batch], language="en", max_new_tokens=args.tokens).cpu().shape[1] != args.tokens:
            raise RuntimeError("a clip did not get all of its tokens")

    print(f"transformers {transformers.__version__} runs on {device}", flush=True)
    return time_batches("transformers", run, args.batches)


def in_a_process(function: Callable[..., dict[int, float]], *arguments: Any) -> dict[int, float]:
    """Calls a function in a new process, whose end frees the device."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    """Times both, and reports how many times as fast omnijax is."""
    from omnijax.families.registry import RANDOM_TRANSCRIBERS

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="whisper-large-v3-turbo", choices=list(RANDOM_TRANSCRIBERS))
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--tokens", type=int, default=100, help="for each clip of 30 s")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64, 128, 256], help="the first must be 1")
    parser.add_argument("--without-graphs", action="store_true", help="also times one clip without CUDA graphs")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    ms = {
        "omnijax": in_a_process(ours, args, True),
        "transformers": in_a_process(theirs, args, RANDOM_TRANSCRIBERS[args.model]),
    }
    if args.without_graphs:
        ms["omnijax without graphs"] = in_a_process(ours, args, False)
    best = {side: round(max(1000 * batch / each for batch, each in times.items()), 2) for side, times in ms.items()}
    speed_up = {
        "one_clip": ms["transformers"][1] / ms["omnijax"][1],
        "best_batch": best["omnijax"] / best["transformers"],
    }
    settings = {"model": args.model, "dtype": args.dtype, "tokens": args.tokens}
    rounded = {name: round(value, 2) for name, value in speed_up.items()}
    report(settings | {"ms_by_clips": ms, "best_clips_per_s": best, "speed_up": rounded}, args.json)


if __name__ == "__main__":
    main()
