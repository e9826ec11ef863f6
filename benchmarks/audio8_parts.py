"""Times Audio8's codec in each form and in vllm-omni's PyTorch module, and its talker's step, in one run on one card.

Weights are random, at the published sizes, in bfloat16. Every part has a process of its own, so one that fails or
hangs loses nothing else. They compile together, and then take turns on the card. With --sweep it times the codec's
single convolutions instead, in each form and with several tunings of the kernel.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import report

FORMS = ("product", "kernel")
_TURN_S = 15
_MEMORY_SHARE = 0.12  # of the card, for each process that runs JAX


def commands(args: argparse.Namespace) -> dict[str, list[str]]:
    """Returns the module and arguments of each part, by name."""
    ours, peer = "benchmarks.audio8_ours", "benchmarks.audio8_peer"
    if args.sweep:
        return {f"{width} channels": [ours, "sweep", str(width)] for width in (384, 192, 96)}
    parts = {form: [ours, form, *args.cases] for form in FORMS} | {"talker": [ours, "talker", "1", "128"]}
    if args.peer:
        parts["peer eager"] = [peer, str(args.peer), "eager", *args.cases]
        parts |= {f"peer compiled {case}": [peer, str(args.peer), "compiled", case] for case in args.cases}
    return parts


def run_in_turns(parts: dict[str, list[str]], folder: Path, compile_s: float) -> dict[str, Any]:
    """Starts every part, lets each one that is ready in time take its turn, and returns their results or errors."""
    environment, running = os.environ | {"XLA_CLIENT_MEM_FRACTION": str(_MEMORY_SHARE)}, {}
    for name, command in parts.items():
        files = ["--json", str(folder / f"{name}.json"), "--wait-for", str(folder / f"{name}.go")]
        with (folder / f"{name}.log").open("w") as log:
            running[name] = subprocess.Popen(
                [sys.executable, "-m", *command, *files], env=environment, stdout=log, stderr=log
            )

    def is_compiling(name: str) -> bool:
        return running[name].poll() is None and not (folder / f"{name}.json.ready").exists()

    deadline, results = time.monotonic() + compile_s, dict[str, Any]()
    try:
        while any(map(is_compiling, running)) and time.monotonic() < deadline:
            time.sleep(0.1)
        for name in filter(is_compiling, running):
            running[name].kill()
            results[name] = {"error": f"it was still compiling after {compile_s:g} s"}
        for name in [name for name in running if name not in results]:
            results[name] = _take_turn(running[name], folder, name)
    finally:
        for process in running.values():
            process.kill()
            process.wait()
    return results


def _take_turn(process: subprocess.Popen, folder: Path, name: str) -> dict[str, Any]:
    (folder / f"{name}.go").touch()
    try:
        failed = process.wait(_TURN_S) != 0
    except subprocess.TimeoutExpired:
        process.kill()
        failed = True
    path = folder / f"{name}.json"
    result = json.loads(path.read_text()) if path.exists() else {}
    return result | ({"error": (folder / f"{name}.log").read_text()[-1500:] or "it hung"} if failed else {})


def compared(results: dict[str, Any], folder: Path, cases: list[str]) -> dict[str, Any]:
    """Returns, for each case, each form's speed over that of the peer's best set-up, and how far its sound differs."""

    def ms(name: str, case: str) -> float:
        return results.get(name, {}).get("cases", {}).get(case, {}).get("ms", np.nan)

    table: dict[str, Any] = {}
    for case in cases:
        peer_ms = np.fmin(ms("peer eager", case), ms(f"peer compiled {case}", case))
        sounds = {form: np.load(path) for form in FORMS if (path := folder / f"{form}.json.{case}.npy").exists()}
        for form in FORMS:
            sound = sounds.get(form, np.nan)
            plain = sounds.get("product", np.nan)
            figures = {
                "times_the_peer": peer_ms / ms(form, case),
                "error": np.sqrt(np.mean(np.square(sound - plain))) / np.std(plain),
            }
            table[f"{form} {case}"] = {name: round(float(x), 4) for name, x in figures.items() if np.isfinite(x)}
    return table


def main() -> None:
    """Runs the parts, and exits with an error if any of them failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, metavar="WHEEL", help="from `pip download --no-deps vllm-omni==0.30.0`")
    parser.add_argument("--cases", nargs="+", default=["32x8", "1x1"], help="STREAMSxFRAMES of one call of the codec")
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--compile-s", type=float, default=85, help="A part that needs longer is left out")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = run_in_turns(commands(args), Path(scratch), args.compile_s)
        report({"parts": results, "compared": compared(results, Path(scratch), args.cases)}, args.json)
    sys.exit(any("error" in result for result in results.values()))


if __name__ == "__main__":
    main()
