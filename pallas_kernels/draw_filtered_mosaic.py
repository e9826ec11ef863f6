"""Draws one token for each stream where top-k and top-p come before the temperature. Each stream has a thread block."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from omnijax.pallas_kernels.common_mosaic import Ref, kernel

_ALIGNMENT = 512  # Each thread then loads four values at a time.


def draw_filtered_kernel(
    logits: jax.Array, noise: jax.Array, temperature: jax.Array, top_k: jax.Array, top_p: jax.Array, implementation: str
) -> jax.Array:
    """Draws a token for each stream, the same one as `omnijax.models.sampling.draw_filtered`.

    `logits` and `noise` are [streams, size]. The sampling settings and the result are [streams].
    """
    streams, tokens = logits.shape
    size = tokens + -tokens % _ALIGNMENT
    layout, padding = plgpu.Layout.WG_STRIDED((size,), vec_size=4), ((0, 0), (0, size - tokens))

    def body(logits: Ref, noise: Ref, settings: list[Ref], out: Ref) -> None:
        stream = lax.axis_index("stream")
        temperature, top_k, top_p = (setting[stream].astype(jnp.float32) for setting in settings)
        x, gumbel = (plgpu.load(ref.at[stream], layout=layout) for ref in (logits, noise))
        index = plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=layout).astype(jnp.float32)
        gap = x.max() - x
        mass = jnp.exp(-gap)
        allowed_mass, allowed_count = mass.sum() * jnp.where(top_p < 1, top_p, 2.0), jnp.where(top_k > 0, top_k, size)

        # The filter keeps the first few in order of rank. The winner among all is their winner too, if it is one of
        # them. If not, those before it race again. A few rounds do, since each drops a random share.
        def race(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            scores = state[0]
            winner = -jnp.where(scores == scores.max(), -index, -size).max()
            its_gap = jnp.where(index == winner, gap, 0.0).max()
            before = (gap < its_gap) | ((gap == its_gap) & (index < winner))
            rank, mass_so_far = (
                jnp.where(before, 1.0, 0.0).sum(),
                jnp.where(before | (index == winner), mass, 0.0).sum(),
            )
            is_dropped = (rank > 0) & ((rank >= allowed_count) | (mass_so_far > allowed_mass))
            return jnp.where(before, scores, -jnp.inf), winner, is_dropped.astype(jnp.int32)

        scores = gumbel * jnp.where(temperature > 0, 1.0, 0.0) - gap / jnp.where(temperature > 0, temperature, 1.0)
        first: tuple[jax.Array, ...] = (scores, jnp.float32(0), jnp.int32(1))
        _, winner, _ = lax.while_loop(lambda state: state[2] > 0, race, first)
        out[stream] = jnp.clip(winner.astype(jnp.int32), 0, tokens - 1)

    return kernel(
        body,
        "draw_filtered",
        hopper=implementation == "mosaic",
        # XLA may have a kernel write into a slice of a larger array, and Mosaic needs that aligned to 256 bytes.
        out_type=jax.ShapeDtypeStruct((-(-streams // 64) * 64,), jnp.int32),
        grid=(streams,),
        grid_names=("stream",),
    )(jnp.pad(logits, padding, constant_values=-1e30), jnp.pad(noise, padding), [temperature, top_k, top_p])[:streams]
