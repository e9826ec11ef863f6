"""What the benchmarks share: a server in its own process, and results files."""

import json
from pathlib import Path
from typing import Any

from omnijax.bench.machine import setting
from omnijax.bench.server import Server, running_server

__all__ = ["SENTENCES", "Server", "kernels_in", "report", "running_server"]

SENTENCES = (Path(__file__).parent.parent / "tests/data/demo/sentences.txt").read_text("utf-8").splitlines()


def kernels_in(programs: list[str]) -> list[str]:
    """The Mosaic kernels that the texts of some compiled programs call."""
    calls = [line for text in programs for line in text.splitlines() if 'custom_call_target="mosaic_gpu' in line]
    return [name for name in ("frame_attention", "paged_attention", "ring_attention") if any(name in c for c in calls)]


def report(results: dict[str, Any], path: Path | None) -> None:
    """Prints `results`, and saves them with the date, hardware, versions and commit."""
    print(json.dumps(results), flush=True)
    if path:
        path.write_text(json.dumps(setting(more_packages=("torch", "transformers")) | results, indent=1) + "\n")
