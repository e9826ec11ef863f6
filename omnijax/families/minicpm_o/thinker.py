"""Defines the thinker, the Qwen3 model that reads text, sound and pictures, and writes the text."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from omnijax.models.layers import Init, project
from omnijax.models.transformer import PagedTransformer, TransformerConfig

_HEAD_ALIGNMENT = 64


def head_rows(classes: int) -> int:
    """Returns how many rows hold a head. On a GPU, XLA would copy one of the published size in each step, to pad it."""
    return classes + -classes % _HEAD_ALIGNMENT


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThinkerConfig:
    """Describes the thinker."""

    transformer: TransformerConfig
    vocab_size: int
    max_rows: int


class Thinker(nnx.Module):
    """Holds the thinker's weights."""

    def __init__(self, config: ThinkerConfig, init: Init) -> None:
        self.config, width = config, config.transformer.width
        self.text_table = init.matrix(config.vocab_size, width)
        self.text_head = init.matrix(head_rows(config.vocab_size), width)
        self.backbone = PagedTransformer(config.transformer, init)

    def embed(self, ids: jax.Array) -> jax.Array:
        """Returns the backbone's input for tokens, in float32."""
        return self.text_table[...][ids].astype(jnp.float32)

    def scores(self, hidden: jax.Array) -> jax.Array:
        """Returns the raw scores of the token that follows each of the backbone's outputs."""
        return project(hidden, self.text_head[...], jnp.float32)[..., : self.config.vocab_size]
