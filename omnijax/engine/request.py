"""What goes into the engine and what comes out. Plain data."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

FinishReason = Literal["stop", "length"]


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
    # For the user; the engine does not read these.
    notices: tuple[str, ...] = ()
    audio_rows: int = 0


class Generation(NamedTuple):
    """What a talker drew, and the last event of a request that ends well."""

    frames: np.ndarray  # int32 [frames, Q]
    finish_reason: FinishReason


Event = np.ndarray | Generation | Exception
"""Audio [samples, channels] any number of times, then a `Generation` or an error."""

Sink = Callable[[Event], None]
"""Receives a request's events on the engine's thread, so it must return at once."""
