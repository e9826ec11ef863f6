"""Runs examples/word_error_reward.py, and keeps its word errors with the CPU time that it took."""

import time
from pathlib import Path

import typer

from benchmarks.harness import report
from examples import word_error_reward

_ROOT = Path(__file__).parent.parent


def main(steps: int = 6, batch_size: int = 4, output: Path | None = None) -> None:
    """Trains on the example's sentences, and measures on those of the built-in voice's tests."""
    sentences = _ROOT / "examples/practice_sentences.txt", _ROOT / "tests/data/demo/sentences.txt"
    errors = word_error_reward.main(*sentences, steps, batch_size)
    report({"steps": steps, "batch_size": batch_size, **errors, "cpu_s": round(time.process_time())}, output)


if __name__ == "__main__":
    typer.run(main)
