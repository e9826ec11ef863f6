"""Defines what a teacher-forced pass of a frame head returns, and the operations that training replaces in it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from omnijax.models.layers import project
from omnijax.models.transformer import DepthTransformer

LookUp = Callable[[jax.Array, jax.Array], jax.Array]


class Forced(NamedTuple):
    """Holds the raw scores of given rows. A compiled function computes only the fields that it uses."""

    logits: jax.Array
    """Holds the scores that each code is drawn from, [rows, Q, K or more]. Columns from K on are marks or the end."""
    text_logits: jax.Array | None = None
    """Holds the scores [rows, choices] by which the authors' loss judges a row's text id, if it does."""
    text_choice: jax.Array | None = None
    """Says which of those choices each row is, or -1 for none."""
    learnt_logits: jax.Array | None = None
    """Holds the scores by which the authors' loss judges the codes, if those are not `logits`."""


def look_up(tables: jax.Array, codes: jax.Array) -> jax.Array:
    """Looks up codes [rows, Q] in tables [Q, entries, width], and returns [rows, Q, width]."""
    return tables[jnp.arange(len(tables)), codes]


def run_positions(depth: DepthTransformer, x: jax.Array) -> jax.Array:
    """Runs x [rows, positions, width] through a depth transformer a position at a time, as drawing does."""

    def step(cache: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return depth(inputs[0], cache, inputs[1])[::-1]

    rows, positions, _ = x.shape
    inputs = x.astype(jnp.float32).swapaxes(0, 1), jnp.arange(positions)
    return jax.lax.scan(step, depth.empty_cache(positions, rows), inputs)[1].swapaxes(0, 1)


def score(x: jax.Array, head: jax.Array) -> jax.Array:
    """Scores x [..., width] with head [choices, width], in float32."""
    return project(x, head, jnp.float32)


class Operations(NamedTuple):
    """Holds the operations of a teacher-forced pass. These are serving's; training has forms with cheaper gradients."""

    run_depth: Callable[[DepthTransformer, jax.Array], jax.Array] = run_positions
    look_up: LookUp = look_up
    score: Callable[[jax.Array, jax.Array], jax.Array] = score

    def score_each(self, outputs: jax.Array, heads: jax.Array) -> jax.Array:
        """Scores outputs [rows, Q, width] with each codebook's own of heads [Q, choices, width]."""
        return jax.vmap(self.score, in_axes=(1, 0), out_axes=1)(outputs, heads)


AS_SERVED = Operations()
