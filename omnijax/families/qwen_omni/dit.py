"""Defines the flow-matching transformer that turns codes into mel frames, and the two solvers that follow its flow."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from omnijax.models.layers import Init, Linear, Norm, entries, entry, project
from omnijax.pallas_kernels import Branch, Spans, add_and_normalise, rope_angles, rotate, span_attention
from omnijax.pallas_kernels.rope import Angles

Solver = Literal["rk4", "euler"]
Velocity = Callable[[jax.Array, jax.Array], jax.Array]
"""Maps the index of a time and a state [clips, frames, mel] to the state's velocity."""

STEPS = 9
_POINTS = 1 - np.cos(np.pi * np.arange(STEPS + 1) / (2 * STEPS))
TIMES = tuple(np.interp(np.arange(3 * STEPS + 1) / 3, np.arange(STEPS + 1), _POINTS).tolist())
"""Lists every time that a solver asks for: each step's start, and the two that cut it into thirds."""

_GUIDANCE, _ROPE_BASE, _NORM_EPS = 0.5, 10000, 1e-6


@dataclasses.dataclass(frozen=True, kw_only=True)
class DitConfig:
    """Describes the transformer. A frame sees its block, and in some layers the block before or after."""

    width: int
    layers: int
    heads: int
    head_dim: int
    ffn_width: int
    mel_dim: int
    codes: int
    code_width: int
    voice_width: int
    repeats: int  # frames for each code
    block: int
    look_back: tuple[int, ...]
    look_ahead: tuple[int, ...]
    times: tuple[float, ...] = TIMES


class Block(nnx.Module):
    """Applies attention and a feed-forward network, each between a norm and a gate that depend on the time."""

    def __init__(self, config: DitConfig, init: Init) -> None:
        self.dtype, self.heads, inner = jnp.dtype(init.dtype), config.heads, config.heads * config.head_dim
        self.qkv, self.up = _biased(config.width, 3 * inner, init), _biased(config.width, config.ffn_width, init)
        self.out = Linear(inner, config.width, init, bias=True)
        self.down = Linear(config.ffn_width, config.width, init, bias=True)
        timed = init.stacked(len(config.times))
        self.attention_norm, self.ffn_norm = (Norm(config.width, "layer", _NORM_EPS, timed) for _ in range(2))
        self.attention_scale, self.ffn_scale = (timed.vector(config.width, 0.01) for _ in range(2))

    def __call__(
        self,
        z: jax.Array,
        branch: Branch | None,
        time: jax.Array,
        angles: Angles,
        attend: Callable[[jax.Array], jax.Array],
    ) -> tuple[jax.Array, Branch]:
        """Takes and gives the rows with a branch that is still to be added, since the next norm does that for free."""
        z, normed = _add_and_norm(z, branch, entries(self.attention_norm, time), self.dtype)
        qkv, rows = self.qkv(normed), len(z)
        # Only the first head is rotated. Its query and key lie side by side, so one update in place does both.
        turned = rotate(qkv[:, : 4 * angles[0].shape[1]].reshape(rows, 2, -1), *angles)
        qkv = jax.lax.dynamic_update_slice(qkv, turned.reshape(rows, -1).astype(qkv.dtype), (0, 0))
        attended = attend(qkv.reshape(rows, self.heads, 3, -1)).reshape(rows, -1)
        branch = _gated(self.out, attended, entry(self.attention_scale[...], time))
        z, normed = _add_and_norm(z, branch, entries(self.ffn_norm, time), self.dtype)
        return z, _gated(self.down, jax.nn.gelu(self.up(normed), approximate=True), entry(self.ffn_scale[...], time))


class Dit(nnx.Module):
    """Gives the velocity of mel frames at each of `config.times`, for which it holds the norms and gates ready."""

    def __init__(self, config: DitConfig, init: Init) -> None:
        self.config, exact = config, init.in_float32()
        self.code_table = exact.matrix(config.codes, config.code_width)
        self.no_voice = init.vector(config.voice_width, 0.0)
        self.state_in = Linear(config.mel_dim, config.width, exact)
        self.code_in = Linear(config.code_width, config.width, exact)
        self.voice_in = Linear(config.voice_width, config.width, exact, bias=True)
        # Unstacked, because XLA copies a matrix out of a stack before a product that takes in a bias.
        self.blocks = nnx.List([Block(config, init) for _ in range(config.layers)])
        self.norm = Norm(config.width, "layer", _NORM_EPS, init.stacked(len(config.times)))
        self.state_out = Linear(config.width, config.mel_dim, exact, bias=True)

    def velocities(self, codes: jax.Array, counts: jax.Array, voices: jax.Array) -> Velocity:
        """Returns the flow of clips whose first `counts` codes are real. It gives [2, ...]: with and without them."""
        config, (clips, frames) = self.config, (len(codes), codes.shape[1] * self.config.repeats)
        codes = jnp.where(jnp.arange(codes.shape[1]) < counts[:, None], codes, 0)
        table = self.code_table[...]
        spoken = self.code_in(table.at[codes].get(mode="clip")) + self.voice_in(voices)[:, None]
        blank = self.code_in(table[0]) + self.voice_in(self.no_voice[...])
        given = jnp.repeat(jnp.stack([spoken, jnp.broadcast_to(blank, spoken.shape)]), config.repeats, axis=2)
        angles = rope_angles(jnp.tile(jnp.arange(frames), 2 * clips), config.head_dim, _ROPE_BASE)
        looks = [(layer in config.look_back, layer in config.look_ahead) for layer in range(config.layers)]
        lengths = jnp.tile(counts * config.repeats, 2)
        attends = {look: _block_attention(lengths, frames, config.block, *look) for look in sorted(set(looks))}

        def velocities(time: jax.Array, x: jax.Array) -> jax.Array:
            z, branch = (given + self.state_in(x)).reshape(-1, config.width), None
            for block, look in zip(self.blocks, looks, strict=True):
                z, branch = block(z, branch, time, angles, attends[look])
            return self.state_out(_add_and_norm(z, branch, entries(self.norm, time), z.dtype)[1]).reshape(2, *x.shape)

        return velocities

    def guided(self, codes: jax.Array, counts: jax.Array, voices: jax.Array) -> Velocity:
        """Returns the flow that the solvers follow, which leads away from the one without codes and voice."""
        velocities = self.velocities(codes, counts, voices)

        def velocity(time: jax.Array, x: jax.Array) -> jax.Array:
            spoken, blank = velocities(time, x)
            return spoken + _GUIDANCE * (spoken - blank)

        return velocity


def advance(velocity: Velocity, solver: Solver, step: jax.Array, x: jax.Array) -> jax.Array:
    """Takes one of the `STEPS` steps from noise to mel frames."""
    length = entry(jnp.asarray(np.diff(_POINTS), jnp.float32), step)
    if solver == "euler":
        return x + length * velocity(3 * step, x)

    # The 3/8 rule as a table, so that the network is compiled once. Row i mixes the slopes that lead to point i.
    mixes = jnp.array([[0, 0, 0, 0], [1 / 3, 0, 0, 0], [-1 / 3, 1, 0, 0], [1, -1, 1, 0], [1 / 8, 3 / 8, 3 / 8, 1 / 8]])

    def point(index: jax.Array, slopes: jax.Array) -> jax.Array:
        return x + length * (entry(mixes, index)[:, None, None, None] * slopes).sum(axis=0)

    def add_slope(index: jax.Array, slopes: jax.Array) -> jax.Array:
        return slopes.at[index].set(velocity(3 * step + index, point(index, slopes)))

    return point(jnp.int32(4), jax.lax.fori_loop(0, 4, add_slope, jnp.zeros((4, *x.shape), x.dtype)))


def _block_attention(
    lengths: jax.Array, frames: int, block: int, back: bool, ahead: bool
) -> Callable[[jax.Array], jax.Array]:
    """Returns the attention of one kind of layer, for clips that are padded to `frames` and laid end to end."""
    own, first = np.arange(frames) // block, frames * np.arange(len(lengths))[:, None]
    edges = (np.maximum(own - back, 0) * block, (own + 1 + ahead) * block)
    spans = Spans(*((jnp.minimum(edge, lengths[:, None]) + first).reshape(-1).astype(jnp.int32) for edge in edges))
    reach = (1 + (back or ahead)) * block
    return functools.partial(span_attention, spans=spans, reach=reach, block=block)


def _gated(linear: Linear, x: jax.Array, gate: jax.Array) -> Branch:
    assert linear.bias is not None
    return Branch(project(x, linear.weight[...]), linear.bias[...], gate)


def _add_and_norm(z: jax.Array, branch: Branch | None, norm: Norm, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
    if branch is None:
        return z, norm(z, dtype)
    assert norm.bias is not None
    return add_and_normalise(z, branch, norm.weight[...], norm.bias[...], eps=norm.eps, dtype=dtype)


def _biased(inputs: int, outputs: int, init: Init) -> Linear:
    """Returns a product whose bias has the matrix's dtype, so that cuBLAS adds it on the way."""
    linear = Linear(inputs, outputs, init, bias=True)
    linear.bias = init.matrix(outputs)
    return linear
