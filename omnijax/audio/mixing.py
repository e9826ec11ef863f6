"""Changes a clip's channels without losing its voice."""

import numpy as np

# Of the loudest channel's power. A silent second channel leaves a quarter, so less means that the two are opposed.
_LEAST_POWER_LEFT = 1 / 8
# MOSS's authors keep the first two of three channels. So do we, unless the third has over this many times their power.
_THIRD_POWER_DROPPED = 2


def remix(audio: np.ndarray, channels: int) -> np.ndarray:
    """Returns [any channels, samples] as mono or stereo.

    Mono is copied to both sides, and stereo is mixed to its mean. Surround is first folded into stereo. If the
    channels cancel each other in the mix, as when one is wired upside down, the loudest alone is used.
    """
    if len(audio) <= channels or not audio.size:
        return audio if len(audio) == channels else audio[np.arange(channels) % len(audio)]
    powers = [channel.var() for channel in audio]
    if len(audio) == 3 and channels == 2 and powers[2] <= _THIRD_POWER_DROPPED * max(powers[:2]):
        return audio[:2]
    mixed = _folded(audio) if len(audio) > 2 else audio
    if channels == 1:
        mixed = mixed.mean(axis=0, keepdims=True)
    if max(channel.var() for channel in mixed) < _LEAST_POWER_LEFT * max(powers):
        return audio[[np.argmax(powers)] * channels]
    return mixed


def _folded(audio: np.ndarray) -> np.ndarray:
    """Adds every further channel to the first two, 3 dB down, so that it need not be known which has the voice."""
    mixed = audio[:2] + np.float32(0.5**0.5) * audio[2:].sum(axis=0)
    peak, most = np.abs(mixed).max(), max(audio.max(), -audio.min())
    return mixed * (most / peak) if peak > most else mixed
