"""Runs a narrator's prompts on the engine, with flat memory."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from omnijax.engine.engine import Engine
from omnijax.engine.request import Event as EngineEvent
from omnijax.engine.request import FinishReason, Generation
from omnijax.engine.scheduler import Stream
from omnijax.narrator import Narrator
from omnijax.text import splitting
from omnijax.text.subtitles import Segment

LOOKAHEAD_S = 30
"""No further piece is begun while this much audio waits for its reader."""


class Spoken(NamedTuple):
    """A piece has been spoken, and all its audio has been handed over."""

    text: str
    frames: np.ndarray
    finish_reason: FinishReason
    guard: str | None  # "runaway" or "loop", if that is why it was cut off
    prompt_rows: int
    audio_rows: int  # those of the prompt's rows that hold a frame
    waited_s: float  # for a slot
    last: bool  # of its text


Event = np.ndarray | Spoken | Exception
"""Audio [samples, channels] and the ends of pieces, text after text. Nothing follows an error."""


@dataclasses.dataclass
class Tally:
    """What one text came to."""

    sample_rate: int
    seed: int
    segments: list[Segment] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason = "stop"  # "length" if any part was cut off
    prompt_rows: int = 0
    audio_rows: int = 0
    num_frames: int = 0
    num_samples: int = 0

    @property
    def seconds(self) -> float:
        """Of the audio so far."""
        return self.num_samples / self.sample_rate

    def add(self, event: np.ndarray | Spoken) -> None:
        """Takes each event, in order."""
        if isinstance(event, np.ndarray):
            self.num_samples += len(event)
            return
        self.segments.append(Segment(event.text, self.segments[-1].end_s if self.segments else 0, self.seconds))
        self.prompt_rows += event.prompt_rows
        self.audio_rows += event.audio_rows
        self.num_frames += len(event.frames)
        if event.finish_reason == "length":
            self.finish_reason = "length"


@dataclasses.dataclass
class _Text:
    pieces: collections.deque[str]
    length: int
    frames_left: float
    fresh: bool


class Narration:
    """Runs a narrator's pieces on the engine, one after another.

    Each is submitted from the engine's thread as the last one ends, and so takes over its slot: a text that has
    begun does not queue again. A reader that falls behind gives the slot up instead.
    """

    def __init__(self, engine: Engine, narrator: Narrator, sink: Callable[[Event], None], *, streamed: bool) -> None:
        self._engine, self.narrator, self._sink, self._streamed = engine, narrator, sink, streamed
        self._lock = threading.RLock()
        self._texts: collections.deque[_Text] = collections.deque()
        self._stream: Stream | None = None
        self.ended = False
        self._samples_made = self._samples_taken = 0
        self.speed = 1.0  # at which the audio will be played
        self.lookahead_s: float = LOOKAHEAD_S

    def say(self, pieces: Sequence[str], *, follows: bool = False, fresh: bool = False) -> None:
        """Adds a text. If nothing is before it, it starts now, and a refusal is raised here.

        With `follows`, its listener is in mid-speech, so it goes ahead of the queue.
        With `fresh`, it starts a new utterance in the same voice.
        """
        length = sum(map(splitting.spoken_length, pieces))
        with self._lock:
            self._texts.append(_Text(collections.deque(pieces), length, self.narrator.max_frames, fresh))
            if len(self._texts) == 1:
                try:
                    self._advance(follows)
                except Exception:
                    self._texts.clear()
                    raise

    def taken(self, audio: np.ndarray) -> None:
        """The reader has passed this chunk on."""
        self._samples_taken += len(audio)
        if self._stream is None:
            self._go_on()

    def cancel(self) -> None:
        """Drops everything. No event follows, bar one that is already on its way."""
        with self._lock:
            self.ended = True
            if self._stream:
                self._stream.cancel()

    def _advance(self, follows: bool) -> None:
        behind = self._samples_made - self._samples_taken > self.lookahead_s * self._engine.device.sample_rate
        if self.ended or self._stream or not self._texts or behind:
            return
        text = self._texts[0]
        if text.fresh:
            text.fresh = False
            self.narrator.forget()
        piece = text.pieces[0]
        share = splitting.spoken_length(piece) / text.length if piece else 1
        request = self.narrator.request(piece, share, text.frames_left)
        self._stream = self._engine.submit(
            request, self._on_event, streamed=self._streamed, follows=follows, speed=self.speed
        )

    def _go_on(self) -> None:
        with self._lock:
            try:
                self._advance(follows=True)
            except Exception as error:
                self._on_event(error)

    def _on_event(self, event: EngineEvent) -> None:
        if self.ended:
            return
        if isinstance(event, np.ndarray):
            self._samples_made += len(event)
            self._sink(event)
        elif isinstance(event, Generation):
            with self._lock:
                if not self.ended:  # Once cancelled, the narrator may be another narration's.
                    self._end_piece(event)
                    self._go_on()
        else:
            self.ended = True
            self._sink(event)

    def _end_piece(self, result: Generation) -> None:
        assert self._stream is not None
        stream, self._stream, text = self._stream, None, self._texts[0]
        piece, reason = text.pieces.popleft(), result.finish_reason
        self.narrator.heard(piece, result)
        text.frames_left -= len(result.frames)
        guard = None
        if reason == "length" and text.frames_left:
            guard = "loop" if len(result.frames) < stream.request.max_frames else "runaway"
        if last := not (text.pieces and text.frames_left):
            self._texts.popleft()
        reason = "length" if last and text.pieces else reason
        rows = len(stream.request.rows), stream.request.audio_rows
        self._sink(Spoken(piece, result.frames, reason, guard, *rows, stream.waited_s, last))
