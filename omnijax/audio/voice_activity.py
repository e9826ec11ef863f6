"""Finds where a speaker's turns begin and end in a stream of sound, with Silero's voice activity detector."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file

SAMPLE_RATE, WINDOW = 16000, 512
LEAST_SPEECH = 3 * WINDOW  # so that a click interrupts nobody

_CONTEXT, _HOP, _STRIDES = 64, 128, (1, 2, 2, 1)
_HYSTERESIS, _LOWEST_THRESHOLD = 0.15, 0.01


class SpeechDetector:
    """Gives the probability of speech for each window of one stream, however that is cut into pieces."""

    def __init__(self) -> None:
        self._held = np.zeros(_CONTEXT, np.float32)
        self._hidden = self._cell = np.zeros(_weights()["lstm_cell.weight_hh"].shape[1], np.float32)

    def hold(self, samples: np.ndarray) -> None:
        """Keeps samples for the next `push`."""
        self._held = np.concatenate([self._held, samples], dtype=np.float32)

    def push(self, samples: np.ndarray) -> np.ndarray:
        """Takes float samples at `SAMPLE_RATE`, and returns a value for each window that they complete."""
        self.hold(samples)
        held, count = self._held, (len(self._held) - _CONTEXT) // WINDOW
        self._held = held[count * WINDOW :].copy()
        if not count:
            return np.zeros(0, np.float32)
        weights, outputs = _weights(), []
        features = _features(sliding_window_view(held, _CONTEXT + WINDOW)[::WINDOW])
        biases = weights["lstm_cell.bias_ih"] + weights["lstm_cell.bias_hh"]
        for given in features @ weights["lstm_cell.weight_ih"].T + biases:
            gates = (given + weights["lstm_cell.weight_hh"] @ self._hidden).reshape(4, -1)
            write, forget, _, read = _sigmoid(gates)
            self._cell = forget * self._cell + write * np.tanh(gates[2])
            self._hidden = read * np.tanh(self._cell)
            outputs.append(self._hidden)
        return _sigmoid(np.maximum(outputs, 0) @ weights["final_conv.weight"].ravel() + weights["final_conv.bias"])


class Boundary(NamedTuple):
    """Says that speech begins, or that a turn ends, after so many samples of the stream."""

    begins: bool
    position: int


class TurnDetector:
    """Applies the makers' rule for streams. A turn ends after `silence` samples, or once it has `longest`.

    `position` counts the samples that came before the first that it is given.
    """

    def __init__(self, position: int, longest: int) -> None:
        self._detector, self._position, self._longest = SpeechDetector(), position, longest
        self._began: int | None = None
        self._quiet_since: int | None = None
        self._is_speaking = False

    def hold(self, samples: np.ndarray) -> None:
        """Keeps samples for the next `push`."""
        self._detector.hold(samples)

    def forget_turn(self) -> None:
        """Drops the turn that has begun, so that further speech begins another."""
        self._began, self._quiet_since, self._is_speaking = None, None, False

    def push(self, samples: np.ndarray, threshold: float, silence: int, least: int = LEAST_SPEECH) -> list[Boundary]:
        """Takes the next samples, and returns the boundaries that have become certain. Speech lasts `least`."""
        boundaries = []
        for probability in self._detector.push(samples).tolist():
            self._position += WINDOW
            is_quiet = probability < min(max(threshold - _HYSTERESIS, _LOWEST_THRESHOLD), threshold)
            if probability >= threshold:
                self._began, self._quiet_since = self._position - WINDOW if self._began is None else self._began, None
            if self._began is None:
                continue
            if not self._is_speaking:
                if is_quiet:
                    self.forget_turn()
                elif self._position - self._began >= least:
                    self._is_speaking = True
                    boundaries.append(Boundary(True, self._began))
                continue
            if is_quiet:
                self._quiet_since = self._quiet_since or self._position
            has_paused = is_quiet and self._position - (self._quiet_since or 0) >= silence
            if has_paused or self._position + WINDOW - self._began > self._longest:
                boundaries.append(Boundary(False, self._position))
                self.forget_turn()
        return boundaries


@functools.cache
def _weights() -> dict[str, np.ndarray]:
    return load_file(Path(__file__).parent / "silero" / "silero_vad_16k.safetensors")


def _features(windows: np.ndarray) -> np.ndarray:
    """Returns a vector for each window [windows, context + window]: a spectrum, and four convolutions of it."""
    weights, basis = _weights(), _weights()["stft_conv.weight"][:, 0]
    padded = np.pad(windows, ((0, 0), (0, _CONTEXT)), mode="reflect")
    frames = sliding_window_view(padded, basis.shape[1], axis=1)[:, ::_HOP]
    x = np.hypot(*np.split(np.tensordot(frames, basis, (2, 1)), 2, axis=2))
    for number, stride in enumerate(_STRIDES, 1):
        kernel = weights[f"conv{number}.weight"]
        taps = sliding_window_view(np.pad(x, ((0, 0), (1, 1), (0, 0))), kernel.shape[2], axis=1)[:, ::stride]
        x = np.maximum(np.tensordot(taps, kernel, ((2, 3), (1, 2))) + weights[f"conv{number}.bias"], 0)
    return x[:, 0]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2
