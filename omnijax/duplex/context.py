"""Keeps track of what lies where in one conversation's cache, and applies its window. It is plain Python."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from omnijax.duplex.messages import VECTOR, Opening, Rows
from omnijax.duplex.model import Facts
from omnijax.duplex.options import MAX_UNIT_TOKENS

DRAWN = -2
"""In place of a token id, stands for the token that the conversation drew last, which lies on the device."""

HEARD = -3
"""In place of a token id, stands for the first vector of the unit's sound. The others have the ids below it."""


class Read(NamedTuple):
    """Has the thinker read rows, which replace whatever lies at their positions."""

    position: int
    ids: np.ndarray
    vectors: np.ndarray | None = None

    def split(self, count: int) -> tuple["Read", "Read"]:
        """Returns its first `count` rows, and the rest."""
        taken = np.count_nonzero(self.ids[:count] == VECTOR)
        first, rest = (None, None) if self.vectors is None else (self.vectors[:taken], self.vectors[taken:])
        return Read(self.position, self.ids[:count], first), Read(self.position + count, self.ids[count:], rest)


class Move(NamedTuple):
    """Moves rows of the cache, and turns their keys to suit their new positions."""

    source: int
    target: int
    rows: int

    def split(self, count: int) -> tuple["Move", "Move"]:
        """Returns `count` rows that overwrite none of the others, and the rest."""
        source, target, rest = self.source, self.target, self.rows - count
        if target < source:
            return Move(source, target, count), Move(source + count, target + count, rest)
        return Move(source + rest, target + rest, count), Move(source, target, rest)


class _Unit(NamedTuple):
    rows: int
    words: Sequence[int]


def most_unit_rows(facts: Facts) -> int:
    """Returns how many rows a unit without frames can come to."""
    return 2 + facts.unit_vectors + MAX_UNIT_TOKENS


class Context:
    """Lays a cache out as the prefix, the earlier words, the suffix and the units.

    `rows` counts them as they will be once the `chores` have been done, in their order. No scores are needed after
    the tokens that close a unit, so they are read with the next one unless the window moves first.
    """

    def __init__(self, opening: Opening, facts: Facts) -> None:
        self._options, self._facts, self._suffix = opening.options, facts, opening.suffix.ids.tolist()
        self._prefix_rows, self._heard = len(opening.prefix.ids), HEARD - np.arange(facts.unit_vectors)
        self.rows = self.prompt_rows = self._prefix_rows + len(self._suffix)
        self.chores: collections.deque[Read | Move] = collections.deque()
        self.chores.append(Read(0, np.concatenate([opening.prefix.ids, opening.suffix.ids]), opening.prefix.vectors))
        self.words: list[int] = []  # of the units that the `context` window has dropped
        self._units: collections.deque[_Unit] = collections.deque()
        self._unread: list[int] = []
        self._unit_start = 0

    def usual_rows(self) -> int:
        """Returns how many rows it can come to, if no unit has more than one picture or in `context` mode only one."""
        options, unit = self._options, most_unit_rows(self._facts)
        if options.sliding_window_mode == "off":
            return self._facts.max_rows
        kept = options.basic_window_high_tokens
        if options.sliding_window_mode == "context":
            words = len(self._facts.earlier) + options.context_previous_max_tokens
            kept = self.prompt_rows + words + options.context_max_units * unit
        return kept + unit + self._facts.picture_rows

    def fill(self, rows: int) -> None:
        """Adds listening units without sound until there are that many rows. The first takes up what is left over."""
        controls = self._facts.controls
        unit = [controls.unit_start, *[0] * self._facts.unit_vectors, controls.listen, controls.unit_end]
        count, spare = divmod(rows - self.rows, len(unit))
        if count > 0:
            self.chores.append(Read(self.rows, np.array([0] * spare + unit * count)))
            self._units += [_Unit(len(unit) + spare, ()), *[_Unit(len(unit), ())] * (count - 1)]
            self.rows = rows

    def open_unit(self, frames: Rows | None) -> int:
        """Adds a unit's input, and returns how many rows that is."""
        start = [*self._unread, self._facts.controls.unit_start]
        ids = np.concatenate([start, *([frames.ids] if frames else []), self._heard])
        self.chores.append(read := Read(self.rows - len(self._unread), ids, frames.vectors if frames else None))
        self._unit_start, self.rows, self._unread = self.rows, read.position + len(ids), []
        return self.rows - self._unit_start

    def close_unit(self, tokens: Sequence[int], num_read: int, spoken: Sequence[int], room: int) -> None:
        """Adds the tokens that followed the input, and applies the window, which keeps at most `room` rows."""
        self.rows, self._unread = self.rows + len(tokens), list(tokens[num_read:])
        self._units.append(_Unit(self.rows - self._unit_start, [x for x in spoken if x not in self._facts.wordless]))
        options, rows, middle = self._options, self.rows, self._middle()
        if options.sliding_window_mode == "basic" and self.rows > options.basic_window_high_tokens:
            while self._units and self.rows > options.basic_window_low_tokens:
                self.rows -= self._units.popleft().rows
        elif options.sliding_window_mode == "context":
            while self._units and (len(self._units) > options.context_max_units or self.rows > room):
                self._drop_but_for_words()
        kept = self.rows - self._prefix_rows - len(new_middle := self._middle())
        if (self.rows, new_middle) == (rows, middle):
            return
        if kept:  # They must see what they would have seen, had they been read at once.
            self.chores.append(Read(rows - len(self._unread), np.array(self._unread)))
            self.chores += [Move(rows - kept, self.rows - kept, kept)] * (rows != self.rows)
        self._unread = []
        same = next((at for at, token in enumerate(new_middle) if middle[at : at + 1] != [token]), len(new_middle))
        if same < len(new_middle):
            self.chores.append(Read(self._prefix_rows + same, np.array(new_middle[same:])))

    def _middle(self) -> list[int]:
        return [*self._facts.earlier, *self.words, *self._suffix] if self.words else self._suffix

    def _drop_but_for_words(self) -> None:
        unit, before = self._units.popleft(), len(self._middle())
        words = [*self.words, *unit.words]
        self.words = words[max(len(words) - self._options.context_previous_max_tokens, 0) :]
        self.rows += len(self._middle()) - before - unit.rows
