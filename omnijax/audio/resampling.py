"""Windowed-sinc resampling that gives the same samples whether the input comes whole or in pieces."""

import functools
import math
from typing import NamedTuple

import numpy as np


class Filter(NamedTuple):
    """A sinc under a Hann window."""

    zero_crossings: int
    rolloff: float


REFERENCE_FILTER = Filter(6, 0.99)
"""torchaudio's default, which the models' references were prepared with."""

OUTPUT_FILTER = Filter(16, 0.94)
"""Longer and a little lower, so that less aliases into what people hear."""

_OUTPUTS_WORTH_A_CALL, _BLOCK = 256, 4096


class Resampler:
    """Turns N samples into ceil(N * target / source), with no delay and silence assumed outside the clip."""

    def __init__(self, source_rate: int, target_rate: int, channels: int, kind: Filter = OUTPUT_FILTER) -> None:
        common = math.gcd(source_rate, target_rate)
        self._step, self._phases = source_rate // common, target_rate // common
        self._weights = _weights(self._step, self._phases, kind)
        self._reach = self._weights.shape[1] // 2
        self._held = np.zeros((channels, self._reach - 1), np.float32)
        self._dropped = self._received = self._produced = 0

    def push(self, audio: np.ndarray, *, last: bool = False) -> np.ndarray:
        """Takes [channels, samples] and returns every output that is now settled; with `last`, all the rest."""
        self._received += audio.shape[1]
        silence = np.zeros((len(audio), self._reach if last else 0), np.float32)
        self._held = np.concatenate([self._held, audio, silence], axis=1, dtype=np.float32)
        settled = max(self._received - (0 if last else self._reach), 0)
        count = -(-settled * self._phases // self._step) - self._produced
        out = np.empty((len(audio), count), np.float32)
        if count:
            windows = np.lib.stride_tricks.sliding_window_view(self._held, 2 * self._reach, axis=1)
            (self._by_phase if count > _OUTPUTS_WORTH_A_CALL * self._phases else self._by_output)(windows, out)
        self._produced += count
        spent = self._produced * self._step // self._phases - self._dropped
        self._held, self._dropped = self._held[:, spent:], self._dropped + spent
        return out

    def _by_phase(self, windows: np.ndarray, out: np.ndarray) -> None:
        for index in range(self._phases):
            start, phase = divmod((self._produced + index) * self._step, self._phases)
            same_phase = out[:, index :: self._phases]
            inputs = windows[:, start - self._dropped :: self._step][:, : same_phase.shape[1]]
            same_phase[...] = np.einsum("cnk,k->cn", inputs, self._weights[phase])

    def _by_output(self, windows: np.ndarray, out: np.ndarray) -> None:
        """For rates with little in common, where a loop over the phases would hold the GIL for seconds."""
        for first in range(0, out.shape[1], _BLOCK):
            block = out[:, first : first + _BLOCK]
            start, phase = np.divmod((self._produced + first + np.arange(block.shape[1])) * self._step, self._phases)
            block[...] = np.einsum("cnk,nk->cn", windows[:, start - self._dropped], self._weights[phase])


def resample(audio: np.ndarray, source_rate: int, target_rate: int, kind: Filter = OUTPUT_FILTER) -> np.ndarray:
    """A whole clip [channels, samples] at another rate."""
    if source_rate == target_rate:
        return audio
    return Resampler(source_rate, target_rate, len(audio), kind).push(audio, last=True)


@functools.lru_cache(maxsize=8)
def _weights(step: int, phases: int, kind: Filter) -> np.ndarray:
    """[phases, taps]: the filter at each fraction of an input sample that an output can fall on."""
    cutoff = kind.rolloff * min(step, phases) / step
    reach = math.ceil(kind.zero_crossings / cutoff)
    distance = cutoff * (np.arange(1 - reach, reach + 1) - np.arange(phases)[:, None] / phases)
    window = np.cos(np.pi / 2 * np.clip(distance / kind.zero_crossings, -1, 1)) ** 2
    return (cutoff * np.sinc(distance) * window).astype(np.float32)
