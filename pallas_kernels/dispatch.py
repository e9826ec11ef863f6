"""Chooses between a Mosaic GPU kernel and its reference, from the device and the shapes."""

import contextlib
import contextvars
import functools
import logging
import os
import re
from collections.abc import Iterator
from typing import Literal

import jax

Implementation = Literal["reference", "mosaic", "portable"]
"""An operation runs as plain JAX ("reference"), as a Mosaic GPU kernel with Hopper's own instructions ("mosaic"), or as
a Mosaic GPU kernel for any card since the A100 ("portable")."""

logger = logging.getLogger(__name__)
_forced: contextvars.ContextVar[Implementation | None] = contextvars.ContextVar("kernels", default=None)

JAX_HAS_KERNELS = (0, 11, 2) <= jax.__version_info__[:3] < (0, 13, 0)

# Up to these many rows, a talker's whole step was measured to be faster with the `linear` kernel than without.
_LINEAR_ROWS, _INT8_LINEAR_ROWS = {"mosaic": 32}, {"mosaic": 256, "portable": 16}


@contextlib.contextmanager
def use_implementation(implementation: Implementation) -> Iterator[None]:
    """Forces an implementation on the code that is traced inside. Shapes without a kernel keep the reference."""
    token = _forced.set(implementation)
    try:
        yield
    finally:
        _forced.reset(token)


def why_no_kernels() -> str | None:
    """Returns the reason that this process runs the plain JAX paths, or None if it can run the kernels."""
    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return f"the device is a {device.platform.upper()}"
    if os.environ.get("OMNIJAX_KERNELS") == "reference":
        return "OMNIJAX_KERNELS=reference is set"
    if not JAX_HAS_KERNELS:
        return f"the kernels need jax>=0.11.2,<0.13 (Python 3.12 or newer) and this is {jax.__version__}"
    if not re.match(r"([89]|\d\d)\.", str(device.compute_capability)):
        return f"the kernels need an A100 or a newer NVIDIA card and this is a {device.device_kind}"
    if _kernels_for(device) == "portable":
        from omnijax.pallas_kernels.self_check import portable_fault

        return portable_fault()
    return None


def runs_on_a_cpu() -> bool:
    """Returns whether JAX computes on a CPU, which gains nothing from a batch and pays for its padding."""
    return jax.default_backend() == "cpu"


def current_implementation() -> Implementation:
    """Returns the implementation that operations use wherever their shapes allow it."""
    return _forced.get() or ("reference" if why_no_kernels() else _kernels_for(jax.local_devices()[0]))


def linear_rows(*, int8: bool = False) -> int:
    """Returns the most rows for which a transformer's layers use the `linear` kernel, and not XLA's products."""
    default = (_INT8_LINEAR_ROWS if int8 else _LINEAR_ROWS).get(current_implementation(), 0)
    if not (rows := os.environ.get("OMNIJAX_LINEAR_ROWS") or str(default)).isdecimal():
        raise ValueError(f"OMNIJAX_LINEAR_ROWS must be a whole number, 0 or more, not {rows!r}")
    return int(rows)


def choose(
    operation: str, requested: Implementation | None, obstacle: str | None, *, quiet: bool = False
) -> Implementation:
    """Returns the implementation to run, given the `requested` one or None for the default.

    `obstacle` says why the operands do not suit the kernel, if they do not. Requesting a kernel is then an error, and
    the default falls back to the reference. That is logged once, unless it costs so little that `quiet` is set.
    """
    if requested not in (None, "reference") and obstacle:
        raise ValueError(f"{operation} has no Mosaic kernel here: {obstacle}")
    wanted = requested or current_implementation()
    if wanted != "reference" and obstacle:
        if not quiet:
            _log_once(f"{operation} runs in plain JAX: {obstacle}")
        return "reference"
    return wanted


def _kernels_for(device: jax.Device) -> Implementation:
    # wgmma exists on Hopper alone: later cards dropped it.
    hopper = str(device.compute_capability).startswith("9.")
    return "mosaic" if hopper and os.environ.get("OMNIJAX_KERNELS") != "portable" else "portable"


def wgmma_obstacle(query: jax.Array) -> str | None:
    """Returns why the tensor-core attention kernels cannot take `query` [..., head_dim], or None if they can."""
    if query.dtype.itemsize != 2:
        return f"the kernel takes 16-bit floats, not {query.dtype}"
    if query.shape[-1] not in (64, 128):
        return f"the kernel takes heads of 64 or 128, not {query.shape[-1]}"
    return None


@functools.cache
def _log_once(message: str) -> None:
    logger.info(message)
