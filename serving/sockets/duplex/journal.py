"""Numbers a call's events, and keeps the latest so that a client which has lost its connection can have them again."""

import collections
import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from omnijax.serving import limits
from omnijax.serving.errors import Failure
from omnijax.serving.sockets.events import new_event_id

SOUND = "response.output_audio.delta"


class _Entry(NamedTuple):
    number: int
    text: str
    made_at: float
    is_sound: bool


def event_text(kind: str, **fields: Any) -> str:
    """Returns an event as it is sent, in ASCII."""
    return json.dumps({"type": kind, "event_id": new_event_id(), **fields})


def error_of(failure: Failure, event_id: str | None) -> dict[str, Any]:
    """Returns an error event's object, which always has a code."""
    usual = (
        "internal_error" if failure.status >= 500 else "resource_exhausted" if failure.status == 429 else "bad_event"
    )
    return failure.body | {"code": failure.code or usual, "event_id": event_id}


class Journal:
    """Holds events until they are acknowledged or old, within a limit of size. Writing one never waits."""

    def __init__(self) -> None:
        self.on_write: Callable[[], None] = lambda: None
        self.latest = self.unsent_bytes = 0
        self._sent: collections.deque[_Entry] = collections.deque()
        self._unsent: collections.deque[_Entry] = collections.deque()
        self._sent_bytes = self._forgotten = 0  # the second is the number of the last event that is gone
        self.has_overflowed = False  # Events were lost before they were sent.

    def write(self, kind: str, **fields: Any) -> None:
        """Adds an event."""
        self.latest += 1
        text, now = event_text(kind, **fields, server_event_seq=self.latest), time.monotonic()
        self._unsent.append(_Entry(self.latest, text, now, kind == SOUND))
        self.unsent_bytes += len(text)
        while self._sent and (self._is_too_large or now - self._sent[0].made_at > limits.JOURNAL_S):
            self.forget(self._sent[0].number)
        if self._is_too_large:
            self._unsent.clear()
            self.has_overflowed, self.unsent_bytes, self._forgotten = True, 0, self.latest
        self.on_write()

    def take(self) -> list[str]:
        """Returns the events that have not been sent, which now count as sent."""
        texts = [entry.text for entry in self._unsent]
        self._sent += self._unsent
        self._unsent.clear()
        self._sent_bytes, self.unsent_bytes = self._sent_bytes + self.unsent_bytes, 0
        return texts

    def forget(self, number: int) -> None:
        """Drops the events that have been sent, up to that one."""
        while self._sent and self._sent[0].number <= number:
            entry = self._sent.popleft()
            self._sent_bytes, self._forgotten = self._sent_bytes - len(entry.text), entry.number

    def rewind(self, number: int) -> bool:
        """Counts the events after that one as not sent. Returns False, and changes nothing, if some are gone."""
        if number < self._forgotten:
            return False
        self.forget(number)
        self._unsent.extendleft(reversed(self._sent))
        self._sent.clear()
        self._sent_bytes, self.unsent_bytes = 0, self.unsent_bytes + self._sent_bytes
        return True

    def drop_sound(self) -> None:
        """Takes all sound out, so that none which has been cancelled is sent, or sent again."""
        self._sent, self._unsent = (
            collections.deque(entry for entry in entries if not entry.is_sound)
            for entries in (self._sent, self._unsent)
        )
        self._sent_bytes, self.unsent_bytes = (sum(len(x.text) for x in part) for part in (self._sent, self._unsent))

    @property
    def _is_too_large(self) -> bool:
        return self._sent_bytes + self.unsent_bytes > limits.JOURNAL_BYTES
