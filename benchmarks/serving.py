"""Converts the full-size checkpoint and serves it: a cold start, the runs of `omnijax bench`, and a warm start."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import report, running_server
from omnijax.bench.load import LoadGenerator
from omnijax.bench.profiles import PROFILES
from omnijax.bench.target import Target
from omnijax.bench.workload import STANDARD_REFERENCES, Run

_START_UP_LINE = re.compile(" INFO (NVIDIA|Memory plan|Loaded)")


def convert(source: Path, destination: Path) -> dict[str, Any]:
    """Runs `omnijax convert`, and measures its time and peak memory."""
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "omnijax", "convert", str(source), str(destination)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError("the conversion failed")
    return {
        "seconds": round(time.monotonic() - started, 1),
        "peak_memory_gb": round(usage.ru_maxrss * 1024 / 1e9, 2),
        "output_gb": round(sum(path.stat().st_size for path in destination.rglob("*")) / 1e9, 2),
    }


def runs_of(streams: list[int], requests: int) -> list[Run]:
    """Returns runs of the standard workload at each of `streams`, and of continuation at the last."""
    pairs = [*(("standard", count) for count in streams), ("continuation", streams[-1])]
    return [Run(name, count, min(32, requests) if count == 1 else max(requests, 8 * count)) for name, count in pairs]


def main() -> None:
    """Converts the model, serves it with an empty compilation cache, and starts it again with that cache filled."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="made by benchmarks.full_size")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--requests", type=int, default=1088, help="for each run; one stream makes 32")
    parser.add_argument("--references", type=int, default=STANDARD_REFERENCES)
    parser.add_argument("--no-runs", action="store_true", help="measure only the conversion and the two starts")
    parser.add_argument("--cache", type=Path, help="the server's XDG_CACHE_HOME, which is kept; by default a new one")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        converted, cache = f"{scratch}/converted", (args.cache or Path(scratch)).resolve()
        # JAX's own variable would take the place of the cache under test.
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        env = {"XDG_CACHE_HOME": str(cache), "JAX_LOG_COMPILES": "1"}
        results: dict[str, Any] = {"convert": convert(args.folder / "talker", Path(converted)), "runs": []}
        results["cache_was_empty"] = not any(path.is_file() for path in (cache / "omnijax").rglob("*"))
        report(results, args.json)
        with running_server("-m", converted, env=env) as server:
            results["cold_start_s"], ready_at = round(server.start_s, 1), len(server.log)
            results["log"] = [line.strip() for line in server.log if _START_UP_LINE.search(line)]
            report(results, args.json)
            if not args.no_runs:
                load = LoadGenerator(
                    Target(f"http://127.0.0.1:{server.port}"), PROFILES["omnijax"], args.references, exact=True
                )
                for run in runs_of(args.streams, args.requests):
                    results["runs"].append(load.measure(run))
                    report(results, args.json)
                results["compilations_after_ready"] = sum("Compiling" in line for line in server.log[ready_at:])
        results["peak_device_memory_gb"] = server.peak_memory_gb
        report(results, args.json)
        with running_server("-m", converted, env=env) as server:
            results["warm_start_s"] = round(server.start_s, 1)
        report(results, args.json)
    if any(run["failures"]["count"] or run["warm_up_failures"]["count"] for run in results["runs"]):
        sys.exit("some requests failed")


if __name__ == "__main__":
    main()
