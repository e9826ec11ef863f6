"""Computes the Local talker's loss, as the authors define it."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from omnijax.families.moss_local.model import LocalTalker
from omnijax.models.forcing import look_up
from omnijax.pallas_kernels import use_implementation
from omnijax.training.forward import Adapter, Mode, run_layers

IGNORED = -100


class Batch(NamedTuple):
    """Holds sequences of examples laid end to end. Every field is int32."""

    rows: Any  # [sequences, rows, 1 + Q]
    labels: Any  # the same shape: the next row, or IGNORED
    examples: Any  # [sequences, rows]: a row sees only rows with its own number. 0 in padding
    positions: Any  # [sequences, rows], from 0 in each example


class Totals(NamedTuple):
    """Holds the summed cross-entropy and the label count, each [1 + Q]: the stop decision, then each codebook."""

    entropy: jax.Array
    labels: jax.Array

    @property
    def channel_losses(self) -> jax.Array:
        """Returns the mean cross-entropy of each channel."""
        return self.entropy / jnp.maximum(self.labels, 1)

    def loss(self, channel_weights: Sequence[float]) -> jax.Array:
        """Returns the weighted mean loss of the channels that have labels."""
        weights = jnp.asarray(channel_weights) * (self.labels > 0)
        return (weights * self.channel_losses).sum() / jnp.maximum(weights.sum(), 1e-30)


def totals(model: LocalTalker, batch: Batch, adapters: Mapping[str, Mapping[str, Adapter]], mode: Mode) -> Totals:
    """Runs the backbone and depth model teacher-forced, and sums their losses.

    `adapters` may have an entry for "backbone" and one for "depth".
    """
    dtype, tokens, channels = model.depth.dtype, model.config.tokens, batch.rows.shape[-1]
    labels, tables = batch.labels.reshape(-1, channels), model.audio_tables[...]
    stops, codes = labels[:, 0] == tokens.audio_end, jnp.maximum(labels[:, 1:], 0)
    counted = jnp.column_stack([stops | (labels[:, 0] == tokens.assistant_slot), labels[:, 1:] != IGNORED])

    precision = "highest" if dtype == jnp.float32 else None
    lookup = functools.partial(_look_up, precision)

    # The kernels have no gradients.
    with use_implementation("reference"), jax.default_matmul_precision(precision):
        x = model.embed(batch.rows.reshape(-1, channels), lookup).reshape(*batch.examples.shape, -1)
        mask = batch.examples[:, :, None] == batch.examples[:, None, :]
        hidden = run_layers(model.backbone, x, batch.positions, mask, adapters.get("backbone", {}), mode)

        earlier = jnp.where(counted[:, 1:-1, None], lookup(tables[:-1], codes[:, :-1]), 0)
        inputs = jnp.concatenate([hidden.reshape(len(labels), 1, -1), earlier], axis=1)
        depth_mode = dataclasses.replace(mode, dropout=0)
        outputs = run_layers(model.depth, inputs, jnp.arange(channels - 1), None, adapters.get("depth", {}), depth_mode)

        heads = tables if model.audio_heads is None else model.audio_heads[...]
        logits = jnp.einsum("rqw,qkw->qrk", outputs.astype(dtype), heads.astype(dtype))
        stop_entropy = _cross_entropy(model.stop_head(outputs[:, 0], jnp.float32), stops)
    entropy = jnp.column_stack([stop_entropy, _cross_entropy(logits, codes.T).T])
    return Totals(jnp.where(counted, entropy, 0).sum(axis=0), counted.sum(axis=0))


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
