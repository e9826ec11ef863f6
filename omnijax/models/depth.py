"""Runs the loop in which a depth transformer draws the codes of one frame, each given those before it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from omnijax.models.layers import entry, project
from omnijax.models.transformer import DepthTransformer

Choose = Callable[[jax.Array, jax.Array], jax.Array]
"""Chooses the codes of codebook k, given (k, logits [streams, size])."""


class Codes(NamedTuple):
    """Holds one frame of each stream, with the depth transformer's logits and outputs."""

    codes: jax.Array  # [streams, Q]
    logits: jax.Array  # [streams, Q, size]
    outputs: jax.Array  # [streams, Q, width]
    first_output: jax.Array  # [streams, width]


def draw_codes(
    depth: DepthTransformer,
    x: jax.Array,
    cache: jax.Array,
    tables: jax.Array,
    heads: jax.Array,
    choose: Choose,
    first_position: int = 0,
    shared_by: int | None = None,
) -> Codes:
    """Draws one frame's codes, starting from the input x [streams, width].

    heads[k] scores codebook k, and tables[k] embeds its code as the input for the next. With `shared_by`, there is
    one head and one table, without the leading axis, for that many codebooks.
    """
    count = shared_by or len(heads)

    # Stacking a kernel's results makes XLA run it twice, so what serving needs is gathered in the carry.
    def step(carry: tuple[jax.Array, ...], _: None) -> tuple[tuple[jax.Array, ...], tuple[jax.Array, jax.Array]]:
        k, x, cache, codes, first_output = carry
        output, cache = depth(x, cache, k + first_position if first_position else k)
        logits = project(output, heads if shared_by else entry(heads, k), jnp.float32)
        code = choose(k, logits)
        codes = jnp.where(jnp.arange(count) == k, code[:, None], codes)
        # The last is never used, so its table may be missing.
        x = (tables[code] if shared_by else tables[k, code]).astype(jnp.float32)
        return (k + 1, x, cache, codes, jnp.where(k == 0, output, first_output)), (logits, output)

    start: tuple[jax.Array, ...] = (jnp.int32(0), x, cache, jnp.zeros((len(x), count), jnp.int32), x)
    (*_, codes, first_output), (logits, outputs) = jax.lax.scan(step, start, length=count)
    return Codes(codes, logits.swapaxes(0, 1), outputs.swapaxes(0, 1), first_output)
