"""Defines the vision encoder, as a stage that takes one pair of frames a call, and names its tensors.

An item is a cell: a square of patches that becomes one token.
"""

import dataclasses
import functools
from collections.abc import Container

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.backend import runtime
from omnijax.backend.program import State
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.table import NameTable, Part, Rules, stacked, tensor
from omnijax.engine.pipeline import Chunking, TransformStage
from omnijax.engine.plan import TransformPlan
from omnijax.models.layers import Init, Linear
from omnijax.models.transformer import ACTIVATIONS, Transformer, TransformerConfig
from omnijax.pallas_kernels import Segments, Spans, rope_angles, rotate, span_attention
from omnijax.pallas_kernels.dispatch import current_implementation, runs_on_a_cpu

VISION = "vision"
SERVED_CELLS = 2048  # of the largest picture that a GPU compiles for in advance
CHANNELS = 3

_SOURCE = "thinker.visual"
_GPU_CELLS, _CPU_CELLS = (64, 256, 512, 768, 1280, SERVED_CELLS), (64, 256)
_FFN_ALIGNMENT = 64  # cuBLAS is several times slower on the published width, 3420.
_NOTES = 1 + 2 * CHANNELS  # words after a cell's pixels: the cells in a row, and each channel's mean and deviation


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionConfig:
    """Describes the encoder. A patch sees its window, but in `full_layers` its whole picture."""

    transformer: TransformerConfig
    full_layers: tuple[int, ...]
    patch: int  # pixels on a side
    frames: int  # in a patch
    merge: int  # patches on a cell's side
    window: int  # cells on a window's side
    output_width: int

    @property
    def cell(self) -> int:
        """Returns the pixels on a cell's side."""
        return self.patch * self.merge

    @property
    def cell_bytes(self) -> int:
        """Returns how many values a cell's pixels have."""
        return CHANNELS * self.frames * self.cell**2

    def items(self, frames: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
        """Packs uint8 [frames, height, width, 3] as the stage's items, with the values that normalise them."""
        rows, columns = frames.shape[1] // self.cell, frames.shape[2] // self.cell
        cut = frames.reshape(self.frames, rows, self.merge, self.patch, columns, self.merge, self.patch, CHANNELS)
        items = np.zeros((rows * columns, -(-self.cell_bytes // 4) + _NOTES), np.int32)
        items.view(np.uint8)[:, : self.cell_bytes] = cut.transpose(1, 4, 2, 5, 7, 0, 3, 6).reshape(len(items), -1)
        items[:, -_NOTES:] = columns, *np.concatenate([mean, deviation], dtype=np.float32).view(np.int32)
        return items


class PatchTransformer(Transformer):
    """Runs the patches of one picture, which are sorted by window."""

    def __call__(
        self, x: jax.Array, places: jax.Array, windows: Spans, picture: Spans, config: VisionConfig
    ) -> jax.Array:
        """Takes x [patches, width], and each patch's row and column as places [patches, 2]."""
        halves = rope_angles(places, self.config.head_dim // 2, self.config.rope_base)
        angles = [half.reshape(len(x), -1) for half in halves]
        is_full = jnp.asarray(np.isin(np.arange(self.config.layers), config.full_layers))
        is_plain_on_a_cpu = runs_on_a_cpu() and current_implementation() == "reference"

        def attend(query: jax.Array, key: jax.Array, value: jax.Array, cache: None, layer: jax.Array) -> tuple:
            qkv = jnp.stack([*(rotate(each, *angles).astype(value.dtype) for each in (query, key)), value], axis=2)
            if is_plain_on_a_cpu:  # That form saves work only if it is told how far a patch sees.
                near = functools.partial(span_attention, spans=windows, reach=(config.window * config.merge) ** 2)
                return jax.lax.cond(is_full[layer], functools.partial(span_attention, spans=picture), near, qkv), cache
            spans = Spans(*(jnp.where(is_full[layer], *edges) for edges in zip(picture, windows, strict=True)))
            return span_attention(qkv, spans), cache

        return self._run(x, None, attend)[0]


class Vision(TransformStage):
    """Turns the cells of one pair of frames, row by row, into the thinker's vectors."""

    def __init__(self, config: VisionConfig, init: Init) -> None:
        self.config, stack, patches = config, config.transformer, config.merge**2
        self.embed = Linear(config.cell_bytes // patches, stack.width, init)
        self.encoder = PatchTransformer(stack, init)
        self.up = Linear(patches * stack.width, patches * stack.width, init, bias=True)
        self.down = Linear(patches * stack.width, config.output_width, init, bias=True)
        self.item_shape = (-(-config.cell_bytes // 4) + _NOTES,)
        self.item_bytes = patches * (6 * stack.ffn_width + 24 * stack.width)
        self.chunking = Chunking(1, sizes=_GPU_CELLS if runtime.on_gpu() else _CPU_CELLS)

    def init_state(self, plan: TransformPlan) -> State:
        return ()

    def step(self, state: State, items: jax.Array, segments: Segments) -> tuple[State, jax.Array]:
        config, cells, count = self.config, len(items), segments.length[0]
        patches, columns = config.merge**2, jnp.maximum(items[0, -_NOTES], 1)
        rank, *window = _window_order(cells, count, columns, config.window)
        cell = jnp.zeros(cells, jnp.int32).at[rank].set(jnp.arange(cells), unique_indices=True)

        pixels = jax.lax.bitcast_convert_type(items[cell, :-_NOTES], jnp.uint8).reshape(cells, -1)
        pixels = pixels[:, : config.cell_bytes].reshape(cells * patches, CHANNELS, -1)
        mean, deviation = jax.lax.bitcast_convert_type(items[0, 1 - _NOTES :], jnp.float32).reshape(2, CHANNELS, 1)
        pixels = jnp.where(count > 0, (pixels / np.float32(255) - mean) / deviation, 0)
        corners = jnp.stack(jnp.divmod(cell, columns), axis=1) * config.merge
        places = (corners[:, None] + np.array(list(np.ndindex(config.merge, config.merge)))).reshape(-1, 2)

        def by_patch(*edges: jax.Array) -> Spans:
            return Spans(*(jnp.repeat(jnp.where(cell < count, edge, count) * patches, patches) for edge in edges))

        x = self.embed(pixels.reshape(cells * patches, -1), jnp.float32)
        x = self.encoder(x, places, by_patch(*(edge[cell] for edge in window)), by_patch(jnp.int32(0), count), config)
        merged = self.down(ACTIVATIONS["gelu"](self.up(x.reshape(cells, -1), jnp.float32)), jnp.float32)
        return state, merged[rank]


def vision_config(settings: ConfigFile) -> VisionConfig:
    """Reads the encoder's sizes from config.json."""
    section = settings.section("thinker_config").section("vision_config")
    section.choice("in_channels", CHANNELS)
    width, heads = section.integer("hidden_size"), section.integer("num_heads")
    patch, merge = section.integer("patch_size"), section.integer("spatial_merge_size")
    if width % (4 * heads):
        raise section.error(f"a width of {width} does not split into {heads} heads of a multiple of 4")
    stack = TransformerConfig(
        width=width,
        layers=section.integer("depth"),
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        ffn_width=-(-section.integer("intermediate_size") // _FFN_ALIGNMENT) * _FFN_ALIGNMENT,
        activation=section.choice("hidden_act", "silu"),
        norm="rms",
        norm_eps=1e-6,
        rope_base=10000,
        gated=True,
        bias=True,
        final_norm=True,
    )
    return VisionConfig(
        transformer=stack,
        full_layers=section.integers("fullatt_block_indexes", least=0),
        patch=patch,
        frames=section.integer("temporal_patch_size"),
        merge=merge,
        window=section.integer("window_size", least=patch * merge) // (patch * merge),
        output_width=section.integer("out_hidden_size"),
    )


def vision_table(settings: ConfigFile, stored: Container[str] = ()) -> NameTable[Vision]:
    """Returns the encoder's name table. It widens the feed-forward networks with zeros."""
    c = vision_config(settings)
    width, merged = c.transformer.width, c.merge**2 * c.transformer.width
    inner = settings.section("thinker_config").section("vision_config").integer("intermediate_size")

    def widened(*tensors: np.ndarray, axis: int = 0) -> np.ndarray:
        zeros = [(0, (c.transformer.ffn_width - inner) * (each == axis)) for each in range(tensors[0].ndim)]
        return np.concatenate([np.pad(each, zeros) for each in tensors])

    def layer(name: str) -> dict[str, Part]:
        parts = {
            "attention_norm.weight": tensor(f"{name}.norm1.weight", width),
            "ffn_norm.weight": tensor(f"{name}.norm2.weight", width),
            "down.weight": Part({f"{name}.mlp.down_proj.weight": (width, inner)}, functools.partial(widened, axis=1)),
            "down.bias": tensor(f"{name}.mlp.down_proj.bias", width),
        }
        for kind, row in (("weight", (width,)), ("bias", ())):
            qkv = {f"{name}.attn.{letter}.{kind}": (width, *row) for letter in "qkv"}
            parts[f"qkv.{kind}"] = Part(qkv, lambda *tensors: np.concatenate(tensors))
            parts[f"out.{kind}"] = tensor(f"{name}.attn.proj.{kind}", width, *row)
            parts[f"up.{kind}"] = Part({f"{name}.mlp.{x}_proj.{kind}": (inner, *row) for x in ("gate", "up")}, widened)
        return parts

    patch = {f"{_SOURCE}.patch_embed.proj.weight": (width, CHANNELS, c.frames, c.patch, c.patch)}
    rules: Rules = {
        "embed.weight": Part(patch, lambda weight: weight.reshape(width, -1)),
        **stacked("encoder.layers", (layer(f"{_SOURCE}.blocks.{index}") for index in range(c.transformer.layers))),
        "encoder.norm.weight": tensor(f"{_SOURCE}.merger.ln_q.weight", width),
    }
    for path, index, outputs in (("up", 0, merged), ("down", 2, c.output_width)):
        rules[f"{path}.weight"] = tensor(f"{_SOURCE}.merger.mlp.{index}.weight", outputs, merged)
        rules[f"{path}.bias"] = tensor(f"{_SOURCE}.merger.mlp.{index}.bias", outputs)
    return NameTable(functools.partial(Vision, c), rules)


def _window_order(cells: int, count: jax.Array, columns: jax.Array, side: int) -> tuple[jax.Array, ...]:
    """Returns each cell's place once they are sorted by window, and where its window then starts and ends.

    Windows at the right and bottom edges are smaller. The padding after `count` cells stays where it is.
    """
    index = jnp.arange(cells)
    row, column = jnp.divmod(index, columns)
    top, left = row // side * side, column // side * side
    height, width = jnp.minimum(count // columns - top, side), jnp.minimum(columns - left, side)
    start = top * columns + left * height
    return jnp.where(index < count, start + (row - top) * width + column - left, index), start, start + height * width
