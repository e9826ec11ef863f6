"""Holds the helpers that every Mosaic GPU kernel in this package shares."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from omnijax.pallas_kernels.interpreter import interpreting

Ref = Any


def kernel(
    body: Callable[..., None],
    name: str,
    *,
    hopper: bool,
    early: Callable[..., None] | None = None,
    semantics: plgpu.LoweringSemantics = plgpu.LoweringSemantics.Warpgroup,
    **arguments: Any,
) -> Callable[..., Any]:
    """Makes a kernel of `body` with `plgpu.kernel`, which takes the other arguments.

    With `hopper` it is launched while the kernel before it still runs, and waits on the device. `early` is then
    given the same references before that wait, and may only prefetch.
    """

    def overlapped(*refs: Ref) -> None:
        if early:
            early(*refs)
        plgpu.griddepcontrol_wait()
        plgpu.griddepcontrol_launch_dependents()
        body(*refs)

    return plgpu.kernel(
        overlapped if hopper and not interpreting() else body,
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=semantics),
        **arguments,
    )


def store(ref: Ref, value: jax.Array) -> None:
    """Writes `value` to `ref` in plain row order. By default jax 0.12 insists on an order free of bank conflicts."""
    if hasattr(plgpu, "store") and not interpreting():
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def by_row(vector: jax.Array, like: jax.Array) -> jax.Array:
    """Broadcasts a vector with one value for each row to the shape of the matrix `like`."""
    return lax.broadcast_in_dim(vector, like.shape, [0])


def by_column(vector: jax.Array, like: jax.Array) -> jax.Array:
    """Broadcasts a vector with one value for each column to the shape of the matrix `like`."""
    return lax.broadcast_in_dim(vector, like.shape, [1])
