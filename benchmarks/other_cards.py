"""Compiles the full-size steps with the kernels for cards that are not there. Nothing is run.

It needs a `cuda` extra and `ptxas` on the path, and no GPU.
"""

import argparse
import contextlib
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

from benchmarks import parts
from benchmarks.harness import report
from omnijax.backend.cuda import marks
from omnijax.backend.program import GPU_COMPILER_OPTIONS, GRAPH_COMPILER_OPTIONS, Program, State
from omnijax.convert.quantizing import int8_table
from omnijax.families.random_models import random_tables
from omnijax.pallas_kernels import use_implementation

_SHARED_KIB = {(8, 0): 163, (8, 9): 99, (9, 0): 227, (12, 0): 99}  # the most that one block may have
_TARGET = """
gpu_device_info {{
  cuda_compute_capability {{ major: {0} minor: {1} {3} }}
  shared_memory_per_block_optin: {2} shared_memory_per_core: {2}
  shared_memory_per_block: 49152 threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
  registers_per_core_limit: 65536 registers_per_block_limit: 65536 core_count: 100 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535 clock_rate_ghz: 1.5
  memory_bandwidth: 1000000000000 l2_cache_size: 40000000 device_memory_size: 80000000000
}}
platform_name: "CUDA" dnn_version_info {{ major: 9 }} runtime_version {{ major: 13 }}
"""


@contextlib.contextmanager
def absent_card(arch: tuple[int, int]) -> Iterator[Callable[[Any], Any]]:
    """Chooses the kernels of such a card, and gives a function that places a pytree of shapes on it.

    Mosaic keeps the first target that it meets, so each card needs a process of its own.
    """
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    jax.devices()  # Finds the CUDA plugin.
    target = _TARGET.format(
        *arch, 1024 * _SHARED_KIB[arch], "feature_extension: ACCELERATED_FEATURES" * (arch >= (9, 0))
    )
    card = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1").devices[0]

    def placed(tree: Any) -> Any:
        sharding = jax.sharding.SingleDeviceSharding(card)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)

    with (
        mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: arch),
        use_implementation("mosaic" if arch == (9, 0) else "portable"),
    ):
        yield placed


def describe_compiled(label: str, program: Program, state: State, inputs: Any, hlo: Path | None) -> None:
    """Compiles one shape, and prints its temporary memory and whether it can be a graph. Its text goes to `hlo`."""
    started = time.monotonic()
    compiled: Any = program.lower(state, inputs).compile(GPU_COMPILER_OPTIONS | GRAPH_COMPILER_OPTIONS)
    megabytes, text = compiled.memory_analysis().temp_size_in_bytes / 1e6, compiled.as_text()
    verdict = marks.obstacle(text) or "it can be a graph"
    print(f"{label}: {megabytes:.0f} MB, {verdict}; {time.monotonic() - started:.0f} s", flush=True)
    if hlo:
        hlo.write_text(text)


def compile_for(arch: tuple[int, int]) -> dict[str, Any]:
    """What ptxas says of each kernel: its target, and the most registers and spilled bytes of any instance.

    The `linear` kernel is switched on for up to 64 rows, in bfloat16 and in int8.
    """
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder, OMNIJAX_LINEAR_ROWS="64"),
        absent_card(arch) as placed,
    ):
        talker, codec = (placed(table.abstract("bfloat16")) for table in random_tables("local"))
        rounded = [placed(int8_table(table).abstract("bfloat16")) for table in random_tables("local")]
        cases = [parts.step(talker, "15+1"), parts.codec(codec, "16x4"), parts.step(rounded[0], "1")]
        for part in (*cases, parts.step(talker, "64"), parts.step(rounded[0], "64"), parts.codec(rounded[1], "1x1")):
            state = placed(jax.eval_shape(part.make_state))
            Program("step", part.step, part.model).lower(state, part.inputs).compile(GPU_COMPILER_OPTIONS)
        logs = "".join(path.read_text() for path in Path(folder).glob("*.ptxas"))
    kernels: dict[str, Any] = {}
    pattern = r"function '(\w+)_mosaic_gpu_kernel' for '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    for name, built_for, spilled, registers in re.findall(pattern, logs, re.DOTALL):
        entry = kernels.setdefault(name, {"target": built_for, "registers": 0, "spilled_bytes": 0})
        entry.update(
            registers=max(entry["registers"], int(registers)), spilled_bytes=max(entry["spilled_bytes"], int(spilled))
        )
    return dict(sorted(kernels.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as pool:
        compiled = pool.map(compile_for, _SHARED_KIB, chunksize=1)
    report(
        {"compiled": dict(zip((f"sm_{major}{minor}" for major, minor in _SHARED_KIB), compiled, strict=True))},
        args.json,
    )
