"""Runs our side of a comparison: the modules that serve, stopped where PyTorch's results can be read."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from omnijax.engine.codec import Codec
from omnijax.families.moss_local.model import DepthPass, LocalTalker
from omnijax.models.interfaces import CodecModel, TalkerModel
from omnijax.models.layers import Init
from omnijax.models.transformer import Layer, PagedTransformer
from omnijax.pallas_kernels import PAGE_ROWS, Segments
from omnijax.verification.checks import Check, worst_row_error

_CHUNKS = (1, 2, 4, 8, 15, 3)


def hidden_states(model: TalkerModel, rows: np.ndarray) -> np.ndarray:
    """Returns the backbone's output for one stream's rows."""
    return np.asarray(_through(model.backbone, model.embed(jnp.asarray(rows))))


def layer_outputs(backbone: PagedTransformer, inputs: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields each layer's output for its own input, so that one layer's error is not charged to the next.

    The last output has been through the final norm.
    """
    for index, x in enumerate(inputs):
        last = index == len(inputs) - 1
        single = PagedTransformer(dataclasses.replace(backbone.config, layers=1, final_norm=last), Init(backbone.dtype))
        if isinstance(layers := backbone.layers, Layer):
            single.layers = jax.tree.map(lambda stack, i=index: jax.lax.dynamic_slice_in_dim(stack, i, 1), layers)
        else:
            single.layers = nnx.List([layers[index]])
        if last:
            single.norm = backbone.norm
        yield np.asarray(_through(single, x))


@jax.jit
def forced_depth(model: LocalTalker, hidden: jax.Array, frames: jax.Array) -> DepthPass:
    """Runs the depth model on hidden [frames, width], teacher-forced with each frame's codes."""
    return model.run_depth(hidden, lambda k, logits: frames[:, k])


def backbone_checks(
    model: TalkerModel, rows: np.ndarray, states: list[np.ndarray], against: str, bound: float
) -> Iterator[Check]:
    """Compares the embedding and the backbone with `states`: the input of every layer, then the final norm's output."""
    yield Check("embedding", against, worst_row_error(np.asarray(model.embed(jnp.asarray(rows))), states[0]), bound)
    for index, output in enumerate(layer_outputs(model.backbone, states[:-1])):
        name = f"layer {index}" + " and final norm" * (index == len(states) - 2)
        yield Check(name, against, worst_row_error(output, states[index + 1]), bound)
    yield Check("whole backbone", against, worst_row_error(hidden_states(model, rows), states[-1]), bound)


def whole(codec: Codec, codes: np.ndarray, dtype: str) -> np.ndarray:
    """Decodes codes to audio [channels, samples] in a single call, which carries no state over."""
    # In bfloat16 on a CPU, XLA's YNNPACK fusions can turn a call this long into NaN, depending on what the heap held.
    plain = dtype == "bfloat16" and jax.default_backend() == "cpu"
    decode = jax.jit(_decode, compiler_options={"xla_cpu_experimental_ynn_fusion_type": ""} if plain else None)
    return np.asarray(decode(codec.model, codes)).reshape(-1, codec.channels).T


def streamed(codec: Codec, codes: np.ndarray) -> np.ndarray:
    """Decodes codes to audio [channels, samples] as a stream, in chunks of uneven sizes."""
    ends, stream = np.cumsum(np.resize(_CHUNKS, len(codes))), codec.stream()
    return np.hstack([stream.push(chunk) for chunk in np.split(codes, ends[ends < len(codes)])])


@jax.jit
def _through(backbone: PagedTransformer, x: jax.Array) -> jax.Array:
    """Runs one stream's x [rows, width] through a backbone, with an empty cache."""
    pages = -(-len(x) // PAGE_ROWS)
    padded = jnp.pad(x, ((0, pages * PAGE_ROWS - len(x)), (0, 0)))
    return backbone(padded, backbone.empty_cache(pages), _from_the_start(len(x)), jnp.arange(pages)[None])[0][: len(x)]


def _decode(model: CodecModel, codes: jax.Array) -> jax.Array:
    return model.decode(codes, model.empty_decoder_state(1), _from_the_start(len(codes)))[0]


def _from_the_start(length: int) -> Segments:
    """Returns the segments of one stream whose `length` rows start at position 0."""
    return Segments(*jnp.array([[0], [0], [length]]))
