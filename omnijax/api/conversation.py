"""Speaks for a caller that waits: one text at a time, as chunks or whole."""

import contextlib
import logging
import math
import queue
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any, TypeGuard

import numpy as np

from omnijax.api.speech import Speech
from omnijax.audio.formats import Layout
from omnijax.audio.reading import to_float
from omnijax.engine.client import EngineClient
from omnijax.engine.script import LOOKAHEAD_S
from omnijax.errors import InputError
from omnijax.listening.transcript import Word
from omnijax.options import Options, checked_options
from omnijax.speech.narration import Narration, SpeechEvent, SpeechStats
from omnijax.speech.narrator import Narrator
from omnijax.speech.prompting import RequestMaker, check_unicode
from omnijax.speech.script import Spoken
from omnijax.voices.references import Clip, ReferenceEncoder

logger = logging.getLogger(__name__)


class TimedStream(Iterator[np.ndarray]):
    """Yields a stream's chunks, and knows the times of its words."""

    def __init__(self, chunks: Generator[np.ndarray, None, None], stats: SpeechStats) -> None:
        self._chunks, self._stats = chunks, stats

    def __next__(self) -> np.ndarray:
        return next(self._chunks)

    @property
    def words(self) -> list[Word]:
        """Returns the words of the pieces that have been aligned so far."""
        return self._stats.words

    def close(self) -> None:
        """Ends the speech, and frees its slot."""
        self._chunks.close()


class Conversation:
    """Speaks turns in one voice. Each must end before the next begins; one that is left early is forgotten."""

    def __init__(
        self,
        engine: EngineClient,
        requests: RequestMaker,
        references: ReferenceEncoder,
        narrator: Narrator,
        layout: Layout,
    ) -> None:
        self._engine, self._requests, self._references = engine, requests, references
        self._narrator, self._layout = narrator, layout

    def speak(self, text: str | Iterable[str], user_text: str | None = None, user_audio: Clip | None = None) -> Speech:
        """Speaks a turn. `user_text` is what it replies to, and `user_audio` a clip of the user saying that."""
        text, extra = self._checked(text, user_text, user_audio)
        with narrating(self._engine, self._narrator, text, lookahead_s=math.inf, extra=extra) as events:
            return collect(events, self._layout, self._narrator)

    def stream(
        self, text: str | Iterable[str], user_text: str | None = None, user_audio: Clip | None = None
    ) -> Iterator[np.ndarray]:
        """Speaks a turn as `speak` does, and yields float32 [channels, samples] while it is made.

        With `word_timestamps`, the iterator's `words` grow piece by piece, and are complete once it has ended.
        """
        text, extra = self._checked(text, user_text, user_audio)  # Bad input raises here, and not at the first chunk.
        stats = SpeechStats.of(self._narrator, self._layout.sample_rate)

        def chunks() -> Generator[np.ndarray, None, None]:
            with narrating(self._engine, self._narrator, text, streamed=True, extra=extra) as events:
                yield from (_planar(event) for event in counted(events, stats) if isinstance(event, np.ndarray))

        return TimedStream(chunks(), stats) if stats.timer else chunks()

    def _checked(self, text: Any, user_text: str | None, user_audio: Clip | None) -> tuple[Any, Options]:
        if is_in_parts(text) and not self._requests.live_prompts:
            text = "".join(text)
        self._narrator.checked_pieces("." if is_in_parts(text) else text)
        return text, user_turn(self._requests, self._references, user_text, user_audio)


def user_turn(requests: RequestMaker, references: ReferenceEncoder, text: str | None, audio: Clip | None) -> Options:
    """Returns the options that tell a model what the user has just said."""
    options = checked_options({"user_text": text})
    if (text or audio is not None) and "user_text" not in requests.prompts.takes:
        raise InputError("this model does not listen to the user; leave user_text out", "user_text")
    if audio is not None:
        if not (text or "").strip():
            raise InputError("the user's audio needs its transcript, user_text", "user_text")
        options["user_codes"] = references.codes(audio)
    return options


def is_in_parts(text: object) -> TypeGuard[Iterable[str]]:
    """Tells whether a text is given as a series of strings."""
    return isinstance(text, Iterable) and not isinstance(text, str | bytes)


@contextlib.contextmanager
def narrating(
    engine: EngineClient,
    narrator: Narrator,
    text: Any,
    *,
    streamed: bool = False,
    lookahead_s: float = LOOKAHEAD_S,
    extra: Options | None = None,
) -> Iterator[Iterator[np.ndarray | Spoken]]:
    """Starts a text and gives its events. Leaving early, by an error or Ctrl-C too, cancels it."""
    inbox: queue.SimpleQueue[SpeechEvent] = queue.SimpleQueue()
    narration = Narration(engine, narrator, inbox.put, streamed=streamed, one_text=True)
    narration.lookahead_s = lookahead_s

    def write() -> None:
        try:
            held, begun = "", False
            for part in text:
                check_unicode(part)
                held, begun = held + part, begun or bool(part.strip())
                if begun:  # White space alone is no text.
                    narration.write(held)
                    held = ""
                if narration.ended:
                    return
            narration.end()
        except Exception as error:
            inbox.put(error)

    def events() -> Iterator[np.ndarray | Spoken]:
        while not isinstance(event := inbox.get(), Exception):
            if isinstance(event, Spoken) and event.notice:
                logger.warning("%s: %.60r", event.notice, event.text)
            yield event
            if isinstance(event, np.ndarray):
                narration.taken(event)
            elif event.last:
                return
        raise event

    try:
        if is_in_parts(text) and narrator.takes_live_text:
            narration.begin(fresh=True, extra=extra)
            threading.Thread(target=write, name="omnijax-text", daemon=True).start()
        else:
            pieces = narrator.pieces(text)
            for notice in narrator.notices(pieces):
                logger.warning(notice)
            narration.say(pieces, fresh=True, extra=extra)
        yield events()
    finally:
        narration.cancel()


def counted(events: Iterator[np.ndarray | Spoken], stats: SpeechStats) -> Iterator[np.ndarray | Spoken]:
    """Passes a text's events on, and adds them to `stats`. At their end it waits for the last word times."""
    try:
        for event in events:
            stats.add(event)
            yield event
            if stats.timer:
                stats.timer.take(wait=stats.timer.is_far_behind or (isinstance(event, Spoken) and event.last))
    finally:
        if stats.timer:
            stats.timer.cancel()


def collect(events: Iterator[np.ndarray | Spoken], layout: Layout, narrator: Narrator) -> Speech:
    """Waits for all of a text's events, and returns its speech."""
    stats, chunks, frames = SpeechStats.of(narrator, layout.sample_rate), [np.zeros((layout.channels, 0), "f4")], []
    for event in counted(events, stats):
        if isinstance(event, np.ndarray):
            chunks.append(_planar(event))
        else:
            frames.append(event.frames)
    outcome = stats.finish_reason, stats.seed, stats.segments, stats.words
    return Speech(np.hstack(chunks), layout.sample_rate, np.vstack(frames), *outcome)


def _planar(samples: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(to_float(samples).T)
