"""Applies a snake at twice a signal's rate, so that its overtones do not fold back."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from omnijax.pallas_kernels.convolution import Snake, activate
from omnijax.pallas_kernels.dispatch import Implementation, choose

REACH = 5
"""An output depends on this many steps on each side."""

RUN_STEPS = 16
"""The kernel takes steps in multiples of this many, which one thread makes."""

_LOW_PASS = np.sinc((np.arange(12) - 5.5) / 2) * np.kaiser(12, 4.6638)
EVEN_TAPS, ODD_TAPS = (_LOW_PASS / _LOW_PASS.sum()).astype(np.float32).reshape(-1, 2).T


def smooth_snake(
    x: jax.Array, lengths: jax.Array, snake: Snake, dtype: DTypeLike, *, implementation: Implementation | None = None
) -> jax.Array:
    """Doubles the rate of x [signals, steps, channels], activates it, and halves the rate again.

    Both filters repeat the first and last of a signal's `lengths` real steps. The result has zeros after those.
    The activated steps may be rounded to `dtype`, as the result is.
    """
    chosen = choose("smooth_snake", implementation, _obstacle(x), quiet=True)
    return _smooth_snake(x, lengths, snake, jnp.dtype(dtype), chosen)


def weighted(signals: Sequence[jax.Array], weights: np.ndarray) -> jax.Array:
    """Returns the sum of the signals, each times its weight."""
    first, *others = (signal * weight for signal, weight in zip(signals, weights, strict=True))
    return sum(others, first)


def _obstacle(x: jax.Array) -> str | None:
    if x.shape[1] % RUN_STEPS or x.shape[2] % 2:
        return f"the kernel takes steps in multiples of {RUN_STEPS} and channels in pairs, not {list(x.shape[1:])}"
    return f"the kernel takes fewer than 2**31 values, not {x.size}" if x.size >= 2**31 else None


@functools.partial(jax.jit, static_argnames=("dtype", "implementation"))
def _smooth_snake(
    x: jax.Array, lengths: jax.Array, snake: Snake, dtype: jnp.dtype, implementation: Implementation
) -> jax.Array:
    if implementation == "reference":
        return _reference(x, lengths, snake, dtype)
    from omnijax.pallas_kernels.snake_mosaic import smooth_snake_kernel

    return smooth_snake_kernel(x, lengths, snake, dtype, implementation)


def _reference(x: jax.Array, lengths: jax.Array, snake: Snake, dtype: jnp.dtype) -> jax.Array:
    """Keeps the even and the odd steps of the fast signal apart."""
    steps, last = x.shape[1], jnp.maximum(lengths - 1, 0)[:, None, None]

    def held(signal: jax.Array, before: jax.Array, after: jax.Array) -> list[jax.Array]:
        """Returns the signal moved by -3 to 3 steps, with `before` ahead of its start and `after` past its end."""
        step, padded = jnp.arange(-3, steps + 3)[:, None], jnp.pad(signal, ((0, 0), (3, 3), (0, 0)))
        padded = jnp.where(step < 0, before, jnp.where(step > last, after, padded)).astype(jnp.float32)
        return [padded[:, start : start + steps] for start in range(7)]

    def at_end(signal: jax.Array) -> jax.Array:
        return jnp.take_along_axis(signal, last, axis=1, mode="promise_in_bounds")

    def fast(moved: list[jax.Array], taps: np.ndarray) -> jax.Array:
        return activate(weighted(moved, 2 * taps), snake).astype(dtype)

    moved = held(x, x[:, :1], at_end(x))
    # Without the barrier XLA would compute each sine again for all six outputs that use it.
    even, odd = jax.lax.optimization_barrier((fast(moved[:6], EVEN_TAPS), fast(moved[1:], ODD_TAPS)))
    ends = even[:, :1], at_end(odd)
    y = weighted(held(odd, *ends)[:6], EVEN_TAPS) + weighted(held(even, *ends)[1:], ODD_TAPS)
    return jnp.where(jnp.arange(steps)[:, None] < lengths[:, None, None], y, 0).astype(dtype)
