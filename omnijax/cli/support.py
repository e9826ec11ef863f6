"""Holds what the commands share: a check for optional packages, and a progress display."""

import contextlib
import importlib.util
import logging
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from omnijax.backend.process import deferred_signals
from omnijax.errors import OmnijaxError

if TYPE_CHECKING:
    from rich.progress import Progress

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
