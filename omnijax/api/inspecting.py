"""Runs a talker's modules over one stream's given rows, a layer at a time, so that each result can be read."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from omnijax.backend.program import jitted
from omnijax.models.forcing import Forced
from omnijax.models.interfaces import TalkerModel
from omnijax.models.layers import Init, Norm
from omnijax.models.transformer import Layer, PagedTransformer, Transformer
from omnijax.pallas_kernels import PAGE_ROWS, Segments

_LEAST_ROWS = 4 * PAGE_ROWS  # Rows are padded to this, or to a power of two, so that few shapes are compiled.
_FORCED_ROWS = 32  # in each call of the frame head


def embedded(model: TalkerModel, rows: np.ndarray) -> np.ndarray:
    """Returns the backbone's input [rows, width]."""
    return np.asarray(jitted(_embed)(model, _padded(rows)))[: len(rows)]


def layer_outputs(backbone: PagedTransformer, x: np.ndarray, layers: range) -> Iterator[np.ndarray]:
    """Runs x [rows, width] through some layers, and yields the output of each. The backbone's last is normalised."""
    hidden = _padded(x.astype(np.float32))
    for index in layers:
        hidden = layer_output(backbone, index, _through, hidden)
        yield np.asarray(hidden)[: len(x)]


def layer_output(stack: Transformer, index: int, run: Callable[[Any, Any], jax.Array], x: Any) -> Any:
    """Calls `run` with x and a transformer that has only that layer of `stack`. The last one's output is normalised."""
    single = type(stack)(dataclasses.replace(stack.config, layers=1, final_norm=False), Init(stack.dtype))
    if isinstance(stack.layers, Layer):
        single.layers = jitted(_one_of)(stack.layers, index)
    else:
        single.layers = nnx.List([stack.layers[index]])
    output = jitted(run)(single, x)
    if index == stack.config.layers - 1 and stack.norm is not None:
        output = jitted(Norm.__call__)(stack.norm, output)
    return output


def hidden_states(model: TalkerModel, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the output of each of the backbone's layers for rows [rows, 1 + Q]."""
    return layer_outputs(model.backbone, embedded(model, rows), range(model.backbone.config.layers))


def forced(model: TalkerModel, hidden: np.ndarray, rows: np.ndarray, *, with_text: bool = False) -> Forced:
    """Scores each row as drawn from its line of hidden [rows, width]. Text ids cost more, so only `with_text`."""
    force, blocks = jitted(_force_all if with_text else _force_codes), []
    for start in range(0, len(rows), _FORCED_ROWS):
        lines = np.arange(start, start + _FORCED_ROWS).clip(max=len(rows) - 1)
        blocks.append(jax.device_get(force(model, hidden[lines], rows[lines])))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *blocks)


def _padded(x: np.ndarray) -> np.ndarray:
    """Repeats the last row. Attention is causal, so the rows before it do not notice."""
    return np.pad(x, ((0, max(_LEAST_ROWS, 1 << (len(x) - 1).bit_length()) - len(x)), (0, 0)), mode="edge")


def _embed(model: TalkerModel, rows: jax.Array) -> jax.Array:
    return model.embed(rows)


def _one_of(layers: Layer, index: jax.Array) -> Layer:
    return jax.tree.map(lambda stack: jax.lax.dynamic_slice_in_dim(stack, index, 1), layers)


def _through(backbone: PagedTransformer, x: jax.Array) -> jax.Array:
    pages, segments = len(x) // PAGE_ROWS, Segments(*jnp.array([[0], [0], [len(x)]]))
    return backbone(x, backbone.empty_cache(pages), segments, jnp.arange(pages)[None])[0]


def _force_all(model: TalkerModel, hidden: jax.Array, rows: jax.Array) -> Forced:
    return model.force(hidden, rows)._replace(learnt_logits=None)


def _force_codes(model: TalkerModel, hidden: jax.Array, rows: jax.Array) -> Forced:
    return Forced(model.force(hidden, rows).logits)
