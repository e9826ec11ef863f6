"""Keeps track of the talker's cache during one spoken turn. It is plain Python."""

from collections.abc import Sequence
from typing import NamedTuple

from omnijax.duplex.model import Facts, VocoderTurn
from omnijax.duplex.options import MAX_UNIT_TOKENS

TEXT, CODE = -1, -2


class TalkerRow(NamedTuple):
    """Holds one row of the talker's input."""

    id: int
    source: int  # `TEXT`, `CODE`, or for a spoken token the place of the thinker's output on the device


def most_unread_rows(facts: Facts) -> int:
    """Returns how many rows a talker may have to read before it draws: two units' words, and one's codes."""
    return 2 * MAX_UNIT_TOKENS + facts.unit_codes


class Turn:
    """Holds a turn's talker and vocoder. If the talker must give up its cache, it starts again from the unit before."""

    def __init__(self, vocoder: VocoderTurn | None, facts: Facts) -> None:
        self.vocoder, self._facts = vocoder, facts
        self.pages: list[int] = []
        self.position = 0  # of the first row that it has yet to read
        self.units = 0
        self.recent_codes: list[int] = []
        self._before: list[TalkerRow] = []
        self._own: list[TalkerRow] = []
        self.unread: list[TalkerRow] = []

    @property
    def next_rows(self) -> int:
        """Returns how many rows its cache will have after the next step."""
        return self.position + len(self.unread) + self._facts.unit_codes

    def open_unit(self, spoken: Sequence[TalkerRow], *, keeps_codes: bool) -> None:
        """Adds a unit's spoken tokens. With `keeps_codes`, the penalty goes on counting the last unit's codes."""
        self._before, self._own = self._own, [*spoken, TalkerRow(self._facts.talker_start, TEXT)]
        self.unread, self.units = self._own[:], self.units + 1
        self.recent_codes = self.recent_codes if keeps_codes else []
        if not self.position:
            self.restart()

    def add_codes(self, codes: list[int], *, goes_on: bool) -> None:
        """Adds the codes of a step. If the unit `goes_on`, the last is read again to draw the next."""
        self._own += [TalkerRow(code, CODE) for code in codes]
        self.recent_codes = (self.recent_codes + codes)[-self._facts.penalised_codes :]
        self.position += len(self.unread) + len(codes) - goes_on
        self.unread = self._own[-1:] if goes_on else []

    def restart(self) -> None:
        """Forgets the cache. Between units, the rows that were kept are read along with the next unit's."""
        self.position = 0
        if self.unread:
            self.unread = (self._before + self._own)[-most_unread_rows(self._facts) :]
