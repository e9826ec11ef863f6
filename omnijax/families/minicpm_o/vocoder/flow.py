"""Defines the flow-matching transformer, which turns noise into mel frames, and says where it keeps its keys."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from omnijax.models.layers import Init, Linear, Norm, entries, entry, project
from omnijax.pallas_kernels import PAGE_ROWS, Branch, add_and_normalise, normalise, paged_cache
from omnijax.pallas_kernels.listed import KeyList, list_keys, listed_attention

STEPS = 10
TIMES = 1 - np.cos(np.pi * np.arange(STEPS + 1) / (2 * STEPS))
BRANCHES = 2  # with the codes and the voice, and without
CONV_TAPS = 3
EXTRA_FRAMES = 100
"""A turn remembers this many frames more than its voice has."""

_EPS, _INNER_EPS = 1e-6, 1e-5


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlowConfig:
    """Describes the transformer."""

    width: int
    layers: int
    heads: int
    head_dim: int
    ffn_width: int
    mel_dim: int
    guidance: float


class CarriedConv(nnx.Module):
    """Computes a causal convolution as one matrix product. The weight is [outputs, taps * inputs]."""

    def __init__(self, width: int, taps: int, init: Init) -> None:
        self.linear = Linear(taps * width, width, init, bias=True)

    def __call__(self, x: jax.Array, earlier: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Convolves x [sequences, rows, width], which follows `earlier`. Also returns the next call's `earlier`."""
        windows, last = _windows(x, earlier, lengths)
        return self.linear(windows), last


def _windows(x: jax.Array, earlier: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
    joined, rows, held = jnp.concatenate([earlier, x.astype(earlier.dtype)], axis=1), x.shape[1], earlier.shape[1]
    windows = jnp.concatenate([joined[:, tap : tap + rows] for tap in range(held + 1)], axis=-1)
    last = (lengths[:, None] + jnp.arange(held))[..., None]
    return windows, jnp.take_along_axis(joined, last, axis=1, mode="promise_in_bounds")


class Places(NamedTuple):
    """Says where a call's keys and values go, and which it attends to. Each stream is a sequence for each branch."""

    lengths: jax.Array  # [sequences]
    rows: jax.Array  # [sequences * frames], counted on from page to page; past the last for padding
    keys: KeyList


def find_places(
    slot: jax.Array,
    voice_slot: jax.Array,
    voice_frames: jax.Array,
    position: jax.Array,
    length: jax.Array,
    frames: int,
    *,
    slot_rows: int,
    slots: int,
) -> Places:
    """Places `length` of a call's `frames`, which follow `position` frames of a turn. Each array is [streams].

    The authors put each call's frames in front of a list, and keep its first `voice_frames` and its last 100 entries.
    Stored backwards, that list grows at its end: the voice, which turns share, and then the turn. Its first 100
    entries stay for good, and the others leave a window of `voice_frames`. So a turn is a ring, and nothing moves.
    A call with no voice at position 0 fills a slot as a voice.
    """
    pinned, end = jnp.maximum(EXTRA_FRAMES - voice_frames, 0), position + length
    ring, oldest = slot_rows - pinned, jnp.maximum(position - voice_frames, pinned)
    start = (oldest - pinned) % ring
    stop, zero = start + end - oldest, jnp.zeros_like(slot)
    runs = (
        (voice_slot, zero, jnp.minimum(voice_frames, EXTRA_FRAMES)),
        (voice_slot, jnp.maximum(position, EXTRA_FRAMES), voice_frames),
        (slot, zero, jnp.minimum(pinned, end)),
        (slot, pinned + start, pinned + jnp.minimum(stop, ring)),
        (slot, pinned, pinned + stop - ring),
    )
    owner, first, last = (jnp.stack(column, axis=1) for column in zip(*runs, strict=True))

    def in_cache(owner: jax.Array, row: jax.Array) -> jax.Array:
        branch = jnp.arange(BRANCHES)[:, None]
        return ((owner[:, None] * BRANCHES + branch) * slot_rows + row[:, None]).reshape(-1, row.shape[1])

    last = jnp.where(length[:, None] > 0, last, first)
    keys = list_keys(in_cache(owner, first), in_cache(owner, last), 2 * slot_rows // PAGE_ROWS + len(runs))
    index, pinned, ring = (end - 1)[:, None] - jnp.arange(frames), pinned[:, None], ring[:, None]
    row = jnp.where(index < pinned, index, pinned + (index - pinned) % ring)
    is_real = jnp.arange(frames) < length[:, None]
    rows = in_cache(jnp.where(is_real, slot[:, None], slots), jnp.where(is_real, row, 0))
    return Places(jnp.repeat(length, BRANCHES), rows.reshape(-1), keys)


class Block(nnx.Module):
    """Applies attention, two convolutions and a feed-forward network, each with a norm and a gate for the time."""

    def __init__(self, config: FlowConfig, init: Init) -> None:
        self.dtype, width, inner = jnp.dtype(init.dtype), config.width, config.heads * config.head_dim
        self.qkv, self.out = Linear(width, 3 * inner, init), Linear(inner, width, init, bias=True)
        # For the queries, keys and values: the product's bias, and the weight and bias of each head's norm.
        self.head_vectors = init.in_float32().matrix(3, 3, config.heads, config.head_dim)
        self.first, self.second = (CarriedConv(width, CONV_TAPS, init) for _ in range(2))
        self.conv_norm = Norm(width, "layer", _INNER_EPS, init)
        self.up = Linear(width, config.ffn_width, init, bias=True)
        self.down = Linear(config.ffn_width, width, init, bias=True)

    def __call__(
        self, x: jax.Array, timed: Any, cache: jax.Array, layer: jax.Array, tails: jax.Array, places: Places
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Runs x [sequences * frames, width]. Returns it with the cache and the convolutions' last inputs."""
        (attention, ffn, conv), shape = timed, (len(places.lengths), -1, x.shape[1])
        with jax.named_scope("attention"):
            attended, cache = self._attend(self.qkv(attention.norm(x, self.dtype)), cache, layer, places)
            x, y = conv.norm_of_sum(x, self.out, attended, attention.gate)
        with jax.named_scope("convolutions"):
            y, first = self.first(y.reshape(shape), tails[0], places.lengths)
            y, second = _windows(_mish(self.conv_norm(y.reshape(x.shape))).reshape(shape), tails[1], places.lengths)
            x, y = ffn.norm_of_sum(x, self.second.linear, y.reshape(len(x), -1), conv.gate)
        with jax.named_scope("ffn"):
            hidden = jax.nn.gelu(self.up(y).astype(jnp.float32), approximate=True)
            return x + ffn.gate * self.down(hidden), cache, jnp.stack([first, second])

    def _attend(self, qkv: jax.Array, cache: jax.Array, layer: jax.Array, places: Places) -> tuple[jax.Array, ...]:
        # With the barrier one kernel takes all the vectors from their stack, and not three.
        bias, *norm = jax.lax.optimization_barrier(self.head_vectors[...])
        heads = qkv.reshape(len(qkv), *bias.shape) + bias
        # The values are normalised too and that is thrown away, so that one expression serves all three.
        normed = normalise(heads, *norm, eps=_INNER_EPS)
        heads = jnp.where(np.array([True, True, False])[:, None, None], normed, heads).astype(self.dtype)
        page, row = jnp.divmod(places.rows, PAGE_ROWS)
        cache = cache.at[layer, page, row].set(heads[:, 1:].reshape(len(qkv), -1), mode="drop", unique_indices=True)
        query = heads[:, 0].reshape(len(places.lengths), -1, *heads.shape[2:])
        return listed_attention(query, cache, layer, places.keys).reshape(len(qkv), -1), cache


class _Timed(NamedTuple):
    """Holds the vectors that the time gives to one part of a block."""

    shift: jax.Array
    gain: jax.Array
    gate: jax.Array

    def norm(self, x: jax.Array, dtype: Any) -> jax.Array:
        return normalise(x, self.gain, self.shift, eps=_EPS, dtype=dtype)

    def norm_of_sum(self, x: jax.Array, linear: Any, y: jax.Array, gate: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns x + gate * linear(y), and its norm in the dtype of y."""
        branch = Branch(project(y, linear.weight[...]), linear.bias[...], gate)
        return add_and_normalise(x, branch, self.gain, self.shift, eps=_EPS, dtype=y.dtype)


Velocities = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array, jax.Array]]
"""Maps (step, mel frames, cache, that step's tails) to (each branch's velocity, cache, tails)."""


class Flow(nnx.Module):
    """Follows the flow in `STEPS` Euler steps, for which it holds the norms and gates ready.

    It remembers keys and values in a cache, and the convolutions' last inputs as tails, for every step and block.
    """

    def __init__(self, config: FlowConfig, init: Init) -> None:
        self.config, self.dtype, exact = config, jnp.dtype(init.dtype), init.in_float32()
        self.state_in = Linear(config.mel_dim, config.width, exact)
        self.given_in = Linear(3 * config.mel_dim, config.width, exact, bias=True)
        self.blocks = Block(config, init.stacked(config.layers))
        self.modulations = exact.matrix(config.layers, STEPS, 9, config.width)
        self.last_modulations = exact.matrix(STEPS, 2, config.width)
        self.state_out = Linear(config.width, config.mel_dim, exact, bias=True)

    def empty_cache(self, slots: int, slot_rows: int, *, remembers: bool = True) -> jax.Array:
        """Returns a cache with `slot_rows` for each slot and branch. Unless it `remembers`, all layers share one."""
        config, pages = self.config, slots * BRANCHES * slot_rows // PAGE_ROWS
        layers = STEPS * config.layers if remembers else 1
        return paged_cache(layers, pages, config.heads * config.head_dim, self.dtype)

    def empty_tails(self, streams: int) -> jax.Array:
        """Returns zeros [streams, branches, steps, blocks, convolutions, rows, width]."""
        return jnp.zeros(
            (streams, BRANCHES, STEPS, self.config.layers, 2, CONV_TAPS - 1, self.config.width), self.dtype
        )

    def velocities(self, given: jax.Array, places: Places) -> Velocities:
        """Returns the flow for given [streams, frames, 3 * mel]: the encoded codes, the speaker and the known mel."""
        config = self.config
        start = self.given_in(jnp.stack([given, jnp.zeros_like(given)], axis=1))

        def velocities(step: jax.Array, x: jax.Array, cache: jax.Array, tails: jax.Array) -> Any:
            vectors = jax.lax.dynamic_index_in_dim(self.modulations[...], step, 1, keepdims=False)
            timed = [_Timed(vectors[:, i], 1 + vectors[:, i + 1], vectors[:, i + 2]) for i in (0, 3, 6)]

            def run_block(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
                hidden, cache, new_tails = carry
                own, layer = (
                    jax.tree.map(lambda x: entry(x, index), timed),
                    (step * config.layers + index) * (len(cache) > 1),
                )
                hidden, cache, last = entries(self.blocks, index)(
                    hidden, own, cache, layer, entry(tails, index), places
                )
                return hidden, cache, jax.lax.dynamic_update_index_in_dim(new_tails, last, index, 0)

            hidden = (start + self.state_in(x)[:, None]).reshape(-1, config.width)
            hidden, cache, last = jax.lax.fori_loop(0, config.layers, run_block, (hidden, cache, jnp.zeros_like(tails)))
            shift, gain = entry(self.last_modulations[...], step)
            return (
                self.state_out(normalise(hidden, 1 + gain, shift, eps=_EPS)).reshape(*start.shape[:3], -1),
                cache,
                last,
            )

        return velocities

    def solve(
        self, noise: jax.Array, given: jax.Array, cache: jax.Array, tails: jax.Array, places: Places
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Turns noise [streams, frames, mel] into mel frames. Returns them with the cache and the streams' tails."""
        velocities = self.velocities(given, places)

        def advance(carry: tuple[jax.Array, jax.Array], each: tuple[jax.Array, ...]) -> Any:
            (x, cache), (step, size, tails) = carry, each
            both, cache, tails = velocities(step, x, cache, tails)
            return (x + size * (both[:, 0] + self.config.guidance * (both[:, 0] - both[:, 1])), cache), tails

        by_step = jnp.moveaxis(tails.reshape(-1, *tails.shape[2:]), 0, 3)
        steps = jnp.arange(STEPS), jnp.asarray(np.diff(TIMES), jnp.float32), by_step
        (mel, cache), by_step = jax.lax.scan(advance, (noise, cache), steps)
        return mel, cache, jnp.moveaxis(by_step, 3, 0).reshape(tails.shape)


def _mish(x: jax.Array) -> jax.Array:
    """Computes x * tanh(softplus(x)) with one exponential."""
    grown = jnp.exp(jnp.minimum(x, 20))
    square = grown * (grown + 2)
    return x * square / (square + 2)
