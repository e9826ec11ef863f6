"""Implements `smooth_snake` as a kernel.

A thread makes a run of steps of two channels, and holds it in registers with the steps around it. So each value is read
and written once, and both filters are sums of registers. In the arrays here a row is a step, and a thread has two
columns.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector

from omnijax.pallas_kernels.common_mosaic import Ref, kernel
from omnijax.pallas_kernels.convolution import Snake, activate
from omnijax.pallas_kernels.interpreter import interpreting
from omnijax.pallas_kernels.snake import EVEN_TAPS, ODD_TAPS, REACH, RUN_STEPS, weighted

_COLUMNS = 256
_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((1, _COLUMNS), (64,), (2,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)
# From jax 0.12 on, a kernel's inputs may only be handed to code that says it does not write them.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}
_HALF = 3  # steps of the fast signal that are made on each side of a run


def smooth_snake_kernel(
    x: jax.Array, lengths: jax.Array, snake: Snake, dtype: jnp.dtype, implementation: str
) -> jax.Array:
    """Computes `smooth_snake` for whole runs of steps and an even number of channels."""
    signals, steps, channels = x.shape
    pairs, runs = channels // 2, steps // RUN_STEPS
    threads = signals * runs * pairs

    def body(x: Ref, lengths: Ref, snake: Snake, out: Ref) -> None:
        def place(before: int, after: int) -> tuple[jax.Array, jax.Array, jax.Array]:
            """Returns the signal, the step and the pair's first channel, for each run with some steps around it."""
            row, column = (_iota(before + RUN_STEPS + after, axis) for axis in (0, 1))
            # Spare threads repeat the last one's work.
            thread = jnp.minimum(lax.axis_index("block") * (_COLUMNS // 2) + lax.div(column, 2), threads - 1)
            run = lax.div(thread, pairs)
            return lax.div(run, runs), lax.rem(run, runs) * RUN_STEPS + row - before, 2 * lax.rem(thread, pairs)

        def spread(row: jax.Array, like: jax.Array) -> jax.Array:
            return lax.concatenate([row] * len(like), 0)

        signal, step, channel = place(REACH, REACH)
        last = _gather(lengths, 2 * signal[:1]) - 1
        held = jnp.maximum(jnp.minimum(step, spread(last, step)), 0)
        slow = _gather(x, (signal * steps + held) * channels + channel).astype(jnp.float32)

        # The fast signal's even steps are needed from two steps before the run, and its odd steps from three.
        _, step, _ = place(_HALF, _HALF)
        even_step, odd_step = step[1:], step[:-1]
        own = Snake(*(spread(_gather(each, channel[:1]), odd_step) for each in snake))
        moved = [slow[start : start + len(odd_step)] for start in range(6)]
        even, odd = (activate(weighted(moved, 2 * taps), own, _sine_squared) for taps in (EVEN_TAPS, ODD_TAPS))
        first = spread(even[_HALF - 1 : _HALF], even)
        final = odd[_HALF : _HALF + 1]
        for row in range(_HALF + 1, len(odd)):
            final = jnp.where(odd_step[row : row + 1] > last, final, odd[row : row + 1])
        even, odd = (
            jnp.where(at < 0, first, jnp.where(at > spread(last, at), spread(final, at), fast))
            for fast, at in ((even, even_step), (odd, odd_step))
        )

        signal, step, channel = place(0, 0)
        y = weighted([odd[start : start + RUN_STEPS] for start in range(6)], EVEN_TAPS)
        y += weighted([even[start : start + RUN_STEPS] for start in range(6)], ODD_TAPS)
        y = jnp.where(step > spread(last, y), 0, y)
        _scatter(out, (signal * steps + step) * channels + channel, y.astype(dtype))

    return kernel(
        body,
        "smooth_snake",
        hopper=implementation == "mosaic",
        semantics=plgpu.LoweringSemantics.Lane,  # The default finds no layout for single rows.
        out_type=jax.ShapeDtypeStruct((x.size,), dtype),
        grid=(-(-threads // (_COLUMNS // 2)),),
        grid_names=("block",),
    )(x.reshape(-1), jnp.repeat(jnp.minimum(lengths, steps), 2), snake).reshape(x.shape)


def _sine_squared(angle: jax.Array) -> jax.Array:
    return jnp.square(jnp.sin(angle))


def _iota(rows: int, axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (rows, _COLUMNS), axis, layout=_LAYOUT)


def _gather(ref: Ref, starts: jax.Array) -> jax.Array:
    """Loads for each thread the two neighbours that begin at its `starts`. Pallas itself can only load slices."""
    if interpreting():
        return ref[...][starts + jnp.arange(_COLUMNS) % 2]

    result = plgpu.ShapeDtypeStruct(starts.shape, ref.dtype, _LAYOUT)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(**_READ_ONLY), _LAYOUT), return_type=result)
    def gather(_: Any, memory: Any, starts: Any) -> Any:
        pair = ir.VectorType.get((2,), memory.type.element_type)
        load = np.frompyfunc(lambda at: vector.load(pair, memory, [_index(at)], alignment=2 * ref.dtype.itemsize), 1, 1)
        is_signed = True if jnp.issubdtype(ref.dtype, jnp.integer) else None
        return mgpu.FragmentedArray(_registers=load(starts.registers), _layout=starts.layout, _is_signed=is_signed)

    return gather(ref, starts)


def _scatter(ref: Ref, starts: jax.Array, values: jax.Array) -> None:
    """Stores each thread's two values from its `starts` on."""
    if interpreting():
        ref[...] = ref[...].at[starts + jnp.arange(_COLUMNS) % 2].set(values)
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _LAYOUT, _LAYOUT))
    def scatter(_: Any, memory: Any, starts: Any, pairs: Any) -> None:
        for at, pair in zip(starts.registers.flat, pairs.registers.flat, strict=True):
            vector.store(pair, memory, [_index(at)], alignment=2 * values.dtype.itemsize)

    scatter(ref, starts, values)


def _index(register: Any) -> Any:
    return arith.index_castui(ir.IndexType.get(), vector.extract(register, [], [0]))
