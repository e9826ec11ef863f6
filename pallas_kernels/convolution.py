"""Convolves along time, in one step with the activations before and after it and with the residual."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from omnijax.pallas_kernels.dispatch import Implementation, choose
from omnijax.pallas_kernels.packing import TILE_ROWS

CHANNEL_ALIGNMENT = 16
"""The kernel takes channels in multiples of this many: the depth of one tensor-core instruction."""

# The Taylor series of sin(pi r) / r in r * r. For |r| <= 1/2 it is as exact as float32.
_SINE_SERIES = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(7)]


class Snake(NamedTuple):
    """Stands for x + gain * sin(frequency * x) ** 2. Both are float32 [channels]."""

    frequency: jax.Array
    gain: jax.Array


class Leaky(NamedTuple):
    """Stands for x where that is positive, and otherwise slope * x. The slope is float32 [channels]."""

    slope: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvWeights:
    """Holds a convolution's matrix, and what is applied around it."""

    matrix: jax.Array  # [out, taps, in], with the earliest tap first
    bias: jax.Array | None = None  # float32 [out]
    before: Snake | Leaky | None = None
    after: Snake | Leaky | None = None
    dilation: int = dataclasses.field(default=1, metadata={"static": True})
    ahead: int = dataclasses.field(default=0, metadata={"static": True})  # how many later steps an output sees

    @property
    def behind(self) -> int:
        """Returns how many earlier steps an output sees."""
        return (self.matrix.shape[1] - 1) * self.dilation - self.ahead


class ConvTuning(NamedTuple):
    """Says how the kernel shares out its work. It changes only the order of the sums."""

    steps: int  # of one thread block: a multiple of 64
    outputs: int  # of one thread block
    inputs: int  # that it activates and multiplies at a time
    stages: int  # tiles of the matrix that Hopper's form reads ahead


def convolve(
    x: jax.Array,
    weights: ConvWeights,
    *,
    earlier: jax.Array | None = None,
    lengths: jax.Array | None = None,
    residual: jax.Array | None = None,
    dtype: DTypeLike | None = None,
    tuning: ConvTuning | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Returns residual + after(bias + the convolution of before(x)), for x [signals, steps, in], with as many steps.

    Whatever is None is left out. `earlier` [signals, weights.behind, in] holds the steps before x, which are otherwise
    zeros. So are those after x, and those from each signal's `lengths` on. The activated steps and the sums may be
    rounded to the matrix's dtype. All else is float32, until the result is rounded to `dtype`, by default that of x.

    A strided or transposed convolution is one of these over several steps laid side by side.
    """
    dtype = jnp.dtype(dtype or x.dtype)
    chosen = choose("convolve", implementation, convolve_obstacle(x, weights.matrix, dtype), quiet=True)
    if earlier is None:
        earlier = jnp.zeros((len(x), weights.behind, x.shape[2]), x.dtype)
    if chosen == "reference":
        return _reference(x, weights, earlier, lengths, residual, dtype)
    tuning = tuning or default_tuning(x.shape[1], weights)
    sizes = x.shape[1], len(weights.matrix), x.shape[2]
    if any(size % part for size, part in zip(sizes, tuning, strict=False)):
        raise ValueError(f"{tuning} does not divide the steps, outputs and inputs, {sizes}")
    return _with_kernel(x, weights, earlier, lengths, residual, tuning, chosen)


def convolve_obstacle(x: jax.Array, matrix: jax.Array, dtype: DTypeLike) -> str | None:
    """Returns why the kernel cannot take x [signals, steps, in] and `matrix` [out, taps, in], or None if it can."""
    if other := next((each for each in (x.dtype, matrix.dtype, dtype) if each != jnp.bfloat16), None):
        return f"the kernel takes and gives bfloat16, not {other}"
    if x.shape[1] % TILE_ROWS:
        return f"the kernel takes steps in multiples of {TILE_ROWS}, not {x.shape[1]}"
    if len(matrix) % CHANNEL_ALIGNMENT or x.shape[2] % CHANNEL_ALIGNMENT:
        return f"the kernel takes channels in multiples of {CHANNEL_ALIGNMENT}, not {x.shape[2]} and {len(matrix)}"
    return None


def default_tuning(steps: int, weights: ConvWeights) -> ConvTuning:
    """Returns a tuning that is reasoned from Hopper's sizes, and not measured.

    A block of 128 steps halves the matrix's traffic, and with up to 128 outputs its sums still fit in registers.
    """

    def part(size: int, *choices: int) -> int:
        return next(choice for choice in choices if size % choice == 0)

    outputs, _, inputs = weights.matrix.shape
    return ConvTuning(part(steps, 128, 64), part(outputs, 96, 128, 64, 48, 32, 16), part(inputs, 64, 96, 48, 32, 16), 3)


def activate(
    x: jax.Array, activation: Snake | Leaky | None, sine_squared: Callable[[jax.Array], jax.Array] | None = None
) -> jax.Array:
    """Applies an activation to float32 x, for the reference and the kernel alike. Its vectors must broadcast to x."""
    if isinstance(activation, Snake):
        return x + activation.gain * (sine_squared or _sine_squared)(activation.frequency * x)
    return x if activation is None else jnp.where(x > 0, x, x * activation.slope)


def _sine_squared(x: jax.Array) -> jax.Array:
    """Computes sin(x) ** 2 with a dozen multiplications. XLA's own sine is several times slower, and has branches."""
    half_turns = x * (1 / math.pi)
    square = jnp.square(half_turns - jnp.floor(half_turns + 0.5))
    series = functools.reduce(lambda total, term: total * square + term, reversed(_SINE_SERIES[:-1]), _SINE_SERIES[-1])
    return square * series * series


@functools.partial(jax.jit, static_argnames="dtype")
def _reference(
    x: jax.Array,
    weights: ConvWeights,
    earlier: jax.Array,
    lengths: jax.Array | None,
    residual: jax.Array | None,
    dtype: jnp.dtype,
) -> jax.Array:
    matrix, steps = weights.matrix, x.shape[1]
    if lengths is not None:
        x = jnp.where(jnp.arange(steps)[:, None] < lengths[:, None, None], x, 0)
    x = jnp.pad(jnp.concatenate([earlier, x], axis=1), ((0, 0), (0, weights.ahead), (0, 0)))
    y = _sums(activate(x.astype(jnp.float32), weights.before).astype(matrix.dtype), matrix, weights.dilation)
    y = activate(y if weights.bias is None else y + weights.bias, weights.after)
    return (y if residual is None else y + residual).astype(dtype)


def _sums(x: jax.Array, matrix: jax.Array, dilation: int) -> jax.Array:
    """Convolves x [signals, steps, in] wherever every tap has a step. Returns float32.

    It is a product, because XLA's convolution is a hundred times slower on a GPU unless cuDNN's choices are timed.
    """
    (outputs, taps, inputs), precision = matrix.shape, "highest" if matrix.dtype == jnp.float32 else None
    steps = x.shape[1] - (taps - 1) * dilation
    product = functools.partial(jnp.einsum, "sti,oi->sto", precision=precision)
    if outputs < inputs // taps:  # Few outputs are cheaper to shift than many inputs.
        rows = jnp.pad(matrix.reshape(-1, inputs), ((0, -outputs * taps % 8), (0, 0)))
        by_tap = product(x, rows, preferred_element_type=jnp.float32)
        by_tap = by_tap[..., : outputs * taps].reshape(len(x), -1, outputs, taps)
        return functools.reduce(jnp.add, (by_tap[:, tap * dilation :, :, tap][:, :steps] for tap in range(taps)))
    if taps > 1:  # Without the barrier XLA would compute the activation again for each tap.
        x = jax.lax.optimization_barrier(x)
    windows = jnp.concatenate([x[:, tap * dilation :][:, :steps] for tap in range(taps)], axis=-1)
    return product(windows, matrix.reshape(outputs, -1)).astype(jnp.float32)


@functools.partial(jax.jit, static_argnames=("tuning", "implementation"))
def _with_kernel(
    x: jax.Array,
    weights: ConvWeights,
    earlier: jax.Array,
    lengths: jax.Array | None,
    residual: jax.Array | None,
    tuning: ConvTuning,
    implementation: Implementation,
) -> jax.Array:
    from omnijax.pallas_kernels.convolution_mosaic import convolution_kernel

    return convolution_kernel(x, weights, earlier.astype(x.dtype), lengths, residual, tuning, implementation)
