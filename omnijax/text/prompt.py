"""What the rest of the project knows about a family's prompts."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from omnijax.options import Options
from omnijax.text import splitting
from omnijax.text.tokenizer import Tokenizer


class Prompt(NamedTuple):
    """A talker's input."""

    rows: np.ndarray  # int32 [rows, 1 + Q]
    primer: np.ndarray  # int32 [frames, Q]: what the speech continues. The codec hears it first, unplayed


class Turn(NamedTuple):
    """Something that has been said."""

    text: str
    frames: np.ndarray  # int32 [frames, Q]


class PromptBuilder(abc.ABC):
    """One family's way of asking for speech."""

    tokenizer: Tokenizer
    defaults: Options  # the authors' sampling settings and frame budget
    levels_references = True  # whether a clip's loudness is adjusted before it is encoded
    turns_remembered = 1  # how many earlier pieces of a long text `build` can use
    clones_first_piece = True  # whether a long text with no voice may take its first piece as the reference

    @abc.abstractmethod
    def build(
        self, text: str, references: Sequence[np.ndarray], options: Options, before: Sequence[Turn] = ()
    ) -> Prompt:
        """Each reference is codes [frames, Q]. The speech goes on from `before`."""

    def pieces(self, text: str, most: int, *, by_sentence: bool) -> list[str]:
        """Cuts a text into prompts of up to `most` letters' worth."""
        return splitting.pieces(text, most, by_sentence=by_sentence)
