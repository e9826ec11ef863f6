"""`omnijax serve`: loads a model, compiles everything, and only then listens."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import os
import resource
import socket
import sys
import tempfile
import time

import fastapi
import uvicorn

from omnijax import runtime
from omnijax.convert.sources import ALIASES
from omnijax.errors import InputError
from omnijax.loading import load, load_random
from omnijax.serving import limits
from omnijax.serving.app import create_app
from omnijax.serving.settings import Settings
from omnijax.voices import VoiceStore

logger = logging.getLogger(__name__)


class Server(uvicorn.Server):
    """Runs an application from `create_app`. When told to stop, it lets speech that has begun come to its end."""

    def __init__(self, app: fastapi.FastAPI) -> None:
        self._service = app.state.service
        config = uvicorn.Config(
            app,
            log_level="warning",
            timeout_keep_alive=75,
            ws="websockets-sansio",
            ws_max_size=limits.MESSAGE_BYTES,
            ws_per_message_deflate=False,  # It would compress audio on the event loop, and to little effect.
            ws_ping_timeout=None,  # A client that is busy playing answers late.
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would close WebSockets at once, so they are waited for first."""
        logger.info("Stopping once open requests (%d) have ended; Ctrl-C stops at once", len(self.server_state.tasks))
        self._service.draining = True
        for server in self.servers:
            server.close()
        while self._service.sockets and not self.force_exit:
            await asyncio.sleep(0.05)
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
    max_wait_s: float | None = None,
    voices_dir: str | os.PathLike[str] | None = None,
    other_names: tuple[str, ...] = (),
    settings: Settings | None = None,
) -> None:
    """Runs until it is interrupted."""
    if random_weights and (model or codec):
        raise InputError("--random-weights takes the place of --model and --codec; give one or the other")
    started = time.monotonic()
    with _bind(host, port) as listener, contextlib.ExitStack() as stack:
        if not (settings and settings.api_key) and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("Anyone who can reach this address can use the server and its voices; see --api-key")
        _allow_many_connections()
        runtime.claim_free_gpu_memory()
        if random_weights:
            tts = load_random(random_weights, dtype, max_streams=max_streams, for_server=True, quantize=quantize)
            # The speakers that it makes for OpenAI's names are noise, which no real model should find.
            voices_dir = voices_dir or stack.enter_context(tempfile.TemporaryDirectory())
        else:
            tts = load(model, codec, dtype, max_streams=max_streams, for_server=True, quantize=quantize)
        tts.speakers.store = VoiceStore(voices_dir)
        tts.engine.max_queue, tts.engine.scheduler.max_wait_s = max_queue, max_wait_s
        plan = tts.engine.plan
        logger.info("Memory plan: %d streams at once, sharing %d pages of cache", plan.slots, plan.pages)
        logger.info("Loaded %s in %.1f s; compiling", tts.name, time.monotonic() - started)
        tts.warm_up()
        tts.engine.scheduler.pace = tts.engine.device.measure_pace()
        logger.info("Up to %d streams can play at once without gaps", tts.engine.scheduler.capacity)
        app = create_app(tts, tuple(filter(None, (model, ALIASES.get(tts.name), *other_names))), settings)
        # Compiling leaves millions of objects, and each full collection would walk them with every stream paused.
        gc.collect()
        gc.freeze()
        # The engine takes the GIL back many times a step, and by default would wait up to 5 ms each time.
        sys.setswitchinterval(0.0001)
        listener.listen(2048)
        address = f"[{host}]" if ":" in host else host
        logger.info("Ready in %.1f s on http://%s:%d", time.monotonic() - started, address, listener.getsockname()[1])
        Server(app).run([listener])


def _allow_many_connections() -> None:
    """The usual limit of 1,024 open files is below the server's own."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * (limits.OPEN_REQUESTS + limits.SOCKETS)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted if hard < 0 else min(wanted, hard)), hard))


def _bind(host: str, port: int) -> socket.socket:
    """Takes the port before the model loads, so that a port in use is reported at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Connections inherit it.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * limits.UNREAD_REPLY_S)
        listener.bind(address)
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port") from None
    return listener
