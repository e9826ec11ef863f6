"""Watches how long units take, to tell when the device is too slow and how late a turn's later sounds may be."""

import collections
import math

LATE_S = 0.5

_WATCHED_UNITS, _WATCHED_S = 100, 5
_SLOW_S, _SLOW_UNITS = 0.35, 10  # So many of the watched units must take so long before the device counts as slow.
_BUSY_CALLS = 16
_OUTLIERS = 3  # So many of the slowest are passed over, since one conversation's large units say little of others'.
_USUAL_SLOWEST_S = 0.21  # of a sound on a busy H100. It stands in for units that have not been seen yet.
_LONGEST_HOLD_S = 0.45


class Delays:
    """Keeps the times that recent units took, from their arrival to their answer."""

    def __init__(self) -> None:
        self.late_units = 0
        self._recent: collections.deque[tuple[float, float]] = collections.deque(maxlen=_WATCHED_UNITS)
        self._slow_until = -math.inf

    def note(self, delay: float, now: float) -> None:
        """Takes in a unit that is ready now."""
        self.late_units += delay > LATE_S
        self._recent.append((now, delay))
        if delay > _SLOW_S and sum(each > _SLOW_S for each in self._watched(now)) >= _SLOW_UNITS:
            self._slow_until = now + _WATCHED_S

    def is_slow(self, now: float) -> bool:
        """Tells whether many units have been slow in the last few seconds."""
        return now < self._slow_until

    def least_first_delay(self, calls: int, now: float) -> float:
        """Returns how long after its unit a turn's first sound should leave, with that many conversations open.

        A player starts with that sound. If it came much sooner than the later ones, the player would run dry.
        """
        if calls < _BUSY_CALLS:
            return 0
        slowest = max([_USUAL_SLOWEST_S, *sorted(self._watched(now))[:-_OUTLIERS]])
        return min(slowest, _LONGEST_HOLD_S)

    def _watched(self, now: float) -> list[float]:
        return [delay for at, delay in self._recent if at > now - _WATCHED_S]
