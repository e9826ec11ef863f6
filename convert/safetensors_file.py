"""Reads and writes safetensors files a tensor at a time.

The safetensors package maps a whole file into memory, and cannot say which tensor a short file has lost.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from omnijax.convert.checkpoint import TensorInfo
from omnijax.errors import CheckpointError

DTYPES: dict[str, np.dtype] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
    "F64": np.dtype("<f8"),
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_MAX_HEADER_BYTES = 100_000_000


class SafetensorsFile:
    """Opening a file checks that all of every tensor is there."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors: dict[str, TensorInfo] = {}
        self._offsets: dict[str, int] = {}
        try:
            self.header = self._read_header()
            entries = json.loads(self.header)
            entries.pop("__metadata__", None)
            data_bytes = path.stat().st_size - 8 - len(self.header)
            for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
                self._add(name, entry["dtype"], tuple(entry["shape"]), *entry["data_offsets"], data_bytes=data_bytes)
        except CheckpointError:
            raise
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, TypeError, KeyError, AttributeError):
            raise CheckpointError(f"{path} has a damaged safetensors header; download it again") from None

    def read(self, name: str) -> np.ndarray:
        """A tensor in its stored dtype."""
        info = self.tensors[name]
        data = np.fromfile(self.path, np.uint8, info.num_bytes, offset=8 + len(self.header) + self._offsets[name])
        return data.view(info.dtype).reshape(info.shape)

    def _read_header(self) -> bytes:
        with self.path.open("rb") as file:
            start = file.read(8)
            if start == b"version ":
                raise CheckpointError(f"{self.path} is a Git LFS pointer, not the weights; run `git lfs pull`")
            size = int.from_bytes(start, "little")
            if len(start) < 8 or size > _MAX_HEADER_BYTES or len(header := file.read(size)) < size:
                raise CheckpointError(f"{self.path} is truncated or is not a safetensors file; download it again")
        return header

    def _add(self, name: str, dtype: str, shape: tuple[int, ...], start: int, end: int, *, data_bytes: int) -> None:
        if dtype not in DTYPES:
            raise CheckpointError(f"{self.path}: tensor {name} is {dtype}; supported are {', '.join(DTYPES)}")
        info = TensorInfo(DTYPES[dtype], shape)
        if start < 0 or end - start != info.num_bytes:
            raise CheckpointError(f"{self.path}: tensor {name} has {end - start} bytes, not those of {list(shape)}")
        if end > data_bytes:
            raise CheckpointError(f"{self.path} is truncated: it ends within tensor {name}; download it again")
        self.tensors[name], self._offsets[name] = info, start


def write_safetensors(path: Path, tensors: Mapping[str, TensorInfo], read: Callable[[str], np.ndarray]) -> None:
    """Writes `tensors` in their order, holding one in memory at a time."""
    entries, offset = {}, 0
    for name, info in tensors.items():
        span = [offset, offset := offset + info.num_bytes]
        entries[name] = {"dtype": DTYPE_NAMES[info.dtype], "shape": info.shape, "data_offsets": span}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, info in tensors.items():
            file.write(np.ascontiguousarray(read(name), info.dtype).reshape(-1).view(np.uint8).data)
