"""Models at their published sizes with random weights, made on the device: for timing, with no download."""

import dataclasses
import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from omnijax.convert import published_sizes as sizes
from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.families import family_of
from omnijax.convert.settings import Settings
from omnijax.convert.table import Model, NameTable, parameters_of
from omnijax.errors import InputError

_POOL_SIZE = 1_000_003  # A prime, so that no two rows of a matrix are the same.


class RandomModel(NamedTuple):
    """The configs of a talker and its codec."""

    talker: Mapping[str, Any]
    codec: Mapping[str, Any]
    codec_projections: frozenset[str]
    go_on: Mapping[str, ArrayLike]  # Random weights cannot tell when to stop. With these parameters they never do.


RANDOM_MODELS = {
    "local": RandomModel(
        sizes.LOCAL,
        sizes.CODEC_V2,
        sizes.CODEC_V2_PROJECTIONS,
        {"depth.norm.bias": 0.1, "stop_head.weight": np.array([[0.05], [-0.05]])},
    ),
}


@dataclasses.dataclass(frozen=True)
class RandomTable(NameTable[Model]):
    """A name table that reads nothing. A parameter in `fixed` takes that value, broadcast to its shape."""

    fixed: Mapping[str, ArrayLike] = dataclasses.field(default_factory=dict)

    def load(self, checkpoint: Checkpoint | None, dtype: DTypeLike) -> Model:
        model = self.abstract(dtype)
        parameters = parameters_of(model)

        def fill(pool: jax.Array) -> list[jax.Array]:
            return [self._value(path, parameter.get_value(), pool) for path, parameter in parameters.items()]

        # Reading a pool round and round compiles in a fraction of the time that a generator for each shape takes.
        values = jax.jit(fill)(np.random.default_rng(0).standard_normal(_POOL_SIZE, np.float32))
        for parameter, value in zip(parameters.values(), values, strict=True):
            parameter.set_value(value)
        return model

    def _value(self, path: str, like: jax.ShapeDtypeStruct, pool: jax.Array) -> jax.Array:
        if path in self.fixed:
            return jnp.broadcast_to(jnp.asarray(self.fixed[path], like.dtype), like.shape)
        mean, spread = _distribution(path, like.shape[-1])
        index = jnp.arange(math.prod(like.shape), dtype=jnp.uint32) + np.uint32(zlib.crc32(path.encode()))
        return (pool[index % _POOL_SIZE] * spread + mean).astype(like.dtype).reshape(like.shape)


def random_tables(name: str) -> tuple[RandomTable, RandomTable]:
    """The tables of a talker and its codec."""
    if name not in RANDOM_MODELS:
        raise InputError(f"there are random weights for {', '.join(RANDOM_MODELS)}, not for {name!r}")
    model = RANDOM_MODELS[name]
    talker, codec = Settings(model.talker, name), Settings(model.codec, name)
    tables = family_of(talker).table(talker, ()), family_of(codec).table(codec, model.codec_projections)
    return RandomTable(tables[0].make, {}, fixed=model.go_on), RandomTable(tables[1].make, {})


def write_talker_files(name: str, folder: Path) -> Checkpoint:
    """The talker's config and tokenizer, as a checkpoint with no tensors."""
    contents = {"config.json": RANDOM_MODELS[name].talker, "tokenizer.json": sizes.WORD_TOKENIZER}
    for file, content in contents.items():
        (folder / file).write_text(json.dumps(content))
    return Checkpoint(name, {file: folder / file for file in contents}, {}, {}, dict[str, np.ndarray]().__getitem__)


def _distribution(path: str, fan_in: int) -> tuple[float, float]:
    """A mean and spread that keep activations near 1."""
    if path.endswith("bias"):
        return 0, 0.02
    if path.endswith("scale"):
        return 0.2, 0.02
    return (1, 0.1) if path.endswith("norm.weight") else (0, fan_in**-0.5)
