"""Rearranges the stored weights of convolutions for the matrix products that stand for them."""

import numpy as np


def weight_normed(gain: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """Returns the weight that PyTorch's weight norm stands for. The norm is over all axes but the first."""
    direction = direction.astype(np.float64)
    squares = np.square(direction).sum(axis=tuple(range(1, direction.ndim)), keepdims=True)
    return gain.astype(np.float64) * direction / np.sqrt(squares)


def taps_side_by_side(kernel: np.ndarray) -> np.ndarray:
    """Reshapes a convolution's weight from [out, in, taps] to [out, taps * in]."""
    return kernel.swapaxes(1, 2).reshape(len(kernel), -1)


def by_phase(weight: np.ndarray, rate: int, taps: int) -> np.ndarray:
    """Turns a transposed convolution's weight [in, out, kernel] into an ordinary one's [rate * out, taps * in]."""
    inputs, _, kernel = weight.shape
    centred = np.pad(weight, ((0, 0), (0, 0), ((taps * rate - kernel) // 2,) * 2))
    # A later input reaches an output through an earlier part of the kernel.
    return centred.reshape(inputs, -1, taps, rate)[:, :, ::-1].transpose(3, 1, 2, 0).reshape(-1, taps * inputs)
