"""Keeps compiled programs on disk under a key that needs no tracing.

JAX's own cache is keyed by the lowered program, and lowering the kernels takes seconds for every bucket.
"""

import functools
import hashlib
import importlib.metadata
import logging
import os
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import serialize_executable

from omnijax.files import replacing
from omnijax.pallas_kernels.dispatch import current_implementation, linear_rows

logger = logging.getLogger(__name__)

_TRACING_OPTIONS = ("jax_default_matmul_precision", "jax_enable_x64", "jax_threefry_partitionable")


class Executable(NamedTuple):
    """Holds a compiled program, and the reason why it cannot be captured as a CUDA graph if compiling found one."""

    compiled: jax.stages.Compiled
    graph_obstacle: str | None = None


def path_for(description: str, arguments: Any) -> Path | None:
    """Returns the cache file for a program of this package over a pytree of arguments, or None without a cache."""
    folder = jax.config.jax_compilation_cache_dir
    if not folder or "://" in folder or not jax.config.jax_enable_compilation_cache:
        return None
    leaves, structure = jax.tree.flatten(arguments)
    device, settings = jax.local_devices()[0], jax.config.values
    key = (
        description,
        structure,  # A module's is its classes and configs.
        [(leaf.shape, str(leaf.dtype)) for leaf in leaves],
        _code_digest(),
        (current_implementation(), linear_rows(), linear_rows(int8=True)),
        (device.id, device.device_kind, device.client.platform_version),
        (os.environ.get("XLA_FLAGS"), [settings[name] for name in _TRACING_OPTIONS]),
    )
    return Path(folder) / "omnijax" / hashlib.sha256(repr(key).encode()).hexdigest()


def load(path: Path | None) -> Executable | None:
    """Returns the program that `path` holds, or None if there is none or it does not load."""
    if path is None or not path.is_file():
        return None
    try:
        if current_implementation() != "reference":
            importlib.import_module("jax.experimental.mosaic.gpu")  # Only then can XLA find the kernels' runtime.
        serialized, graph_obstacle = pickle.loads(path.read_bytes())
        return Executable(serialize_executable.deserialize_and_load(*serialized), graph_obstacle)
    except Exception as error:  # A damaged file can raise anything, and compiling again mends it.
        logger.warning("Compiling again, since %s does not load: %s", path, error)
        return None


def save(path: Path | None, executable: Executable) -> None:
    """Writes a program to `path`, whole or not at all. A failure is only logged."""
    if path is None:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            pickle.dump((serialize_executable.serialize(executable.compiled), executable.graph_obstacle), file)
    except Exception as error:  # A full disk, or a program that JAX cannot serialise, only makes starts slower.
        logger.warning("A compiled program could not be kept in %s: %s", path.parent, error)


def source_digest(package: Path) -> bytes:
    """Returns a hash of every Python file under a folder, those in linked folders included."""
    walked = (Path(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names)
    digest = hashlib.sha256()
    for source in sorted(path for path in walked if path.suffix == ".py" and path.is_file()):
        digest.update(source.relative_to(package).as_posix().encode() + source.read_bytes())
    return digest.digest()


@functools.cache
def _code_digest() -> str:
    """Returns a hash of this package's source, and of the versions of the libraries that trace and compile it."""
    digest = hashlib.sha256(source_digest(Path(__file__).absolute().parent.parent))
    for distribution in sorted(importlib.metadata.distributions(), key=lambda d: d.name or ""):
        if (distribution.name or "").startswith(("jax", "flax", "nvidia")):
            digest.update(f"{distribution.name} {distribution.version}".encode())
    return digest.hexdigest()
