import contextlib
import errno
import io
import subprocess
import sys
import time
import wave
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.backend.program import Program
from omnijax.engine.batches import batch_of
from omnijax.engine.plan import make_plan
from omnijax.engine.request import Chunk, Finished
from omnijax.engine.stages import speech_pipeline
from omnijax.engine.steps import empty_state, step_of
from omnijax.families.random_models import random_tables
from omnijax.pallas_kernels import PAGE_ROWS, Segments, use_implementation

ROOT = Path(__file__).parent.parent

# The float32 bounds that come with the golden arrays: some twenty times the gap between two correct implementations.
HIDDEN_ATOL, LOGITS_ATOL, AUDIO_ATOL = 1e-4, 2e-4, 1e-5


def assert_within(actual, expected, atol):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, atol=atol, rtol=0, equal_nan=False)


def one_segment(length, position=0):
    return Segments(*jnp.array([[0], [position], [length]]))


@jax.jit
def run_backbone(backbone, x):
    """Hidden states of one stream's embedded rows."""
    pages = -(-len(x) // PAGE_ROWS)
    return backbone(x, backbone.empty_cache(pages), one_segment(len(x)), jnp.arange(pages)[None])[0]


def wav_bytes(samples, rate):
    """Floats [channels, samples] as a 16-bit file, written by the standard library."""
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((len(samples), 2, rate, 0, "NONE", ""))
        file.writeframes(np.rint(samples.T * 32767).astype("<i2").tobytes())
    return buffer.getvalue()


def noise(seed, *shape):
    return 0.1 * np.random.default_rng(seed).standard_normal(shape, np.float32)


def eventually(condition):
    """Waits for another thread. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def scheduler_of(tts):
    """Returns the scheduler of a model's main chain."""
    return tts.engine.loops[0].scheduler


def is_idle(engine):
    load, scheduler = engine.load(), engine.loops[0].scheduler
    return (load.requests, len(scheduler.suspended), len(scheduler.free_slots), load.free_pages) == (
        (0, 0, load.slots, load.pages)
    )


def before_each_step(monkeypatch, tts, stage, hook):
    """Has the engine's thread call `hook(spans)` before it queues a step of the stage."""
    device = tts.engine.loops[0].device
    run = device.run

    def hooked(name, spans, *sizes):
        if name == stage:
            hook(spans)
        return run(name, spans, *sizes)

    monkeypatch.setattr(device, "run", hooked)


class Watched:
    """Stands between a request and its caller, and notes whether that one cancelled it before its end."""

    def __init__(self, handle):
        self.append, self._cancel, self.cancelled = handle.append, handle.cancel, False
        self.stream = handle._stream
        self.request, self.talker = self.stream.request, self.stream.head
        self.frames = self.talker.frames

    def cancel(self):
        self.cancelled |= not self.stream.closed
        self._cancel()


def watch_requests(monkeypatch, tts):
    """Returns a list that gains a `Watched` for each request that the main chain accepts."""
    seen, submit = [], tts.engine.loops[0].submit

    def record(request, sink):
        seen.append(watched := Watched(submit(request, sink)))
        return watched

    monkeypatch.setattr(tts.engine.loops[0], "submit", record)
    return seen


def heard(inbox):
    """Waits for a request's events, and returns its audio [channels, samples] and its talker's result."""
    chunks = []
    while isinstance(event := inbox.get(timeout=120), Chunk):
        chunks.append(event.items.reshape(-1, event.items.shape[-1]))
    assert isinstance(event, Finished), event
    return np.concatenate(chunks or [np.zeros((0, 2), np.float32)]).T, event.results["talker"]


@contextlib.contextmanager
def few_buckets(rows=(1, 4, 128), items=(16,)):
    """Has models that are loaded inside pad their steps to a few sizes, since each size takes seconds to compile.

    A codec on its own has these sizes only for as long as the context lasts.
    """
    with (
        mock.patch.multiple("omnijax.engine.plan", _CPU_ROW_BUCKETS=rows, _CPU_ITEM_BUCKETS=items),
        mock.patch("omnijax.engine.codec._DECODE_BUCKETS", items),
    ):
        yield


def lowered_for_cuda(alias, size):
    """Lowers the talker's and the codec's step at the published sizes, in the bucket that holds `size`."""
    pipeline = speech_pipeline(*(table.abstract("bfloat16") for table in random_tables(alias)), True)
    plan = make_plan(pipeline, 78 * 10**9, max_streams=256, gpu=True)
    for name in ("talker", "codec"):
        stage, state = pipeline.stages[name], jax.eval_shape(lambda name=name: empty_state(pipeline, name, plan[name]))
        with use_implementation("mosaic"):
            lowered = Program(name, step_of(stage), stage).lower(state, batch_of(stage, plan[name], [], size), "cuda")
        yield lowered


@contextlib.contextmanager
def compilations():
    """Collects an entry for each program that JAX lowers, whether or not its cache then has it."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    options.setdefault("input", "")
    return subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", timeout=600, **options)


def run_cli(*arguments, **options):
    return run_python("-m", "omnijax", *arguments, **options)


def flip_largest_file(folder):
    """Inverts 64 bytes in the middle of the largest file below a folder, and returns its path."""
    path = max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    data = np.frombuffer(bytearray(path.read_bytes()), np.uint8)
    data[len(data) // 2 :][:64] ^= 255
    path.write_bytes(data)
    return path


def refuse_to_open(monkeypatch, folder):
    """Has the files below a folder refuse to be opened, as they would for another user. Modes do not stop root."""
    allowed = Path.open

    def refusing(path, *arguments, **options):
        if path.resolve().is_relative_to(folder.resolve()):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return allowed(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", refusing)


def run_cli_on_a_full_disk(room, *arguments):
    """Runs a command that can write no file of over `room` bytes."""
    limit = f"import resource, omnijax.cli; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    return run_python("-c", f"{limit}; omnijax.cli.main()", *arguments)
