"""Cuts long subtitles between their words."""

import bisect
import unicodedata
from collections.abc import Sequence

from omnijax.text.subtitles import SubtitleCue

_MAX_COLUMNS, _MAX_SECONDS = 84, 7  # two lines, and as long as a viewer will leave them unread
_ROUNDING_S = 0.002
_PUNCTUATION_WORTH = 0.25  # how much further from the middle a cut after punctuation may be, as a share of the cue


def cut_cues(cues: Sequence[SubtitleCue], words: Sequence[tuple[str, float, float]]) -> list[SubtitleCue]:
    """Cuts each long cue, given all the words of all the cues in order."""
    ends = [0, *(bisect.bisect(words, cue.end_s + _ROUNDING_S, key=lambda word: word[2]) for cue in cues)]
    return [part for index, cue in enumerate(cues) for part in short_cues(cue, words[ends[index] : ends[index + 1]])]


def short_cues(cue: SubtitleCue, words: Sequence[tuple[str, float, float]]) -> list[SubtitleCue]:
    """Cuts a cue until each part is short or has one word. `words` are those of its text, with their times."""
    if len(words) < 2 or (_columns(cue.text) <= _MAX_COLUMNS and words[-1][2] - words[0][1] <= _MAX_SECONDS):
        return [cue]
    starts, end = [], 0
    for word, _, _ in words:
        if (start := cue.text.find(word, end)) < 0:
            return [cue]
        starts.append(start)
        end = start + len(word)

    def cost(index: int) -> float:
        is_pause = unicodedata.category(words[index - 1][0][-1])[0] == "P"
        return abs(starts[index] / len(cue.text) - 0.5) - _PUNCTUATION_WORTH * is_pause

    # A cue with no length would be left out of the file.
    if not (cuts := [i for i in range(1, len(words)) if cue.start_s < words[i - 1][2] <= words[i][1] < cue.end_s]):
        return [cue]
    cut = min(cuts, key=cost)
    before = SubtitleCue(cue.text[: starts[cut]].strip(), cue.start_s, words[cut - 1][2])
    after = SubtitleCue(cue.text[starts[cut] :], words[cut][1], cue.end_s)
    return short_cues(before, words[:cut]) + short_cues(after, words[cut:])


def _columns(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text.strip())
