"""Defines the project's one transformer. The backbone, depth model and codec stages are configurations of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from omnijax.models.layers import Init, Linear, Norm, NormKind, entries
from omnijax.pallas_kernels import (
    HeadNorms,
    Packing,
    Segments,
    Spans,
    dense_attention,
    frame_attention,
    frame_cache,
    linear,
    pack,
    paged_attention,
    paged_cache,
    ring_attention,
    ring_cache,
    rope_angles,
    span_attention,
)
from omnijax.pallas_kernels.activations import ACTIVATIONS
from omnijax.pallas_kernels.dispatch import choose, current_implementation, linear_rows
from omnijax.pallas_kernels.packing import pad_for_kernels
from omnijax.pallas_kernels.product import linear_obstacle
from omnijax.pallas_kernels.rope import Angles

Attend = Callable[..., tuple[jax.Array, jax.Array]]
"""Applies the position embedding and attends: (query, key, value, cache, layer) -> (result, cache)."""

Consult = Callable[[jax.Array, Any, jax.Array], tuple[jax.Array, Any]]
"""Attends over another model's output: (query, cache, layer) -> (result, cache)."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """Describes a stack of pre-norm layers."""

    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_width: int
    activation: str
    norm: NormKind
    norm_eps: float
    rope_base: float  # 0 where the input holds its positions
    gated: bool = False
    bias: bool = False
    qkv_bias: bool = False  # a bias on the queries, keys and values, even without `bias`
    rounded_rope: bool = False  # whether the cosines and sines are rounded to bfloat16
    qk_norm: bool = False
    layer_scale: bool = False
    final_norm: bool = False
    cross_attention: bool = False


class CrossAttention(nnx.Module):
    """Holds the queries' side of a layer's attention over another model's output."""

    def __init__(self, config: TransformerConfig, init: Init) -> None:
        self.head_dim, self.dtype = config.head_dim, jnp.dtype(init.dtype)
        self.norm = Norm(config.width, config.norm, config.norm_eps, init)
        self.query = Linear(config.width, config.heads * config.head_dim, init, bias=config.bias)
        self.out = Linear(config.heads * config.head_dim, config.width, init, bias=config.bias)

    def __call__(self, x: jax.Array, cache: Any, index: jax.Array, consult: Consult) -> tuple[jax.Array, Any]:
        query = self.query(self.norm(x, self.dtype)).reshape(len(x), -1, self.head_dim)
        attended, cache = consult(query, cache, index)
        return x + self.out(attended.reshape(len(x), -1), jnp.float32), cache


class Layer(nnx.Module):
    """Applies attention and then a feed-forward network, and adds each to the residual stream."""

    def __init__(self, config: TransformerConfig, init: Init) -> None:
        self.config = config
        self.dtype, self.stacked = jnp.dtype(init.dtype), bool(init.stack)
        self.attention_norm = Norm(config.width, config.norm, config.norm_eps, init)
        qkv_width = (config.heads + 2 * config.kv_heads) * config.head_dim
        self.qkv = Linear(config.width, qkv_width, init, bias=config.bias or config.qkv_bias)
        self.query_norm = Norm(config.head_dim, config.norm, config.norm_eps, init) if config.qk_norm else None
        self.key_norm = Norm(config.head_dim, config.norm, config.norm_eps, init) if config.qk_norm else None
        self.out = Linear(config.heads * config.head_dim, config.width, init, bias=config.bias)
        self.attention_scale = init.vector(config.width, 0.01) if config.layer_scale else None
        self.cross = CrossAttention(config, init) if config.cross_attention else None
        self.ffn_norm = Norm(config.width, config.norm, config.norm_eps, init)
        self.up = Linear(config.width, config.ffn_width * (2 if config.gated else 1), init, bias=config.bias)
        self.down = Linear(config.ffn_width, config.width, init, bias=config.bias)
        self.ffn_scale = init.vector(config.width, 0.01) if config.layer_scale else None

    def __call__(
        self,
        x: jax.Array,
        cache: jax.Array,
        index: jax.Array,
        attend: Attend,
        *,
        fuse_norms: bool = False,
        consult: Consult | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Runs x [rows, width] through layer `index`, and returns it with the new cache.

        With `fuse_norms`, `attend` is given the heads' RMS norms as `norms`, to apply itself.
        """
        with jax.named_scope("attention"):
            qkv = self.qkv(self.attention_norm(x, self.dtype))
            attended, cache = self._attend(qkv, cache, index, attend, fuse_norms)
            # With a float32 result, XLA adds x inside the matrix product.
            x += _scaled(self.out(attended, jnp.float32), self.attention_scale)
        if self.cross is not None and consult:
            with jax.named_scope("cross_attention"):
                x, cache = self.cross(x, cache, index, consult)
        with jax.named_scope("ffn"):
            x += _scaled(self.down(self._activate(self.up(self.ffn_norm(x, self.dtype))), jnp.float32), self.ffn_scale)
        return x, cache

    def fused(
        self, x: jax.Array, cache: jax.Array, index: jax.Array, attend: Attend, *, fuse_norms: bool = False
    ) -> tuple[jax.Array, jax.Array]:
        """Does what calling the layer does, with one `linear` for each matrix. It is called on a stack as a whole."""
        config, product = self.config, functools.partial(linear, layer=index if self.stacked else None)
        with jax.named_scope("attention"):
            qkv = product(x, self.qkv.weights(norm=self.attention_norm), dtype=self.dtype)
            attended, cache = self.at(index)._attend(qkv, cache, index, attend, fuse_norms)
            x = product(attended, self.out.weights(layer_scale=self.attention_scale), residual=x)
        with jax.named_scope("ffn"):
            up = self.up.weights(norm=self.ffn_norm)
            hidden = product(x, up, activation=config.activation, gated=config.gated, dtype=self.dtype)
            return product(hidden, self.down.weights(layer_scale=self.ffn_scale), residual=x), cache

    def can_fuse(self, rows: int) -> bool:
        """Tells whether the `linear` kernel is to be used at this many rows, and takes all four matrices."""
        if self.dtype != jnp.bfloat16 or self.cross is not None:
            return False
        if rows > linear_rows(int8=self.qkv.weights().matrix.dtype == jnp.int8):
            return False
        obstacles = (
            linear_obstacle(product.weights().matrix, gated=self.config.gated and product is self.up)
            for product in (self.qkv, self.out, self.up, self.down)
        )
        return choose("linear", None, next(filter(None, obstacles), None)) != "reference"

    def at(self, index: jax.Array) -> "Layer":
        """Returns layer `index` of a stack. A layer that has arrays of its own returns itself."""
        return entries(self, index) if self.stacked else self

    def _attend(
        self, qkv: jax.Array, cache: jax.Array, index: jax.Array, attend: Attend, fuse_norms: bool
    ) -> tuple[jax.Array, jax.Array]:
        config = self.config
        heads = qkv.reshape(len(qkv), -1, config.head_dim)
        query, key, value = jnp.split(heads, [config.heads, config.heads + config.kv_heads], axis=1)
        if self.query_norm is not None and self.key_norm is not None:
            if fuse_norms and config.norm == "rms":
                norms = HeadNorms(self.query_norm.weight[...], self.key_norm.weight[...], config.norm_eps)
                attend = functools.partial(attend, norms=norms)
            else:
                query, key = self.query_norm(query), self.key_norm(key)
        attended, cache = attend(query, key, value, cache, index)
        return attended.reshape(len(qkv), -1), cache

    def _activate(self, hidden: jax.Array) -> jax.Array:
        config = self.config
        if config.gated:
            gate, value = jnp.split(hidden.astype(jnp.float32), 2, axis=-1)
            return ACTIVATIONS[config.activation](gate) * value
        fast = hidden.dtype == jnp.bfloat16 and current_implementation() != "reference"
        if config.activation == "gelu" and fast and (len(hidden) > config.width or not self.stacked):
            # cuBLAS applies the tanh form inside the product. It is within 5e-4 of the exact one, less than
            # bfloat16's rounding of a result near 1. XLA then copies stacked weights out, which few rows do not repay.
            return jax.nn.gelu(hidden, approximate=True)
        return ACTIVATIONS[config.activation](hidden.astype(jnp.float32))


class Transformer(nnx.Module):
    """Runs rows [rows, width] through the layers. Subclasses say which keys a row attends to."""

    def __init__(self, config: TransformerConfig, init: Init) -> None:
        self.config = config
        self.dtype = jnp.dtype(init.dtype)
        self.layers: Layer | nnx.List[Layer] = Layer(config, init.stacked(config.layers))
        self.norm = Norm(config.width, config.norm, config.norm_eps, init) if config.final_norm else None

    def unstack(self) -> None:
        """Gives each layer arrays of its own, in place.

        Compiling then takes about twice as long. In return XLA never copies a matrix out of its stack.
        """

        @jax.jit
        def take(layers: Layer, index: int) -> Layer:
            layer = jax.tree.map(lambda x: x[index], layers)
            layer.stacked = False
            return layer

        self.layers = nnx.List([take(self.layers, index) for index in range(self.config.layers)])

    def _run(
        self, x: jax.Array, cache: Any, attend: Attend, *, fuse_norms: bool = False, consult: Consult | None = None
    ) -> tuple[jax.Array, Any]:
        def run_layer(
            layer: Layer, index: jax.Array, carry: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            if layer.can_fuse(len(x)):
                return layer.fused(*carry, index, attend, fuse_norms=fuse_norms)
            return layer.at(index)(*carry, index, attend, fuse_norms=fuse_norms, consult=consult)

        x = x.astype(jnp.float32)
        if isinstance(self.layers, Layer):
            # A loop over stacked layers compiles once for all of them.
            x, cache = jax.lax.fori_loop(0, self.config.layers, functools.partial(run_layer, self.layers), (x, cache))
        else:
            for index, layer in enumerate(self.layers):
                x, cache = run_layer(layer, jnp.int32(index), (x, cache))
        return (x if self.norm is None else self.norm(x)), cache

    def whole(
        self, x: jax.Array, *, causal: bool = False, consult: Consult | None = None, notes: Any = None
    ) -> tuple[jax.Array, Any]:
        """Runs whole sequences x [sequences, rows, width], which hold their positions, with no cache.

        `consult` is given `notes` in place of a cache, and what it makes of them is returned with the result.
        """

        def attend(query: jax.Array, key: jax.Array, value: jax.Array, notes: Any, _: jax.Array) -> tuple[Any, Any]:
            heads = (part.reshape(*x.shape[:2], *part.shape[1:]) for part in (query, key, value))
            return dense_attention(*heads, causal=causal), notes

        hidden, notes = self._run(x.reshape(-1, x.shape[-1]), notes, attend, consult=consult)
        return hidden.reshape(x.shape), notes

    def ragged(self, x: jax.Array, lengths: jax.Array) -> jax.Array:
        """Runs whole sequences as `whole` does, but only the first `lengths` rows of each are attended to."""
        rows, first = x.shape[1], x.shape[1] * jnp.arange(len(x))
        spans = Spans(jnp.repeat(first, rows), jnp.repeat(first + lengths, rows))

        def attend(query: jax.Array, key: jax.Array, value: jax.Array, cache: None, _: jax.Array) -> tuple[Any, Any]:
            return span_attention(jnp.stack([query, key, value], axis=2), spans, reach=rows), cache

        return self._run(x.reshape(-1, x.shape[-1]), None, attend)[0].reshape(x.shape)

    def _angles(self, packing: Packing) -> tuple[jax.Array, jax.Array] | None:
        if not self.config.rope_base:
            return None
        config = self.config
        return rope_angles(packing.rows.position, config.head_dim, config.rope_base, rounded=config.rounded_rope)


class PagedTransformer(Transformer):
    """Lets each row attend to its whole stream so far, in a paged cache. It is a talker's backbone."""

    def empty_cache(self, pages: int) -> jax.Array:
        """Returns a pool of `pages` pages, shared by all streams."""
        return paged_cache(self.config.layers, pages, self.config.kv_heads * self.config.head_dim, self.dtype)

    def __call__(
        self,
        x: jax.Array,
        cache: jax.Array,
        segments: Segments,
        page_table: jax.Array,
        consult: Consult | None = None,
        *,
        angles: Angles | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Runs the rows. They are rotated by `angles` if given, and otherwise by their places in their streams."""
        packing = pack(segments, len(x), group=self.config.heads // self.config.kv_heads)
        kernel = functools.partial(
            paged_attention, packing=packing, page_table=page_table, angles=angles or self._angles(packing)
        )
        return self._run(x, cache, kernel, fuse_norms=True, consult=consult)


class WindowedTransformer(Transformer):
    """Lets each row attend to the last `window` rows of its stream, itself included. It is a codec's stage."""

    def __init__(self, config: TransformerConfig, window: int, init: Init) -> None:
        super().__init__(config, init)
        self.window = window

    def empty_cache(self, slots: int) -> jax.Array:
        """Returns a cache with one ring for each slot."""
        config = self.config
        return ring_cache(config.layers, slots, self.window, config.heads * config.head_dim, self.dtype)

    def __call__(self, x: jax.Array, cache: jax.Array, segments: Segments) -> tuple[jax.Array, jax.Array]:
        # Padding the rows once here saves padding them in every layer.
        padded = x if current_implementation() == "reference" else pad_for_kernels(x)
        packing = pack(segments, len(padded))
        kernel = functools.partial(ring_attention, packing=packing, window=self.window, angles=self._angles(packing))
        padded, cache = self._run(padded, cache, kernel)
        return padded[: len(x)], cache


class DepthTransformer(Transformer):
    """Runs one row per stream, all at one position, and attends only within the current frame."""

    def empty_cache(self, positions: int, streams: int) -> jax.Array:
        """Returns a cache with room for one frame of each stream."""
        config = self.config
        return frame_cache(config.layers, positions, streams, config.heads, config.head_dim, self.dtype)

    def __call__(self, x: jax.Array, cache: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        config = self.config

        def attend(
            query: jax.Array, key: jax.Array, value: jax.Array, cache: jax.Array, layer: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            if config.kv_heads < config.heads:  # A frame has so few keys that a copy for each head costs nothing.
                key, value = (jnp.repeat(x, config.heads // config.kv_heads, axis=1) for x in (key, value))
            query, key = query.astype(value.dtype), key.astype(value.dtype)
            return frame_attention(
                query, key, value, cache, layer, position, rope_base=config.rope_base, rounded_rope=config.rounded_rope
            )

        return self._run(x, cache, attend)


def _scaled(x: jax.Array, scale: nnx.Param | None) -> jax.Array:
    return x if scale is None else x * scale[...]
