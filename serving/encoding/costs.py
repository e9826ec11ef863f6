"""Learns how much of an encoder's time each kind of reply takes."""

import math
from collections.abc import Hashable

from omnijax.serving.encoding.encoder import Recipe

_FIRST_GUESSES = dict.fromkeys(("pcm", "wav", "flac", "mulaw", "alaw"), 0.005)
_DEAREST_GUESS = 0.03  # AAC in stereo at 48 kHz takes about this.
_GUESS_WEIGHT_S, _HALF_LIFE_S = 10, 60  # in seconds of audio
_LONGEST_CALL_S = 0.25  # A longer one is a pause of the whole process, and says nothing about the load.


class Cost:
    """Keeps a moving mean of the seconds that encoding takes for each second played.

    That is the `share` of one encoder that a reply takes if it is made as fast as it plays.
    """

    def __init__(self, guess: float) -> None:
        self.share, self._played_s = guess, float(_GUESS_WEIGHT_S)

    def record(self, took_s: float, played_s: float) -> None:
        """Counts one chunk."""
        earlier_s = self._played_s * 0.5 ** (played_s / _HALF_LIFE_S)
        self._played_s = earlier_s + played_s
        self.share = (self.share * earlier_s + min(took_s, _LONGEST_CALL_S)) / self._played_s


class Costs:
    """Keeps a `Cost` for each kind of reply. Rates and speeds are rounded, so that the kinds are few."""

    def __init__(self) -> None:
        self._costs: dict[Hashable, Cost] = {}

    def of(self, recipe: Recipe) -> Cost:
        """Returns the cost that a reply shares with those of its kind."""
        speed = None if recipe.speed == 1 else math.ceil(recipe.speed)
        layout = None if recipe.target == recipe.source else (recipe.target.sample_rate // 8000, recipe.target.channels)
        if (kind := (recipe.file_format, recipe.streamed, layout, speed)) not in self._costs:
            self._costs[kind] = Cost(_FIRST_GUESSES.get(recipe.file_format, _DEAREST_GUESS))
        return self._costs[kind]
