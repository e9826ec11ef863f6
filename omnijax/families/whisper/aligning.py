"""Finds when each word of a known text is spoken, from the attention of the heads that Whisper's authors name."""

import dataclasses
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from omnijax.engine.request import Request, TransformInput
from omnijax.families.whisper.stages import AlignerSize
from omnijax.families.whisper.tokens import Controls, Vocabulary
from omnijax.listening.loudness import Sound
from omnijax.listening.steps import Steps
from omnijax.listening.words import Span, without_punctuation

_TRUSTED = 2 / 3  # of a window whose text had to be guessed
_MARGIN_S = 0.3  # of silence that is kept around the sound
# By the first word of a letter's Unicode name. Kana come first, since Japanese has Chinese characters too.
_LANGUAGE_OF_SCRIPT = {
    **dict.fromkeys(("HIRAGANA", "KATAKANA"), "ja"),
    **{"HANGUL": "ko", "CJK": "zh", "CYRILLIC": "ru", "GREEK": "el", "ARABIC": "ar"},
    **{"HEBREW": "he", "DEVANAGARI": "hi", "THAI": "th"},
}


@dataclasses.dataclass(frozen=True)
class Aligning:
    """Makes the aligners' requests, and reads their answers."""

    sizes: Mapping[str, AlignerSize]  # by stage, smallest first
    sample_rate: int
    controls: Controls
    vocabulary: Vocabulary

    def align(
        self, samples: np.ndarray, text: str, spans: Sequence[Span], language: str | None
    ) -> Steps[list[tuple[float, float]]]:
        """Returns when each span of a text starts and ends, without any silence at its edges."""
        if not spans:
            return []
        text, rate = f" {text}", self.sample_rate
        tokens, sound = self.vocabulary.encode(text), Sound(samples, rate)
        start_s, end_s = sound.within(0, len(samples) / rate) or (0, 0)
        first, last = (max(round(seconds * rate), 0) for seconds in (start_s - _MARGIN_S, end_s + _MARGIN_S))
        bounds = yield from self._token_bounds(samples[first:last], tokens, self._controls_for(text, language))

        # A token may hold several characters or part of one, so its time is shared out among its bytes.
        token_bytes = np.cumsum([0, *(len(self.vocabulary.bytes_of(token)) for token in tokens)])
        character_bytes = np.cumsum([0, *(len(character.encode(errors="replace")) for character in text)])
        places = []
        for start, end in spans:
            start, end = without_punctuation(text, (start + 1, end + 1))
            places.append((start - (text[start - 1] == " "), end))  # A space belongs to the token after it.
        times = np.interp(character_bytes[places], token_bytes, (bounds + first) / rate).tolist()
        return [sound.within(start, end) or (start, end) for start, end in times]

    def _controls_for(self, text: str, language: str | None) -> list[int]:
        c, languages = self.controls, dict(self.controls.languages)
        if not languages:
            return [c.start, c.untimed]
        if language not in languages:
            scripts = {unicodedata.name(character, " ").partition(" ")[0] for character in set(text)}
            language = next((code for script, code in _LANGUAGE_OF_SCRIPT.items() if script in scripts), "en")
        return [c.start, languages.get(language, c.languages[0][1]), c.transcribe, c.untimed]

    def _token_bounds(self, samples: np.ndarray, tokens: list[int], controls: list[int]) -> Steps[np.ndarray]:
        """Returns the sample at which each token starts, and that at which the last ends.

        Where the sound or the text outgrows a window, a window is given its share of the text that is left. Only the
        first tokens of that are believed, and the next window starts after them.
        """
        largest = list(self.sizes.values())[-1]
        window, room = largest.rows * largest.row_samples, largest.tokens - len(controls)
        bounds, start = list[int](), 0
        while len(left := tokens[len(bounds) :]) > room or (len(samples) - start > window and left):
            rest = len(samples) - start
            share = min(window / max(rest, 1), room / len(left))
            count, length = min(max(round(share * len(left)), 1), room), int(share * rest)
            found = yield from self._window_bounds(samples[start : start + length], left[:count], controls)
            kept = max(min(int(np.searchsorted(found, _TRUSTED * length)) - 1, int(_TRUSTED * count)), 1)
            bounds += (start + found[:kept]).tolist()
            start += int(found[kept])
        found = yield from self._window_bounds(samples[start : start + window], left, controls)
        return np.concatenate([bounds, start + found])

    def _window_bounds(self, samples: np.ndarray, tokens: list[int], controls: list[int]) -> Steps[np.ndarray]:
        if not tokens or not len(samples):
            return np.zeros(len(tokens) + 1, int)
        ids = controls + tokens
        stage, size = next(
            (stage, size)
            for stage, size in self.sizes.items()
            if len(ids) <= size.tokens and len(samples) <= size.rows * size.row_samples
        )
        item = TransformInput(items=size.item(ids, len(controls), samples)[None])
        answer = yield Request(inputs={stage: item}, outputs=(stage,), follows=True)
        # A token's row attends to the sound of the token after it.
        attention = answer.chunks[0][0, len(controls) - 1 : len(ids), : -(-len(samples) // size.row_samples)]
        return best_path(attention.astype(np.float64)) * size.row_samples


def best_path(gains: np.ndarray) -> np.ndarray:
    """Returns the first column in each row of the path from corner to corner whose gains have the largest sum.

    The path steps right, down, or both. This is dynamic time warping, with a row of cells at a time.
    """
    sums = np.cumsum(gains, axis=1)
    before, columns = sums - gains, np.arange(gains.shape[1])
    totals, entries, diagonals = sums[0], [], []
    for row in range(1, len(gains)):
        from_left = np.concatenate([[-np.inf], totals[:-1]])
        diagonals.append(from_left >= totals)
        # What a path has that enters this row at each column, less the row's gains before there.
        entering = np.maximum(from_left, totals) - before[row]
        best = np.maximum.accumulate(entering)
        entries.append(np.maximum.accumulate(np.where(entering >= best, columns, 0)))
        totals = best + sums[row]
    firsts, column = np.zeros(len(gains), int), len(columns) - 1
    for row in reversed(range(1, len(gains))):
        firsts[row] = column = entries[row - 1][column]
        column -= diagonals[row - 1][column]
    return firsts
