"""Makes the choices that loading any model needs: its name, its number of streams, and its use of the device."""

import logging
import os
from pathlib import Path

import jax
from jax.typing import DTypeLike

from omnijax.backend import runtime
from omnijax.engine.pipeline import Pipeline
from omnijax.engine.plan import is_small
from omnijax.errors import InputError
from omnijax.families.sources import Source
from omnijax.pallas_kernels.dispatch import current_implementation, why_no_kernels

logger = logging.getLogger("omnijax.api.loading")

_KERNEL_NAMES = {"mosaic": "Mosaic GPU kernels", "portable": "portable Mosaic GPU kernels", "reference": "plain JAX"}
_CPU_STREAMS, _GPU_STREAMS, _GPU_SERVER_STREAMS = 8, 32, 256
_CPU_STREAMS_OF_A_LARGE_TALKER = 2


def uses_graphs(for_server: bool) -> bool:
    """Tells whether an engine is to capture its steps as CUDA graphs."""
    return for_server and not why_no_kernels() and os.environ.get("OMNIJAX_GRAPHS") != "0"


def default_streams(pipeline: Pipeline, for_server: bool) -> int:
    """Returns how many streams run at once if they fit, and no number is asked for."""
    if runtime.on_gpu():
        return _GPU_SERVER_STREAMS if for_server else _GPU_STREAMS
    return _CPU_STREAMS if is_small(pipeline) else _CPU_STREAMS_OF_A_LARGE_TALKER


def checked_streams(asked: int | None, default: int) -> int:
    """Returns the number of streams that was asked for, or the default. Raises for one that is no count."""
    if asked is None:
        return default
    if not isinstance(asked, int) or asked < 1:
        raise InputError(f"max_streams must be a whole number, 1 or more, not {asked!r}", "max_streams")
    return asked


def served_name(model: Source) -> str:
    """Returns an alias or a hub id as it is, and of a folder only its name: clients have no use for the path."""
    return Path(model).resolve().name if os.path.isdir(os.path.expanduser(model)) else os.fspath(model)


def announce(dtype: DTypeLike) -> None:
    """Logs the device, the precision and the kernels that will be used."""
    if runtime.has_unused_gpu():
        logger.warning(
            "This machine has an NVIDIA GPU that JAX cannot use, so the CPU does the work. "
            "Install omnijax's cuda12 or cuda13 extra, whichever `nvidia-smi` says that the driver supports"
        )
    if runtime.has_two_cudnns():
        logger.warning(
            "PyTorch's cuDNN for CUDA 13 and JAX's for CUDA 12 have overwritten each other's files. "
            "Use omnijax's cuda13 extra, or keep PyTorch in another environment"
        )
    reason = why_no_kernels()
    attention = f"plain JAX attention, since {reason}" if reason else _KERNEL_NAMES[current_implementation()]
    # On a GPU the plain paths are far slower, which a user should hear about.
    level = logging.WARNING if reason and runtime.on_gpu() else logging.INFO
    logger.log(level, "%s, %s, %s", jax.local_devices()[0].device_kind, dtype, attention)
