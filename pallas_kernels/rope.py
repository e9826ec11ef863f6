"""Rotary position embedding, in the split-half layout.

Checkpoints that rotate adjacent pairs have their q and k weights reordered at load, which
leaves every attention score unchanged, so this is the only layout in the project.
"""

import jax
import jax.numpy as jnp
import numpy as np


def rope_angles(positions: jax.Array, head_dim: int, base: float) -> tuple[jax.Array, jax.Array]:
    """Float32 (cos, sin), each [..., head_dim / 2]."""
    frequencies = (float(base) ** (-np.arange(0, head_dim, 2) / head_dim)).astype(np.float32)
    angles = positions[..., None].astype(jnp.float32) * frequencies
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rotates x [rows, heads, head_dim] by angles [rows or none, head_dim / 2]. Returns float32."""
    low, high = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    cos, sin = cos[..., None, :], sin[..., None, :]
    return jnp.concatenate([low * cos - high * sin, low * sin + high * cos], axis=-1)
