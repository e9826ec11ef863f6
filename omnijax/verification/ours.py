"""Runs our side of a codec's comparison: a clip decoded in one call, and as a stream."""

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.engine.codec import Codec
from omnijax.models.interfaces import CodecModel
from omnijax.pallas_kernels import Segments

_CHUNKS = (1, 2, 4, 8, 15, 3)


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


def _decode(model: CodecModel, codes: jax.Array) -> jax.Array:
    return model.decode(codes, model.empty_decoder_state(1), Segments(*jnp.array([[0], [0], [len(codes)]])))[0]
