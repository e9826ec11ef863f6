"""Implements `convolve` as a kernel.

A thread block makes a run of steps of some outputs. For each group of inputs it activates that run, and the steps
around it, into a window in shared memory. Every tap then multiplies the same window from another row on. The tensor
cores read shared memory only from aligned rows, so the window reaches them through registers.
"""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from omnijax.pallas_kernels.common_mosaic import Ref, by_column, kernel, store
from omnijax.pallas_kernels.convolution import CHANNEL_ALIGNMENT, ConvTuning, ConvWeights, activate
from omnijax.pallas_kernels.interpreter import interpreting
from omnijax.pallas_kernels.packing import TILE_ROWS

_SUMS = plgpu.Layout.WGMMA
_COPIED_ROWS = 16  # at a time, by the 128 threads
_SKEW = 8  # With rows this much longer, the eight that a warp reads together lie in different banks.


class Core(abc.ABC):
    """Manages one thread block's tiles of the matrix and its matrix unit. Sums are float32, in the WGMMA layout.

    `tile(turn)` gives the tile [outputs, inputs] in global memory for each of `turns` products.
    """

    def __init__(self, memory: tuple[Ref, ...], tile: Callable[[Any], Ref], turns: int) -> None:
        self._tiles, *self._barriers = memory
        self._tile, self._turns = tile, turns

    @staticmethod
    @abc.abstractmethod
    def scratch_types(tuning: ConvTuning, turns: int) -> list[Any]:
        """Returns the types of the scratch memory that the kernel must allocate and pass to the constructor."""

    @abc.abstractmethod
    def add(self, turn: jax.Array, windows: list[Ref], sums: list[jax.Array]) -> list[jax.Array]:
        """Returns each of `sums` plus the product of its window [64, inputs] and this turn's tile."""


class Hopper(Core):
    """Uses Hopper's own instructions: tiles arrive by TMA several turns ahead, and are multiplied by `wgmma`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._stages = self._tiles.shape[0]
        pl.loop(0, self._stages)(self._start_loading)

    @staticmethod
    def scratch_types(tuning: ConvTuning, turns: int) -> list[Any]:
        stages = min(tuning.stages, turns)
        return [_swizzled(stages, tuning), plgpu.Barrier(num_arrivals=1, num_barriers=stages)]

    def add(self, turn: jax.Array, windows: list[Ref], sums: list[jax.Array]) -> list[jax.Array]:
        stage = lax.rem(turn, self._stages)
        tile, lefts = self._tiles.at[stage], [_read_skewed(window, _SUMS) for window in windows]
        plgpu.barrier_wait(self._barriers[0].at[stage])

        def multiply(totals: list[Ref]) -> None:
            for total, left in zip(totals, lefts, strict=True):
                plgpu.wgmma(total, left, tile.transpose((1, 0)))

        if interpreting():
            sums = [total + _dot(left, tile) for total, left in zip(sums, lefts, strict=True)]
            plgpu.commit_smem()
        else:
            sums = pl.run_state(multiply)([plgpu.ACC.init(total) for total in sums])
        pl.when(turn + self._stages < self._turns)(lambda: self._start_loading(turn + self._stages))
        return sums

    def _start_loading(self, turn: jax.Array) -> None:
        stage = lax.rem(turn, self._stages)
        plgpu.copy_gmem_to_smem(self._tile(turn), self._tiles.at[stage], self._barriers[0].at[stage])


class Portable(Core):
    """Uses plain loads and `mma`, which every card since the A100 has. Other blocks on the same SM hide the waits."""

    @staticmethod
    def scratch_types(tuning: ConvTuning, turns: int) -> list[Any]:
        return [plgpu.SMEM((tuning.outputs, tuning.inputs + _SKEW), jnp.bfloat16)]

    def add(self, turn: jax.Array, windows: list[Ref], sums: list[jax.Array]) -> list[jax.Array]:
        inputs = windows[0].shape[1]
        tile = self._tiles.at[:, :inputs]
        _write_skewed(tile, _load(self._tile(turn), _by_rows(inputs)), _by_rows(inputs))
        if interpreting():
            return [total + _dot(window[...], tile) for total, window in zip(sums, windows, strict=True)]
        sums = [plgpu.layout_cast(total, plgpu.Layout.MMA_ACC(jnp.bfloat16)) for total in sums]
        for start in range(0, inputs, CHANNEL_ALIGNMENT):  # Every warp holds all of the right operand.
            columns = pl.ds(start, CHANNEL_ALIGNMENT)
            right = _read_skewed(self._tiles.at[:, columns], plgpu.Layout.MMA_RHS(jnp.bfloat16), transposed=True)
            lefts = (_read_skewed(window.at[:, columns], plgpu.Layout.MMA_LHS(jnp.bfloat16)) for window in windows)
            sums = [plgpu.mma(total, left, right) for total, left in zip(sums, lefts, strict=True)]
        return sums


_CORES: dict[str, type[Core]] = {"mosaic": Hopper, "portable": Portable}


def convolution_kernel(
    x: jax.Array,
    weights: ConvWeights,
    earlier: jax.Array,
    lengths: jax.Array | None,
    residual: jax.Array | None,
    tuning: ConvTuning,
    implementation: str,
) -> jax.Array:
    """Computes `convolve` in bfloat16, for sizes that `tuning` divides."""
    (signals, steps, inputs), (outputs, taps, _) = x.shape, weights.matrix.shape
    lead, trail = (size + -size % _COPIED_ROWS for size in (weights.behind, weights.ahead))
    runs, groups, parts = steps // tuning.steps, inputs // tuning.inputs, range(0, tuning.steps, TILE_ROWS)
    core_type, in_layout, out_layout = _CORES[implementation], _by_rows(tuning.inputs), _by_rows(tuning.outputs)

    def body(signal: list[Ref], matrix: Ref, vectors: Any, residual: Ref, out: Ref, window: Ref, *memory: Ref) -> None:
        (x, earlier, lengths), (bias, before, after) = signal, vectors
        # Blocks that read the same steps are neighbours, so all but the first find them in the L2 cache.
        run, part = _divided(lax.axis_index("block"), outputs // tuning.outputs)
        index, run = _divided(run, runs)
        first, own_outputs = run * tuning.steps, pl.ds(part * tuning.outputs, tuning.outputs)

        def tile(turn: jax.Array) -> Ref:
            group, tap = _divided(turn, taps)
            return matrix.at[own_outputs, pl.ds((tap * groups + group) * tuning.inputs, tuning.inputs)]

        def fill_window(columns: Any) -> None:
            def of_x(start: jax.Array, size: int) -> jax.Array:
                values = _load(x.at[index, pl.ds(jnp.minimum(start, steps - size), size), columns], in_layout)
                if lengths is None and not trail:
                    return values
                row = plgpu.broadcasted_iota(jnp.int32, values.shape, 0, layout=in_layout)
                end = steps if lengths is None else jnp.minimum(lengths[index], steps)
                return jnp.where(row < end - start, values, 0)

            def around(offset: int) -> jax.Array:
                """Loads a few steps outside the run. Those before a signal's first come from `earlier`."""
                if offset > 0:
                    return of_x(first + offset, _COPIED_ROWS)
                return lax.cond(
                    first + offset >= 0,
                    lambda: of_x(first + offset, _COPIED_ROWS),
                    lambda: _load(earlier.at[index, pl.ds(lead + first + offset, _COPIED_ROWS), columns], in_layout),
                )

            # Every load is asked for before the first store, which waits for all the threads.
            offsets = [*range(-lead, 0, _COPIED_ROWS), *range(tuning.steps, tuning.steps + trail, _COPIED_ROWS)]
            loaded = {0: of_x(first, tuning.steps), **{offset: around(offset) for offset in offsets}}
            own = jax.tree.map(lambda vector: _load(vector.at[columns], in_layout.reduce(0)), before)
            for offset, values in loaded.items():
                if own is not None:
                    values = _activated(values.astype(jnp.float32), own, in_layout).astype(jnp.bfloat16)
                _write_skewed(window.at[pl.ds(lead + offset, len(values)), : tuning.inputs], values, in_layout)

        def add_group(group: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            def add_tap(tap: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
                start = lead - weights.behind + tap * weights.dilation
                windows = [window.at[pl.ds(start + row, TILE_ROWS), : tuning.inputs] for row in parts]
                return core.add(group * taps + tap, windows, sums)

            fill_window(pl.ds(group * tuning.inputs, tuning.inputs))
            return lax.fori_loop(0, taps, add_tap, sums)

        core = core_type(memory, tile, groups * taps)
        zeros = plgpu.layout_cast(jnp.zeros((TILE_ROWS, tuning.outputs), jnp.float32), _SUMS)
        sums = lax.fori_loop(0, groups, add_group, [zeros] * len(parts))

        bias, after = jax.tree.map(lambda vector: _load(vector.at[own_outputs], _SUMS.reduce(0)), (bias, after))
        for row, y in zip(parts, sums, strict=True):
            y = _activated(y if bias is None else y + plgpu.layout_cast(by_column(bias, y), _SUMS), after, _SUMS)
            _write_skewed(window.at[pl.ds(row, TILE_ROWS), : tuning.outputs], y.astype(jnp.bfloat16), _SUMS)
        # By way of the window, so that a warp writes whole rows.
        y = _read_skewed(window.at[: tuning.steps, : tuning.outputs], out_layout)
        own = index, pl.ds(first, tuning.steps), own_outputs
        if residual is not None:
            y = (y.astype(jnp.float32) + _load(residual.at[own], out_layout).astype(jnp.float32)).astype(y.dtype)
        store(out.at[own], y)

    window_shape = lead + tuning.steps + trail, max(tuning.inputs, tuning.outputs) + _SKEW
    return kernel(
        body,
        "convolve",
        hopper=implementation == "mosaic",
        out_type=jax.ShapeDtypeStruct((signals, steps, outputs), jnp.bfloat16),
        scratch_types=[plgpu.SMEM(window_shape, jnp.bfloat16), *core_type.scratch_types(tuning, groups * taps)],
        semantics=plgpu.LoweringSemantics.Lane,  # It lowers in half the time, and a vocoder has many shapes.
        grid=(signals * runs * (outputs // tuning.outputs),),
        grid_names=("block",),
    )(
        [x, jnp.pad(earlier, ((0, 0), (lead - weights.behind, 0), (0, 0))) if lead else None, lengths],
        weights.matrix.reshape(outputs, -1),
        (weights.bias, weights.before, weights.after),
        residual,
    )


def _activated(x: jax.Array, activation: Any, layout: Any) -> jax.Array:
    """Applies an activation with the hardware's sine, which is far more exact than bfloat16."""
    spread = jax.tree.map(lambda vector: plgpu.layout_cast(by_column(vector, x), layout), activation)
    return activate(x, spread, lambda angle: jnp.square(jnp.sin(angle)))


def _aligned_width(width: int) -> int:
    """Returns the largest of 64, 32 and 16 that divides `width`."""
    return min(width & -width, 64)


def _by_rows(width: int) -> Any:
    """Returns a layout for [16 n, width] in which eight threads hold a run of one row."""
    run = _aligned_width(width)
    tiling = plgpu.Tiling(((_COPIED_ROWS, run), (4, run), (run // 8,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def _swizzled(count: int, tuning: ConvTuning) -> Any:
    """Returns the type of shared memory for `count` tiles of the matrix, as `wgmma` reads them."""
    run = _aligned_width(tuning.inputs)
    transforms = plgpu.TilingTransform((8, run)), plgpu.SwizzleTransform(2 * run)  # type: ignore[abstract]
    return plgpu.SMEM((count, tuning.outputs, tuning.inputs), jnp.bfloat16, transforms=transforms)


def _divided(index: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    return lax.div(index, size), lax.rem(index, size)


def _load(ref: Ref, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def _read_skewed(ref: Ref, layout: Any, *, transposed: bool = False) -> jax.Array:
    """Loads part of a skewed buffer. Mosaic's layout inference fails on such strides, so this goes around it."""
    if interpreting():
        return ref[...].T if transposed else ref[...]
    shape = ref.shape[::-1] if transposed else ref.shape

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=plgpu.ShapeDtypeStruct(shape, ref.dtype, layout))
    def read(_: Any, memory: Any) -> Any:
        memory = mgpu.memref_transpose(memory, (1, 0)) if transposed else memory
        return mgpu.FragmentedArray.load_untiled(memory, layout=layout.to_mgpu(), optimized=False)

    return read(ref)


def _write_skewed(ref: Ref, value: jax.Array, layout: Any) -> None:
    """Stores into a skewed buffer once every thread has read what it held, and waits until all have stored."""
    if interpreting():
        ref[...] = value
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    def write(_: Any, memory: Any, registers: Any) -> None:
        mgpu.warpgroup_barrier()
        registers.store_untiled(memory, optimized=False)
        mgpu.warpgroup_barrier()

    write(ref, value)


def _dot(left: jax.Array, tile: Ref) -> jax.Array:
    """Multiplies by a tile in the interpreter, which has no `mma`, and in jax 0.11 no `wgmma` from registers."""
    return jnp.dot(left, tile[...].T, preferred_element_type=jnp.float32)
