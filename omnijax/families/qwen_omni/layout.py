"""Lays a conversation out as the thinker's rows: the chat template, the media's places, and the three positions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from omnijax.chat.layout import Layout
from omnijax.chat.model import Medium, Prompt, Run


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


class OmniLayout(Layout):
    """Gathers a prompt whose rows also have the largest position so far, before their last id."""

    def __init__(self, markup: Markup, tokenise: Callable[[str], list[int]]) -> None:
        super().__init__(markup.turn_start, markup.turn_end, tokenise)
        self._markup = markup

    def add_audio(self, clip: Medium) -> None:
        """Adds a clip, whose rows count as text does."""
        self.add_controls(self._markup.audio_start)
        self.add_vectors(Run(clip, slice(0, clip.tokens), "audio"), self._markup.audio)
        self.add_controls(self._markup.audio_end)
        self.mark()

    def add_picture(self, kind: str, picture: Any, fps: float, sound: Medium | None = None) -> None:
        """Adds an image or a video, which has a `grid` of pairs of frames, rows and columns."""
        markup, (pairs, height, width) = self._markup, picture.grid
        self.add_controls(markup.vision_start, *[markup.audio_start] * bool(sound))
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
                self.add_vectors(Run(picture, rows, kind), getattr(markup, kind), start + places[rows])
            if sound and chunk * size < sound.tokens:
                rows = slice(chunk * size, min(chunk * size + size, sound.tokens))
                self.add_vectors(Run(sound, rows, "audio"), markup.audio, start + heard[rows, None])
        self.add_controls(*[markup.audio_end] * bool(sound), markup.vision_end)
        self.mark()

    def prompt(self) -> Prompt:
        rows = (prompt := super().prompt()).rows
        return prompt._replace(rows=np.insert(rows, 4, np.maximum.accumulate(rows[:, 1:4].max(axis=1)), axis=1))
