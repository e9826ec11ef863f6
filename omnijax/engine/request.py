"""The plain data that goes into an engine, and the events that come out.

What a generator draws in one step is called a frame, whatever it holds.
"""

import dataclasses
import struct
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from omnijax.errors import OmnijaxError

FinishReason = Literal["stop", "length"]

SETTINGS = {
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty", "stop_temperature"), "f"),
    **dict.fromkeys(("top_k", "repetition_window", "num_codebooks"), "i"),
    **dict.fromkeys(("seed_high", "seed_low"), "I"),
}
"""What every generator step is told of a request, and the type of each, as `struct` and NumPy spell it."""

HAS_VECTOR = -3
"""As the last id of a prompt's row, gives that row the next of the request's vectors."""


class Mark(NamedTuple):
    """Names a beginning of a prompt that another request may have too, such as a conversation's earlier turns."""

    rows: int
    key: bytes  # a digest of those rows, and of their vectors


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class GeneratorInput:
    """Holds a generator's prompt, its sampling settings and its limits.

    After the prompt, each step takes one item, which replaces the first ids of its row. Items come from here, from
    `Handle.append` or over an edge. Once they have run out for good, the generator goes on from its own rows.

    If a reader's input is open, each item that is appended lets it take one more of its source's frames, and
    closing the input ends the source.
    """

    rows: np.ndarray  # int32 [rows, row width]
    shared: int = 0  # how many of the first rows other requests are likely to begin with too; fewer than all
    items: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 1), np.int32))  # [steps, ids]
    is_open: bool = False  # whether `Handle.append` may bring more items
    max_frames: int
    expected_frames: int | None = None  # Admission leaves room for this many; for `max_frames` if it is None.
    seed: int  # 0 to 2 ** 64 - 1
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    stop_temperature: float
    max_repeats: int = 0  # It ends with "length" after this many frames in a row that it has drawn before.
    repetition_window: int = 2**30
    num_codebooks: int = 2**30
    spare_steps: int = 0  # how many steps may give no frame to pass on
    unplayed: int = 0  # how many of the first frames only prime the next stage, and are no part of the result
    vectors: np.ndarray | None = None  # float32 [rows that end in `HAS_VECTOR`, vector width]
    marks: tuple[Mark, ...] = ()  # shortest first, and each shorter than the prompt
    extras: tuple[float, ...] = ()

    def packed_settings(self) -> bytes:
        """Returns the values of `SETTINGS`, end to end."""
        values = vars(self) | {"seed_high": self.seed >> 32, "seed_low": self.seed & 0xFFFFFFFF}
        return struct.pack("".join(SETTINGS.values()), *map(values.get, SETTINGS))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TransformInput:
    """Holds the items that a transform takes first, before any from `Handle.append` or over an edge."""

    items: np.ndarray
    is_open: bool = False  # whether `Handle.append` may bring more items
    skipped: int = 0  # how many of the first items only prime the state, so that their output is dropped
    shared: int = 0  # how many of those other requests are likely to begin with too
    settings: bytes = b""  # for a stage that takes windows: four bytes for each
    noise: np.ndarray | None = None  # likewise: float32 [the first items, noise width]
    opening: Any = None  # likewise, if it has openings: plain data that `==` compares


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Request:
    """Asks for one pass through a chain of stages, or through its first few."""

    inputs: Mapping[str, GeneratorInput | TransformInput]  # by stage
    outputs: tuple[str, ...] = ()  # the stages whose output is wanted as chunks
    streamed: bool = True  # Someone is listening, so it goes before background work and its first chunks are short.
    follows: bool = False  # It goes on from speech that is playing, so it is first in the queue and never refused.
    gives_way: bool = False  # Though it follows, it queues behind the background work that waits.
    speed: float = 1  # at which its output is played
    holds_slot: bool = False  # Once finished, it keeps its slot for a moment. The caller must cancel it to let go.


class GeneratorResult(NamedTuple):
    """Says what one generator drew for a request, and why it ended."""

    frames: np.ndarray  # int32 [frames, frame width]
    finish_reason: FinishReason
    drawn: np.ndarray  # what every step drew, passed on or not
    looped: bool  # whether it was cut off for repeating itself
    rows_reused: int = 0  # of the prompt, from the state that an earlier request left at one of its marks


class Chunk(NamedTuple):
    """Carries the next items of one stage's output. A generator that has a reader ends with an empty one."""

    stage: str
    items: np.ndarray


class Finished(NamedTuple):
    """Ends a request that went well, after all its chunks."""

    results: Mapping[str, GeneratorResult]  # by stage
    waited_s: float  # for a slot


class Failed(NamedTuple):
    """Ends a request that was refused, was cancelled or broke."""

    error: Exception


Event = Chunk | Finished | Failed
"""A request gives any number of chunks, and then exactly one of the other two."""

Sink = Callable[[Event], None]
"""Receives a request's events on a thread of the engine's, so it must return at once."""


class RequestCancelledError(OmnijaxError):
    """Says that a request was ended by `Handle.cancel`."""
