"""What the rest of the project knows about a family's prompts."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from omnijax.options import Options
from omnijax.text.tokenizer import Tokenizer


class Prompt(NamedTuple):
    """A talker's input."""

    rows: np.ndarray  # int32 [rows, 1 + Q]
    primer: np.ndarray  # int32 [frames, Q]: what the speech continues. The codec hears it first, unplayed


class PromptBuilder(Protocol):
    """One family's way of asking for speech."""

    tokenizer: Tokenizer
    defaults: Options  # the authors' sampling settings and frame budget
    levels_references: bool  # whether a clip's loudness is adjusted before it is encoded

    def build(self, text: str, references: Sequence[np.ndarray], options: Options) -> Prompt:
        """Each reference is codes [frames, Q]."""
        ...
