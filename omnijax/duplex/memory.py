"""Hands out the pages of the thinker and of the talker. It is plain Python."""

from collections.abc import Iterable

import numpy as np

from omnijax.duplex.plan import DuplexPlan
from omnijax.duplex.turn import Turn
from omnijax.engine.plan import pages_for
from omnijax.pallas_kernels import PAGE_ROWS


class Holding:
    """Holds one conversation's pages. The first `claimed` are its own until it ends, and the others are borrowed."""

    def __init__(self) -> None:
        self.pages, self.claimed = np.zeros(0, np.int32), 0

    @property
    def claimed_rows(self) -> int:
        """Returns how many rows its own pages hold."""
        return self.claimed * PAGE_ROWS


class ThinkerPages:
    """Gives a conversation all that its window usually needs as it is admitted, so that it never waits for another."""

    def __init__(self, plan: DuplexPlan) -> None:
        self._free, self._to_lend = list(range(plan.pages)), plan.lent_pages
        self.unclaimed = plan.pages - plan.lent_pages

    def claim(self, holding: Holding, rows: int) -> bool:
        """Makes pages for `rows` a conversation's own, and returns whether there were enough."""
        self.give_back(holding)
        if (missing := max(pages_for(rows) - holding.claimed, 0)) > self.unclaimed:
            return False
        self.unclaimed, holding.claimed = self.unclaimed - missing, holding.claimed + missing
        self._give(holding, missing)
        return True

    def can_lend(self, holding: Holding, rows: int) -> bool:
        """Tells whether `lend` would succeed."""
        return pages_for(rows) - len(holding.pages) <= self._to_lend

    def lend(self, holding: Holding, rows: int) -> None:
        """Lends a conversation the pages that it lacks for `rows`."""
        self._to_lend -= (missing := max(pages_for(rows) - len(holding.pages), 0))
        self._give(holding, missing)

    def give_back(self, holding: Holding) -> None:
        """Takes back what a conversation has borrowed."""
        if borrowed := holding.pages[holding.claimed :].tolist():
            self._free += borrowed
            self._to_lend, holding.pages = self._to_lend + len(borrowed), holding.pages[: holding.claimed]

    def release(self, holding: Holding) -> None:
        """Takes back all of a conversation's pages."""
        self.give_back(holding)
        self._free += holding.pages.tolist()
        self.unclaimed, holding.claimed, holding.pages = self.unclaimed + holding.claimed, 0, holding.pages[:0]

    def _give(self, holding: Holding, count: int) -> None:
        if count:
            holding.pages = np.append(holding.pages, np.array([self._free.pop() for _ in range(count)], np.int32))


class TalkerPages:
    """Gives turns pages as they grow. One starts again at the talker's limit, as does the longest if none is free."""

    def __init__(self, plan: DuplexPlan) -> None:
        self.free, self._most = list(range(plan.talker_pages)), plan.turn_pages

    def make_room(self, turns: list[Turn], everyone: Iterable[Turn]) -> None:
        """Gives each of `turns` the pages of its next step."""
        for turn in turns:
            if pages_for(turn.next_rows) > self._most:
                self.restart(turn)
        holders = list(everyone)
        while sum(max(pages_for(turn.next_rows) - len(turn.pages), 0) for turn in turns) > len(self.free):
            self.restart(max(holders, key=lambda turn: len(turn.pages)))
        for turn in turns:
            turn.pages += [self.free.pop() for _ in range(pages_for(turn.next_rows) - len(turn.pages))]

    def restart(self, turn: Turn) -> None:
        """Takes back a turn's pages."""
        self.free += turn.pages
        turn.pages = []
        turn.restart()
