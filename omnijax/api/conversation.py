"""Speaks for a caller that waits: one text at a time, as chunks or whole."""

import contextlib
import logging
import math
import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

import numpy as np

from omnijax.api.speech import Speech
from omnijax.audio.formats import Layout
from omnijax.audio.reading import to_float
from omnijax.engine.client import EngineClient
from omnijax.engine.script import LOOKAHEAD_S
from omnijax.errors import InputError
from omnijax.options import Options, checked_options
from omnijax.speech.narration import Narration, SpeechEvent, SpeechStats
from omnijax.speech.narrator import Narrator
from omnijax.speech.prompting import RequestMaker, check_unicode
from omnijax.speech.script import Spoken
from omnijax.voices.references import Clip, ReferenceEncoder

logger = logging.getLogger(__name__)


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
            return collect(events, self._layout, self._narrator.seed)

    def stream(
        self, text: str | Iterable[str], user_text: str | None = None, user_audio: Clip | None = None
    ) -> Iterator[np.ndarray]:
        """Speaks a turn as `speak` does, and yields float32 [channels, samples] while it is made."""
        text, extra = self._checked(text, user_text, user_audio)  # Bad input raises here, and not at the first chunk.

        def chunks() -> Iterator[np.ndarray]:
            with narrating(self._engine, self._narrator, text, streamed=True, extra=extra) as events:
                yield from (_planar(event) for event in events if isinstance(event, np.ndarray))

        return chunks()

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


def collect(events: Iterator[np.ndarray | Spoken], layout: Layout, seed: int) -> Speech:
    """Waits for all of a text's events, and returns its speech."""
    stats, chunks, frames = SpeechStats(layout.sample_rate, seed), [np.zeros((layout.channels, 0), np.float32)], []
    for event in events:
        stats.add(event)
        if isinstance(event, np.ndarray):
            chunks.append(_planar(event))
        else:
            frames.append(event.frames)
    return Speech(np.hstack(chunks), layout.sample_rate, np.vstack(frames), stats.finish_reason, seed, stats.segments)


def _planar(samples: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(to_float(samples).T)
