"""What the benchmarks share: a server in its own process, and results files."""

import contextlib
import datetime
import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

SENTENCES = (Path(__file__).parent.parent / "tests/data/demo/sentences.txt").read_text("utf-8").splitlines()


class Server(NamedTuple):
    """A running `omnijax serve`."""

    port: int
    start_s: float  # from launching the process until it listens
    log: list[str]  # grows while the server runs


@contextlib.contextmanager
def running_server(*arguments: str, env: dict[str, str] | None = None) -> Iterator[Server]:
    """Starts a server on a free loopback port, and stops it afterwards."""
    started = time.monotonic()
    command = [sys.executable, "-m", "omnijax", "serve", "--port", "0", *arguments]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | (env or {}))
    lines, log = process.stderr or iter(()), []
    try:
        for line in lines:
            log.append(line)
            if ready := re.match(r"Ready .*:(\d+)$", line):
                break
        else:
            raise RuntimeError("the server ended before it was ready:\n" + "".join(log[-40:]))
        threading.Thread(target=log.extend, args=(lines,), daemon=True).start()
        yield Server(int(ready[1]), time.monotonic() - started, log)
    finally:
        process.terminate()
        try:
            process.wait(20)
        finally:
            process.kill()


def kernels_in(programs: list[str]) -> list[str]:
    """The Mosaic kernels that the texts of some compiled programs call."""
    calls = [line for text in programs for line in text.splitlines() if 'custom_call_target="mosaic_gpu' in line]
    return [name for name in ("frame_attention", "paged_attention", "ring_attention") if any(name in c for c in calls)]


def report(results: dict[str, Any], path: Path | None) -> None:
    """Prints `results`, and saves them with the date, hardware and versions."""
    card = None
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        card = subprocess.run(query, capture_output=True, text=True).stdout.strip()
    versions = {"python": platform.python_version()}
    for package in ("jax", "jax-cuda12-plugin", "jax-cuda13-plugin", "flax", "torch", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    setting = {"date": str(datetime.date.today()), "card": card, "cores": os.cpu_count(), "versions": versions}
    print(json.dumps(results), flush=True)
    if path:
        path.write_text(json.dumps(setting | results, indent=1) + "\n")
