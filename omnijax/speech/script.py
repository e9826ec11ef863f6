"""Decides, as a text is spoken piece after piece, what is asked for next, tried again, or cut off."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from omnijax.engine.request import Chunk, Event, Failed, Finished, FinishReason, GeneratorResult
from omnijax.engine.script import Action, Append, Emit, Fail, Script, Submit
from omnijax.engine.stages import TALKER
from omnijax.errors import InputError
from omnijax.models.interfaces import CodecFormat
from omnijax.options import Options
from omnijax.speech.live_reading import LiveReading
from omnijax.speech.live_text import LivePiece
from omnijax.speech.narrator import Narrator
from omnijax.speech.prompting import PieceRequest, id_items
from omnijax.text import splitting
from omnijax.text.pieces import Piece

_TRIES = 3  # of a piece at which the model stops at once or far too soon, each with another seed


class NewText(NamedTuple):
    """Adds a text to be spoken after those before it."""

    pieces: Sequence[str] | None  # None for one that `MoreText` fills and `EndOfText` completes
    follows: bool = False  # Its listener is in mid-speech, so it goes ahead of the queue.
    fresh: bool = False  # It starts a new utterance in the same voice.
    extra: Options | None = None  # for its first piece


class MoreText(NamedTuple):
    """Appends to the text that is being written."""

    text: str


class EndOfText(NamedTuple):
    """Completes the text that is being written."""


class Spoken(NamedTuple):
    """Reports that a piece has been spoken, and that all its audio has been handed over."""

    text: str  # as the user wrote it
    frames: np.ndarray
    finish_reason: FinishReason
    # "runaway" or "loop" if it was cut off, "silence" if it was left out of a text, "short" if it dropped words
    guard: str | None
    prompt_rows: int
    audio_rows: int  # those of the prompt's rows that hold a frame
    waited_s: float  # for a slot
    last: bool  # of its text
    piece: Piece = Piece()  # what the model was given, and how that maps to the written words
    num_samples: int = 0  # of its audio
    redrawn: int = 0  # how many tries at it were dropped for being too short

    @property
    def notice(self) -> str | None:
        """Returns what the user should know about a piece that came out too short. It quotes none of the text."""
        if self.guard == "short":
            return "the speech of a piece is far too short for its text, so words are probably missing"
        return "a piece was far too short for its text, and was drawn again" if self.redrawn else None


@dataclasses.dataclass
class _Speaking:
    """Tracks the piece that has been submitted."""

    request: PieceRequest
    ids_sent: int
    is_open: bool  # whether the engine expects more ids
    share: float  # of its text
    held: list[np.ndarray] | None  # its audio, while it may yet be drawn again
    least_samples: float
    num_samples: int = 0
    finished: Finished | None = None  # It may come before a live piece's text has ended.


@dataclasses.dataclass
class _Text:
    pieces: collections.deque[Piece | LivePiece]
    length: int
    frames_left: float
    follows: bool
    fresh: bool
    extra: Options | None
    is_open: bool  # whether more pieces may come
    failed: list[_Speaking] = dataclasses.field(default_factory=list)  # tries at its first piece that gave too little
    pieces_done: int = 0


class SpeechScript(Script):
    """Speaks one text after another in one voice. It emits audio [samples, channels], and a `Spoken` for each piece.

    `one_text` says that no second text will come, so that no slot need be held for one.
    """

    def __init__(
        self, narrator: Narrator, audio: CodecFormat, *, streamed: bool, speed: float = 1, one_text: bool = False
    ) -> None:
        self._narrator, self._audio, self._streamed, self._speed = narrator, audio, streamed, speed
        self._one_text = one_text
        self._texts: collections.deque[_Text] = collections.deque()
        self._speaking: _Speaking | None = None
        self._writing: tuple[_Text, LiveReading] | None = None

    @property
    def is_idle(self) -> bool:
        """Tells whether every text has been spoken."""
        return not self._texts

    def on_input(self, item: NewText | MoreText | EndOfText) -> list[Action]:
        if isinstance(item, NewText):
            return self._add_text(item)
        assert self._writing
        text, live = self._writing
        try:
            if isinstance(item, MoreText):
                text.pieces += live.write(item.text)
            else:
                text.pieces += live.end()
                text.is_open, self._writing = False, None
        except InputError as error:
            return [Fail(error)]
        return [*self._send_ids(), *self._go_on()]

    def on_event(self, event: Event) -> list[Action]:
        if isinstance(event, Chunk):
            return self._pass_on(event.items.reshape(-1, self._audio.channels))
        if isinstance(event, Failed):
            return [Fail(event.error)]
        assert self._speaking
        self._speaking.finished = event
        return self._go_on()

    def _pass_on(self, samples: np.ndarray) -> list[Action]:
        """Hands over audio. What nobody is listening to yet waits until the piece is long enough to be kept."""
        speaking = self._speaking
        assert speaking
        speaking.num_samples += len(samples)
        if speaking.held is None:
            return [self._emit(samples)]
        speaking.held.append(samples)
        if speaking.num_samples < speaking.least_samples:
            return []
        held, speaking.held = speaking.held, None
        return [*map(self._emit, held)]

    def _go_on(self) -> list[Action]:
        """Ends a piece and begins the next, as far as that is due. A bad next piece costs the last one nothing."""
        actions = self._end_piece()
        try:
            actions += self._silences()
            return actions + self._begin_piece()
        except Exception as error:
            return [*actions, Fail(error)]

    def _add_text(self, new: NewText) -> list[Action]:
        length = sum(map(splitting.spoken_length, new.pieces or ()))
        pieces = (piece if isinstance(piece, Piece) else Piece.as_written(piece) for piece in new.pieces or ())
        text = _Text(collections.deque(pieces), length, self._narrator.max_frames, *new[1:], new.pieces is None)
        if new.pieces is None:
            self._writing = text, self._narrator.live_text()
        self._texts.append(text)
        try:
            return self._silences() + self._begin_piece()
        except Exception:  # Its first prompt cannot be made, and the script stays usable.
            self._texts.pop()
            raise

    def _silences(self) -> list[Action]:
        """Makes the pauses that are next."""
        actions: list[Action] = []
        while self._texts and (pieces := self._texts[0].pieces) and _is_silence(piece := pieces[0]):
            assert isinstance(piece, Piece)
            pieces.popleft()
            length, last = round(piece.pause_s * self._audio.sample_rate), self._end_text()
            spoken = Spoken("", self._narrator.no_frames(), "stop", None, 0, 0, 0, last, piece, length)
            actions += [*self._emit_silence(length), Emit(spoken)]
        return actions

    def _begin_piece(self) -> list[Action]:
        """Submits the next piece, if none is being spoken and it has enough text."""
        if self._speaking or not self._texts or not self._texts[0].pieces:
            return []
        text, share = self._texts[0], 1.0
        if isinstance(piece := text.pieces[0], str):
            share = splitting.spoken_length(piece) / text.length if piece else 1
        elif piece.first_ids is None:
            return []
        if text.fresh:
            self._narrator.begin_utterance()
        request = self._narrator.request(piece, share, text.frames_left, text.extra)
        # Nobody hears a whole file until it is done, so between its pieces it leaves the slot to shorter work.
        gives_way = self._one_text and not self._streamed
        may_go_on = not self._one_text or len(text.pieces) > 1 or request.talker.is_open
        request = dataclasses.replace(
            request,
            streamed=self._streamed,
            follows=text.follows,
            gives_way=gives_way,
            speed=self._speed,
            holds_slot=may_go_on and not gives_way,
        )
        may_redraw = not self._streamed and isinstance(piece, str) and self._narrator.varies
        least = self._narrator.least_frames(str(piece), share) * self._audio.hop if may_redraw else 0
        talker = request.talker
        self._speaking = _Speaking(request, len(talker.items), talker.is_open, share, [] if least else None, least)
        text.follows, text.fresh = True, False
        return [Submit(request)]

    def _send_ids(self) -> list[Action]:
        """Passes on the ids that a live piece has gained since it was submitted, and its end."""
        speaking = self._speaking
        if not (speaking and speaking.is_open and isinstance(piece := self._texts[0].pieces[0], LivePiece)):
            return []
        ids = piece.later_ids[speaking.ids_sent :]
        speaking.ids_sent, speaking.is_open = len(piece.later_ids), piece.is_open
        if speaking.finished or (piece.is_open and not ids):
            return []
        return [Append(TALKER, id_items(ids), not piece.is_open, self._narrator.final_cap(piece))]

    def _end_piece(self) -> list[Action]:
        """Reports the piece that was being spoken, once both its speech and its text have ended."""
        speaking = self._speaking
        if not speaking or not speaking.finished or speaking.is_open:
            return []
        self._speaking = None
        text = self._texts[0]
        piece = text.pieces[0]
        said = piece if isinstance(piece, Piece) else piece.finished()
        least_frames = self._narrator.least_frames(said, speaking.share)
        result = _result(speaking)
        if result.finish_reason == "stop" and (not len(result.frames) or speaking.held is not None):
            text.failed.append(speaking)
            if len(text.failed) < _TRIES:
                self._narrator.discard_turn()
                return []
            speaking = max(text.failed, key=lambda tried: tried.num_samples)
            result = _result(speaking)
        request, ended = speaking.request, result.finish_reason == "stop"
        ids = request.talker.items[:, 0].tolist() if isinstance(piece, str) else piece.later_ids
        is_short = ended and 0 < len(result.frames) < least_frames
        # Like speech that was cut off, it no longer matches its text.
        self._narrator.record_turn(said, result._replace(finish_reason="length") if is_short else result, request, ids)
        redrawn = sum(tried.num_samples > 0 for tried in text.failed if tried is not speaking)
        text.pieces.popleft()
        text.failed, text.extra, text.pieces_done = [], None, text.pieces_done + 1
        text.frames_left -= len(result.frames)

        guard = "silence" if ended and not len(result.frames) and (text.pieces or text.pieces_done > 1) else None
        if not ended and text.frames_left:
            guard = "loop" if result.looped else "runaway"
        actions: list[Action] = [*map(self._emit, speaking.held or ())]
        gap = 0
        if not (last := self._end_text()) and text.pieces and not _is_silence(text.pieces[0]):
            actions += self._emit_silence(gap := round(self._narrator.pause_s(said) * self._audio.sample_rate))
        unread = (last and not all(map(_is_silence, text.pieces))) or len(ids) > len(result.drawn)
        reason: FinishReason = "length" if unread or guard else result.finish_reason
        assert speaking.finished
        counts = len(request.rows), request.audio_rows, speaking.finished.waited_s
        outcome = result.frames, reason, "short" if is_short else guard
        return [
            *actions,
            Emit(Spoken(said.written, *outcome, *counts, last, said, speaking.num_samples + gap, redrawn)),
        ]

    def _end_text(self) -> bool:
        """Moves on to the next text if this one has no piece or no frame left, and returns whether it did."""
        text = self._texts[0]
        if text.frames_left and (text.pieces or text.is_open):
            return False
        self._texts.popleft()
        if self._texts:
            self._texts[0].follows = True
        return True

    def _emit_silence(self, num_samples: int) -> list[Action]:
        second = _second_of_silence(self._audio.sample_rate, self._audio.channels)
        return [self._emit(second[: num_samples - start]) for start in range(0, num_samples, len(second))]

    def _emit(self, samples: np.ndarray) -> Emit:
        return Emit(samples, len(samples) / self._audio.sample_rate)


def _is_silence(piece: Piece | LivePiece) -> bool:
    return isinstance(piece, Piece) and piece.is_silence


def _result(speaking: _Speaking) -> GeneratorResult:
    assert speaking.finished
    return speaking.finished.results[TALKER]


@functools.cache
def _second_of_silence(sample_rate: int, channels: int) -> np.ndarray:
    """Returns zeros that every pause shares, so that pauses which wait for their reader take no memory."""
    return np.zeros((sample_rate, channels), np.int16)
