"""Compares Whisper with transformers', for `omnijax verify`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.api import Transcriber
from omnijax.api.inspecting import layer_output
from omnijax.api.transcriber_loading import load_transcriber
from omnijax.engine.plan import pages_for
from omnijax.families.whisper.model import Whisper
from omnijax.listening.steps import start
from omnijax.models.transformer import Transformer
from omnijax.pallas_kernels import Segments
from omnijax.verification.checks import NOT_IN_BFLOAT16, Check, peak_error, worst_row_error
from omnijax.verification.samples import buzzing_clip

_AGAINST = "transformers' Whisper"
_TOKENS, _SECONDS = 12, 4
_FEATURES_BOUND = 1e-3  # The weakest bins are 80 dB down, where float32 leaves both sides about four digits.


class Results(NamedTuple):
    """Holds what omnijax makes of a window and some tokens."""

    features: np.ndarray
    embedded: np.ndarray  # the input of the encoder's first layer
    logits: np.ndarray  # as the decoder's stage computes them
    whole_logits: np.ndarray  # as the aligners do


def results_of(model: Whisper, samples: np.ndarray, tokens: Sequence[int]) -> Results:
    """Runs a window that starts with these samples, and feeds the tokens to the decoder."""
    window = np.pad(samples, (0, model.config.encoder.window_samples - len(samples)))[None]
    return Results(*map(np.asarray, _run(model, window, np.array(tokens, np.int32))))


@jax.jit
def _run(model: Whisper, window: jax.Array, tokens: jax.Array) -> tuple[jax.Array, ...]:
    encoded, pages = model.encoder(window), pages_for(len(tokens))
    heard = model.remember(encoded)
    memory = jax.lax.dynamic_update_slice(model.empty_memory(1), heard, (0, 0, 0, 0))
    segments = Segments(*jnp.array([[0], [0], [len(tokens)]]))
    hidden, _ = model.read(tokens, model.decoder.empty_cache(pages), memory, segments, jnp.arange(pages)[None])
    whole, _ = model.read_whole(tokens[None], heard)
    features = model.config.encoder.mel(window)
    embedded = model.encoder.convolve(features) + model.encoder.positions[...]
    return features[0], embedded[0], model.logits(hidden), model.logits(whole[0])


def _layer_errors(stack: Transformer, theirs: Sequence[np.ndarray]) -> Iterator[float]:
    """Gives each layer PyTorch's input to it, and yields its error. The last one's output is normalised.

    A trained encoder magnifies rounding a hundredfold in a few rows, so its output after all the layers says little.
    """
    for index in range(stack.config.layers):
        yield worst_row_error(np.asarray(layer_output(stack, index, _whole, theirs[index])), theirs[index + 1])


def _whole(stack: Transformer, x: jax.Array) -> jax.Array:
    return stack.whole(x[None])[0][0]


def whisper_checks(model: str, folder: Path, dtype: str, bound: float) -> Iterator[Check]:
    """Yields the checks of a checkpoint, which transformers reads from `folder`."""
    from omnijax.verification.pytorch.whisper import TheirWhisper

    ears, theirs, rng = load_transcriber(model, dtype, max_streams=1), TheirWhisper(folder), np.random.default_rng(0)
    rate = ears.listener.sample_rate
    samples = buzzing_clip(rng, min(_SECONDS * rate, ears.listener.window_samples), rate)
    tokens = [theirs.model.config.decoder_start_token_id, *rng.integers(theirs.model.config.eos_token_id, size=15)]

    ours, (encoded, logits) = results_of(ears.model, samples, tokens), theirs.encoded_and_logits(samples, tokens)
    yield Check("features", _AGAINST, peak_error(ours.features, theirs.features(samples)), _FEATURES_BOUND)
    errors = [worst_row_error(ours.embedded, encoded[0]), *_layer_errors(ears.model.encoder.transformer, encoded)]
    yield Check("encoder's worst layer", _AGAINST, float(np.max(errors)), bound)
    yield Check("logits", _AGAINST, worst_row_error(ours.logits, logits), bound)
    yield Check("aligner's logits", _AGAINST, worst_row_error(ours.whole_logits, logits), bound)
    for name, timed in (("greedy tokens", False), ("greedy tokens with times", True)):
        if dtype != "float32":
            yield Check(name, note=NOT_IN_BFLOAT16)
        elif not hasattr(theirs.model.generation_config, "no_timestamps_token_id"):
            yield Check(name, note="transformers needs a generation_config.json that names the control tokens")
        else:
            drawn = theirs.greedy_tokens(samples, None, timed=timed, most=_TOKENS)
            yield Check(name, _AGAINST, float(greedy_tokens(ears, samples, timed, _TOKENS) != drawn))


def greedy_tokens(ears: Transcriber, samples: np.ndarray, timed: bool, most: int) -> list[int]:
    """Returns what the engine draws for a window, in the language that it detects."""
    return start(ears.engine, ears.listener.greedy_tokens(samples, timed=timed, most=most)).result()
