"""Defines the audio encoder, as a stage that takes a few chunks of one clip a call, and names its tensors.

Chunks are independent of each other. An item is one: its frames of features, each followed by 1 if it is real.
"""

import dataclasses
import functools
from collections.abc import Container

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.backend.program import State
from omnijax.convert.audio_encoder import audio_encoder_rules, stack_config
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.table import NameTable, Part, Shape, tensor
from omnijax.engine.pipeline import Chunking, TransformStage
from omnijax.engine.plan import TransformPlan
from omnijax.models.audio_encoder import STRIDE, AudioEncoder, AudioEncoderConfig
from omnijax.models.layers import Init, Linear, Norm
from omnijax.models.mel import LogMel
from omnijax.pallas_kernels import Segments

HEARING = "hearing"
CHUNKS_A_CALL = (2, 8)

_SOURCE = "thinker.audio_tower"
_POOLED = 2  # rows that are averaged into a token


@dataclasses.dataclass(frozen=True)
class HearingConfig:
    """Describes the encoder, whose window is one chunk."""

    encoder: AudioEncoderConfig
    output_width: int

    @property
    def chunk_frames(self) -> int:
        """Returns how many frames of features a whole chunk has."""
        return STRIDE * self.encoder.rows

    def tokens(self, samples: int) -> int:
        """Returns how many tokens a clip becomes."""
        return -(-samples // self.encoder.row_samples) // _POOLED

    def items(self, samples: np.ndarray) -> np.ndarray:
        """Returns the stage's items for a mono clip at the features' rate."""
        features = self.encoder.mel.of_clip(samples)
        marked = np.pad(features, ((0, 0), (0, 1)), constant_values=1)
        padded = np.pad(marked, ((0, -len(marked) % self.chunk_frames), (0, 0)))
        return padded.reshape(-1, self.chunk_frames, padded.shape[1])


class Hearing(TransformStage):
    """Turns each chunk into the thinker's vectors, [tokens, width]. A short chunk's last ones mean nothing."""

    chunking, item_dtype = Chunking(1, sizes=CHUNKS_A_CALL), "float32"

    def __init__(self, config: HearingConfig, init: Init) -> None:
        stack = config.encoder.transformer
        self.encoder = AudioEncoder(config.encoder, init)
        self.norm = Norm(stack.width, stack.norm, stack.norm_eps, init)
        self.out = Linear(stack.width, config.output_width, init, bias=True)
        self.item_shape = config.chunk_frames, config.encoder.mel.bins + 1
        self.item_bytes = config.encoder.rows * (6 * stack.ffn_width + 24 * stack.width)

    def init_state(self, plan: TransformPlan) -> State:
        return ()

    def step(self, state: State, items: jax.Array, segments: Segments) -> tuple[State, jax.Array]:
        encoder, frames = self.encoder, items[:, :, -1].sum(axis=1).astype(jnp.int32)
        x = encoder.convolve(items[:, :, :-1], frames) + encoder.positions[...]
        x = encoder.transformer.ragged(x, -(-frames // STRIDE))
        pooled = self.norm(x.reshape(-1, _POOLED, x.shape[2]).mean(axis=1))
        return state, self.out(pooled, jnp.float32).reshape(len(x), x.shape[1] // _POOLED, -1)


def hearing_config(settings: ConfigFile) -> HearingConfig:
    """Reads the encoder's sizes from config.json."""
    section = settings.section("thinker_config").section("audio_config")
    if (rows := section.integer("n_window")) % _POOLED:
        raise section.error(f"n_window must be even, not {rows}")
    # The last norm comes after the rows are averaged.
    stack = dataclasses.replace(stack_config(section, "encoder"), final_norm=False)
    encoder = AudioEncoderConfig(LogMel(section.integer("num_mel_bins")), stack, rows)
    return HearingConfig(encoder, section.integer("output_dim"))


def hearing_table(settings: ConfigFile, stored: Container[str] = ()) -> NameTable[Hearing]:
    """Returns the encoder's name table. Its positions are not stored, so it computes them."""
    config = hearing_config(settings)
    width, outputs = config.encoder.transformer.width, config.output_width
    rules = audio_encoder_rules(config.encoder, _SOURCE, "encoder") | {
        "encoder.positions": Part({}, functools.partial(_sinusoids, config.encoder.rows, width)),
        **{f"norm.{kind}": tensor(f"{_SOURCE}.ln_post.{kind}", width) for kind in ("weight", "bias")},
        "out.weight": tensor(f"{_SOURCE}.proj.weight", outputs, width),
        "out.bias": tensor(f"{_SOURCE}.proj.bias", outputs),
    }
    rules = {path: rule for path, rule in rules.items() if not path.startswith("encoder.transformer.norm.")}
    unused: dict[str, Shape] = {f"{_SOURCE}.audio_bos_eos_token.weight": (2, outputs)}
    if (table := f"{_SOURCE}.positional_embedding.positional_embedding") in stored:
        section = settings.section("thinker_config").section("audio_config")
        unused[table] = section.integer("max_source_positions", default=1500), width
    return NameTable(functools.partial(Hearing, config), rules, unused)


def _sinusoids(rows: int, width: int) -> np.ndarray:
    angles = np.outer(np.arange(rows), 10000 ** -np.linspace(0, 1, width // 2))
    return np.hstack([np.sin(angles), np.cos(angles)])
