"""Defines how a talker's authors fine-tune it."""

from typing import Literal, NamedTuple

Averaging = Literal["channels", "labels", "none"]
"""Says what the channels' weighted losses are averaged over: the channels, all their labels, or nothing."""


class Recipe(NamedTuple):
    """Holds the authors' loss, and their defaults for a full fine-tune. A channel is the text id or one codebook."""

    loss_weights: str = "1,32"  # of the text id, and of all the codebooks together
    averaging: Averaging = "channels"
    learning_rate: float = 1e-5
    adam_epsilon: float = 1e-8
