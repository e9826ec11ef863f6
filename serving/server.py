"""`omnijax serve`: loads a model, compiles everything, and only then listens."""

import asyncio
import logging
import socket
import time

import fastapi
import uvicorn

from omnijax import runtime
from omnijax.serving import limits
from omnijax.serving.address import bind, url_of
from omnijax.serving.launch import ready_app
from omnijax.serving.settings import Launch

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
) -> None:
    """`serve_one`, for callers that have no `Launch`. A request may wait in the queue for any time."""
    launch = Launch(model, codec, dtype, None, quantize, random_weights, max_streams, max_queue, max_wait_s=None)
    serve_one(launch, host, port)


def serve_one(launch: Launch, host: str, port: int) -> None:
    """Runs one engine in this process, until it is interrupted."""
    started = time.monotonic()
    with bind(host, port, launch.settings) as listener:
        app = ready_app(launch)
        listener.listen(2048)
        logger.info("Ready in %.1f s on %s", time.monotonic() - started, url_of(host, listener.getsockname()[1]))
        Server(app).run([listener])
