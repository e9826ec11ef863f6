"""`omnijax serve`: loads a model, compiles everything, and only then listens."""

import gc
import logging
import socket
import sys
import time

import uvicorn

from omnijax import runtime
from omnijax.convert.sources import ALIASES
from omnijax.errors import InputError
from omnijax.loading import load, load_random
from omnijax.serving.app import create_app

logger = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Stopping once open requests (%d) have ended; Ctrl-C stops at once", len(self.server_state.tasks))
        if peak := runtime.peak_bytes():
            logger.info("Peak device memory: %.2f GB", peak / 1e9)
        await super().shutdown(sockets)


def serve(
    model: str | None,
    codec: str | None,
    dtype: str | None,
    *,
    host: str,
    port: int,
    max_streams: int | None,
    max_queue: int,
    random_weights: str | None = None,
    quantize: str | None = None,
) -> None:
    """Runs until it is interrupted."""
    if random_weights and (model or codec):
        raise InputError("--random-weights takes the place of --model and --codec; give one or the other")
    started = time.monotonic()
    with _bind(host, port) as listener:
        runtime.claim_free_gpu_memory()
        if random_weights:
            tts = load_random(random_weights, dtype, max_streams=max_streams, for_server=True, quantize=quantize)
        else:
            tts = load(model, codec, dtype, max_streams=max_streams, for_server=True, quantize=quantize)
        tts.engine.max_queue = max_queue
        plan = tts.engine.plan
        logger.info("Memory plan: %d streams at once, sharing %d pages of cache", plan.slots, plan.pages)
        logger.info("Loaded %s in %.1f s; compiling", tts.name, time.monotonic() - started)
        tts.warm_up()
        # Compiling leaves millions of objects, and each full collection would walk them with every stream paused.
        gc.collect()
        gc.freeze()
        # The engine takes the GIL back many times a step, and by default would wait up to 5 ms each time.
        sys.setswitchinterval(0.0001)
        app = create_app(tts, tuple(filter(None, (model, ALIASES.get(tts.name)))))
        listener.listen(2048)
        address = f"[{host}]" if ":" in host else host
        logger.info("Ready in %.1f s on http://%s:%d", time.monotonic() - started, address, listener.getsockname()[1])
        _Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=75)).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Takes the port before the model loads, so that a port in use is reported at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port") from None
    return listener
