"""Defines the encoder that turns speech codes into the flow's condition, two frames for each code."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from omnijax.families.minicpm_o.vocoder.flow import EXTRA_FRAMES, CarriedConv
from omnijax.models.layers import Init, Linear, Norm, entries, entry
from omnijax.pallas_kernels import rope_angles
from omnijax.pallas_kernels.tiled import MASKED

AHEAD_CODES, CODE_FRAMES = 3, 2
BEHIND_TAPS, UP_TAPS = 3, 5

_EPS, _BLOCK_EPS, _POSITION_BASE = 1e-5, 1e-12, 10000
_ROWS_FOR_ALL_HEADS = 1024  # With more, the heads take turns, so that the scores stay small.


@dataclasses.dataclass(frozen=True, kw_only=True)
class CodeEncoderConfig:
    """Describes the encoder: some blocks at the rate of the codes, and then some at that of the frames."""

    codes: int
    width: int
    heads: int
    ffn_width: int
    code_layers: int
    frame_layers: int
    mel_dim: int


class EncoderState(NamedTuple):
    """Holds what the encoder remembers of each stream. Keys and values are [streams, blocks, rows, 2 * width]."""

    behind: jax.Array
    doubled: jax.Array
    of_codes: jax.Array
    of_frames: jax.Array


class Block(nnx.Module):
    """Applies attention with relative positions, and a feed-forward network."""

    def __init__(self, config: CodeEncoderConfig, init: Init) -> None:
        width, self.heads, self.dtype = config.width, config.heads, jnp.dtype(init.dtype)
        self.attention_norm, self.ffn_norm = (Norm(width, "layer", _BLOCK_EPS, init) for _ in range(2))
        self.qkv, self.out = Linear(width, 3 * width, init, bias=True), Linear(width, width, init, bias=True)
        self.content_bias, self.distance_bias = init.vector(width, 0.0), init.vector(width, 0.0)
        self.distance = init.matrix(width, width)  # It takes all the sines of a distance, and then the cosines.
        self.up = Linear(width, config.ffn_width, init, bias=True)
        self.down = Linear(config.ffn_width, width, init, bias=True)

    def __call__(self, x: jax.Array, held: jax.Array, angles: Any, visible: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Runs x [streams * rows, width] after the `held` keys and values. Also returns its own."""
        qkv = self.qkv(self.attention_norm(x, self.dtype)).reshape(len(held), -1, 3 * x.shape[1])
        query, fresh = jnp.split(qkv, [x.shape[1]], axis=-1)
        x += self.out(self._attend(query, jnp.concatenate([held, fresh], axis=1), angles, visible).reshape(x.shape))
        return x + self.down(jax.nn.silu(self.up(self.ffn_norm(x, self.dtype)).astype(jnp.float32))), fresh

    def _attend(self, query: jax.Array, keys_values: jax.Array, angles: Any, visible: jax.Array) -> jax.Array:
        (cos, sin), rows = angles, query.shape[1]
        waves = jnp.concatenate([cos, sin], axis=-1)

        def product(subscripts: str, *operands: jax.Array) -> jax.Array:
            precision = "highest" if self.dtype == jnp.float32 else None
            rounded = (each.astype(self.dtype) for each in operands)
            return jnp.einsum(subscripts, *rounded, precision=precision, preferred_element_type=jnp.float32)

        def one_head(parts: tuple[jax.Array, ...]) -> jax.Array:
            for_content, for_distance, key, value, distance = parts
            # The waves of a distance are sums of products of its ends' waves, so no score has to be shifted.
            of_sin, of_cos = jnp.split(product("sqd,dc->sqc", for_distance, distance), 2, axis=-1)
            own_cos, own_sin = cos[:, -rows:], sin[:, -rows:]
            turned = jnp.concatenate([of_sin * own_sin + of_cos * own_cos, of_cos * own_sin - of_sin * own_cos], -1)
            scores = product("sqd,skd->sqk", for_content, key) + product("sqc,skc->sqk", turned, waves)
            weights = jax.nn.softmax(jnp.where(visible[:, None], scores * key.shape[-1] ** -0.5, MASKED))
            return product("sqk,skd->sqd", weights, value)

        parts = query + self.content_bias[...], query + self.distance_bias[...], *jnp.split(keys_values, 2, axis=-1)
        by_head = [jnp.moveaxis(x.reshape(*x.shape[:2], self.heads, -1), 2, 0) for x in parts]
        heads = *by_head, self.distance[...].reshape(self.heads, -1, query.shape[-1])
        mixed = jax.vmap(one_head)(heads) if rows <= _ROWS_FOR_ALL_HEADS else jax.lax.map(one_head, heads)
        return jnp.moveaxis(mixed, 0, 2)


class Entrance(nnx.Module):
    """Projects, normalises and scales the rows that go into a run of blocks."""

    def __init__(self, width: int, init: Init) -> None:
        self.linear, self.norm = Linear(width, width, init, bias=True), Norm(width, "layer", _EPS, init)

    def __call__(self, x: jax.Array) -> jax.Array:
        return math.sqrt(x.shape[-1]) * self.norm(self.linear(x, jnp.float32))


class CodeEncoder(nnx.Module):
    """Encodes the codes of one call, which attend to each other and to what is remembered."""

    def __init__(self, config: CodeEncoderConfig, init: Init) -> None:
        self.config, self.dtype, width = config, jnp.dtype(init.dtype), config.width
        self.table = init.matrix(config.codes, width)
        self.code_entrance, self.frame_entrance = Entrance(width, init), Entrance(width, init)
        self.ahead = Linear((AHEAD_CODES + 1) * width, width, init, bias=True)
        self.behind, self.upsample = CarriedConv(width, BEHIND_TAPS, init), CarriedConv(width, UP_TAPS, init)
        self.code_blocks = Block(config, init.stacked(config.code_layers))
        self.frame_blocks = Block(config, init.stacked(config.frame_layers))
        self.norm, self.out = Norm(width, "layer", _EPS, init), Linear(width, config.mel_dim, init, bias=True)

    def empty_state(self, streams: int, frames: int) -> EncoderState:
        """Returns zeros, with room for the keys and values of that many frames."""
        config = self.config
        tails = ((streams, taps - 1, config.width) for taps in (BEHIND_TAPS, UP_TAPS))
        sizes = (config.code_layers, frames // CODE_FRAMES), (config.frame_layers, frames)
        lists = ((streams, *size, 2 * config.width) for size in sizes)
        return EncoderState(*(jnp.zeros(shape, self.dtype) for shape in (*tails, *lists)))

    def __call__(
        self, codes: jax.Array, given: jax.Array, count: jax.Array, state: EncoderState, held_frames: jax.Array
    ) -> tuple[jax.Array, EncoderState]:
        """Encodes the first `count` of codes [streams, rows + 3], which look ahead into the first `given`.

        Returns [streams, 2 * rows, mel], and a state whose keys and values are this call's alone.
        """
        rows = codes.shape[1] - AHEAD_CODES
        x = self.code_entrance(self.table[...].at[codes].get(mode="clip"))
        x = jnp.where(jnp.arange(codes.shape[1])[:, None] < given[:, None, None], x, 0)
        windows = jnp.concatenate([x[:, tap : tap + rows] for tap in range(AHEAD_CODES + 1)], axis=-1)
        y, behind = self.behind(jax.nn.leaky_relu(self.ahead(windows)), state.behind, count)
        x, of_codes = _run(self.code_blocks, x[:, :rows] + y, count, state.of_codes, held_frames // CODE_FRAMES)
        x, doubled = self.upsample(jnp.repeat(x, CODE_FRAMES, axis=1), state.doubled, CODE_FRAMES * count)
        x, of_frames = _run(
            self.frame_blocks, self.frame_entrance(x), CODE_FRAMES * count, state.of_frames, held_frames
        )
        return self.out(self.norm(x), jnp.float32), EncoderState(behind, doubled, of_codes, of_frames)


def remembered(
    old: EncoderState, new: EncoderState, held_frames: jax.Array, frames: jax.Array, voice_frames: jax.Array
) -> EncoderState:
    """Adds a call's `frames` to the lists of keys and values, and trims them as the authors do.

    Each keeps its first `voice_frames` entries, and then takes from its last 100. The list of codes is read as if it
    were there twice, and so its newest entries are the ones that it loses.
    """
    total, voice_frames = (held_frames + frames)[:, None], voice_frames[:, None]

    def trimmed(old: jax.Array, new: jax.Array, rate: int) -> jax.Array:
        index, held = jnp.arange(old.shape[2]), held_frames[:, None] // rate
        dropped = jnp.maximum(total - voice_frames - EXTRA_FRAMES, 0)
        index = jnp.where(index < voice_frames, index, index + dropped) % jnp.maximum(total // rate, 1)
        place = jnp.where(index < held, index, index - held + old.shape[2])
        return jax.vmap(lambda rows, place: rows.at[:, place].get(mode="clip"))(jnp.concatenate([old, new], 2), place)

    of_codes, of_frames = trimmed(old.of_codes, new.of_codes, CODE_FRAMES), trimmed(old.of_frames, new.of_frames, 1)
    return new._replace(of_codes=of_codes, of_frames=of_frames)


def _run(blocks: Block, x: jax.Array, count: jax.Array, held: jax.Array, num_held: jax.Array) -> tuple[jax.Array, ...]:
    """Runs x [streams, rows, width] through stacked blocks. Returns it with each block's new keys and values."""
    (streams, rows, width), old, layers = x.shape, jnp.arange(held.shape[2]), held.shape[1]
    positions = jnp.hstack([jnp.tile(old, (streams, 1)), num_held[:, None] + jnp.arange(rows)])
    visible = jnp.hstack([old < num_held[:, None], jnp.arange(rows) < count[:, None]])
    angles, held = rope_angles(positions, width, _POSITION_BASE), held.swapaxes(0, 1)

    def run_block(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        x, fresh = entries(blocks, index)(carry[0], entry(held, index), angles, visible)
        return x, jax.lax.dynamic_update_index_in_dim(carry[1], fresh, index, 1)

    empty = jnp.zeros((streams, layers, rows, 2 * width), held.dtype)
    x, fresh = jax.lax.fori_loop(0, layers, run_block, (x.reshape(-1, width), empty))
    return x.reshape(streams, rows, width), fresh
