"""Rewrites a text step by step, and remembers where each part of the result came from."""

import bisect
import re
from collections.abc import Callable, Iterable

Edit = tuple[int, int, str]
"""Replaces the characters from a start to an end with a text."""

Replacement = str | Callable[[re.Match[str]], str]


class Rewritten:
    """Holds `text`, which is what the edits so far have made of a written text. It costs nothing until one is made."""

    def __init__(self, text: str) -> None:
        self.text = text
        # For each step, its edits: where they start in the new text, and their new end, old start and old end.
        self._steps: list[tuple[list[int], list[tuple[int, int, int]]]] = []

    def edit(self, edits: Iterable[Edit]) -> None:
        """Makes edits, which must be in order and must not overlap."""
        old, parts, starts, places = self.text, [], [], []
        done = length = 0
        for start, end, new in edits:
            if new != old[start:end]:
                parts += [old[done:start], new]
                starts.append(length + start - done)
                done, length = end, starts[-1] + len(new)
                places.append((length, start, end))
        if starts:
            self.text = "".join(parts) + old[done:]
            self._steps.append((starts, places))

    def sub(self, pattern: str | re.Pattern[str], new: Replacement) -> None:
        """Replaces each match with a literal text, or with what a function makes of the match."""
        matches = re.finditer(pattern, self.text)
        self.edit((*match.span(), new if isinstance(new, str) else new(match)) for match in matches)

    def unwrap(self, pattern: str | re.Pattern[str], before: str = "", after: str = "") -> None:
        """Keeps the first group of each match in its place, and replaces what the match has on either side of it."""
        self.edit(
            edit
            for match in re.finditer(pattern, self.text)
            for edit in ((match.start(), match.start(1), before), (match.end(1), match.end(), after))
        )

    def strip(self) -> None:
        """Removes the white space at both ends."""
        start = len(self.text) - len(self.text.lstrip())
        self.edit([(0, start, ""), (max(len(self.text.rstrip()), start), len(self.text), "")])

    def part(self, start: int, end: int) -> "Rewritten":
        """Returns a stretch of the text, which can be edited alone and still knows the written text's places."""
        part = Rewritten(self.text[start:end])
        part._steps = [*self._steps, ([0], [(0, 0, start)])]
        return part

    def source(self, start: int, end: int) -> tuple[int, int]:
        """Returns the stretch of the written text that some characters came from. An edit counts as a whole."""
        for starts, places in reversed(self._steps):
            if (index := bisect.bisect_right(starts, start) - 1) >= 0:
                new_end, old_start, old_end = places[index]
                start = old_start if start < new_end else old_end + start - new_end
            if (index := bisect.bisect_left(starts, end) - 1) >= 0:
                new_end, _, old_end = places[index]
                end = old_end + max(end - new_end, 0)
        return start, max(start, end)
