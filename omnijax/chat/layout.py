"""Lays a conversation out in the template that Qwen's models share, and marks the beginnings that turns share."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from omnijax.chat.model import Prompt, Run
from omnijax.engine.request import HAS_VECTOR, Mark


class Layout:
    """Gathers a prompt's rows, each an id, three positions, and 0 or `HAS_VECTOR`.

    A model whose positions are its rows' places has no use for those three.
    """

    def __init__(self, turn_start: int, turn_end: int, tokenise: Callable[[str], list[int]]) -> None:
        self._turn_start, self._turn_end, self._tokenise = turn_start, turn_end, tokenise
        self._blocks: list[np.ndarray] = []
        self._runs: list[Run] = []
        self._marks: list[Mark] = []
        self._turn_keys: list[bytes] = []
        self._digest, self._text = hashlib.sha256(), ""  # Text waits, since it is tokenised up to the next control id.
        self._next = self._num_rows = 0

    def begin_turn(self, role: str) -> None:
        """Opens a message."""
        self.add_controls(self._turn_start)
        self._turn_keys.append(self.mark())
        self.add_text(f"{role}\n")

    def end_turn(self) -> None:
        """Closes a message."""
        self.add_controls(self._turn_end)
        self.add_text("\n")

    def add_text(self, text: str) -> None:
        """Adds text to the open message."""
        self._text += text

    def add_controls(self, *ids: int) -> None:
        """Adds control ids that share one position."""
        self._flush()
        self._add(ids, self._next)

    def add_vectors(self, run: Run, token: int, positions: np.ndarray | None = None) -> None:
        """Adds a run's rows after a control id, with `token` as their id. By default they count as text does."""
        count = run.rows.stop - run.rows.start
        self._runs.append(run)
        self._digest.update(run.medium.digest)
        self._add(
            [token] * count, self._next + np.arange(count)[:, None] if positions is None else positions, HAS_VECTOR
        )

    def mark(self) -> bytes:
        """Notes that other prompts may begin with the rows up to the last control id, and returns their digest."""
        if self._num_rows > 1:  # One row is not worth a copy.
            self._marks.append(Mark(self._num_rows, self._digest.digest()))
        return self._digest.digest()

    def prompt(self) -> Prompt:
        """Returns the prompt so far, which must go on after its last mark."""
        self._flush()
        # The third turn begins after the system's message and the user's first.
        return Prompt(np.concatenate(self._blocks), self._runs, tuple(self._marks), self._turn_keys[:3][-1])

    def _flush(self) -> None:
        if ids := self._tokenise(self._text) if self._text else ():
            self._add(ids, self._next + np.arange(len(ids))[:, None])
        self._text = ""

    def _add(self, ids: Sequence[int], positions: np.ndarray | int, flag: int = 0) -> None:
        block = np.empty((len(ids), 5), np.int32)
        block[:, 0], block[:, 1:4], block[:, 4] = ids, positions, flag
        self._blocks.append(block)
        self._digest.update(block.tobytes())
        self._next, self._num_rows = int(np.max(positions)) + 1, self._num_rows + len(ids)
