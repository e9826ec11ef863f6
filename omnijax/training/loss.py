"""Computes a talker's loss, as its authors define it."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from omnijax.models.forcing import Operations, look_up
from omnijax.models.interfaces import TalkerModel
from omnijax.models.layers import project
from omnijax.models.recipe import Averaging
from omnijax.models.transformer import Transformer
from omnijax.pallas_kernels import use_implementation
from omnijax.training.forward import Adapter, Mode, run_layers

IGNORED = -100

Adapters = Mapping[str, Mapping[str, Adapter]]
"""Holds the adapters of "backbone" and of "depth", if they have any, by the name of the product."""


class Batch(NamedTuple):
    """Holds sequences of examples laid end to end. Every field is int32."""

    rows: Any  # [sequences, rows, 1 + Q]
    labels: Any  # the same shape: the next row, or IGNORED
    examples: Any  # [sequences, rows]: a row sees only rows with its own number. 0 in padding
    positions: Any  # [sequences, rows], from 0 in each example


class Totals(NamedTuple):
    """Holds the summed cross-entropy and the label count, each [1 + Q]: the text id, then each codebook."""

    entropy: jax.Array
    labels: jax.Array

    @property
    def channel_losses(self) -> jax.Array:
        """Returns the mean cross-entropy of each channel."""
        return self.entropy / jnp.maximum(self.labels, 1)

    def loss(self, channel_weights: Sequence[float], averaging: Averaging = "channels") -> jax.Array:
        """Returns the weighted loss of the channels that have labels."""
        weights = jnp.asarray(channel_weights) * (self.labels if averaging == "labels" else self.labels > 0)
        summed = (weights * self.channel_losses).sum()
        return summed if averaging == "none" else summed / jnp.maximum(weights.sum(), 1e-30)


def totals(model: TalkerModel, batch: Batch, adapters: Adapters, mode: Mode) -> Totals:
    """Sums the cross-entropy of each channel's labels."""
    entropy, counted = _judged(model, batch, adapters, mode)
    return Totals(entropy.sum(axis=0), counted.sum(axis=0))


def entropies(model: TalkerModel, batch: Batch) -> jax.Array:
    """Returns the cross-entropy of each label, [sequences, rows, 1 + Q], and 0 where there is none."""
    return _judged(model, batch, {}, Mode())[0].reshape(batch.labels.shape)


def _judged(model: TalkerModel, batch: Batch, adapters: Adapters, mode: Mode) -> tuple[jax.Array, jax.Array]:
    """Runs the talker teacher-forced. Returns each label's cross-entropy and whether it counts, each [rows, 1 + Q]."""
    dtype, channels = model.backbone.dtype, batch.rows.shape[-1]
    labels, precision = batch.labels.reshape(-1, channels), "highest" if dtype == jnp.float32 else None

    def run_depth(depth: Transformer, x: jax.Array) -> jax.Array:
        without_dropout = dataclasses.replace(mode, dropout=0)
        return run_layers(depth, x, jnp.arange(x.shape[1]), None, adapters.get("depth", {}), without_dropout)

    # The logits are widened afterwards. Asking the product for float32 would put its two gradients in float32 too.
    operations = Operations(
        run_depth, functools.partial(_look_up, precision), lambda x, head: project(x, head.astype(dtype))
    )
    # The kernels have no gradients.
    with use_implementation("reference"), jax.default_matmul_precision(precision):
        x = model.embed(batch.rows.reshape(-1, channels), operations.look_up).reshape(*batch.examples.shape, -1)
        mask = batch.examples[:, :, None] == batch.examples[:, None, :]
        hidden = run_layers(model.backbone, x, batch.positions, mask, adapters.get("backbone", {}), mode)
        # No code that has a label is drawn after one that has none, so any code can stand in for those.
        forced = model.force(hidden.reshape(len(labels), -1), jnp.maximum(labels, 0), operations)

    codes = _cross_entropy(forced.logits if forced.learnt_logits is None else forced.learnt_logits, labels[:, 1:])
    if forced.text_logits is None or forced.text_choice is None:
        text, has_text = jnp.zeros(len(labels)), jnp.zeros(len(labels), bool)
    else:
        text, has_text = _cross_entropy(forced.text_logits, forced.text_choice), forced.text_choice >= 0
    counted = (labels != IGNORED) & jnp.pad(has_text[:, None], ((0, 0), (0, channels - 1)), constant_values=True)
    return jnp.where(counted, jnp.column_stack([text, codes]), 0), counted


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _look_up(precision: str | None, tables: jax.Array, codes: jax.Array) -> jax.Array:
    """Looks codes up in their tables, with a matrix product as the gradient.

    To scatter the gradient in a fixed order, XLA would sort every element of every row.
    """
    return look_up(tables, codes)


def _tables_gradient(precision: str | None, kept: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple:
    tables, codes = kept
    chosen = jax.nn.one_hot(codes.T, tables.shape[1], dtype=gradient.dtype)
    return jnp.einsum("qrk,rqw->qkw", chosen, gradient, precision=precision), None


_look_up.defvjp(lambda _, tables, codes: (look_up(tables, codes), (tables, codes)), _tables_gradient)


@jax.checkpoint
def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns each label's cross-entropy. It keeps no float32 copy of the logits, and its gradient needs no scatter."""
    logits = logits.astype(jnp.float32)
    chosen = jnp.where(jnp.arange(logits.shape[-1]) == labels[..., None], logits, 0).sum(axis=-1)
    return jax.nn.logsumexp(logits, axis=-1) - chosen
