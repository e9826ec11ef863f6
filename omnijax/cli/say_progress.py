"""Tells the user of `omnijax say` how far the text has got, how long the rest will take, and which pieces failed."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from omnijax.cli.support import logging_above
from omnijax.text.pauses import without_pauses

if TYPE_CHECKING:
    from omnijax.speech.script import Spoken

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 60
_CAUSES = {"loop": ", as it was looping", "runaway": ", as it ran on"}


class Pace:
    """Works out the time left. The clock starts when the first new piece ends, since that one waits for compiling."""

    def __init__(self, total: int) -> None:
        self.total, self.done = max(total, 1), 0
        self._start: tuple[float, int] | None = None

    def advance(self, characters: int, now_s: float | None) -> str:
        """Counts a piece that ended at `now_s`, or None if it was kept. Returns the time left in words, if known."""
        self.done = min(self.done + characters, self.total)
        if now_s is None:
            return ""
        started_s, done_then = self._start = self._start or (now_s, self.done)
        if self.done == done_then:
            return ""
        return f"about {_in_words((now_s - started_s) * (self.total - self.done) / (self.done - done_then))} left"


@contextlib.contextmanager
def speaking_progress(text: str, kept_pieces: int) -> Iterator[Callable[["Spoken"], None]]:
    """Yields a callback for each piece. It draws a bar on a terminal, and elsewhere logs each tenth and each minute."""
    from rich import console, progress

    columns = (progress.BarColumn(), progress.TaskProgressColumn(), "{task.description}")
    bar = progress.Progress("Speaking", *columns, console=console.Console(stderr=True), transient=True)
    pace, pieces, shown_s = Pace(_characters(text)), 0, time.monotonic()
    task = bar.add_task("", total=pace.total)

    def show(piece: "Spoken") -> None:
        nonlocal pieces, shown_s
        pieces, before, now_s = pieces + 1, pace.done, time.monotonic()
        left = pace.advance(_characters(piece.text), now_s if pieces > kept_pieces else None)
        if fault := fault_of(piece):
            logger.warning("%s: %.60r", fault, piece.text)
        bar.update(task, completed=pace.done, description=left)
        if piece.last:
            return
        is_due = 10 * pace.done // pace.total > 10 * before // pace.total or now_s - shown_s > _SECONDS_BETWEEN_LINES
        if bar.console.is_terminal:
            start()
        elif pieces == kept_pieces or (pieces > kept_pieces and is_due):
            shown_s = now_s
            logger.info("Spoken %d%%%s", 100 * pace.done // pace.total, left and f", {left}")

    with logging_above(bar) as start:
        yield show


def fault_of(piece: "Spoken") -> str | None:
    """Returns what went wrong with a piece, if anything did. One that was too short has been reported already."""
    if not (len(piece.frames) or piece.piece.is_silence):
        return "The model said nothing"
    if piece.finish_reason == "length":
        return f"The speech was cut off after {len(piece.frames)} frames{_CAUSES.get(piece.guard or '', '')}"
    return None


def _characters(text: str) -> int:
    return sum(map(str.isalnum, without_pauses(text)))


def _in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{max(round(seconds), 1)} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
