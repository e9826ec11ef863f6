"""Defines the vision encoder, which is SigLIP and a resampler, and names its tensors.

An item is a patch: its pixels as bytes, then its row, its column, and one more than its row in the table of positions.
An item of zeros is padding. As a stage, the encoder takes one overview or slice a call.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from omnijax.backend.program import State
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.table import NameTable, Part, Rules, joined, stacked, tensor, under, with_bias
from omnijax.engine.pipeline import Chunking, TransformStage
from omnijax.engine.plan import TransformPlan
from omnijax.families.minicpm_o.slicing import MAX_ASPECT, USUAL_ASPECT, Slicing
from omnijax.models.layers import Init, Linear, Norm
from omnijax.models.transformer import Transformer, TransformerConfig
from omnijax.pallas_kernels import Segments
from omnijax.pallas_kernels.tiled import MASKED

VISION = "vision"

_CHANNELS, _NOTES = 3, 3
_RESAMPLER_HEAD_DIM, _RESAMPLER_EPS = 128, 1e-6


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionConfig:
    """Describes the encoder, which turns a piece of any size into `queries` vectors."""

    transformer: TransformerConfig
    patch: int  # pixels on a side
    side: int  # of the square table of positions
    resolution: int  # the side of a square piece, in pixels
    queries: int
    output_width: int

    @property
    def patch_bytes(self) -> int:
        """Returns how many values a patch's pixels have."""
        return _CHANNELS * self.patch**2

    @property
    def item_words(self) -> int:
        """Returns how many int32 words an item has."""
        return -(-self.patch_bytes // 4) + _NOTES

    def patches(self, aspect: float = USUAL_ASPECT) -> int:
        """Returns how many items hold any piece whose sides differ by at most this factor."""
        return Slicing(self.resolution, self.patch).most_patches(aspect)

    def request(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the stage's items for one piece: never fewer than `patches()`, over which its output is spread."""
        items = self.items(pixels)
        return np.pad(items, ((0, max(self.patches() - len(items), 0)), (0, 0)))

    def vectors(self, output: np.ndarray) -> np.ndarray:
        """Returns a piece's vectors [queries, width], given the stage's output for it."""
        return output.reshape(-1)[: self.queries * self.output_width].reshape(self.queries, -1)

    def items(self, pixels: np.ndarray) -> np.ndarray:
        """Packs one piece, uint8 [height, width, 3], as int32 [patches, words]."""
        rows, columns = len(pixels) // self.patch, pixels.shape[1] // self.patch
        patches = pixels.reshape(rows, self.patch, columns, -1).swapaxes(1, 2).reshape(rows * columns, -1)
        items = np.zeros((rows * columns, self.item_words), np.int32)
        items.view(np.uint8)[:, : self.patch_bytes] = patches
        items[:, -_NOTES:-1] = np.indices((rows, columns)).reshape(2, -1).T
        items[:, -1] = (1 + self.side * buckets(rows, self.side)[:, None] + buckets(columns, self.side)).reshape(-1)
        return items


def buckets(count: int, side: int) -> np.ndarray:
    """Returns which of `side` stored positions each of `count` patches takes, with the authors' rounding."""
    places = np.arange(count, dtype=np.float32) * np.float32(1 / count)
    return np.searchsorted((np.arange(1, side) / side).astype(np.float32), places, side="right")


class Resampler(nnx.Module):
    """Lets a few learnt queries attend over a piece's patches."""

    def __init__(self, config: VisionConfig, init: Init) -> None:
        width = config.output_width
        self.queries = init.in_float32().matrix(config.queries, width)
        self.widen = Linear(config.transformer.width, width, init)
        self.query_norm, self.patch_norm, self.out_norm = (Norm(width, "layer", _RESAMPLER_EPS, init) for _ in range(3))
        self.query, self.key, self.value, self.out = (Linear(width, width, init, bias=True) for _ in range(4))
        self.last = Linear(width, width, init)

    def __call__(self, x: jax.Array, places: jax.Array, is_real: jax.Array) -> jax.Array:
        """Turns x [pieces, patches, width], with each patch's row and column, into [pieces, queries, output width]."""
        queries, width = self.queries.shape
        angles = places[..., ::-1, None] * (10000 ** -np.linspace(0, 1, width // 4, endpoint=False)).astype(np.float32)
        position = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-2).reshape(-1, width)
        z = self.patch_norm(self.widen(x.reshape(-1, x.shape[2]), jnp.float32))
        query = self.query(self.query_norm(self.queries[...])).reshape(queries, -1, _RESAMPLER_HEAD_DIM)
        key, value = (each.reshape(*x.shape[:2], *query.shape[1:]) for each in (self.key(z + position), self.value(z)))
        precision = "highest" if key.dtype == jnp.float32 else None
        scores = jnp.einsum("qhd,pkhd->phqk", query, key, precision=precision, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(jnp.where(is_real[:, None, None], scores * _RESAMPLER_HEAD_DIM**-0.5, MASKED))
        mixed = jnp.einsum("phqk,pkhd->pqhd", weights.astype(value.dtype), value, precision=precision)
        result = self.last(self.out_norm(self.out(mixed.reshape(-1, width), jnp.float32)), jnp.float32)
        return result.reshape(len(x), queries, width)


class Vision(TransformStage):
    """Turns overviews and slices into the thinker's vectors."""

    def __init__(self, config: VisionConfig, init: Init) -> None:
        self.config, stack = config, config.transformer
        self.embed = Linear(config.patch_bytes, stack.width, init, bias=True)
        self.positions = init.matrix(config.side**2, stack.width)
        self.encoder = Transformer(stack, init)
        self.resampler = Resampler(config, init)
        sizes = {config.patches(), config.patches(MAX_ASPECT)}
        self.chunking, self.item_shape = Chunking(1, sizes=tuple(sorted(sizes))), (config.item_words,)
        self.item_bytes = 6 * stack.ffn_width + 32 * stack.width + 24 * config.output_width

    def __call__(self, items: jax.Array) -> jax.Array:
        """Encodes items [pieces, patches, words] to float32 [pieces, queries, output width]."""
        pixels = jax.lax.bitcast_convert_type(items[..., :-_NOTES], jnp.uint8).reshape(*items.shape[:2], -1)
        x = self.embed((pixels[..., : self.config.patch_bytes] / np.float32(255) - 0.5) / 0.5, jnp.float32)
        is_real = items[..., -1] > 0
        x += self.positions[...][jnp.maximum(items[..., -1] - 1, 0)]
        return self.resampler(self.encoder.ragged(x, is_real.sum(axis=1)), items[..., -_NOTES:-1], is_real)

    def init_state(self, plan: TransformPlan) -> State:
        return ()

    def step(self, state: State, items: jax.Array, segments: Segments) -> tuple[State, jax.Array]:
        values = self(items[None]).reshape(-1)
        each = -(-len(values) // self.config.patches())  # A stage gives an item for each that it takes.
        return state, jnp.pad(values, (0, len(items) * each - len(values))).reshape(len(items), each)


def vision_config(settings: ConfigFile) -> VisionConfig:
    """Reads the encoder's sizes from config.json."""
    section = settings.section("vision_config")
    section.choice("num_channels", _CHANNELS)
    section.choice("hidden_act", "gelu_pytorch_tanh", "gelu_new")
    width, heads, patch = (section.integer(key) for key in ("hidden_size", "num_attention_heads", "patch_size"))
    if width % heads:
        raise section.error(f"a width of {width} does not split into {heads} heads")
    if (output_width := settings.integer("hidden_size")) % _RESAMPLER_HEAD_DIM:
        raise settings.error(f"hidden_size = {output_width} does not split into the resampler's heads of 128")
    dropped = int(settings.choice("drop_vision_last_layer", True, False))
    stack = TransformerConfig(
        width=width,
        layers=section.integer("num_hidden_layers", least=1 + dropped) - dropped,
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        ffn_width=section.integer("intermediate_size"),
        activation="gelu_new",
        norm="layer",
        norm_eps=section.number("layer_norm_eps", default=1e-6),
        rope_base=0,
        bias=True,
        final_norm=True,
    )
    return VisionConfig(
        transformer=stack,
        patch=patch,
        side=section.integer("image_size", least=patch) // patch,
        resolution=settings.section("slice_config", optional=True).integer("scale_resolution", default=448),
        queries=settings.integer("query_num", default=64),
        output_width=output_width,
    )


def vision_table(c: VisionConfig) -> NameTable[Vision]:
    """Returns the encoder's name table."""
    width, inner = c.transformer.width, c.transformer.ffn_width

    def layer(name: str) -> dict[str, Part]:
        projections = [f"{name}.self_attn.{letter}_proj" for letter in "qkv"]
        return {
            **with_bias("attention_norm", f"{name}.layer_norm1", width),
            "qkv.weight": joined(*(tensor(f"{each}.weight", width, width) for each in projections)),
            "qkv.bias": joined(*(tensor(f"{each}.bias", width) for each in projections)),
            **with_bias("out", f"{name}.self_attn.out_proj", width, width),
            **with_bias("ffn_norm", f"{name}.layer_norm2", width),
            **with_bias("up", f"{name}.mlp.fc1", inner, width),
            **with_bias("down", f"{name}.mlp.fc2", width, inner),
        }

    kernel = {"vpm.embeddings.patch_embedding.weight": (width, _CHANNELS, c.patch, c.patch)}
    rules: Rules = {
        "embed.weight": Part(kernel, lambda weight: np.moveaxis(weight, 1, -1).reshape(width, -1)),
        "embed.bias": tensor("vpm.embeddings.patch_embedding.bias", width),
        "positions": tensor("vpm.embeddings.position_embedding.weight", c.side**2, width),
        **stacked("encoder.layers", (layer(f"vpm.encoder.layers.{index}") for index in range(c.transformer.layers))),
        **with_bias("encoder.norm", "vpm.post_layernorm", width),
        **under("resampler", _resampler_rules(c)),
    }
    return NameTable(functools.partial(Vision, c), rules)


def _resampler_rules(c: VisionConfig) -> dict[str, Part]:
    width = c.output_width

    def third(index: int, whole: np.ndarray) -> np.ndarray:
        return np.split(whole, 3)[index]

    rules = {
        "queries": tensor("resampler.query", c.queries, width),
        "widen.weight": tensor("resampler.kv_proj.weight", width, c.transformer.width),
        **with_bias("query_norm", "resampler.ln_q", width),
        **with_bias("patch_norm", "resampler.ln_kv", width),
        **with_bias("out_norm", "resampler.ln_post", width),
        **with_bias("out", "resampler.attn.out_proj", width, width),
        "last.weight": Part({"resampler.proj": (width, width)}, np.transpose),
    }
    for index, path in enumerate(("query", "key", "value")):
        for kind, shape in (("weight", (3 * width, width)), ("bias", (3 * width,))):
            rules[f"{path}.{kind}"] = Part({f"resampler.attn.in_proj_{kind}": shape}, functools.partial(third, index))
    return rules
