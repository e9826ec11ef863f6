"""Defines the audio encoder, for whole clips and for a microphone that comes a second at a time, and names its tensors.

As a stage it takes one piece of a clip a call. An item is the frames of one vector, each followed by 1 if it is real.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.backend.program import State
from omnijax.convert.audio_encoder import audio_encoder_config, audio_encoder_rules
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.table import NameTable, with_bias
from omnijax.engine.pipeline import Chunking, TransformStage
from omnijax.engine.plan import TransformPlan
from omnijax.families.minicpm_o.microphone import UNIT_SAMPLES, MelState, unit_features
from omnijax.models.audio_encoder import STRIDE, AudioEncoder, AudioEncoderConfig
from omnijax.models.layers import Init, Linear
from omnijax.models.transformer import Transformer
from omnijax.pallas_kernels import Segments, Spans, cross_memory, span_attention
from omnijax.pallas_kernels.blocks import block_attention

HEARING = "hearing"

_SHORT_PIECE_VECTORS = 80
_WHISPER_DEFAULTS = {"num_mel_bins": 80, "max_source_positions": 1500}  # transformers may leave these out of a config.


@dataclasses.dataclass(frozen=True, kw_only=True)
class HearingConfig:
    """Describes the encoder. In a whole clip, a row sees the rows up to the end of its own block."""

    encoder: AudioEncoderConfig
    pooled: int  # rows that are averaged into a vector
    block_rows: int
    output_width: int

    @property
    def unit_rows(self) -> int:
        """Returns how many rows one unit of a stream becomes."""
        return UNIT_SAMPLES // self.encoder.row_samples

    @property
    def unit_vectors(self) -> int:
        """Returns how many vectors one unit of a stream becomes."""
        return self.unit_rows // self.pooled

    @property
    def cached_units(self) -> int:
        """Returns after how many units a stream's cache is emptied. The authors count two spare rows in the next."""
        return max(-(-(self.encoder.rows - self.unit_rows - 2) // self.unit_rows), 1)

    def tokens(self, samples: int) -> int:
        """Returns how many vectors a clip becomes."""
        return -(-samples // self.encoder.row_samples) // self.pooled

    def requests(self, samples: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the stage's items for each piece of a mono clip. The clip's last item may be too short to count."""
        window, frames = self.encoder.window_samples, STRIDE * self.pooled
        for start in range(0, len(samples), window):
            features = self.encoder.mel.of_clip(samples[start : start + window], padded_to=window)
            marked = np.pad(features, ((0, 0), (0, 1)), constant_values=1)
            yield np.pad(marked, ((0, -len(marked) % frames), (0, 0))).reshape(-1, frames, marked.shape[1])


class HearingState(NamedTuple):
    """Holds what the encoder keeps of each slot's stream. Its size never changes."""

    mel: MelState
    cache: jax.Array


class BlockTransformer(Transformer):
    """Lets each row attend to its own block and to all earlier ones."""

    def clip(self, x: jax.Array, count: jax.Array, block_rows: int) -> jax.Array:
        """Runs one clip x [rows, width], of which the first `count` rows are real."""
        ends = jnp.minimum((jnp.arange(len(x)) // block_rows + 1) * block_rows, count)
        spans = Spans(jnp.zeros_like(ends), ends)

        def attend(query: jax.Array, key: jax.Array, value: jax.Array, cache: None, _: jax.Array) -> tuple:
            return span_attention(jnp.stack([query, key, value], axis=2), spans), cache

        return self._run(x, None, attend)[0]

    def blocks(
        self, x: jax.Array, cache: jax.Array, slot: jax.Array, position: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Runs the next block of each of several streams, x [streams, rows, width], as `block_attention` has it."""

        def attend(query: jax.Array, key: jax.Array, value: jax.Array, cache: jax.Array, layer: jax.Array) -> tuple:
            query, key, value = (part.reshape(*x.shape[:2], *part.shape[1:]) for part in (query, key, value))
            return block_attention(query, key, value, cache, layer, slot, position)

        hidden, cache = self._run(x.reshape(-1, x.shape[2]), cache, attend)
        return hidden.reshape(x.shape), cache


class Hearing(TransformStage):
    """Turns sound into the thinker's vectors."""

    item_dtype = "float32"

    def __init__(self, config: HearingConfig, init: Init) -> None:
        self.config, stack, most = config, config.encoder.transformer, config.encoder.rows // config.pooled
        self.encoder = AudioEncoder(config.encoder, init, BlockTransformer)
        self.up = Linear(stack.width, config.output_width, init, bias=True)
        self.out = Linear(config.output_width, config.output_width, init, bias=True)
        self.chunking = Chunking(1, sizes=tuple(sorted({min(_SHORT_PIECE_VECTORS, most), most})))
        self.item_shape = STRIDE * config.pooled, config.encoder.mel.bins + 1
        self.item_bytes = config.pooled * (6 * stack.ffn_width + 24 * stack.width + 6 * config.output_width)

    def init_state(self, plan: TransformPlan) -> State:
        return ()

    def step(self, state: State, items: jax.Array, segments: Segments) -> tuple[State, jax.Array]:
        return state, self.whole(items)

    def whole(self, items: jax.Array) -> jax.Array:
        """Returns a vector for each of one piece's items, which may be followed by items of zeros."""
        encoder, marked = self.encoder, items.reshape(1, -1, items.shape[2])
        frames = marked[:, :, -1].sum(axis=1).astype(jnp.int32)
        x = encoder.convolve(marked[:, :, :-1], frames)[0]
        x += encoder.positions[...][: len(x)]
        return self._vectors(encoder.transformer.clip(x, -(-frames[0] // STRIDE), self.config.block_rows))

    def empty_state(self, slots: int) -> HearingState:
        """Returns the state of that many streams."""
        config, stack = self.config, self.encoder.transformer
        rows = config.cached_units * config.unit_rows
        cache = cross_memory(stack.config.layers, slots, rows, stack.config.width, stack.dtype)
        return HearingState(MelState.empty(slots), cache)

    def listen(
        self, state: HearingState, samples: jax.Array, slot: jax.Array, unit: jax.Array
    ) -> tuple[HearingState, jax.Array]:
        """Takes the next unit of several streams, samples [streams, 16000], and returns [streams, vectors, width].

        `unit` counts a stream's units. Unit 0 ignores what its slot held, and a negative one is padding.
        """
        encoder, rows = self.encoder, self.config.unit_rows
        mel, features = unit_features(encoder.config.mel, state.mel, samples, slot, unit)
        # The first unit has no frames before it, so its convolutions begin with zeros there.
        is_first = (unit == 0)[:, None, None]
        x = encoder.convolve(jnp.where(is_first, jnp.roll(features, -STRIDE, axis=1), features))
        position = unit % self.config.cached_units * rows
        x = jnp.where(is_first, x[:, :rows], x[:, 1 : rows + 1])
        x += encoder.positions[...][position[:, None] + jnp.arange(rows)]
        hidden, cache = encoder.transformer.blocks(x, state.cache, jnp.where(unit < 0, -1, slot), position)
        return HearingState(mel, cache), self._vectors(hidden)

    def _vectors(self, hidden: jax.Array) -> jax.Array:
        # The last product is linear, so the rows may be averaged before it.
        wide = jax.nn.relu(self.up(hidden, jnp.float32))
        return self.out(wide.reshape(*wide.shape[:-2], -1, self.config.pooled, wide.shape[-1]).mean(-2), jnp.float32)


def hearing_config(settings: ConfigFile) -> HearingConfig:
    """Reads the encoder's sizes from config.json."""
    section = settings.section("audio_config")
    encoder = audio_encoder_config(ConfigFile({**_WHISPER_DEFAULTS, **section.values}, section.where))
    rows_per_s = encoder.mel.sample_rate // encoder.row_samples
    block_rows = int(settings.number("audio_chunk_length", default=1) * rows_per_s)
    config = HearingConfig(
        encoder=encoder,
        pooled=settings.integer("audio_pool_step", default=5),
        block_rows=block_rows if block_rows > 0 else encoder.rows,
        output_width=settings.integer("hidden_size"),
    )
    if config.unit_rows % config.pooled or encoder.rows % config.pooled or encoder.rows < config.unit_rows:
        rows = f"a second's {config.unit_rows} rows and the window's {encoder.rows}, which must be no fewer"
        raise settings.error(f"audio_pool_step = {config.pooled} must divide {rows}")
    return config


def hearing_table(config: HearingConfig) -> NameTable[Hearing]:
    """Returns the encoder's name table."""
    width, outputs = config.encoder.transformer.width, config.output_width
    rules = audio_encoder_rules(config.encoder, "apm", "encoder")
    rules |= with_bias("up", "audio_projection_layer.linear1", outputs, width)
    rules |= with_bias("out", "audio_projection_layer.linear2", outputs, outputs)
    return NameTable(functools.partial(Hearing, config), rules)
