"""Lays a conversation out as the thinker's rows: the chat template, the media's places, and the three positions."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from omnijax.chat.model import Medium, Prompt, Run
from omnijax.engine.request import HAS_VECTOR, Mark


@dataclasses.dataclass(frozen=True, kw_only=True)
class Markup:
    """Holds the ids that frame a prompt, and how time is counted in it."""

    turn_start: int
    turn_end: int
    audio_start: int
    audio_end: int
    vision_start: int
    vision_end: int
    audio: int  # These three stand where a medium's vectors go.
    image: int
    video: int
    positions_per_s: int
    chunk_positions: int  # A video and its sound take turns in stretches of this length.


class Layout:
    """Gathers a prompt's rows, and marks where a turn begins or a medium has ended."""

    def __init__(self, markup: Markup, tokenise: Callable[[str], list[int]]) -> None:
        self._markup, self._tokenise = markup, tokenise
        self._blocks: list[np.ndarray] = []  # [rows, id + positions + whether it has a vector]
        self._runs: list[Run] = []
        self._marks: list[Mark] = []
        self._turn_keys: list[bytes] = []
        self._digest, self._text = hashlib.sha256(), ""  # Text waits, since it is tokenised up to the next control id.
        self._next = self._num_rows = 0

    def begin_turn(self, role: str) -> None:
        """Opens a message."""
        self._controls(self._markup.turn_start)
        self._turn_keys.append(self._mark())
        self.add_text(f"{role}\n")

    def end_turn(self) -> None:
        """Closes a message."""
        self._controls(self._markup.turn_end)
        self.add_text("\n")

    def add_text(self, text: str) -> None:
        """Adds text to the open message."""
        self._text += text

    def add_audio(self, clip: Medium) -> None:
        """Adds a clip, whose rows count as text does."""
        self._controls(self._markup.audio_start)
        self._vectors(Run(clip, slice(0, clip.tokens), "audio"), self._next + np.arange(clip.tokens)[:, None])
        self._controls(self._markup.audio_end)
        self._mark()

    def add_picture(self, kind: str, picture: Any, fps: float, sound: Medium | None = None) -> None:
        """Adds an image or a video, which has a `grid` of pairs of frames, rows and columns."""
        markup, (pairs, height, width) = self._markup, picture.grid
        self._controls(markup.vision_start, *[markup.audio_start] * bool(sound))
        start, cells = self._next, height * width
        # The authors' library multiplies in float32, and that decides a time which falls on a whole number.
        times = (np.arange(pairs, dtype=np.float32) * np.float32(2 / fps) * markup.positions_per_s).astype(np.int64)
        places = np.indices((pairs, height, width)).reshape(3, -1).T
        places[:, 0] = times[places[:, 0]]
        heard = np.arange(sound.tokens if sound else 0)
        size = markup.chunk_positions if sound else times[-1] + 1
        for chunk in np.union1d(times // size, heard // size).tolist():
            first, end = np.searchsorted(times // size, [chunk, chunk + 1]).tolist()
            if first < end:
                rows = slice(first * cells, end * cells)
                self._vectors(Run(picture, rows, kind), start + places[rows])
            if sound and chunk * size < sound.tokens:
                rows = slice(chunk * size, min(chunk * size + size, sound.tokens))
                self._vectors(Run(sound, rows, "audio"), start + heard[rows, None])
        self._controls(*[markup.audio_end] * bool(sound), markup.vision_end)
        self._mark()

    def prompt(self) -> Prompt:
        """Returns the prompt so far, which must end in text."""
        self._flush()
        rows = np.concatenate(self._blocks)
        rows = np.insert(rows, 4, np.maximum.accumulate(rows[:, 1:4].max(axis=1)), axis=1)
        # The third turn begins after the system's message and the user's first.
        return Prompt(rows, self._runs, tuple(self._marks), self._turn_keys[:3][-1])

    def _controls(self, *ids: int) -> None:
        """Adds control ids that share one position."""
        self._flush()
        self._add(ids, self._next)

    def _flush(self) -> None:
        if ids := self._tokenise(self._text) if self._text else ():
            self._add(ids, self._next + np.arange(len(ids))[:, None])
        self._text = ""

    def _vectors(self, run: Run, positions: np.ndarray) -> None:
        self._runs.append(run)
        self._digest.update(run.medium.digest)
        self._add(list(itertools.repeat(getattr(self._markup, run.kind), len(positions))), positions, HAS_VECTOR)

    def _add(self, ids: Sequence[int], positions: np.ndarray | int, flag: int = 0) -> None:
        block = np.empty((len(ids), 5), np.int32)
        block[:, 0], block[:, 1:4], block[:, 4] = ids, positions, flag
        self._blocks.append(block)
        self._digest.update(block.tobytes())
        self._next, self._num_rows = int(np.max(positions)) + 1, self._num_rows + len(ids)

    def _mark(self) -> bytes:
        if self._num_rows > 1:  # One row is not worth a copy.
            self._marks.append(Mark(self._num_rows, self._digest.digest()))
        return self._digest.digest()
