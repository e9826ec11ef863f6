"""Writes a checkpoint in the published layout with random values, for tests and for timing at any size."""

import concurrent.futures
import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from omnijax.convert.checkpoint import TensorInfo
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.published import INDEX, WEIGHTS
from omnijax.convert.safetensors_file import DTYPES, write_safetensors
from omnijax.convert.table import Shape
from omnijax.families.registry import family_of

_VALUES_PER_JOB = 1 << 20


def write_random_checkpoint(
    folder: Path,
    config: Mapping[str, Any],
    *,
    dtype: str = "F32",
    shards: int = 1,
    optional_tensors: frozenset[str] = frozenset(),
    fixed: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Writes config.json and every tensor that it implies, tied copies included.

    `optional_tensors` names those that a config cannot imply, such as a codec's square projections.
    A tensor in `fixed` takes that value, broadcast to its shape.
    """
    settings = ConfigFile(config, "config")
    table = family_of(settings).table(settings, optional_tensors)
    tensors = {name: TensorInfo(DTYPES[dtype], shape) for name, shape in (table.required | {**table.unused}).items()}
    files = [WEIGHTS] if shards == 1 else [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    weight_map = {name: files[index * shards // len(tensors)] for index, name in enumerate(tensors)}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    if shards > 1:
        (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    with concurrent.futures.ThreadPoolExecutor() as pool:

        def values(name: str) -> np.ndarray:
            if fixed and name in fixed:
                return np.broadcast_to(fixed[name], tensors[name].shape)
            return _random(table.copies.get(name, name), tensors[name], pool)

        for file in files:
            write_safetensors(folder / file, {n: info for n, info in tensors.items() if weight_map[n] == file}, values)


def _random(name: str, info: TensorInfo, pool: concurrent.futures.Executor) -> np.ndarray:
    mean, spread = _distribution(name, info.shape)
    out = np.empty(math.prod(info.shape), info.dtype)

    def fill(start: int) -> None:
        piece = out[start : start + _VALUES_PER_JOB]
        rng = np.random.default_rng([zlib.crc32(name.encode()), start])
        piece[:] = rng.standard_normal(len(piece), np.float32) * spread + mean

    list(pool.map(fill, range(0, len(out), _VALUES_PER_JOB)))
    return out.reshape(info.shape)


def _distribution(name: str, shape: Shape) -> tuple[float, float]:
    """Returns a mean and standard deviation that keep activations near 1, and let every parameter matter."""
    if name.endswith("bias"):
        return 0, 0.02
    if name.endswith("scale"):
        return 0.2, 0.02
    fan_in = math.prod(shape[1:])
    return (1, 0.1) if fan_in == 1 else (0, fan_in**-0.5)
