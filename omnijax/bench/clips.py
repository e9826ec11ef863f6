"""Makes any number of different reference clips as data URLs, in the memory of two.

A clip is a short opening of its own followed by a window on one pool of noise. Both are whole groups
of base64, so the pool is encoded once and a clip is never copied.
"""

import base64
import functools
import struct

import numpy as np

FRAME_S = 0.08
"""The workloads' lengths are stated in frames of this many seconds, and scaled for a model with other frames."""

REFERENCE_FRAMES = 58

_RATE = 24000
_GROUP_SAMPLES, _GROUP_CHARS = 3, 8
_OPENING_SAMPLES = 128  # With the 44-byte header, a multiple of three bytes.
_FORMAT = struct.pack("<8sIHHIIHH", b"WAVEfmt ", 16, 1, 1, _RATE, 2 * _RATE, 2, 16)

Buffers = tuple[bytes | memoryview, ...]
"""Holds bytes that are sent one after another."""


def reference_url(seed: int | None, frames: int = REFERENCE_FRAMES) -> Buffers:
    """Returns the data URL of a 24 kHz mono WAV of noise. With no seed, it is a clip that no server has seen."""
    rng, samples = np.random.default_rng(seed), round(frames * FRAME_S * _RATE)
    groups, closing_samples = divmod(samples - _OPENING_SAMPLES, _GROUP_SAMPLES)
    header = struct.pack("<4sI", b"RIFF", 36 + 2 * samples) + _FORMAT + struct.pack("<4sI", b"data", 2 * samples)
    opening = b"data:audio/wav;base64," + base64.b64encode(header + _noise(rng, _OPENING_SAMPLES))
    start = _GROUP_CHARS * int(rng.integers(groups))
    window = _pool(groups)[start : start + _GROUP_CHARS * groups]
    return opening, window, base64.b64encode(_noise(rng, closing_samples))


@functools.cache
def _pool(window_groups: int) -> memoryview:
    """Returns the noise that all clips of one length share, in base64."""
    return memoryview(base64.b64encode(_noise(np.random.default_rng(0), 2 * window_groups * _GROUP_SAMPLES)))


def _noise(rng: np.random.Generator, num_samples: int) -> bytes:
    return (0.1 * 32767 * rng.standard_normal(num_samples)).astype("<i2").tobytes()
