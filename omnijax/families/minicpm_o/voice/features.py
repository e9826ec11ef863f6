"""Computes, on the host, the three kinds of features that a voice is prepared from."""

import numpy as np

from omnijax.models.mel import RANGE, LogMel

MEL_BINS, TOKENIZER_BINS, SPEAKER_BINS = 80, 128, 80
LISTENING_RATE, SPEAKING_RATE = 16000, 24000

_WINDOW, _HOP = 400, 160
_MEL_WINDOW, _MEL_HOP = 1920, 480
_KALDI_FFT, _KALDI_LOWEST_HZ, _EMPHASIS = 512, 20, 0.97


def tokenizer_features(samples: np.ndarray) -> np.ndarray:
    """Returns Whisper's features of 16 kHz samples, with no silence after them."""
    power = _power(samples, _WINDOW, _HOP, _WINDOW // 2)[:-1]
    logs = np.log10(np.maximum(power @ LogMel(TOKENIZER_BINS).filters(), 1e-10))
    return (np.maximum(logs, logs.max() - RANGE) + 4) / 4


def prompt_mel(samples: np.ndarray) -> np.ndarray:
    """Returns the mel frames of 24 kHz samples, as the flow makes them."""
    # They end at 8 kHz, so they are the filters of a transform at 16 kHz whose frequencies are as far apart.
    filters = LogMel(MEL_BINS, fft=_MEL_WINDOW * LISTENING_RATE // SPEAKING_RATE).filters()
    power = _power(samples, _MEL_WINDOW, _MEL_HOP, (_MEL_WINDOW - _MEL_HOP) // 2)[:, : len(filters)]
    return np.log(np.maximum(np.sqrt(power + 1e-9) @ filters, 1e-5))


def speaker_features(samples: np.ndarray) -> np.ndarray:
    """Returns Kaldi's filter bank of 16 kHz samples, less each channel's mean."""
    frames = _frames(samples, _WINDOW, _HOP)
    frames = frames - frames.mean(axis=1, keepdims=True)
    frames -= _EMPHASIS * np.hstack([frames[:, :1], frames[:, :-1]])
    power = np.abs(np.fft.rfft(frames * np.hanning(_WINDOW) ** 0.85, _KALDI_FFT)) ** 2
    mels = np.log1p(np.fft.rfftfreq(_KALDI_FFT, 1 / LISTENING_RATE) / 700)
    edges, gap = np.linspace(np.log1p(_KALDI_LOWEST_HZ / 700), mels[-1], SPEAKER_BINS + 2, retstep=True)
    filters = np.maximum(1 - np.abs(mels[:, None] - edges[1:-1]) / gap, 0)
    logs = np.log(np.maximum(power @ filters, np.finfo(np.float32).eps))
    return logs - logs.mean(axis=0)


def _frames(samples: np.ndarray, size: int, hop: int) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(samples.astype(np.float64), size)[::hop]


def _power(samples: np.ndarray, size: int, hop: int, mirrored: int) -> np.ndarray:
    frames = _frames(np.pad(samples, mirrored, mode="reflect"), size, hop)
    return np.abs(np.fft.rfft(frames * np.hanning(size + 1)[:-1])) ** 2
