"""Defines the talker, the small Llama model that turns the thinker's spoken tokens into speech codes."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from omnijax.families.minicpm_o.thinker import head_rows
from omnijax.models.layers import Init, Linear, project
from omnijax.models.transformer import PagedTransformer, TransformerConfig

PENALISED_CODES = 16
"""The code penalty counts this many of the last codes."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TalkerConfig:
    """Describes the talker. Its last class is no code, and ends the speech."""

    transformer: TransformerConfig
    input_width: int  # the thinker's
    num_texts: int
    num_classes: int
    max_rows: int
    start_row: int  # These two are rows of its own table of text.
    text_end_row: int

    @property
    def end_code(self) -> int:
        """Returns the class that ends the speech."""
        return self.num_classes - 1


class Talker(nnx.Module):
    """Holds the talker's weights. Every method returns float32."""

    def __init__(self, config: TalkerConfig, init: Init) -> None:
        self.config, width = config, config.transformer.width
        self.text_table, self.code_table = init.matrix(config.num_texts, width), init.matrix(config.num_classes, width)
        self.narrow = Linear(config.input_width, width, init, bias=True)
        self.mix = Linear(width, width, init, bias=True)
        self.backbone = PagedTransformer(config.transformer, init)
        self.code_head = init.matrix(head_rows(config.num_classes), width)

    def text(self, ids: jax.Array) -> jax.Array:
        """Returns rows of its table of text."""
        return self.text_table[...][ids].astype(jnp.float32)

    def condition(self, ids: jax.Array, hidden: jax.Array) -> jax.Array:
        """Returns the backbone's input for spoken tokens, given the thinker's output once each of them was fed."""
        y = self.mix(jax.nn.relu(self.narrow(hidden, jnp.float32)), jnp.float32)
        return self.text(ids) + y / jnp.maximum(jnp.linalg.norm(y, axis=-1, keepdims=True), 1e-12)

    def embed(self, codes: jax.Array) -> jax.Array:
        """Returns the backbone's input for codes."""
        return self.code_table[...][codes].astype(jnp.float32)

    def scores(self, hidden: jax.Array) -> jax.Array:
        """Returns the raw scores of the class that follows each of the backbone's outputs."""
        return project(hidden, self.code_head[...], jnp.float32)[..., : self.config.num_classes]
