"""Describes one model's files and tensors, wherever they are kept."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from omnijax.backend import progress
from omnijax.convert.config_file import ConfigFile
from omnijax.errors import CheckpointError

_SAMPLED_VALUES = 64


class TensorInfo(NamedTuple):
    """Holds the dtype and shape in which a tensor is stored."""

    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def num_bytes(self) -> int:
        """Returns the tensor's size in bytes."""
        return self.dtype.itemsize * int(np.prod(self.shape))


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Gives access to a talker or a codec in the published layout: the source's own names, dtypes and files."""

    name: str
    files: Mapping[str, Path]  # everything but the weights, by relative name
    headers: Mapping[str, bytes]  # the header of each weight file, which an export needs to rebuild it bit for bit
    tensors: Mapping[str, TensorInfo]
    read: Callable[[str], np.ndarray]
    variant: str | None = None  # of a family whose config does not tell its members apart
    converted_in: Path | None = None  # the converted folder that it is a part of
    is_bundled: bool = False  # whether it is a codec among its talker's files, whose config.json it then shares

    @functools.cached_property
    def config(self) -> ConfigFile:
        """Returns the contents of config.json."""
        return ConfigFile.read(self.file("config.json"))

    def file(self, name: str) -> Path:
        """Returns the path of one of the checkpoint's files. Raises `CheckpointError` if there is no such file."""
        if name not in self.files:
            raise CheckpointError(f"{self.name} has no {name}")
        return self.files[name]

    def tokenizer_file(self) -> Path:
        """Returns the path of the SentencePiece model, else of tokenizer.json, else of a BPE's vocab.json."""
        bpe = {"vocab.json", "merges.txt", "tokenizer_config.json"} <= self.files.keys()
        names = ("tokenizer.model", "tokenizer.json", *["vocab.json"] * bpe)
        return self.file(next((name for name in names if name in self.files), "tokenizer.json"))

    def sampled(self, *, notes_progress: bool = True) -> tuple["Checkpoint", Callable[[], str]]:
        """Returns a checkpoint that notes the start of each tensor that it reads, and a function for their digest.

        The digest tells one model's weights from another's at no cost, in whatever layout they are stored.
        """
        starts: dict[str, bytes] = {}

        def read(name: str) -> np.ndarray:
            starts[name] = (tensor := self.read(name)).flat[:_SAMPLED_VALUES].tobytes()
            if notes_progress:
                progress.note("loading", len(starts), len(self.tensors))
            return tensor

        def digest() -> str:
            return hashlib.sha256(repr((self.variant, sorted(starts.items()))).encode()).hexdigest() if starts else ""

        return dataclasses.replace(self, read=read), digest

    def optional_settings(self, name: str) -> ConfigFile:
        """Returns the contents of one of the checkpoint's JSON files, which are empty if there is no such file."""
        return ConfigFile.read(self.files[name]) if name in self.files else ConfigFile({}, name)
