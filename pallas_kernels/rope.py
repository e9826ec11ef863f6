"""Applies rotary position embedding (RoPE), in the split-half layout.

Checkpoints that rotate adjacent pairs have their q and k weights reordered at load, which
leaves every attention score unchanged, so this is the only layout in the project.
"""

import jax
import jax.numpy as jnp
import numpy as np

Angles = tuple[jax.Array, jax.Array]


def rope_frequencies(head_dim: int, base: float, *, rounded: bool = False) -> np.ndarray:
    """Returns the rotation of each pair in radians per position, float32 [head_dim / 2].

    For `rounded` angles each step is rounded as PyTorch rounds it, since the last bit can tip a rounding to bfloat16.
    """
    if rounded:
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
        return 1 / (float(base) ** exponents.astype(np.float64)).astype(np.float32)
    return (float(base) ** (-np.arange(0, head_dim, 2) / head_dim)).astype(np.float32)


def rope_angles(positions: jax.Array, head_dim: int, base: float, *, rounded: bool = False) -> Angles:
    """Returns the cosines and sines that rotate to `positions`, each float32 [..., head_dim / 2].

    With `rounded` they have the precision of bfloat16, for a model that has learnt with such a table.
    """
    angles = positions[..., None].astype(jnp.float32) * rope_frequencies(head_dim, base, rounded=rounded)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    if rounded:  # XLA would drop a cast there and back.
        cos, sin = (jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7) for x in (cos, sin))
    return cos, sin


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rotates x [rows, heads, head_dim] by angles [rows or none, head_dim / 2]. Returns float32."""
    # With no split and no concatenation this is one elementwise pass, which XLA vectorises and fuses.
    halves = x.astype(jnp.float32).reshape(*x.shape[:-1], 2, -1)
    cos, sin = cos[..., None, None, :], sin[..., None, None, :]
    return (halves * cos + jnp.flip(halves, -2) * sin * np.array([[-1], [1]], np.float32)).reshape(x.shape)
