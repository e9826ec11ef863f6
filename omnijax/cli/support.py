"""Holds what the commands share: checks of packages and paths, a progress display, and a tidy end."""

import contextlib
import importlib.util
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from omnijax.backend.process import deferred_signals
from omnijax.errors import InputError, OmnijaxError

if TYPE_CHECKING:
    from rich.progress import Progress

    from omnijax.engine.client import EngineClient

__all__ = ["deferred_signals", "progress_shown", "require_extra"]

logger = logging.getLogger(__name__)

_EXTRAS = {"train": ("grain", "optax", "tensorboard"), "torch": ("torch", "transformers"), "ray": ("ray",)}
_SECONDS_BETWEEN_LINES = 5


def require_extra(extra: str) -> None:
    """Raises an error that says what to install if a package of `extra` is missing.

    Commands call it first, so that the advice comes before a long wait or a traceback.
    """
    if missing := [name for name in _EXTRAS[extra] if not importlib.util.find_spec(name)]:
        advice = f"pip install 'omnijax[{extra}]', or in a clone pip install -e '.[{extra}]'"
        raise OmnijaxError(f"this command needs {' and '.join(missing)}: {advice}")


@contextlib.contextmanager
def progress_shown(label: str) -> Iterator[Callable[..., None]]:
    """Yields `show(done, total, note="")`, which draws a bar on a terminal and elsewhere logs a line now and then."""
    from rich import console, progress

    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        "{task.description}",
    )
    bar = progress.Progress(label, *columns, console=console.Console(stderr=True))
    task, shown_at = bar.add_task(""), -float("inf")

    def show(done: int, total: int, note: str = "") -> None:
        nonlocal shown_at
        if bar.console.is_terminal:
            bar.update(task, completed=done, total=total, description=note)
            start()
        elif done == total or time.monotonic() - shown_at > _SECONDS_BETWEEN_LINES:
            shown_at = time.monotonic()
            logger.info("%s %d/%d%s", label, done, total, note and f": {note}")

    with logging_above(bar) as start:
        yield show


@contextlib.contextmanager
def logging_above(bar: "Progress") -> Iterator[Callable[[], None]]:
    """Yields a function that starts a bar, above which the log then appears. Leaving stops the bar."""
    handlers = [h for h in logging.getLogger("omnijax").handlers if isinstance(h, logging.StreamHandler)]
    streams = [handler.stream for handler in handlers]

    def start() -> None:
        bar.start()
        bar.console.show_cursor()  # Ctrl-C may end the process at once, and would leave it hidden.
        for handler in handlers:  # The bar has put a stream of its own in the place of this one.
            handler.setStream(sys.stderr)

    try:
        yield start
    finally:
        if bar.live.is_started:
            bar.stop()
        for handler, stream in zip(handlers, streams, strict=True):
            handler.setStream(stream)


def check_paths(outputs: list[Path | None], inputs: dict[str, Path | None]) -> None:
    """Refuses a missing input, and an output that cannot be written or would overwrite an input."""
    for role, source in inputs.items():
        if source and not source.exists():
            raise InputError(f"the {role} {source} does not exist")
    for output in filter(None, outputs):
        if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
            raise InputError(f"cannot write {output}: it must be a file in a folder that exists and is writable")
        for role, source in inputs.items():
            if source and output.exists() and output.samefile(source):
                raise InputError(f"{output} is the {role}, and would be overwritten; choose another name")


def unwind_on_signals() -> None:
    """Has Ctrl-C and SIGTERM raise, so that a partial file is removed and the user is told what was kept."""

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # in case this is swallowed
        raise typer.Exit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


def wait_until_idle(engine: "EngineClient") -> None:
    """Lets a cancelled request leave the engine. A step that began to compile while Python exits would fail aloud."""
    while engine.load().requests:
        time.sleep(0.01)
