"""Turns a reply's tokens into text as they come, and finds where it is to stop."""

import bisect
import codecs
from collections.abc import Callable, Sequence


class ReplyText:
    """Holds text back while it ends in part of a character, or in what may become a stop string."""

    def __init__(self, bytes_of: Callable[[int], bytes], stops: Sequence[str], stop_tokens: Sequence[int]) -> None:
        self._bytes_of, self._stops, self._stop_tokens = bytes_of, stops, stop_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._all = ""
        self._ends: list[int] = []  # of each token in the text. One that ends inside a character counts all of it.
        self.text = ""  # what has been given out
        self.tokens: list[int] = []  # up to the one that completed a stop
        self.has_stopped = False

    @property
    def num_certain(self) -> int:
        """Returns how many tokens lie wholly in the text that has been given out."""
        return bisect.bisect(self._ends, len(self.text))

    def add(self, token: int) -> str:
        """Takes the next token, and returns the text that is now certain. After a stop it takes no more."""
        if self.has_stopped:
            return ""
        self.tokens.append(token)
        if token in self._stop_tokens:
            rest, self.has_stopped = self.end(), True
            return rest
        self._all += self._decoder.decode(self._bytes_of(token))
        self._ends.append(len(self._all) + bool(self._decoder.getstate()[0]))
        start = len(self.text)
        if found := [place for stop in self._stops if (place := self._all.find(stop, start)) >= 0]:
            self.has_stopped = True
            return self._give(min(found))
        may_stop = (at for at in range(start, len(self._all)) if any(x.startswith(self._all[at:]) for x in self._stops))
        return self._give(next(may_stop, len(self._all)))

    def end(self) -> str:
        """Returns what was held back, since no more tokens will come."""
        if self.has_stopped:
            return ""
        self._all += self._decoder.decode(b"", final=True)
        return self._give(len(self._all))

    def _give(self, end: int) -> str:
        new, self.text = self._all[len(self.text) : end], self._all[:end]
        return new
