"""Turns samples into the log-mel features that Whisper and the audio encoders derived from it take."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

_LINEAR_HZ, _LINEAR_MELS, _MELS_PER_NEPER = 1000, 15, 27 / np.log(6.4)  # Slaney's scale
RANGE = 8  # in powers of ten, below the loudest value


@dataclasses.dataclass(frozen=True)
class LogMel:
    """Computes features from frames of `fft` samples under a Hann window, one every `hop` samples."""

    bins: int
    sample_rate: int = 16000
    fft: int = 400
    hop: int = 160

    def __call__(self, samples: jax.Array) -> jax.Array:
        """Returns the features [clips, frames, bins] of samples [clips, frames * hop]."""
        logs = self.log_power(samples)
        return self.scaled(logs, floor=logs.max(axis=(1, 2), keepdims=True) - RANGE)

    def of_clip(self, samples: np.ndarray, padded_to: int | None = None) -> np.ndarray:
        """Returns the features [frames, bins] of one clip of any length, on the host.

        Silence follows the clip. With `padded_to` it ends after that many samples, and is mirrored there.
        """
        silence = 2 * self.fft if padded_to is None else min(2 * self.fft, padded_to - len(samples))
        padded = np.pad(np.pad(samples, (0, silence)), self.fft // 2, mode="reflect")
        framed = np.lib.stride_tricks.sliding_window_view(padded, self.fft)[: -1 : self.hop]
        power = np.abs(np.fft.rfft(framed * np.hanning(self.fft + 1)[:-1].astype(np.float32))) ** 2
        logs = np.log10(np.maximum(power @ self.filters(), 1e-10))
        return ((np.maximum(logs, logs.max() - RANGE) + 4) / 4)[: -(-len(samples) // self.hop)]

    def log_power(self, samples: jax.Array) -> jax.Array:
        """Returns log10 of the power in each frame's bins. A clip is mirrored at both ends."""
        frames, hops = samples.shape[1] // self.hop, -(-self.fft // self.hop)
        padded = jnp.pad(samples, ((0, 0), (self.fft // 2, hops * self.hop)), mode="reflect")
        steps = padded[:, : (frames + hops) * self.hop].reshape(len(samples), -1, self.hop)
        framed = jnp.concatenate([steps[:, index : index + frames] for index in range(hops)], axis=-1)[..., : self.fft]
        # A transform this short is as quick as a product, which needs no FFT library and no plan.
        real, imaginary = jnp.split(jnp.matmul(framed, self._waves(), precision="highest"), 2, axis=-1)
        power = jnp.matmul(real * real + imaginary * imaginary, self.filters(), precision="highest")
        return jnp.log10(jnp.maximum(power, 1e-10))

    @staticmethod
    def scaled(logs: jax.Array, floor: jax.Array | float) -> jax.Array:
        """Returns the features for `log_power`'s result, with nothing below `floor`."""
        return (jnp.maximum(logs, floor) + 4) / 4

    def _waves(self) -> np.ndarray:
        """Returns the windowed cosines and sines, [fft, 2 * frequencies]."""
        turns = 2 * np.pi * np.arange(self.fft)[:, None] / self.fft
        angles = turns * np.arange(self.fft // 2 + 1)
        return (np.hstack([np.cos(angles), np.sin(angles)]) * (1 - np.cos(turns)) / 2).astype(np.float32)

    def filters(self) -> np.ndarray:
        """Returns triangles of equal area, [frequencies, bins]."""
        top = _LINEAR_MELS + _MELS_PER_NEPER * np.log(self.sample_rate / 2 / _LINEAR_HZ)
        mels = np.linspace(0, top, self.bins + 2)
        edges = _LINEAR_HZ * np.where(
            mels < _LINEAR_MELS, mels / _LINEAR_MELS, np.exp((mels - _LINEAR_MELS) / _MELS_PER_NEPER)
        )
        low, middle, high, hz = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(self.fft, 1 / self.sample_rate)
        height = np.minimum((hz[:, None] - low) / (middle - low), (high - hz[:, None]) / (high - middle))
        return (np.maximum(height, 0) * 2 / (high - low)).astype(np.float32)
