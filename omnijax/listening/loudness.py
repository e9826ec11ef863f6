"""Tells from loudness alone where a clip may be cut, where nobody can be speaking, and where a word's sound lies."""

from collections.abc import Iterable, Iterator

import numpy as np

_SILENT_POWER = 10 ** (-70 / 10)
_STEP_S, _PAUSE_S = 0.02, 0.2
_BAND_EDGES_HZ = (200, 500, 1000, 2000, 4000)
_BAND_STEP_S, _LEAST_BAND_STEPS = 0.1, 10
_LEAST_SWING, _BAND_RANGE = 10 ** (6 / 10), 10 ** (-45 / 10)
_QUIET = 10 ** (-35 / 10)  # of the power of loud speech


def pieces(blocks: Iterable[np.ndarray], rate: int, window: int) -> Iterator[np.ndarray]:
    """Cuts a clip into pieces of up to `window` samples, each at the quietest moment of a window's last third."""
    pause, samples = min(round(_PAUSE_S * rate), window // 3), np.zeros(0, np.float32)
    searched = window // 3 // pause * pause
    for block in blocks:
        samples = np.concatenate([samples, block])
        while len(samples) > window:
            quietest = int(_powers(samples[window - searched : window], pause)[::-1].argmin())
            piece, samples = np.split(samples, [window - quietest * pause - pause // 2])
            yield piece
    if len(samples):
        yield samples


def may_hold_speech(samples: np.ndarray, rate: int) -> bool:
    """Returns False for silence, and for a steady sound such as hiss or hum, in which no band swings by 6 dB."""
    if _powers(samples, round(_STEP_S * rate)).max(initial=0) < _SILENT_POWER:
        return False
    step = round(_BAND_STEP_S * rate)
    if len(frames := samples[: len(samples) // step * step].reshape(-1, step)) < _LEAST_BAND_STEPS:
        return True
    spectrum = np.abs(np.fft.rfft(frames * np.hanning(step).astype(np.float32))) ** 2
    bands = np.add.reduceat(spectrum, [round(hz * _BAND_STEP_S) for hz in _BAND_EDGES_HZ], axis=1)[:, :-1]
    usual = np.percentile(bands, 20, axis=0) + _BAND_RANGE * np.median(spectrum.sum(axis=1))
    return bool((bands.max(axis=0) > _LEAST_SWING * usual).any())


class Sound:
    """Knows in which steps of 20 ms some samples are not far quieter than their speech."""

    def __init__(self, samples: np.ndarray, rate: int, quiet: float = _QUIET) -> None:
        powers = _powers(samples, round(_STEP_S * rate))
        loud = np.sort(powers)[-10:].min(initial=np.inf)  # A click is shorter than that.
        self._times = np.flatnonzero(powers > max(_SILENT_POWER, quiet * loud)) * _STEP_S

    def within(self, start_s: float, end_s: float) -> tuple[float, float] | None:
        """Returns when sound first begins and last ends between two times, or None if there is none."""
        first, last = np.searchsorted(self._times, (start_s - _STEP_S / 2, end_s - _STEP_S / 2))
        if first >= last:
            return None
        return max(float(self._times[first]), start_s), min(float(self._times[last - 1]) + _STEP_S, end_s)


def _powers(samples: np.ndarray, step: int) -> np.ndarray:
    """Returns the power of each whole step, without any constant offset."""
    return samples[: len(samples) // step * step].reshape(-1, step).var(axis=1)
