"""Computes attention within whole sequences of one length, with no cache."""

import jax
import jax.numpy as jnp

from omnijax.pallas_kernels.dispatch import Implementation, choose, wgmma_obstacle
from omnijax.pallas_kernels.tiled import MASKED


def dense_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    causal: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Attends each query over its sequence's keys: all of them, or with `causal` those up to its own row.

    All three are [sequences, rows, heads, head_dim]. Where the kernels run, this is cuDNN's fused attention.
    """
    if choose("dense_attention", implementation, wgmma_obstacle(value)) != "reference":
        return jax.nn.dot_product_attention(query, key, value, is_causal=causal, implementation="cudnn")
    precision = "highest" if query.dtype == jnp.float32 else None

    def one_head(parts: tuple[jax.Array, ...]) -> jax.Array:
        query, key, value = parts
        scores = jnp.einsum("sqd,skd->sqk", query, key, precision=precision, preferred_element_type=jnp.float32)
        if causal:
            scores = jnp.where(jnp.tri(scores.shape[1], scores.shape[2], dtype=bool), scores, MASKED)
        weights = jnp.exp((scores - scores.max(axis=-1, keepdims=True)) * query.shape[-1] ** -0.5)
        mixed = jnp.matmul(weights.astype(value.dtype), value, precision=precision, preferred_element_type=jnp.float32)
        return (mixed / weights.sum(axis=-1, keepdims=True)).astype(value.dtype)

    # A head at a time, so that the scores stay small.
    return jnp.moveaxis(jax.lax.map(one_head, tuple(jnp.moveaxis(x, 2, 0) for x in (query, key, value))), 0, 2)
