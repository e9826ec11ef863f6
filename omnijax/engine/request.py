"""What goes into the engine and what comes out. Plain data."""

import dataclasses
import math
import struct
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

FinishReason = Literal["stop", "length"]

SETTINGS = {
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty", "stop_temperature"), "f"),
    **dict.fromkeys(("top_k", "repetition_window", "num_codebooks"), "i"),
    **dict.fromkeys(("seed_high", "seed_low"), "I"),
}
"""What every step is told of a request, and the type of each, as `struct` and NumPy spell it."""


@dataclasses.dataclass(eq=False)
class TextFeed:
    """The text ids of the rows after a prompt, one for each step. Another thread may add to it until it closes it.

    A stream that has used them all is parked while the feed is open. After that, the frame head chooses the id.
    """

    ids: list[int] = dataclasses.field(default_factory=list)
    is_open: bool = False
    max_frames: float = math.inf  # a further cap, which is known only once the text is


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Request:
    """One prompt to speak."""

    rows: np.ndarray  # int32 [rows, 1 + Q]
    primer: np.ndarray  # int32 [frames, Q]: decoded before the new frames, and not played
    max_frames: int
    seed: int  # 0 to 2 ** 64 - 1
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    stop_temperature: float
    max_repeats: int = 0  # it ends with "length" after this many frames in a row that it has drawn before
    repetition_window: int = 2**30
    num_codebooks: int = 2**30
    spare_steps: int = 0  # how many steps may give nothing to play
    unplayed: int = 0  # how many of the frames that are drawn first belong to the primer
    feed: TextFeed | None = None
    # For the user; the engine does not read these.
    notices: tuple[str, ...] = ()
    audio_rows: int = 0
    carried_rows: int = 0  # the first rows, which are not this turn's own

    def packed_settings(self) -> bytes:
        """`SETTINGS`, end to end."""
        values = vars(self) | {"seed_high": self.seed >> 32, "seed_low": self.seed & 0xFFFFFFFF}
        return struct.pack("".join(SETTINGS.values()), *map(values.get, SETTINGS))


class Generation(NamedTuple):
    """What a talker drew, and the last event of a request that ends well."""

    frames: np.ndarray  # int32 [frames, Q]
    finish_reason: FinishReason


Event = np.ndarray | Generation | Exception
"""Audio [samples, channels] any number of times, then a `Generation` or an error."""

Sink = Callable[[Event], None]
"""Receives a request's events on the engine's thread, so it must return at once."""
