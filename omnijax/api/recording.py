"""Speaks one text for a file, a pipe or a player, and lets a run that was stopped go on."""

import contextlib
import logging
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np

from omnijax.api.conversation import counted, narrating
from omnijax.engine.client import EngineClient
from omnijax.speech.journal import Journal, journal_path, journals_beside, opened_journal, remove_idle_journal
from omnijax.speech.narration import SpeechStats
from omnijax.speech.narrator import Narrator
from omnijax.speech.replay import ReplayingEngine
from omnijax.speech.script import Spoken

logger = logging.getLogger(__name__)


class Recording:
    """Gives a text's audio and pieces from its start. The first `kept_pieces` come from an earlier run's journal."""

    def __init__(self, engine: EngineClient, narrator: Narrator, text: str, journal: Journal | None = None) -> None:
        assert engine.info.audio
        self._engine = ReplayingEngine(engine, journal) if journal else engine
        self._narrator, self._text = narrator, text
        self.stats = SpeechStats.of(narrator, engine.info.audio.sample_rate)
        self.kept_pieces = journal.pieces if journal else 0

    def events(self, *, streamed: bool = False) -> contextlib.AbstractContextManager[Iterator[np.ndarray | Spoken]]:
        """Starts the text, and returns a context that gives its events. `streamed` says that someone is listening."""
        return contextlib.closing(self._events(streamed))

    def _events(self, streamed: bool) -> Generator[np.ndarray | Spoken, None, None]:
        pieces = 0
        with narrating(self._engine, self._narrator, self._text, streamed=streamed) as events:
            for event in counted(events, self.stats):
                if isinstance(event, Spoken) and isinstance(self._engine, ReplayingEngine):
                    pieces += 1
                    if pieces > 1 or not event.last:  # A text of one piece has nothing to go on with.
                        self._engine.save(pieces)
                yield event


@contextlib.contextmanager
def keeping_work(output: Path, work: object, seed: int) -> Iterator[Journal]:
    """Yields the journal of `work` beside `output`. It outlasts an error, and goes once the block has ended well.

    So do those of other work for the same output, which the new file has overtaken.
    """
    path = journal_path(output, work)
    others = [other for other in journals_beside(output) if other != path]
    with opened_journal(path, seed) as journal:
        if journal.pieces:
            logger.info("Going on from what is kept in %s", path)
        elif others:
            logger.warning("Starting from the beginning: %s is of another text, model, voice or option", others[0])
        try:
            yield journal
        except BaseException:
            if journal.pieces:
                logger.warning("What was spoken is kept in %s; run the same again to go on from there", path)
            raise
        path.unlink(missing_ok=True)
    for other in others:
        remove_idle_journal(other)
