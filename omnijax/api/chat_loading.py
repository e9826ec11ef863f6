"""Puts a model that chats together: finds its files, plans its memory, loads its weights and starts its engine."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from jax.typing import DTypeLike

from omnijax.api.chat import Chat
from omnijax.api.chat_memory import divide_memory
from omnijax.api.load_choices import announce, served_name, uses_graphs
from omnijax.api.transcriber_loading import transcriber_beside
from omnijax.backend import runtime
from omnijax.chat.model import ChatModel
from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.quantizing import int8_table
from omnijax.convert.table import NameTable
from omnijax.duplex.loop import DuplexLoop
from omnijax.engine.client import EngineClient
from omnijax.engine.local import LocalEngine
from omnijax.engine.plan import context_rows, is_small
from omnijax.errors import InputError
from omnijax.families.random_models import random_chat
from omnijax.families.registry import checked_table, with_side_parts
from omnijax.families.sources import Source, open_part


def load_chat(
    model: Source,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    *,
    max_streams: int | None = None,
    for_server: bool = False,
    random_weights: bool = False,
    transcriber: Source | None = None,
    max_conversations: int | None = None,
) -> Chat:
    """Loads a model that chats. Programs compile as they are first used, and stay in a cache on disk.

    Args:
        model: An alias (see docs/chat.md), a hub id, or a published or converted folder.
        dtype: "float32" or "bfloat16". By default bfloat16 on a GPU and float32 on a CPU.
        quantize: "int8" keeps most weights of the language models as 8-bit integers.
        max_streams: How many replies are made at once. By default as many as fit, up to 32 on a GPU and 2 on a CPU.
        for_server: Raises that 32 to 256, and has the device round streamed audio to 16 bits. `warm_up` then
            captures the steps as CUDA graphs, and nothing else in the process may use the GPU while it does.
        random_weights: Downloads nothing, and makes random weights at the sizes of the alias `model`, for timing.
        transcriber: A model for the same engine to run, as `load_transcriber` takes it, for a server's transcriptions.
        max_conversations: How many conversations in full duplex may be open; 0 leaves all the memory to replies. By
            default as many as fit, up to 8 on a GPU. A server's default is what its memory and its speed allow.
    """
    dtype = runtime.resolve_dtype(dtype)
    if quantize not in (None, "int8"):
        raise InputError(f"for a model that chats, quantize must be int8, not {quantize!r}", "quantize")
    with opened_chat(model, random_weights) as (files, table):
        ears = transcriber_beside(transcriber, dtype, for_server, random_weights=random_weights)
        table = int8_table(table, table.abstract(dtype).int8_paths) if quantize else table
        shapes = (abstract := table.abstract(dtype)).pipeline(for_server)
        plan, duplex_plan = divide_memory(
            shapes,
            abstract.duplex(files, for_server),
            runtime.free_bytes(),
            max_streams=max_streams,
            max_conversations=max_conversations,
            for_server=for_server,
        )
        prompts = abstract.prompts(files, context_rows(plan))
        announce(f"{dtype} with int8 weights" if quantize else dtype)
        runtime.enable_compilation_cache()
        loaded = table.load(files.sampled()[0], dtype)
        if not (runtime.on_gpu() or quantize or is_small(shapes)):
            loaded.prepare_for_cpu()
            runtime.release_host_memory()
        engine = LocalEngine(loaded.pipeline(for_server), plan, graphs=(graphs := uses_graphs(for_server)))
        if duplex_plan and (duplex := loaded.duplex(files, for_server)):
            engine.live = DuplexLoop(duplex, duplex_plan, graphs=graphs, paced=for_server and not max_conversations)
    if ears:
        engine.take_over(cast(LocalEngine, ears.engine))
    return Chat(served_name(model), loaded, prompts, engine, ears)


def remote_chat(model: Source, random_weights: bool, engine: EngineClient) -> Chat:
    """Returns a chat without its weights, for a process that uses another's engine."""
    with opened_chat(model, random_weights) as (files, table):
        abstract = table.abstract("float32")
        return Chat(served_name(model), abstract, abstract.prompts(files, engine.info.context_rows), engine)


@contextlib.contextmanager
def opened_chat(model: Source, random_weights: bool) -> Iterator[tuple[Checkpoint, NameTable[ChatModel]]]:
    """Gives the files of a model that chats, and its table. Those of random weights last only as long as the block."""
    if not random_weights:
        yield with_side_parts(files := open_part(model, "chat"), checked_table(files))
        return
    with tempfile.TemporaryDirectory() as folder:
        yield with_side_parts(*random_chat(os.fspath(model), Path(folder)))
