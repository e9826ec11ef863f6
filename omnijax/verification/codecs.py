"""Compares a codec with PyTorch, and its streamed sound with its whole, for `omnijax verify`."""

import gc
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.convert.checkpoint import Checkpoint
from omnijax.engine.codec import Codec
from omnijax.families.registry import checked_table
from omnijax.models.interfaces import CodecFormat, CodecModel
from omnijax.pallas_kernels import Segments
from omnijax.verification.checks import NOT_IN_BFLOAT16, OWN_CODE, Check, peak_error, reporting_failure_of, unequal_rows

_CODEC_FRAMES = 160  # which is past the window of every published stage
_FLIPPED_FRAMES = 0.02  # Rounding tips the odd near tie between two codes; a fault changes far more.
_CHUNKS = (1, 2, 4, 8, 15, 3)


def codec_checks(
    files: Checkpoint, folder: Path | None, skip_reason: str, depth: int | None, dtype: str, bound: float
) -> Iterator[Check]:
    """Yields the codec's checks, for `depth` codebooks or all. With no `folder`, only streaming is checked."""
    from omnijax.verification.pytorch.codecs import audio8_codec, mimi, moss_codec

    table = checked_table(files)
    sizes: CodecFormat = table.abstract(dtype).format
    shape = (_CODEC_FRAMES, depth or sizes.num_codebooks)
    audio, codes = (
        _test_sound(sizes),
        np.random.default_rng(0).integers(sizes.codebook_size, size=shape, dtype=np.int32),
    )
    is_mimi = files.config.get("model_type") == "mimi"
    against = "transformers' Mimi" if is_mimi else OWN_CODE
    with reporting_failure_of(against):
        own_codec = audio8_codec if files.is_bundled else moss_codec
        theirs = folder and (mimi if is_mimi else own_codec)(folder, audio, codes)
    gc.collect()

    codec = Codec(table.load(files, dtype))
    whole = _whole(codec, codes, dtype)
    if theirs and dtype == "float32":
        unequal = len(unequal_rows(codec.encode(audio, shape[1]), theirs[0]))
        note = f"{_CODEC_FRAMES - unequal} of {_CODEC_FRAMES} frames equal"
        yield Check("codec codes", against, unequal / _CODEC_FRAMES, _FLIPPED_FRAMES, note)
    else:
        yield Check("codec codes", note=NOT_IN_BFLOAT16 if theirs else skip_reason)
    if theirs:
        yield Check("codec waveform", against, peak_error(whole, theirs[1]), bound)
    else:
        yield Check("codec waveform", note=skip_reason)
    yield Check("streamed against whole", "omnijax", peak_error(_streamed(codec, codes), whole), bound)


def _test_sound(sizes: CodecFormat) -> np.ndarray:
    """Returns a gliding buzz in noise, which differs between channels. It fades until the norms' epsilons matter."""
    time = np.arange(_CODEC_FRAMES * sizes.hop) / sizes.sample_rate + np.arange(sizes.channels)[:, None]
    buzz = sum(np.sin(n * (2 * np.pi * 140 * time + 90 * np.sin(3 * time))) / n for n in range(1, 12))
    noise = np.random.default_rng(0).standard_normal(time.shape)
    return ((0.1 * buzz + 0.02 * noise) * (1e-4 + np.sin(time) ** 6)).astype(np.float32)


def _whole(codec: Codec, codes: np.ndarray, dtype: str) -> np.ndarray:
    """Decodes codes to audio [channels, samples] in a single call, which carries no state over."""
    # In bfloat16 on a CPU, XLA's YNNPACK fusions can turn a call this long into NaN, depending on what the heap held.
    plain = dtype == "bfloat16" and jax.default_backend() == "cpu"
    decode = jax.jit(_decode, compiler_options={"xla_cpu_experimental_ynn_fusion_type": ""} if plain else None)
    return np.asarray(decode(codec.model, codes)).reshape(-1, codec.channels).T


def _streamed(codec: Codec, codes: np.ndarray) -> np.ndarray:
    """Decodes codes to audio [channels, samples] as a stream, in chunks of uneven sizes."""
    ends, stream = np.cumsum(np.resize(_CHUNKS, len(codes))), codec.stream()
    return np.hstack([stream.push(chunk) for chunk in np.split(codes, ends[ends < len(codes)])])


def _decode(model: CodecModel, codes: jax.Array) -> jax.Array:
    return model.decode(codes, model.empty_decoder_state(1), Segments(*jnp.array([[0], [0], [len(codes)]])))[0]
