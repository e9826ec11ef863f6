"""Draws tokens on the device. Every setting is data with one value per stream, so none causes a compilation."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from omnijax.pallas_kernels.dispatch import Implementation, choose, current_implementation

_BLOCK = 128
_LARGEST_LOGIT = 1e30  # The kernels bisect between the least and the greatest, which must be finite.

AdjustLogits = Callable[[jax.Array, jax.Array], jax.Array]
"""Maps the logits of one codebook, float32 [streams, K], and that codebook's index, an int32 scalar, to new logits."""


class Sampling(NamedTuple):
    """Says how each stream draws its next frame. Every field is [streams], and a temperature of 0 means greedy."""

    temperature: jax.Array
    top_k: jax.Array  # 0 keeps everything
    top_p: jax.Array
    repetition_penalty: jax.Array
    stop_temperature: jax.Array
    seed_high: jax.Array  # uint32
    seed_low: jax.Array
    frame_index: jax.Array  # counts steps, where not every step gives a frame
    repetition_window: jax.Array | None = None  # in frames
    num_codebooks: jax.Array | None = None

    def noise(self, size: int) -> jax.Array:
        """Returns Gumbel noise [streams, size] that depends only on each stream's seed and frame index."""

        def for_stream(seed: jax.Array, frame_index: jax.Array) -> jax.Array:
            key = jax.random.wrap_key_data(seed, impl="threefry2x32")
            return jax.random.gumbel(jax.random.fold_in(key, frame_index), (size,))

        return jax.vmap(for_stream)(jnp.stack([self.seed_high, self.seed_low], axis=1), self.frame_index)


def adjust_codes(adjust: AdjustLogits, logits: jax.Array, codebook: jax.Array | int, size: int) -> jax.Array:
    """Adjusts the first `size` of logits [streams, size or more]. The rest, such as the end, stay as likely."""
    codes, others = logits[:, :size], logits[:, size:]
    adjusted = jnp.asarray(adjust(codes, jnp.asarray(codebook, jnp.int32)), jnp.float32)
    adjusted = adjusted.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT)
    if not others.size:
        return adjusted
    shift = jax.nn.logsumexp(adjusted, axis=1) - jax.nn.logsumexp(codes, axis=1)
    return jnp.concatenate([adjusted, others + shift[:, None]], axis=1)


def penalise(logits: jax.Array, seen: jax.Array, penalty: jax.Array) -> jax.Array:
    """Applies each stream's repetition penalty to logits [streams, size] where `seen`."""
    penalty = penalty[:, None]
    return jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)


def temper(logits: jax.Array, temperature: jax.Array) -> jax.Array:
    """Divides logits by each stream's temperature, after a shift that keeps tiny temperatures from overflowing."""
    return (logits - logits.max(axis=-1, keepdims=True)) / jnp.where(temperature > 0, temperature, 1)[:, None]


def truncate(logits: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
    """Sets to -inf what top-k, then top-p, drop. Ties with the k-th best stay; top-p takes ties in index order."""
    size = logits.shape[-1]
    ranked = -jnp.sort(-logits, axis=-1, stable=False)
    kth = jnp.take_along_axis(ranked, jnp.where(top_k > 0, jnp.minimum(top_k, size), size)[:, None] - 1, axis=-1)
    probabilities = jax.nn.softmax(ranked, axis=-1, where=ranked >= kth)
    mass_before = jnp.cumsum(probabilities, axis=-1) - probabilities
    kept = (ranked >= kth) & ((mass_before <= top_p[:, None]) | (top_p[:, None] >= 1))
    return _only(logits, ranked, kept)


def best_of(logits: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Returns the `count` largest of logits [streams, size], and their indices, without sorting a whole vocabulary.

    They all lie in the `count` blocks that have the largest maxima.
    """
    streams, size = logits.shape
    blocks = jnp.pad(logits, ((0, 0), (0, -size % _BLOCK)), constant_values=-jnp.inf).reshape(streams, -1, _BLOCK)
    chosen = jax.lax.top_k(blocks.max(axis=-1), min(count, blocks.shape[1]))[1]
    best, within = jax.lax.top_k(jnp.take_along_axis(blocks, chosen[..., None], axis=1).reshape(streams, -1), count)
    return best, jnp.take_along_axis(chosen, within // _BLOCK, axis=1) * _BLOCK + within % _BLOCK


def draw(tempered: jax.Array, temperature: jax.Array, noise: jax.Array) -> jax.Array:
    """Draws an index from softmax(tempered) for each stream, or takes the best where the temperature is 0."""
    return jnp.argmax(tempered + jnp.where(temperature[:, None] > 0, noise, 0), axis=-1)


def draw_code(
    logits: jax.Array,
    seen: jax.Array,
    sampling: Sampling,
    noise: jax.Array,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Draws each stream's code for one codebook, after the penalty, temperature, top-k and top-p in that order."""
    size = logits.shape[1]
    if size % _BLOCK and size > _BLOCK and (implementation or current_implementation()) != "reference":
        padding = (0, 0), (0, -size % _BLOCK)
        logits, seen, noise = (
            jnp.pad(logits, padding, constant_values=-1e30),
            jnp.pad(seen, padding),
            jnp.pad(noise, padding),
        )
        size = logits.shape[1]
    obstacle = f"the kernel takes codebooks in multiples of 128, not {size}" if size % _BLOCK else None
    if (chosen := choose("draw_code", implementation, obstacle)) != "reference":
        from omnijax.pallas_kernels.draw_mosaic import draw_kernel

        settings = sampling.repetition_penalty, sampling.temperature, sampling.top_k, sampling.top_p
        return draw_kernel(logits, seen, noise, *settings, chosen)
    tempered = temper(penalise(logits, seen, sampling.repetition_penalty), sampling.temperature)
    return draw(truncate(tempered, sampling.top_k, sampling.top_p), sampling.temperature, noise)


def keep_likeliest(logits: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
    """Sets to -inf all but the likeliest: at most `top_k`, whose probabilities add up to at most `top_p`, or else one.

    Unlike `truncate` it drops the one that crosses `top_p`, and counts the probabilities before top-k. Ties are taken
    in index order.
    """
    ranked, rank = -jnp.sort(-logits, axis=-1, stable=False), jnp.arange(logits.shape[-1])
    within_p = (jnp.cumsum(jax.nn.softmax(ranked, axis=-1), axis=-1) <= top_p[:, None]) | (top_p[:, None] >= 1)
    return _only(logits, ranked, (rank == 0) | (within_p & ((rank < top_k[:, None]) | (top_k[:, None] <= 0))))


def draw_filtered(
    logits: jax.Array,
    temperature: jax.Array,
    top_k: jax.Array,
    top_p: jax.Array,
    noise: jax.Array,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Draws an index for each stream from what `keep_likeliest` leaves. The temperature comes after the filter."""
    if (chosen := choose("draw_filtered", implementation, None)) != "reference":
        from omnijax.pallas_kernels.draw_filtered_mosaic import draw_filtered_kernel

        return draw_filtered_kernel(logits, noise, temperature, top_k, top_p, chosen)
    return draw(temper(keep_likeliest(logits, top_k, top_p), temperature), temperature, noise)


def _only(logits: jax.Array, ranked: jax.Array, kept: jax.Array) -> jax.Array:
    """Sets to -inf the logits that are not `kept` among the same ones `ranked`. Ties are kept in index order."""
    lowest = jnp.min(ranked, axis=-1, where=kept, initial=jnp.inf, keepdims=True)
    ties_kept = jnp.sum(kept & (ranked == lowest), axis=-1, keepdims=True)
    tied = logits == lowest
    return jnp.where((logits > lowest) | (tied & (jnp.cumsum(tied, axis=-1) <= ties_kept)), logits, -jnp.inf)
