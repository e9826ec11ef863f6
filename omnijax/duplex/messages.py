"""Defines the plain data that passes between a conversation and the engine that holds it."""

from typing import Any, NamedTuple

import numpy as np

from omnijax.duplex.options import DuplexOptions

VECTOR = -1
"""In place of a token id, gives a row the next of the vectors."""


class Rows(NamedTuple):
    """Holds rows for the thinker to read."""

    ids: np.ndarray  # int32 [rows]
    vectors: np.ndarray | None = None  # float32 [rows that are `VECTOR`, width]


class Voice(NamedTuple):
    """Holds what a model's vocoder needs of a clip."""

    digest: bytes
    value: Any


class Opening(NamedTuple):
    """Asks for a conversation. The window keeps its prefix and suffix, and may put earlier words between them."""

    options: DuplexOptions
    prefix: Rows
    suffix: Rows
    voice: Voice | None  # Without one there are codes, but no sound.
    pcm16: bool = False


class Script(NamedTuple):
    """Decides a unit in the model's place, for timing. Every token and code is still computed and drawn."""

    words: int = 0  # how many tokens it speaks, with a whole unit of codes; 0 listens
    ends_turn: bool = False


class Push(NamedTuple):
    """Brings a unit's input."""

    samples: np.ndarray  # float32
    frames: Rows | None = None
    force_listen: bool = False
    script: Script | None = None


class Interrupt(NamedTuple):
    """Forces the units that wait, and the next to come, to listen."""


class Retune(NamedTuple):
    """Replaces the options by which tokens and codes are drawn."""

    options: DuplexOptions


class Opened(NamedTuple):
    """Says that a conversation has been admitted, and that its prompt has been read."""


class Answer(NamedTuple):
    """Says what the model made of one unit."""

    listening: bool
    end_of_turn: bool
    tokens: list[int]
    spoken: list[int]
    codes: np.ndarray
    audio: np.ndarray  # [samples]
    input_rows: int
    cache_rows: int
