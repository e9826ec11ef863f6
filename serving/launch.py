"""Gets a model ready to be served: loads it, compiles everything, and tunes Python for serving."""

import contextlib
import dataclasses
import gc
import logging
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

from omnijax.backend import process, runtime
from omnijax.engine.local import LocalEngine
from omnijax.families.sources import ALIASES
from omnijax.serving import limits
from omnijax.serving.base_service import Served
from omnijax.serving.encoding.admission import Admission
from omnijax.serving.encoding.runners import start_runners, usual_encoders
from omnijax.serving.models import load_model
from omnijax.serving.settings import Launch

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def prepared(launch: Launch) -> Iterator[Launch]:
    """Lets this process and its children open enough files, and gives the launch its folder of voices."""
    process.allow_open_files(3 * limits.CONNECTIONS)
    if launch.random_weights:
        launch = dataclasses.replace(launch, settings=dataclasses.replace(launch.settings, takes_scripts=True))
    if launch.voices_dir or not launch.random_weights:
        yield launch
        return
    # The speakers that random weights make for OpenAI's names are noise, which no real model should find.
    with tempfile.TemporaryDirectory() as scratch:
        yield dataclasses.replace(launch, voices_dir=scratch)


def ready_model(launch: Launch, on_loaded: Callable[[Served], None] | None = None, memory_share: float = 1) -> Served:
    """Returns a model for which no request will wait on the compiler. It must come before JAX's first use.

    `on_loaded` is called before the compiling. `memory_share` is this engine's part of a card that it shares.
    """
    started = time.monotonic()
    runtime.claim_free_gpu_memory(memory_share)
    model = load_model(launch)
    engine = model.engine
    assert isinstance(engine, LocalEngine)
    engine.limit_queue(launch.max_queue, launch.max_wait_s)
    engine.reserve_for_listeners()
    logger.info("Memory plan: %d streams at once, sharing %d pages of cache", engine.load().slots, engine.load().pages)
    logger.info("Loaded %s in %.1f s; compiling", model.name, time.monotonic() - started)
    if on_loaded:
        on_loaded(model)
    engine.warm_up()
    if engine.makes_sound:
        engine.admit_by_pace()
        logger.info("Streams that can play at once without gaps: about %d", engine.load().capacity)
    freeze_gc()
    # The engine takes the GIL back many times a step, and by default would wait up to 5 ms each time.
    sys.setswitchinterval(0.0001)
    return model


def other_names(launch: Launch, model: Served) -> tuple[str, ...]:
    """Returns what else a request may call the model."""
    return tuple(filter(None, (launch.model, ALIASES.get(model.name), *launch.other_names)))


def with_encoders(launch: Launch, gpus: int, workers: int) -> Launch:
    """Settles how many encoder processes each worker has, in a server with that many cards and workers."""
    count = usual_encoders(gpus, workers) if launch.encoders is None else launch.encoders
    if count:
        logger.info("Encoders: %d processes", count * max(workers, 1))
    return dataclasses.replace(launch, encoders=count)


def start_encoders(launch: Launch) -> Admission:
    """Starts the encoders of one process that answers HTTP."""
    return Admission(start_runners(launch.encoders or 0), launch.max_queue, launch.max_wait_s)


def freeze_gc() -> None:
    """Hides the millions of objects that starting leaves from the collector, which pauses every stream to walk them."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)  # By default, the spans of every few steps would start a collection.
