"""Limits how often something may happen."""

import logging
import time


class RateLimit:
    """Allows `burst` events at once, and from then on `per_second`."""

    def __init__(self, burst: int, per_second: float) -> None:
        self._burst, self._per_second = burst, per_second
        self._left, self._counted_at = float(burst), time.monotonic()

    def allows(self) -> bool:
        """Counts an event, and tells whether it is within the limit."""
        self._refill()
        if allowed := self._left >= 1:
            self._left -= 1
        return allowed

    def wait_s(self, cost: float) -> float:
        """Counts something that weighs as much as `cost` events, and returns how long the next must wait."""
        self._refill()
        self._left -= cost
        return max(-self._left / self._per_second, 0)

    def _refill(self) -> None:
        now = time.monotonic()
        self._left, self._counted_at = min(self._left + (now - self._counted_at) * self._per_second, self._burst), now


class LogRateLimit(logging.Filter):
    """Drops a logger's records past a rate. The next that passes says how many were dropped."""

    def __init__(self, burst: int, per_second: float) -> None:
        super().__init__()
        self._limit, self._dropped = RateLimit(burst, per_second), 0

    def filter(self, record: logging.LogRecord) -> bool:
        if not self._limit.allows():
            self._dropped += 1
            return False
        if self._dropped:
            record.msg, self._dropped = f"{record.msg} (after {self._dropped} such lines that were left out)", 0
        return True
