"""Speaks texts on an engine, and adds up what they came to."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from omnijax.engine.client import EngineClient
from omnijax.engine.request import FinishReason
from omnijax.engine.script import CallSoon, ScriptRunner
from omnijax.listening.transcript import Word
from omnijax.options import Options
from omnijax.speech.narrator import Narrator
from omnijax.speech.prompting import check_unicode
from omnijax.speech.script import EndOfText, MoreText, NewText, SpeechScript, Spoken
from omnijax.speech.word_times import WordTimer
from omnijax.text.cues import cut_cues
from omnijax.text.subtitles import SubtitleCue

SpeechEvent = np.ndarray | Spoken | Exception
"""Audio [samples, channels] and the ends of pieces, text after text. Nothing follows an error."""


@dataclasses.dataclass
class SpeechStats:
    """Adds up the times, counts and finish reason of one text."""

    sample_rate: int
    seed: int
    segments: list[SubtitleCue] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason = "stop"  # "length" if any part was cut off
    prompt_rows: int = 0
    audio_rows: int = 0
    num_frames: int = 0
    num_samples: int = 0
    notices: list[str] = dataclasses.field(default_factory=list)  # of pieces that came out too short
    speed: float = 1  # at which the audio is played. It applies to `words` alone.
    timer: WordTimer | None = None

    @classmethod
    def of(cls, narrator: Narrator, sample_rate: int, speed: float = 1) -> "SpeechStats":
        """Returns the empty stats of one of a narrator's texts, which time its words if that was asked for."""
        timer = WordTimer(narrator.aligner, sample_rate) if narrator.aligner else None
        return cls(sample_rate, narrator.seed, speed=speed, timer=timer)

    @property
    def words(self) -> list[Word]:
        """Returns the words that have been timed so far. It is empty without `word_timestamps`."""
        return [word.shifted(0, self.speed) for word in self.timer.words] if self.timer else []

    @property
    def cues(self) -> list[SubtitleCue]:
        """Returns `segments`, with the long ones cut between their words if those have times."""
        return cut_cues(self.segments, self.timer.words if self.timer else [])

    @property
    def seconds(self) -> float:
        """Returns the length of the audio so far."""
        return self.num_samples / self.sample_rate

    def add(self, event: np.ndarray | Spoken) -> None:
        """Counts the text's next event."""
        if self.timer:
            self.timer.add(event)
        if isinstance(event, np.ndarray):
            self.num_samples += len(event)
            return
        if not event.piece.is_silence:
            start_s = (self.num_samples - event.num_samples) / self.sample_rate
            self.segments.append(SubtitleCue(event.text, start_s, self.seconds))
        if event.notice and event.notice not in self.notices:
            self.notices.append(event.notice)
        self.prompt_rows += event.prompt_rows
        self.audio_rows += event.audio_rows
        self.num_frames += len(event.frames)
        if event.finish_reason == "length":
            self.finish_reason = "length"


class Narration(ScriptRunner):
    """Runs a `SpeechScript`, with a method for each of its inputs. `speed` is that at which the audio is played."""

    def __init__(
        self,
        engine: EngineClient,
        narrator: Narrator,
        sink: Callable[[SpeechEvent], None],
        *,
        streamed: bool,
        speed: float = 1,
        one_text: bool = False,
        call_soon: CallSoon | None = None,
    ) -> None:
        assert engine.info.audio
        self.narrator, self._sample_rate = narrator, engine.info.audio.sample_rate
        self.script = SpeechScript(narrator, engine.info.audio, streamed=streamed, speed=speed, one_text=one_text)
        super().__init__(engine, self.script, sink, call_soon)

    def say(
        self, pieces: Sequence[str], *, follows: bool = False, fresh: bool = False, extra: Options | None = None
    ) -> None:
        """Adds a text, as `NewText` describes. If nothing is before it, a mistake in its first prompt raises here."""
        self.send(NewText(pieces, follows, fresh, extra))

    def begin(self, *, follows: bool = False, fresh: bool = False, extra: Options | None = None) -> None:
        """Adds a text that `write` fills and `end` completes, for a model that can speak it meanwhile."""
        self.send(NewText(None, follows, fresh, extra))

    def write(self, more: str) -> None:
        """Appends to the text that was begun."""
        check_unicode(more)
        self.send(MoreText(more))

    def end(self) -> None:
        """Completes the text that was begun."""
        self.send(EndOfText())

    def taken(self, audio: np.ndarray) -> None:
        """Notes that the reader has passed this chunk on."""
        self.mark_read(len(audio) / self._sample_rate)
