"""Runs causal convolutions over packed frames, each carrying its last inputs from one call to the next."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from omnijax.models.layers import Init, Linear
from omnijax.pallas_kernels import ConvWeights, Segments, Snake, convolve
from omnijax.pallas_kernels.packing import locate_rows


@dataclasses.dataclass(frozen=True)
class ConvConfig:
    """Describes one convolution of a stack.

    With `upsample` = s, it stands for a transposed convolution of stride s and kernel 2 s. That equals an
    ordinary one of kernel 2 with s times the outputs, which are then spread over time.
    """

    inputs: int
    outputs: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    upsample: int = 1
    bias: bool = True
    elu_first: bool = True
    repeat_edge: bool = False  # before its start a stream holds its first step, not zeros
    residual: Literal["opens", "closes"] | None = None

    @property
    def history(self) -> int:
        """Returns how many earlier steps an output needs."""
        return (self.kernel - 1) * self.dilation + 1 - self.stride


class CausalConv(nnx.Module):
    """Computes a convolution as one matrix product over windows.

    The weight is [upsample * outputs, kernel * inputs].
    """

    def __init__(self, config: ConvConfig, init: Init) -> None:
        self.config = config
        self.linear = Linear(config.kernel * config.inputs, config.upsample * config.outputs, init, bias=config.bias)

    def __call__(self, x: jax.Array, history: jax.Array, segments: Segments) -> tuple[jax.Array, jax.Array]:
        """Convolves x [frames, steps a frame, inputs].

        Returns the output and the new history [slots, steps, inputs].
        """
        config, (frames, steps, _) = self.config, x.shape
        if config.elu_first:
            x = jax.nn.elu(x)
        if config.history:
            at_start = x[segments.end - segments.length, :1] if config.repeat_edge else 0
            earlier, held = earlier_steps(x, read_history(history, segments, at_start), segments)
            x, history = jnp.concatenate([earlier, x], axis=1), write_history(history, segments, held)
        last = steps - config.stride + 1
        windows = [
            x[:, tap * config.dilation : tap * config.dilation + last : config.stride] for tap in range(config.kernel)
        ]
        return self.linear(jnp.concatenate(windows, axis=-1), jnp.float32).reshape(frames, -1, config.outputs), history


class ConvStack(nnx.Module):
    """Runs convolutions one after another, some of them bridged by a residual connection."""

    def __init__(self, configs: tuple[ConvConfig, ...], init: Init) -> None:
        self.convs = nnx.List([CausalConv(config, init) for config in configs])

    def empty_state(self, slots: int) -> list[jax.Array]:
        """Returns an empty history for each convolution."""
        return [jnp.zeros((slots, conv.config.history, conv.config.inputs), jnp.float32) for conv in self.convs]

    def __call__(self, x: jax.Array, state: list[jax.Array], segments: Segments) -> tuple[jax.Array, list[jax.Array]]:
        state, bridged = list(state), x
        for index, conv in enumerate(self.convs):
            if conv.config.residual == "opens":
                bridged = x
            x, state[index] = conv(x, state[index], segments)
            if conv.config.residual == "closes":
                x += bridged
        return x, state


@dataclasses.dataclass(frozen=True)
class SnakeConfig:
    """Describes a causal convolution with snake activations around it.

    With `stride` = s, it stands for one of that stride and a kernel of `taps` * s, and takes s steps as one. With
    `upsample` = s, it stands for a transposed one of that stride and kernel, and makes s steps of each.
    """

    inputs: int
    outputs: int
    taps: int
    dilation: int = 1
    stride: int = 1
    upsample: int = 1
    snake_before: bool = True
    snake_after: bool = False
    float32_result: bool = False

    def from_ordinary(self, weight: np.ndarray) -> np.ndarray:
        """Rearranges PyTorch's weight [out, in, kernel] of a convolution into a `SnakeConv`'s."""
        return weight.swapaxes(1, 2).reshape(self.outputs, -1)

    def from_transposed(self, weight: np.ndarray) -> np.ndarray:
        """Rearranges PyTorch's weight [in, out, kernel] of a transposed convolution into a `SnakeConv`'s."""
        # The later parts of the kernel land on later steps, for which this input is an earlier one.
        by_tap = weight.reshape(self.inputs, self.outputs, self.taps, self.upsample)[:, :, ::-1]
        return by_tap.transpose(3, 1, 2, 0).reshape(self.upsample * self.outputs, -1)


class SnakeWeights(nnx.Module):
    """Holds the vectors of a `Snake`."""

    def __init__(self, channels: int, init: Init) -> None:
        self.frequency, self.gain = init.vector(channels, 1.0), init.vector(channels, 1.0)


class SnakeConv(nnx.Module):
    """Computes a convolution and its snakes as one `convolve`. Signals have the model's dtype.

    The weight is [upsample * outputs, taps * stride * inputs], and the vectors repeat for the steps that lie together.
    """

    def __init__(self, config: SnakeConfig, init: Init) -> None:
        self.config, self.dtype = config, jnp.dtype(init.dtype)
        inputs, outputs = config.stride * config.inputs, config.upsample * config.outputs
        self.weight, self.bias = init.matrix(outputs, config.taps * inputs), init.vector(outputs, 0.0)
        self.before = SnakeWeights(inputs, init) if config.snake_before else None
        self.after = SnakeWeights(outputs, init) if config.snake_after else None

    @property
    def held_shape(self) -> tuple[int, int]:
        """Returns the steps and features of the input that a stream must keep between calls."""
        return (self.config.taps - 1) * self.config.dilation, self.config.stride * self.config.inputs

    def weights(self) -> ConvWeights:
        """Returns what `convolve` takes to apply this module."""
        before, after = (None if x is None else Snake(x.frequency[...], x.gain[...]) for x in (self.before, self.after))
        matrix = self.weight[...].reshape(self.weight.shape[0], self.config.taps, -1)
        return ConvWeights(
            matrix=matrix, bias=self.bias[...], before=before, after=after, dilation=self.config.dilation
        )

    def __call__(
        self, x: jax.Array, held: Any, segments: Segments, residual: jax.Array | None = None
    ) -> tuple[jax.Array, Any]:
        """Convolves x [frames, steps a frame, inputs] and adds `residual`. `held` is as in `earlier_steps`."""
        config, earlier = self.config, None
        x = x.astype(self.dtype).reshape(len(x), -1, config.stride * config.inputs)
        if config.taps > 1:
            earlier, held = earlier_steps(x, held, segments)
        dtype = jnp.float32 if config.float32_result else self.dtype
        y = convolve(x, self.weights(), earlier=earlier, residual=residual, dtype=dtype)
        return y.reshape(len(x), -1, config.outputs), held


def earlier_steps(x: jax.Array, held: jax.Array, segments: Segments) -> tuple[jax.Array, jax.Array]:
    """Returns the steps before each frame of x [frames, steps, features], and the last steps of each segment.

    `held` [segments, size, features] has the steps before each segment, and both results have `size` steps too.
    """
    (frames, steps, features), size = x.shape, held.shape[1]
    rows = locate_rows(segments, frames)
    if size <= steps:  # The frame before has them all, and slices cost less than a gather.
        tails = x[:, -size:]
        earlier = jnp.where((rows.offset > 0)[:, None, None], jnp.roll(tails, 1, axis=0), held[rows.segment])
    else:
        in_segment = rows.offset[:, None] * steps + jnp.arange(-size, 0)
        segment_start = (jnp.arange(frames) - rows.offset)[:, None] * steps
        from_call = x.reshape(-1, features)[segment_start + jnp.maximum(in_segment, 0)]
        from_held = held[rows.segment[:, None], jnp.minimum(in_segment, -1) + size]
        earlier = jnp.where((in_segment >= 0)[..., None], from_call, from_held)
        tails = jnp.concatenate([earlier, x], axis=1)[:, -size:]
    return earlier, tails[segments.end - 1]


def read_history(history: jax.Array, segments: Segments, at_start: ArrayLike = 0) -> jax.Array:
    """Returns what each segment's slot holds in history [slots, ...], or `at_start` where a stream begins."""
    begins = jnp.expand_dims(segments.position == 0, range(1, history.ndim))
    return jnp.where(begins, at_start, history[segments.slot])


def write_history(history: jax.Array, segments: Segments, held: jax.Array) -> jax.Array:
    """Stores held [segments, ...] in the slots of the segments that are not padding."""
    return history.at[jnp.where(segments.length > 0, segments.slot, len(history))].set(held, mode="drop")
