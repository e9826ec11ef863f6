"""Counts the words that Whisper heard wrongly."""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import jiwer

from omnijax.evaluation.sentences import Sentence
from omnijax.evaluation.speaking import Clip

if TYPE_CHECKING:
    from omnijax.evaluation.whisper import Whisper

_UNSPACED = re.compile(r"([\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff])")  # Thai, kana and Chinese characters
_AT_A_TIME, _WORST_SHOWN = 16, 10


@dataclasses.dataclass(frozen=True)
class Score:
    """One sentence's result."""

    name: str
    text: str
    heard: str
    words: int
    substitutions: int
    deletions: int
    insertions: int
    seconds: float
    cut_off: bool
    failure: str | None

    @property
    def errors(self) -> int:
        """Of all three kinds."""
        return self.substitutions + self.deletions + self.insertions


def words(text: str) -> list[str]:
    """In lower case, with no punctuation but an apostrophe inside a word. In scripts without spaces, characters."""
    text = unicodedata.normalize("NFKC", text).lower().replace("’", "'")
    kept = "".join(c if c == "'" or unicodedata.category(c)[0] in "LMN" else " " for c in text)
    return [word for spaced in _UNSPACED.sub(r" \1 ", kept).split() if (word := spaced.strip("'"))]


def score(sentence: Sentence, clip: Clip, heard: str) -> Score:
    """Aligns what was heard with what was to be said."""
    expected = words(sentence.text)
    aligned = jiwer.process_words(" ".join(expected), " ".join(words(heard)))
    counts = (len(expected), aligned.substitutions, aligned.deletions, aligned.insertions)
    seconds = round(clip.audio.shape[1] / clip.sample_rate, 2)
    return Score(sentence.name, sentence.text, heard, *counts, seconds, clip.cut_off, clip.failure)


def score_all(
    whisper: "Whisper", sentences: Sequence[Sentence], clips: Iterable[Clip], language: str | None = None
) -> Iterator[Score]:
    """With no `language`, a list whose letters are nearly all ASCII is English. Otherwise Whisper decides."""
    letters = [character for sentence in sentences for character in sentence.text if character.isalpha()]
    if language is None and sum(map(str.isascii, letters)) >= 0.998 * len(letters):
        language = "English"
    pairs = zip(sentences, clips, strict=True)
    while group := list(itertools.islice(pairs, _AT_A_TIME)):
        texts = whisper.transcribe([(clip.audio, clip.sample_rate) for _, clip in group], language)
        yield from (score(*pair, heard) for pair, heard in zip(group, texts, strict=True))


def word_error(scores: Sequence[Score]) -> float:
    """All errors over all words."""
    return sum(score.errors for score in scores) / max(sum(score.words for score in scores), 1)


def report(scores: Sequence[Score]) -> str:
    """The worst sentences, then the totals."""
    lines = []
    for s in sorted((s for s in scores if s.errors), key=lambda s: -s.errors)[:_WORST_SHOWN]:
        result = f"failed: {s.failure}" if s.failure else f"heard: {s.heard:.300}"
        lines += [f"{s.name}: {s.errors} of {s.words} words, {s.seconds:.1f} s", f"  text:  {s.text}", f"  {result}"]
    counted = ("words", "substitutions", "deletions", "insertions")
    totals = ", ".join(f"{sum(getattr(s, name) for s in scores)} {name}" for name in counted)
    lengths = [s.seconds for s in scores]
    cut_off = sum(s.cut_off for s in scores)
    lines.append(f"{len(scores)} sentences, {sum(lengths):.0f} s; the longest {max(lengths):.1f} s; {cut_off} cut off")
    return "\n".join([*lines, f"Word error: {word_error(scores):.2%} ({totals})"])
