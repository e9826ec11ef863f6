"""Implements SiLU(gate) x linear as a whole operation for `pallas_kernels/`. docs/kernels.md walks through it."""

import jax
import jax.numpy as jnp
from jax import lax

from omnijax.pallas_kernels.dispatch import Implementation, choose

_COLUMNS = 128  # one for each thread of a block


def swiglu(hidden: jax.Array, *, implementation: Implementation | None = None) -> jax.Array:
    """Turns hidden [rows, 2 x width], with the gates first, into SiLU(gate) x linear, [rows, width].

    It computes in float32, and returns the input's dtype.
    """
    obstacle = f"the kernel takes widths in multiples of {_COLUMNS}" if hidden.shape[1] % (2 * _COLUMNS) else None
    chosen = choose("swiglu", implementation, obstacle)
    if chosen != "reference":
        return _swiglu_kernel(hidden, hopper=chosen == "mosaic")
    gate, linear = jnp.split(hidden.astype(jnp.float32), 2, axis=1)
    return (jax.nn.silu(gate) * linear).astype(hidden.dtype)


def _swiglu_kernel(hidden: jax.Array, *, hopper: bool) -> jax.Array:
    # Imported late, since the oldest JAX that omnijax runs on has another Mosaic API.
    from jax.experimental import pallas as pl

    from omnijax.pallas_kernels.common_mosaic import Ref, kernel, store

    rows, width = len(hidden), hidden.shape[1] // 2

    def body(hidden: Ref, out: Ref) -> None:
        row, start = lax.axis_index("row"), lax.axis_index("block") * _COLUMNS
        gate, linear = (hidden[row, pl.ds(start + half, _COLUMNS)].astype(jnp.float32) for half in (0, width))
        store(out.at[row, pl.ds(start, _COLUMNS)], (gate * linear / (1 + jnp.exp(-gate))).astype(out.dtype))

    return kernel(
        body,
        "swiglu",
        hopper=hopper,
        out_type=jax.ShapeDtypeStruct((rows, width), hidden.dtype),
        grid=(rows, width // _COLUMNS),
        grid_names=("row", "block"),
    )(hidden)
