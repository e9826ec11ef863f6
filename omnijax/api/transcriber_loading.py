"""Puts a transcriber together, alone or beside a model that speaks or chats."""

import functools
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import cast

from jax.typing import DTypeLike

from omnijax.api.load_choices import announce, checked_streams, served_name, uses_graphs
from omnijax.api.transcriber import DEFAULT_TRANSCRIBER, Transcriber
from omnijax.backend import runtime
from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.table import NameTable
from omnijax.engine.client import EngineClient
from omnijax.engine.local import LocalEngine
from omnijax.families.random_models import random_transcriber
from omnijax.families.registry import checked_table, family_of
from omnijax.families.sources import Source, open_part
from omnijax.listening.listener import Listener

_CPU_WINDOWS, _GPU_WINDOWS, _GPU_SERVER_WINDOWS = 4, 32, 128
_CPU_WINDOWS_BESIDE_SPEECH, _GPU_WINDOWS_BESIDE_SPEECH = 2, 16


def load_transcriber(
    model: Source = DEFAULT_TRANSCRIBER,
    dtype: DTypeLike | None = None,
    *,
    max_streams: int | None = None,
    for_server: bool = False,
    random_weights: bool = False,
) -> Transcriber:
    """Loads a model that turns speech into text. Programs compile as they are first used, and stay in a cache on disk.

    Args:
        model: An alias (see docs/transcribing.md), a hub id, or a published or converted folder.
        dtype: "float32" or "bfloat16". By default bfloat16 on a GPU and float32 on a CPU.
        max_streams: The most windows of 30 s that are decoded at once. By default 32 on a GPU and 4 on a CPU.
        for_server: Raises that 32 to 128. `warm_up` then captures the steps as CUDA graphs, and nothing else in the
            process may use the GPU while it does.
        random_weights: Downloads nothing, and makes random weights at the sizes of the alias `model`, for timing.
    """
    dtype, gpu = runtime.resolve_dtype(dtype), runtime.on_gpu()
    streams = checked_streams(
        max_streams, (_GPU_SERVER_WINDOWS if for_server else _GPU_WINDOWS) if gpu else _CPU_WINDOWS
    )
    files, table, listener = _open_transcriber(model, dtype, random_weights)
    plan = listener.plan(runtime.free_bytes(), max_streams=streams, gpu=gpu)
    announce(dtype)
    runtime.enable_compilation_cache()
    loaded = table.load(files.sampled()[0], dtype)
    engine = LocalEngine(listener.pipeline(loaded), plan, graphs=uses_graphs(for_server))
    return Transcriber(served_name(model), loaded, listener, engine)


def remote_transcriber(model: Source, random_weights: bool, engine: EngineClient) -> Transcriber:
    """Returns a transcriber without its weights, for a process that uses another's engine."""
    _, table, listener = _open_transcriber(model, "float32", random_weights)
    return Transcriber(served_name(model), table.abstract("float32"), listener, engine)


def transcriber_beside(
    model: Source | None, dtype: DTypeLike, for_server: bool, *, random_weights: bool = False
) -> Transcriber | None:
    """Loads the transcriber of another model. It comes first, so the other plans for what is left."""
    if model is None:
        return None
    streams = _GPU_WINDOWS_BESIDE_SPEECH if runtime.on_gpu() else _CPU_WINDOWS_BESIDE_SPEECH
    return load_transcriber(model, dtype, max_streams=streams, for_server=for_server, random_weights=random_weights)


def transcriber_loader(dtype: DTypeLike) -> Callable[[Source], Transcriber]:
    """Returns a function that loads each transcriber once, whichever threads ask for it."""
    lock, load_once = threading.Lock(), functools.cache(lambda model: transcriber_beside(model, dtype, False))

    def locked(model: Source) -> Transcriber:
        with lock:
            return cast(Transcriber, load_once(os.fspath(model)))

    return locked


def _open_transcriber(model: Source, dtype: DTypeLike, random_weights: bool) -> tuple[Checkpoint, NameTable, Listener]:
    with tempfile.TemporaryDirectory() as folder:
        table: NameTable
        if random_weights:
            files, table = random_transcriber(os.fspath(model), Path(folder))
        else:
            table = checked_table(files := open_part(model, "transcriber"))
        make_listener = family_of(files.config).listener
        assert make_listener
        return files, table, make_listener(table.abstract(dtype), files)
