import contextlib
import io
import subprocess
import sys
import time
import wave
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.pallas_kernels import PAGE_ROWS, Segments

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


def is_idle(engine):
    scheduler, plan = engine.scheduler, engine.plan
    return (engine.num_requests, len(scheduler.free_slots), len(scheduler.free_pages)) == (0, plan.slots, plan.pages)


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
