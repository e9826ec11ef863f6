"""Keeps the steps of a large generator from holding up its reader, which makes the sound."""

from typing import Any

MAX_ROUNDS_PER_SOURCE_STEP = 3
"""A busy reader may take this many steps for each of its source's."""

_BUSY_STREAMS = 24
_SAFE_LEAD_S = 0.6  # of a player, that outlasts a chunk's worth of rounds with short steps of the source
_SHORT_PROMPT_ROWS, _ANY_ROWS = 192, 2**30


class Precedence:
    """Says in each round how much a source may do, given the streams that hold pages in its reader.

    A round lasts as long as its longest step, and gives each of the reader's streams one frame.
    """

    def __init__(self, readers: list[Any]) -> None:
        self._readers, self._rounds_waited = readers, 0

    def prompt_rows(self, now: float, reading: int) -> int:
        """Returns how many rows of prompts the source's step may have, or 0 if it is to take no step.

        `reading` is the number of streams in the reader's step of this round. While many of them need nothing more
        from the source, it lets rounds pass, since its step takes as long for a few streams as for all.
        """
        hurried = [
            each
            for each in self._readers
            if each.stream.is_playing and each.stream.streamed and each.stream.dry_at < now + _SAFE_LEAD_S
        ]
        self._rounds_waited += 1
        if reading >= _BUSY_STREAMS and all(each.source.is_done for each in hurried):
            independent = sum(each.source.is_done for each in self._readers)
            if self._rounds_waited < min(1 + independent // _BUSY_STREAMS, MAX_ROUNDS_PER_SOURCE_STEP):
                return 0
        self._rounds_waited = 0
        return _SHORT_PROMPT_ROWS if hurried else _ANY_ROWS
