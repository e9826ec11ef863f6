"""Reads and writes converted folders: lossless, self-contained copies of a talker and its codec, with tensors in Orbax.

docs/checkpoints.md describes the layout. Whatever version a release wrote, every later release must open.
"""

import concurrent.futures
import contextlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from omnijax.convert.checkpoint import Checkpoint, TensorInfo
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.digests import Digests, check_digests, check_readable, digests_of
from omnijax.convert.published import list_files
from omnijax.convert.safetensors_file import DTYPE_NAMES, DTYPES
from omnijax.errors import CheckpointError
from omnijax.files import scratch, sync, system_cause

MANIFEST = "omnijax.json"
FORMAT_VERSION = 2

_MIN_SHARD_BYTES, _MAX_SHARD_BYTES = 8 << 20, 256 << 20
_SHARDS_READ_AHEAD = 4
_STAGING = ".incomplete"
_ADVICE = "copy or convert the model again"


def is_store(folder: Path) -> bool:
    """Returns whether `folder` was written by `write_store`."""
    return (folder / MANIFEST).is_file()


def open_store(folder: Path) -> dict[str, Checkpoint]:
    """Opens a converted folder, and returns its parts by name: "talker", "codec" or both."""
    manifest = ConfigFile.read(folder / MANIFEST)
    if (version := manifest.integer("version")) > FORMAT_VERSION:
        raise manifest.error(f"format version {version} is newer than this omnijax reads ({FORMAT_VERSION}); upgrade")
    parts = manifest.section("parts").values
    if version > 1 and manifest.get("digest") != _digest_of_entries(parts):
        raise manifest.error(f"it is damaged, or was changed after it was written; {_ADVICE}")
    try:
        return {part: _open_part(folder / part, entry) for part, entry in parts.items()}
    except (KeyError, TypeError, FileNotFoundError) as error:
        raise CheckpointError(f"{folder} is damaged ({error!r}); {_ADVICE}") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename}: {error.strerror}") from None


def check_destination(folder: Path) -> None:
    """Raises if `folder` is a file, or holds anything but what an interrupted write left."""
    if folder.exists() and (not folder.is_dir() or any(path.suffix != _STAGING for path in folder.iterdir())):
        raise CheckpointError(f"{folder} already exists; remove it or choose another destination")


@contextlib.contextmanager
def staged(folder: Path, last: str) -> Iterator[Path]:
    """Yields a hidden folder to fill, whose contents move into `folder` when the block ends without an error.

    Nothing shows in `folder` until all is on the disk, and the file named `last` is the last to appear.
    """
    check_destination(folder)
    folder = folder.resolve()
    # A folder that exists is filled and not replaced: it may be a mount point, or a shell's working directory.
    try:
        with scratch(folder if folder.exists() else folder.parent, folder.name, _STAGING, is_folder=True) as staging:
            yield staging
            sync(*staging.rglob("*"), staging)
            if staging.parent == folder:
                for path in sorted(staging.iterdir(), key=lambda path: path.name == last):
                    os.replace(path, folder / path.name)
            else:
                os.replace(staging, folder)
            sync(staging.parent)
    except CheckpointError:
        raise
    except Exception as error:  # Orbax and TensorStore report a full disk with errors of several kinds.
        if not (cause := system_cause(error) or (isinstance(error, OSError) and error.strerror)):
            raise
        raise CheckpointError(f"cannot write {folder}: {cause}") from None


def write_store(folder: Path, parts: Mapping[str, Checkpoint], advance: Callable[[int], None]) -> None:
    """Writes a converted folder, with each part's tensors in their order. `advance` is told the bytes of each shard."""
    with staged(folder, last=MANIFEST) as staging:
        entries = {part: _write_part(staging / part, checkpoint, advance) for part, checkpoint in parts.items()}
        manifest = {"version": FORMAT_VERSION, "digest": _digest_of_entries(entries), "parts": entries}
        (staging / MANIFEST).write_text(json.dumps(manifest), "utf-8")


def _digest_of_entries(entries: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(entries, sort_keys=True).encode())


def _write_part(folder: Path, checkpoint: Checkpoint, advance: Callable[[int], None]) -> dict[str, Any]:
    (folder / "files").mkdir(parents=True)
    for name, path in checkpoint.files.items():
        (folder / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / "files" / name)
    shards = []
    for index, shard in enumerate(_split_into_shards(checkpoint.tensors)):
        with _checkpointer() as checkpointer:
            checkpointer.save(_shard_path(folder, index), {name: checkpoint.read(name) for name in shard})
        shards.append({name: [DTYPE_NAMES[info.dtype], info.shape] for name, info in shard.items()})
        advance(sum(info.num_bytes for info in shard.values()))
    headers = {name: header.decode() for name, header in checkpoint.headers.items()}
    variant = {"variant": checkpoint.variant} if checkpoint.variant else {}
    digests = digests_of(folder)
    return {"files": list(checkpoint.files), "headers": headers, "shards": shards, "digests": digests, **variant}


def _split_into_shards(tensors: Mapping[str, TensorInfo]) -> Iterable[dict[str, TensorInfo]]:
    """Groups the tensors into small Orbax checkpoints, since Orbax wants all of a checkpoint in memory."""
    limit = np.clip(sum(info.num_bytes for info in tensors.values()) // 32, _MIN_SHARD_BYTES, _MAX_SHARD_BYTES)
    shard: dict[str, TensorInfo] = {}
    size = 0
    for name, info in tensors.items():
        if shard and size + info.num_bytes > limit:
            yield shard
            shard, size = {}, 0
        shard[name] = info
        size += info.num_bytes
    yield shard


def _open_part(folder: Path, entry: Mapping[str, Any]) -> Checkpoint:
    files, digests = list_files(folder / "files"), entry.get("digests", {})  # Version 1 has no digests.
    if lost := [name for name in entry["files"] if name not in files]:
        raise CheckpointError(f"{folder / 'files' / lost[0]} is missing; {_ADVICE}")
    check_digests(folder, _within(digests, "files"), _ADVICE)
    return Checkpoint(
        name=str(folder),
        files=files,
        headers={name: header.encode() for name, header in entry["headers"].items()},
        tensors={
            name: TensorInfo(DTYPES[dtype], tuple(shape))
            for shard in entry["shards"]
            for name, (dtype, shape) in shard.items()
        },
        read=_ShardReader(folder.resolve(), entry["shards"], digests).read,
        variant=entry.get("variant"),
        converted_in=folder.parent.resolve(),
    )


class _ShardReader:
    """Reads the tensors of a converted part. It reads ahead, so it is fastest in their stored order."""

    def __init__(self, folder: Path, shards: list[Mapping[str, Any]], digests: Digests) -> None:
        self._folder, self._num_shards, self._digests = folder, len(shards), digests
        self._shard_of = {name: index for index, shard in enumerate(shards) for name in shard}
        self._pool = concurrent.futures.ThreadPoolExecutor(_SHARDS_READ_AHEAD)
        self._held: dict[int, concurrent.futures.Future[dict[str, np.ndarray]]] = {}

    def read(self, name: str) -> np.ndarray:
        """Returns a tensor in its stored dtype, and starts reading the shards that follow it."""
        index = self._shard_of[name]
        wanted = range(index, min(index + _SHARDS_READ_AHEAD, self._num_shards))
        self._held = {i: self._held.get(i) or self._pool.submit(self._restore, i) for i in wanted}
        try:
            return self._held[index].result()[name]
        except CheckpointError:
            raise
        except Exception as error:  # Orbax wraps read errors in a plain Exception.
            check_readable(path := _shard_path(self._folder, index))
            if cause := system_cause(error):
                raise CheckpointError(f"cannot read {path}: {cause}") from None
            raise CheckpointError(f"tensor {name} is missing or damaged in {path}; {_ADVICE}") from error

    def _restore(self, index: int) -> dict[str, np.ndarray]:
        path = _shard_path(self._folder, index)
        check_digests(self._folder, _within(self._digests, f"tensors/{path.name}"), _ADVICE)
        with _checkpointer() as checkpointer:
            return checkpointer.restore(path)


def _within(digests: Digests, folder: str) -> Digests:
    return {name: digest for name, digest in digests.items() if name.startswith(f"{folder}/")}


def _shard_path(folder: Path, index: int) -> Path:
    return folder / "tensors" / f"{index:05}"


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # A second of import time that a published checkpoint does not need.

    # Weights hardly compress, and trying slows both directions.
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))
