"""Multiplies a few rows by a matrix, in one step with the norm before it and the activation or residual after it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from omnijax.pallas_kernels.activations import ACTIVATIONS, Activation
from omnijax.pallas_kernels.dispatch import Implementation, choose
from omnijax.pallas_kernels.norm import normalise
from omnijax.pallas_kernels.packing import TILE_ROWS

BLOCK_OUTPUTS, STEP_INPUTS = 64, 128
"""A thread block computes this many outputs, and reads this many inputs at each step."""

_LEAST_ROWS = 16
_ENOUGH_BLOCKS, _LEAST_STEPS = 96, 4  # A split costs a second kernel, so it must fill the card and have work to do.
_ENOUGH_INT8_BLOCKS = 200  # With the fewest rows, one block widens its integers while another waits.
_MOST_NORMED_BYTES, _MOST_SHARED_BYTES = 48 << 10, 112 << 10  # Two blocks then fit on one of Hopper's SMs.
_PREFETCH_BYTES = 3 << 20  # of each matrix. More slows the kernel before by more than it gains.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearWeights:
    """Holds a matrix and the float32 vectors around it. For a stack of layers, each has a leading axis."""

    matrix: jax.Array  # [out, in]: floats, or int8 with `matrix_scale`
    matrix_scale: jax.Array | None = None  # [out]
    bias: jax.Array | None = None  # [out]
    layer_scale: jax.Array | None = None  # [width of the result]
    norm_weight: jax.Array | None = None  # [in]
    norm_bias: jax.Array | None = None  # [in]: with it the norm is a layer norm, and without it an RMS norm
    norm_eps: float = dataclasses.field(default=0.0, metadata={"static": True})


class Tuning(NamedTuple):
    """Says how the kernel shares out its work. It changes only the order of the sums."""

    splits: int  # thread blocks that share an output's inputs. With more than one, a second kernel adds their sums.
    stages: int  # steps that Hopper's form reads ahead
    fuse_norm: bool  # Every block then normalises the rows for itself. Otherwise `normalise` runs first.
    prefetch: int = 0  # steps that Hopper's form brings into the L2 cache while the kernel before it still runs


def linear(
    x: jax.Array,
    weights: LinearWeights,
    *,
    layer: jax.Array | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: jax.Array | None = None,
    dtype: DTypeLike = jnp.float32,
    tuning: Tuning | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Returns residual + layer_scale * activation(norm(x) @ matrix.T * matrix_scale + bias), for x [rows, in].

    Whatever is None is left out. With `gated`, the activation of the first half of the outputs multiplies the second.
    `layer` picks one layer of stacked weights, which the kernel reads where they lie. The normed rows are rounded to
    the matrix's dtype, or to bfloat16 for int8. All that follows is float32, until the result is rounded to `dtype`.
    """
    chosen = choose("linear", implementation, linear_obstacle(weights.matrix, gated=gated))
    if chosen != "reference":
        tuning = tuning or default_tuning(len(x), weights, gated=gated)
        if x.shape[1] % (tuning.splits * STEP_INPUTS):
            raise ValueError(f"{x.shape[1]} inputs do not make {tuning.splits} splits in whole steps of {STEP_INPUTS}")
    return _linear(x, weights, layer, residual, activation, gated, jnp.dtype(dtype), tuning, chosen)


def linear_obstacle(matrix: jax.Array, *, gated: bool = False) -> str | None:
    """Returns why the kernel cannot take `matrix` [..., out, in], or None if it can."""
    if matrix.dtype not in (jnp.bfloat16, jnp.int8):
        return f"the kernel takes bfloat16 or int8 weights, not {matrix.dtype}"
    if matrix.shape[-2] % (outputs := BLOCK_OUTPUTS * (1 + gated)) or matrix.shape[-1] % STEP_INPUTS:
        return f"the kernel takes matrices [{outputs} m, {STEP_INPUTS} n], not {list(matrix.shape[-2:])}"
    return None


def default_tuning(rows: int, weights: LinearWeights, *, gated: bool = False) -> Tuning:
    """Returns the tuning that was fastest on an H200, as a rule that holds for any size of matrix."""
    (outputs, inputs), rows = weights.matrix.shape[-2:], block_rows(rows)
    blocks, steps = outputs // (BLOCK_OUTPUTS * (1 + gated)), inputs // STEP_INPUTS
    possible = [count for count in range(1, max(steps // _LEAST_STEPS, 1) + 1) if steps % count == 0]
    enough = _ENOUGH_INT8_BLOCKS if weights.matrix.dtype == jnp.int8 and rows == _LEAST_ROWS else _ENOUGH_BLOCKS
    splits = next((count for count in possible if blocks * count >= enough), possible[-1])
    fuse_norm = weights.norm_weight is not None and 2 * rows * inputs <= _MOST_NORMED_BYTES
    prefetch = steps // splits * _PREFETCH_BYTES // (outputs * inputs * weights.matrix.dtype.itemsize)
    tunings = [Tuning(splits, stages, fuse_norm, min(prefetch, steps // splits)) for stages in (4, 3, 2)]
    fitting = (each for each in tunings if shared_bytes(rows, weights, each, gated=gated) <= _MOST_SHARED_BYTES)
    return next(fitting, tunings[-1])


def shared_bytes(rows: int, weights: LinearWeights, tuning: Tuning, *, gated: bool = False) -> int:
    """Returns how much shared memory the tiles of one thread block take in Hopper's form."""
    steps = weights.matrix.shape[-1] // STEP_INPUTS // tuning.splits
    stages = min(tuning.stages, steps)
    matrix_bytes = stages * BLOCK_OUTPUTS * (1 + gated) * weights.matrix.dtype.itemsize
    return STEP_INPUTS * (matrix_bytes + (steps if tuning.fuse_norm else stages) * block_rows(rows) * 2)


def block_rows(rows: int) -> int:
    """Returns how many of that many rows one thread block takes, padding included."""
    return min(rows + -rows % _LEAST_ROWS, TILE_ROWS)


def finish(
    sums: Sequence[jax.Array],
    weights: LinearWeights,
    read: Callable[[Any, int], jax.Array],
    activate: Activation | None,
) -> jax.Array:
    """Applies all that lies between the product and the residual, for the reference and the kernel alike.

    `sums` is the product, in two halves if it is gated. `read(vector, half)` gives the entries that go with a half.
    """
    if weights.matrix_scale is not None:
        sums = [y * read(weights.matrix_scale, half) for half, y in enumerate(sums)]
    if weights.bias is not None:
        sums = [y + read(weights.bias, half) for half, y in enumerate(sums)]
    y = activate(sums[0]) if activate else sums[0]
    y = y * sums[1] if len(sums) > 1 else y
    return y if weights.layer_scale is None else y * read(weights.layer_scale, 0)


@functools.partial(jax.jit, static_argnames=("activation", "gated", "dtype", "tuning", "implementation"))
def _linear(
    x: jax.Array,
    weights: LinearWeights,
    layer: jax.Array | None,
    residual: jax.Array | None,
    activation: str | None,
    gated: bool,
    dtype: jnp.dtype,
    tuning: Tuning,
    implementation: Implementation,
) -> jax.Array:
    rows, plain = len(x), implementation == "reference"
    operand = jnp.bfloat16 if weights.matrix.dtype == jnp.int8 else weights.matrix.dtype
    if layer is not None and (plain or len(weights.matrix) == 1):
        weights, layer = _entry(weights, layer), None
    if not plain:
        x, residual = jax.tree.map(lambda x: jnp.pad(x, ((0, -rows % block_rows(rows)), (0, 0))), (x, residual))
    if weights.norm_weight is not None and (plain or not tuning.fuse_norm):
        norm = _entry((weights.norm_weight, weights.norm_bias), layer)
        x = normalise(x, *norm, eps=weights.norm_eps, dtype=operand, implementation=implementation)
        weights = dataclasses.replace(weights, norm_weight=None, norm_bias=None)
    if weights.norm_weight is None:
        x = x.astype(operand)
    if not plain:
        from omnijax.pallas_kernels.product_mosaic import linear_kernel

        return linear_kernel(x, weights, layer, residual, activation, gated, dtype, tuning, implementation)[:rows]
    product = jnp.matmul(x, weights.matrix.astype(operand).T, precision="highest", preferred_element_type=jnp.float32)
    sums = jnp.split(product, 1 + gated, axis=1)
    activate = ACTIVATIONS[activation] if activation else None
    y = finish(sums, weights, lambda vector, half: vector.reshape(-1, sums[0].shape[1])[half], activate)
    return (y if residual is None else residual + y).astype(dtype)


def _entry(stacks: Any, layer: jax.Array | None) -> Any:
    """Returns one layer of a pytree of stacks, or with no `layer` the pytree itself."""
    if layer is None:
        return stacks
    return jax.tree.map(
        lambda x: jax.lax.dynamic_index_in_dim(x, layer, 0, False, allow_negative_indices=False), stacks
    )
