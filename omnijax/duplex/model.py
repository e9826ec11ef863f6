"""Defines what the engine of conversations knows about a model. A family implements `DuplexModel`."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from omnijax.backend.program import Program, State
from omnijax.duplex.messages import Voice
from omnijax.models.transformer import PagedTransformer

FORBIDDEN = -1
"""In a model's `vocabulary`, marks a token that is never drawn among the others."""


class Controls(NamedTuple):
    """Holds the ids of the tokens that frame a unit and steer a turn."""

    unit_start: int
    unit_end: int
    listen: int
    speak: int
    go_on: int  # which takes the place of `listen` in the middle of a turn
    turn_end: int
    chunk_end: int
    speech_end: int

    @property
    def terminators(self) -> tuple[int, int, int]:
        """Returns the tokens after which a unit is over."""
        return self.listen, self.chunk_end, self.speech_end


@dataclasses.dataclass(frozen=True, kw_only=True)
class Facts:
    """Holds the ids and the sizes that scheduling needs."""

    controls: Controls
    wordless: frozenset[int]  # the tokens that spell nothing
    earlier: tuple[int, ...]  # the tokens that introduce the words which the `context` window keeps
    unit_samples: int
    unit_vectors: int
    picture_rows: int  # of a frame or one of its slices, with the tokens around it
    max_rows: int
    num_tokens: int
    penalised_tokens: int  # how many of the last tokens the penalty knows
    unit_codes: int
    penalised_codes: int
    talker_rows: int = 0  # the most that it can take; 0 for a model that only writes
    talker_start: int = 0  # the row of its text table after which it draws
    end_code: int = 0


class Hearing(Protocol):
    """Encodes sound a unit at a time."""

    def empty_state(self, slots: int) -> State:
        """Returns the state of that many conversations."""

    def listen(self, state: Any, samples: jax.Array, slot: jax.Array, unit: jax.Array) -> tuple[State, jax.Array]:
        """Returns [streams, unit vectors, width]. Unit 0 ignores what its slot held, and a negative one is padding."""


class LanguageModel(Protocol):
    """Reads ids, and scores the next."""

    backbone: PagedTransformer

    def embed(self, ids: jax.Array, /) -> jax.Array:
        """Returns the backbone's input."""

    def scores(self, hidden: jax.Array) -> jax.Array:
        """Returns the raw scores, given the backbone's output."""


class Talker(LanguageModel, Protocol):
    """Reads spoken tokens and codes, and scores the next code."""

    def text(self, ids: jax.Array) -> jax.Array:
        """Returns the backbone's input for rows of its text table."""

    def condition(self, ids: jax.Array, hidden: jax.Array) -> jax.Array:
        """Returns the backbone's input for spoken tokens, given the thinker's output once each of them was fed."""


class VocoderTurn(Protocol):
    """Holds a vocoder for one spoken turn."""

    def feed(self, codes: np.ndarray, *, last: bool = False) -> None:
        """Takes a unit's codes."""


class Sounds(Protocol):
    """Stands for the sound of some turns, which may not be there yet."""

    def is_ready(self) -> bool:
        """Tells whether `result` would return at once."""

    def result(self) -> list[np.ndarray]:
        """Returns each turn's float32 samples."""


class Vocoders(Protocol):
    """Holds a pool of slots, each for a turn or for a voice that turns start from. No call waits for the device."""

    def prime(self, voice: Any) -> Any:
        """Gets a voice ready, if there is a slot for it."""

    def begin(self, voice: Any, seed: int, *, pad: bool = False) -> Any:
        """Returns a `VocoderTurn`, or None if there is no slot."""

    def launch(self, turns: Sequence[Any]) -> Sounds:
        """Queues the sound of the codes that those turns have been fed."""

    def end(self, turn: Any) -> None:
        """Frees a turn's slot. Launching its last codes does so too."""

    def reset(self) -> None:
        """Makes the state anew after a failure. No turn may be held."""

    def calls(self) -> list[tuple[Program, State, Any]]:
        """Returns an empty call of every shape, as `compile_all` takes them."""

    def warm_up(self) -> None:
        """Captures what can be captured, and runs every shape once."""


class DuplexModel(abc.ABC):
    """Holds the modules that a conversation passes through. They may have shapes for weights."""

    facts: Facts
    hearing: Hearing
    thinker: LanguageModel
    talker: Talker | None

    @abc.abstractmethod
    def vocabulary(self) -> np.ndarray:
        """Returns int32 [tokens]: how many characters each one begins, or `FORBIDDEN`."""

    @abc.abstractmethod
    def vocoder_bytes(self) -> tuple[int, int]:
        """Returns the memory of one slot of `vocoders`, and that which they need besides their slots."""

    @abc.abstractmethod
    def vocoders(self, slots: int, *, graphs: bool) -> Vocoders:
        """Makes a pool. It is only asked of a model with a talker."""

    @abc.abstractmethod
    def any_voice(self) -> Voice:
        """Returns a voice of the usual length, for timing."""
