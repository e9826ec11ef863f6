"""Makes models at their published sizes with random weights, on the device: for timing, with no download."""

import dataclasses
import functools
import json
import math
import string
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.table import Model, NameTable, Place, parameters_of
from omnijax.errors import InputError
from omnijax.families.family import Fixed
from omnijax.families.registry import RANDOM_CHATS, RANDOM_MODELS, RANDOM_TRANSCRIBERS, family_of
from omnijax.models.int8 import Int8Matrix

_POOL_SIZE = 1_000_003  # A prime, so that no two rows of a matrix are the same.
_HOST_VALUES = 1 << 22

WORD_TOKENIZER: dict[str, Any] = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {
        "type": "WordLevel",
        "vocab": {word: index for index, word in enumerate(["<unk>", *string.ascii_letters])},
        "unk_token": "<unk>",
    },
}
"""A token for each word or run of punctuation gives prompts about as long as Qwen's tokenizer does."""


@dataclasses.dataclass(frozen=True)
class RandomTable(NameTable[Model]):
    """Makes a model as a name table does, with random values in place of a checkpoint's."""

    fixed: Mapping[str, Fixed] = dataclasses.field(default_factory=dict)

    def load(self, checkpoint: Checkpoint | None, dtype: DTypeLike, place: Place | None = None) -> Model:
        model = self.abstract(dtype)
        parameters = parameters_of(model)
        pool = np.random.default_rng(0).standard_normal(_POOL_SIZE, np.float32)
        # A vocoder has hundreds of small parameters, which the host makes sooner than a kernel for each compiles.
        sizes = {path: math.prod(parameter.get_value().shape) for path, parameter in parameters.items()}
        small = [path for path, size in sizes.items() if size <= _HOST_VALUES and path not in self.fixed and not place]

        def fill(pool: Any, paths: Iterable[str]) -> dict[str, Any]:
            made = {path: self._value(path, parameters[path].get_value(), pool) for path in paths}
            return {path: place(path, value) if place else value for path, value in made.items()}

        # Reading a pool round and round compiles in a fraction of the time that a generator for each shape takes.
        large = jax.jit(functools.partial(fill, paths=[path for path in parameters if path not in small]))(pool)
        for path, value in (large | jax.device_put(fill(pool, small))).items():
            parameters[path].set_value(value)
        return model

    def _value(self, path: str, like: jax.ShapeDtypeStruct | Int8Matrix, pool: Any) -> Any:
        if not callable(fixed := self.fixed.get(path, lambda value: value)):
            return jnp.broadcast_to(jnp.asarray(fixed, like.dtype), like.shape)
        mean, spread = _distribution(path, like.shape[-1])
        numpy: Any = np if isinstance(pool, np.ndarray) else jnp
        index = numpy.arange(math.prod(like.shape), dtype=np.uint32) + np.uint32(zlib.crc32(path.encode()))
        value = fixed((pool[index % _POOL_SIZE] * spread + mean).astype(like.dtype).reshape(like.shape))
        return Int8Matrix.of(value) if isinstance(like, Int8Matrix) else value


def random_tables(name: str) -> tuple[RandomTable, RandomTable]:
    """Returns the tables of the talker with this alias, and of its codec."""
    if name not in RANDOM_MODELS:
        known = ", ".join([*RANDOM_MODELS, *RANDOM_TRANSCRIBERS, *RANDOM_CHATS])
        raise InputError(f"there are random weights for {known}, not for {name!r}")
    model = RANDOM_MODELS[name]
    talker, codec = ConfigFile(model.talker, name), ConfigFile(model.codec, name)
    family = family_of(talker)
    if family.bundled_codec:
        codec_table = family.bundled_codec.table(talker, model.codec)
    else:
        codec_table = family_of(codec).table(codec, model.codec_projections)
    return RandomTable(family.table(talker, ()).make, {}, fixed=model.never_stop), RandomTable(codec_table.make, {})


def write_talker_files(name: str, folder: Path) -> Checkpoint:
    """Writes the talker's config and tokenizer to `folder`, and returns them as a checkpoint with no tensors."""
    model = RANDOM_MODELS[name]
    return _write_files(name, folder, {"config.json": model.talker}, model.variant)


def random_transcriber(name: str, folder: Path) -> tuple[Checkpoint, RandomTable]:
    """Writes the files of the transcriber with this alias to `folder`, and returns them with its table."""
    if name not in RANDOM_TRANSCRIBERS:
        raise InputError(f"there are random transcribers for {', '.join(RANDOM_TRANSCRIBERS)}, not for {name!r}")
    files = _write_files(name, folder, RANDOM_TRANSCRIBERS[name])
    return files, RandomTable(family_of(files.config).table(files.config, ()).make, {})


def random_chat(name: str, folder: Path) -> tuple[Checkpoint, RandomTable]:
    """Writes the files of the model that chats with this alias to `folder`, and returns them with its table."""
    if (model := RANDOM_CHATS.get(name)) is None:
        raise InputError(f"there are random models that chat for {', '.join(RANDOM_CHATS)}, not for {name!r}")
    files = _write_files(name, folder, {"config.json": model.config, "tokenizer.json": _tokenizer(model.control_ids)})
    return files, RandomTable(family_of(files.config).table(files.config, ()).make, {}, fixed=model.never_stop)


def _tokenizer(control_ids: Mapping[str, int]) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    added = [{"id": token, "content": spelling, **flags} for spelling, token in control_ids.items()]
    words = WORD_TOKENIZER["model"]
    return WORD_TOKENIZER | {"added_tokens": added, "model": words | {"vocab": {**words["vocab"], **control_ids}}}


def _write_files(name: str, folder: Path, settings: Mapping[str, Any], variant: str | None = None) -> Checkpoint:
    contents = {"tokenizer.json": WORD_TOKENIZER, **settings}
    for file, content in contents.items():
        (folder / file).write_text(json.dumps(content))
    files, no_tensors = {file: folder / file for file in contents}, dict[str, np.ndarray]()
    return Checkpoint(name, files, {}, {}, no_tensors.__getitem__, variant)


def _distribution(path: str, fan_in: int) -> tuple[float, float]:
    """Returns a mean and spread that keep activations near 1."""
    if path.endswith("bias"):
        return 0, 0.02
    if path.endswith("scale"):
        return 0.2, 0.02
    return (1, 0.1) if path.endswith("norm.weight") else (0, fan_in**-0.5)
