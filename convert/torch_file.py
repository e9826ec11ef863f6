"""Reads the tensors of a `torch.save` file without PyTorch, and without running anything that the file names."""

import collections
import io
import math
import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from omnijax.convert.checkpoint import TensorInfo
from omnijax.convert.safetensors_file import DTYPES
from omnijax.errors import CheckpointError

_STORAGES = {
    "BFloat16Storage": "BF16",
    "HalfStorage": "F16",
    "FloatStorage": "F32",
    "DoubleStorage": "F64",
    "BoolStorage": "BOOL",
    "ByteStorage": "U8",
    "CharStorage": "I8",
    "ShortStorage": "I16",
    "IntStorage": "I32",
    "LongStorage": "I64",
}
# These have no storage class. They are saved as untyped bytes, with the dtype beside them.
_UNTYPED_DTYPES = {"uint16": "U16", "uint32": "U32", "uint64": "U64"}


class _View(NamedTuple):
    """Says where a tensor lies within its storage. The offset and strides count elements, not bytes."""

    dtype: str
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """Unpickles a state dict with a `_View` for each tensor, and refuses whatever else a pickle asks for."""

    def find_class(self, module: str, name: str) -> Any:
        """Returns a harmless stand-in for a name that a state dict needs, and raises for any other."""
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _View(
                    storage[0], storage[1], offset, tuple(shape), tuple(strides)
                )
            case "torch._utils", "_rebuild_tensor_v3":
                return lambda storage, offset, shape, strides, _requires_grad, _hooks, dtype, *_: _View(
                    dtype, storage[1], offset, tuple(shape), tuple(strides)
                )
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGES:
                return _STORAGES[name]
            case "torch.storage", "UntypedStorage":
                return "U8"
            case "torch", _ if name in _UNTYPED_DTYPES:
                return _UNTYPED_DTYPES[name]
        raise CheckpointError(f"it asks for {f'{module}.{name}'!r:.80}, and only plain tensors are loaded")

    def persistent_load(self, reference: Any) -> tuple[str, str]:
        """Returns a storage's dtype and its name in the archive, without reading it."""
        _, dtype, key, _, _ = reference
        return dtype, key


class TorchFile:
    """Reads the tensors of one `torch.save` file. Opening it checks that every tensor lies within its storage."""

    def __init__(self, path: Path) -> None:
        self.path, self._held = path, dict[str, bytes]()
        try:
            with zipfile.ZipFile(path) as archive:
                (index,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
                self._folder = index.removesuffix("data.pkl")
                if (
                    f"{self._folder}byteorder" in archive.namelist()
                    and archive.read(f"{self._folder}byteorder") != b"little"
                ):
                    raise CheckpointError("it is big-endian")
                saved = dict(_Unpickler(io.BytesIO(archive.read(index))).load())
                self._views: dict[str, _View] = (
                    saved["state_dict"] if isinstance(saved.get("state_dict"), dict) else saved
                )
                self.tensors = self._listed(archive)
        except CheckpointError as error:
            raise CheckpointError(f"cannot load {path}: {error}") from None
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
        except Exception:  # A damaged pickle can raise anything.
            with path.open("rb") as file:
                if file.read(8) == b"version ":
                    raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`") from None
            raise CheckpointError(f"{path} is truncated or is not a torch.save zip file; download it again") from None
        self._unread: dict[str, set[str]] = collections.defaultdict(set)
        for name, view in self._views.items():
            self._unread[view.storage].add(name)

    def read(self, name: str) -> np.ndarray:
        """Returns a tensor in its stored dtype. A storage that tensors share is held until each has been read."""
        view, dtype = self._views[name], self.tensors[name].dtype
        try:
            if (data := self._held.pop(view.storage, None)) is None:
                with zipfile.ZipFile(self.path) as archive:
                    data = archive.read(f"{self._folder}data/{view.storage}")
            self._unread[view.storage].discard(name)
            if self._unread[view.storage]:
                self._held[view.storage] = data
            strides = [stride * dtype.itemsize for stride in view.strides]
            return np.ndarray(view.shape, dtype, data, view.offset * dtype.itemsize, strides).copy()
        except (zipfile.BadZipFile, OSError, EOFError, ValueError, TypeError):
            raise CheckpointError(f"tensor {name} is damaged in {self.path}; download it again") from None

    def _listed(self, archive: zipfile.ZipFile) -> dict[str, TensorInfo]:
        return {name: self._checked_info(name, archive) for name in self._views}

    def _checked_info(self, name: str, archive: zipfile.ZipFile) -> TensorInfo:
        if not (isinstance(name, str) and isinstance(view := self._views[name], _View)):
            raise CheckpointError(f"{name!r:.80} is not a tensor; the file must be a flat state dict")
        dtype, numbers = DTYPES[view.dtype], (view.offset, *view.shape, *view.strides)
        held = archive.getinfo(f"{self._folder}data/{view.storage}").file_size // dtype.itemsize
        last = view.offset + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
        if not all(isinstance(x, int) and x >= 0 for x in numbers) or max(last + 1, math.prod(view.shape)) > held:
            raise CheckpointError(f"tensor {name} reaches past its storage; download it again")
        return TensorInfo(dtype, view.shape)


class GroupedTorchFile(TorchFile):
    """Reads a file that maps names to groups of tensors and whole numbers, and calls each "group.key"."""

    def _listed(self, archive: zipfile.ZipFile) -> dict[str, TensorInfo]:
        groups: dict[str, Any] = self._views
        if not all(isinstance(group, dict) for group in groups.values()):
            raise CheckpointError("it must map each name to a group of tensors")
        entries = {f"{name}.{key}": value for name, group in groups.items() for key, value in group.items()}
        self.groups = list(map(str, groups))
        self.numbers = {name: value for name, value in entries.items() if isinstance(value, int)}
        self._views = {name: value for name, value in entries.items() if isinstance(value, _View)}
        return super()._listed(archive)
