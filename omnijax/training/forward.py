"""Runs the served layers over whole sequences, with gradients: no cache, and with adapters and dropout."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from omnijax.models.layers import Linear, project
from omnijax.models.transformer import Layer, Transformer
from omnijax.pallas_kernels import rope_angles, rotate

PRODUCTS = ("qkv", "out", "up", "down")
"""Names the matrices of a layer, each of which LoRA adapts."""

Adapter = tuple[jax.Array, jax.Array]
"""Holds LoRA's matrices [rank, in] and [out, rank], already scaled. A stack of layers puts the layer axis first."""


@dataclasses.dataclass(frozen=True)
class Mode:
    """Says how a forward pass differs from the plain one."""

    remat: bool = False  # keeps only each layer's input for the backward pass
    dropout: float = 0.0
    key: jax.Array | None = None
    sharding: jax.sharding.Sharding | None = None  # of activations
    unroll: bool = False  # compiles each layer apart, with no loop over them


def run_layers(
    transformer: Transformer,
    x: jax.Array,
    positions: jax.Array,
    mask: jax.Array | None,
    adapters: Mapping[str, Adapter],
    mode: Mode,
) -> jax.Array:
    """Runs x [sequences, rows, width] through the layers and the final norm.

    A row sees the rows up to itself that `mask` [sequences, rows, rows] allows.
    """
    config, shape = transformer.config, x.shape
    positions = jnp.broadcast_to(positions, shape[:2]).reshape(-1)
    angles = rope_angles(positions, config.head_dim, config.rope_base, rounded=config.rounded_rope)

    def attend(
        query: jax.Array, key: jax.Array, value: jax.Array, cache: jax.Array, _: object
    ) -> tuple[jax.Array, ...]:
        heads = (rotate(query, *angles), rotate(key, *angles), value)
        query, key, value = (h.astype(value.dtype).reshape(*shape[:2], *h.shape[1:]) for h in heads)
        # Given groups of heads, XLA transposes their scores, which costs more than these copies.
        key, value = (jnp.repeat(h, config.heads // config.kv_heads, axis=2) for h in (key, value))
        allowed = None if mask is None else mask[:, None]
        attended = jax.nn.dot_product_attention(query, key, value, mask=allowed, is_causal=True)
        return attended.reshape(-1, *attended.shape[2:]), cache

    def run_layer(x: jax.Array, inputs: tuple[Layer, Mapping[str, Adapter], jax.Array]) -> tuple[jax.Array, None]:
        layer, adapters, index = inputs
        layer = jax.tree.map(lambda leaf: leaf, layer)  # A copy, whose products can be replaced.
        for number, name in enumerate(PRODUCTS):
            rate = mode.dropout if name in ("out", "down") else 0
            drop = functools.partial(_dropout, rate=rate, key=mode.key, site=1 + len(PRODUCTS) * index + number)
            vars(layer)[name] = functools.partial(_product, getattr(layer, name), adapters.get(name), drop)
        if mode.sharding:
            x = jax.lax.with_sharding_constraint(x, mode.sharding)
        return layer(x, jnp.zeros(()), index, attend)[0], None

    x = _dropout(x.reshape(-1, shape[-1]).astype(jnp.float32), mode.dropout, mode.key, site=0)
    body = jax.checkpoint(run_layer, prevent_cse=mode.unroll or config.layers == 1) if mode.remat else run_layer
    stacks = (transformer.layers, adapters, jnp.arange(config.layers))
    x, _ = jax.lax.scan(body, x, stacks, unroll=mode.unroll)  # type: ignore[arg-type]
    return (x if transformer.norm is None else transformer.norm(x)).reshape(shape)


def _product(
    linear: Linear, adapter: Adapter | None, drop: functools.partial, x: jax.Array, out_dtype: DTypeLike | None = None
) -> jax.Array:
    """Applies a linear layer, adds its adapter's product if it has one, and then applies dropout."""
    # The result is widened afterwards. Asking the product for float32 would put its two gradients in float32 too.
    y = linear(x)
    if adapter:
        y += project(project(x, adapter[0].astype(y.dtype)), adapter[1].astype(y.dtype))
    return drop(y.astype(out_dtype or y.dtype))


def _dropout(x: jax.Array, rate: float, key: jax.Array | None, site: jax.Array | int) -> jax.Array:
    """Applies dropout, with a mask that depends on `key` and on `site`, which numbers the place in the model."""
    if not rate or key is None:
        return x
    return jnp.where(jax.random.bernoulli(jax.random.fold_in(key, site), 1 - rate, x.shape), x / (1 - rate), 0)
