"""Defines what a transcriber returns."""

import dataclasses
import itertools
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from omnijax.errors import InputError
from omnijax.files import replacing
from omnijax.text.cues import short_cues
from omnijax.text.subtitles import SubtitleCue, subtitles

FORMATS = ("txt", "srt", "vtt", "json")


class Word(NamedTuple):
    """Holds a word with its punctuation, or a character of Chinese or Japanese, and its times in seconds."""

    word: str
    start: float
    end: float

    def shifted(self, seconds: float, speed: float = 1) -> "Word":
        """Returns the word that much later, in sound that is then played at `speed`. Times keep to milliseconds."""
        return Word(self.word, round((self.start + seconds) / speed, 3), round((self.end + seconds) / speed, 3))


@dataclasses.dataclass(frozen=True)
class Segment:
    """Holds a phrase and its times in seconds. The last four fields describe the window in which it was heard."""

    text: str  # It begins with a space, in a language that has them.
    start: float
    end: float
    tokens: Sequence[int] = ()
    words: Sequence[Word] = ()
    temperature: float = 0
    avg_logprob: float = 0
    compression_ratio: float = 0
    no_speech_prob: float = 0

    def shifted(self, seconds: float) -> "Segment":
        """Returns the segment and its words that much later."""
        start, end = round(self.start + seconds, 3), round(self.end + seconds, 3)
        return dataclasses.replace(self, start=start, end=end, words=[word.shifted(seconds) for word in self.words])


@dataclasses.dataclass(frozen=True)
class Transcript:
    """Holds what was heard in a clip. `language` is an ISO code, or None if none was given and nobody spoke."""

    segments: Sequence[Segment]
    language: str | None
    duration: float  # of the clip, in seconds

    @classmethod
    def joined(cls, pieces: Sequence["Transcript"]) -> "Transcript":
        """Returns the transcript of a clip, given those that `progress` was told of."""
        segments = [segment for piece in pieces for segment in piece.segments]
        return cls(segments, pieces[-1].language, pieces[-1].duration) if pieces else cls([], None, 0)

    @property
    def text(self) -> str:
        """Returns all that was said, on one line."""
        return "".join(segment.text for segment in self.segments).strip()

    @property
    def words(self) -> list[Word]:
        """Returns every word with its times. The list is empty unless `word_timestamps` was asked for."""
        return [word for segment in self.segments for word in segment.words]

    def subtitles(self, subtitle_format: str) -> str:
        """Returns the text of an "srt" or "vtt" file, with a cue for each segment. Word times cut the long ones."""
        cues = (short_cues(SubtitleCue(each.text, each.start, each.end), each.words) for each in self.segments)
        return subtitles(itertools.chain.from_iterable(cues), subtitle_format)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes .txt, .srt, .vtt or .json, as the name asks."""
        text = self.formatted(transcript_format_of(path))
        with replacing(path) as file:
            file.write(text.encode())

    def formatted(self, file_format: str) -> str:
        """Returns the text of a file in one of `FORMATS`."""
        if file_format == "json":
            return json.dumps(self.as_dict(), indent=1, ensure_ascii=False) + "\n"
        return self.text + "\n" if file_format == "txt" else self.subtitles(file_format)

    def as_dict(self) -> dict[str, Any]:
        """Returns the transcript as plain data, in the shape of OpenAI's `verbose_json`."""
        segments = [
            {"id": index, "seek": round(100 * segment.start), **vars(segment)}
            for index, segment in enumerate(self.segments)
        ]
        return {
            "task": "transcribe",
            "language": self.language,
            "duration": self.duration,
            "text": self.text,
            "segments": [{key: value for key, value in each.items() if key != "words"} for each in segments],
            "words": [word._asdict() for word in self.words],
        }


def save_words(words: Iterable[Word], path: str | os.PathLike[str]) -> None:
    """Writes a JSON list of objects with `word`, `start` and `end`, one on each line."""
    lines = ",\n".join(json.dumps(word._asdict(), ensure_ascii=False) for word in words)
    with replacing(path) as file:
        file.write(f"[\n{lines}\n]\n".encode())


def transcript_format_of(path: str | os.PathLike[str]) -> str:
    """Returns the one of `FORMATS` that a file's extension asks for."""
    if (extension := Path(path).suffix.lower()[1:]) not in FORMATS:
        raise InputError(f"cannot tell a format from the name {os.fspath(path)!r}; end it in .txt, .srt, .vtt or .json")
    return extension
