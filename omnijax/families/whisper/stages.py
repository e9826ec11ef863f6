"""Turns Whisper into stages: an encoder joined to a decoder, and beside them the aligners."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.backend.program import State
from omnijax.engine.pipeline import Chunking, GeneratorStage, Rows, TransformStage
from omnijax.engine.plan import GeneratorPlan, TransformPlan
from omnijax.families.whisper.drawing import Frame, Row, draw_token
from omnijax.families.whisper.model import Whisper
from omnijax.families.whisper.tokens import Controls
from omnijax.models.interfaces import Drawn
from omnijax.models.sampling import Sampling
from omnijax.pallas_kernels import Segments

ENCODER, DECODER, ALIGNER, SHORT_ALIGNER = "audio_encoder", "text_decoder", "aligner", "short_aligner"

_MEDIAN_WIDTH = 7


class WindowEncoder(TransformStage):
    """Encodes a stream's one item, a window of samples, into its slot of the memory. Its output means nothing."""

    chunking, item_dtype = Chunking(1), "float32"

    def __init__(self, model: Whisper) -> None:
        self.model, self.item_shape = model, (model.config.encoder.window_samples,)

    def init_state(self, plan: TransformPlan) -> State:
        return self.model.empty_memory(plan.slots + 1)  # The last slot takes the padding.

    def step(self, state: State, items: jax.Array, segments: Segments) -> tuple[State, jax.Array]:
        heard, slots = self.model.listen(items), jnp.where(segments.length > 0, segments.slot, state.shape[1] - 1)
        for index, slot in enumerate(slots):
            state = jax.lax.dynamic_update_slice(state, heard[:, index, None], (0, slot, 0, 0))
        return state, heard[-1, :, 0, :1].astype(jnp.float32)


class TextDecoder(GeneratorStage):
    """Draws the tokens of the window that its slot of the memory holds."""

    row_width, frame_width = len(Row._fields), len(Frame._fields)

    def __init__(self, model: Whisper, controls: Controls) -> None:
        self.model, self.controls, self.max_rows = model, controls, model.config.max_rows

    def init_state(self, plan: GeneratorPlan) -> State:
        return self.model.decoder.empty_cache(plan.pages)

    def step(self, state: State, rows: Rows, sampling: Sampling) -> tuple[State, Drawn]:
        hidden, state = self.model.read(rows.ids[:, 0], state, rows.memory, rows.segments, rows.page_table)
        last = rows.segments.end - 1
        return state, draw_token(self.model.logits(hidden[last]), Row(*rows.ids[last].T), sampling, self.controls)


class AlignerSize(NamedTuple):
    """Says how much one item of an aligner holds. An item is its counts, its tokens, and int16 samples in pairs."""

    tokens: int
    rows: int  # of the encoder
    row_samples: int

    def item(self, tokens: list[int], controls: int, samples: np.ndarray) -> np.ndarray:
        """Packs the tokens, of which the first `controls` are not text, and float samples."""
        item = np.zeros(3 + self.tokens + self.rows * self.row_samples // 2, np.int32)
        item[: 3 + len(tokens)] = [controls, len(tokens), -(-len(samples) // self.row_samples), *tokens]
        item[3 + self.tokens :].view(np.int16)[: len(samples)] = np.clip(samples * 32768, -32768, 32767)
        return item


class Aligner(TransformStage):
    """Reads a window with its text, and gives float16 [tokens, rows]: how strongly each token attends to each row."""

    chunking = Chunking(1)

    def __init__(self, model: Whisper, heads: tuple[tuple[int, int], ...], size: AlignerSize) -> None:
        self.model, self.heads, self.size = model, heads, size
        self.item_shape = size.item([], 0, np.zeros(0)).shape

    def init_state(self, plan: TransformPlan) -> State:
        return jnp.zeros(plan.slots, jnp.int32)  # It remembers nothing.

    def step(self, state: State, items: jax.Array, segments: Segments) -> tuple[State, jax.Array]:
        config, size = self.model.config, self.size
        counts, tokens, pairs = jnp.split(jnp.asarray(items), [3, 3 + size.tokens], axis=1)
        samples = jax.lax.bitcast_convert_type(pairs, jnp.int16).reshape(len(items), -1) / np.float32(32768)
        memory = self.model.listen(jnp.pad(samples, ((0, 0), (0, config.encoder.window_samples - samples.shape[1]))))
        _, queries = self.model.read_whole(jnp.maximum(tokens, 0), memory)

        keys = memory.reshape(*memory.shape[:3], -1, config.decoder.head_dim)
        query, key = (jnp.stack([x[layer, :, :, head] for layer, head in self.heads]) for x in (queries, keys))
        scores = jnp.einsum("hwtd,hwrd->hwtr", query, key, precision="highest", preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(scores * config.decoder.head_dim**-0.5)[..., : size.rows]

        # Each row's weights are standardised over the text, and smoothed along the sound.
        first, count, rows = counts.T[..., None, None]
        is_text = (jnp.arange(size.tokens)[:, None] >= first - 1) & (jnp.arange(size.tokens)[:, None] < count)
        spread = weights.std(axis=2, where=is_text, keepdims=True)
        standard = (weights - weights.mean(axis=2, where=is_text, keepdims=True)) / jnp.maximum(spread, 1e-20)
        is_sound = is_text & (jnp.arange(size.rows) < rows)
        return state, _running_median(jnp.where(is_sound, standard, 0)).mean(axis=0).astype(jnp.float16)


def _running_median(x: jax.Array) -> jax.Array:
    """Returns the median of each value and its neighbours on the last axis. Comparing in pairs needs no sort."""
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(_MEDIAN_WIDTH // 2,) * 2], mode="reflect")
    values = [padded[..., start : start + x.shape[-1]] for start in range(_MEDIAN_WIDTH)]
    for _ in range(_MEDIAN_WIDTH // 2):  # Each pass drops the largest.
        largest, *others = values
        values = []
        for value in others:
            values.append(jnp.minimum(largest, value))
            largest = jnp.maximum(largest, value)
    return functools.reduce(jnp.maximum, values)
