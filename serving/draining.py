"""uvicorn, set up for speech and for a tidy stop."""

import asyncio
import logging
import signal
import socket
from types import FrameType
from typing import Any

import fastapi
import uvicorn

from omnijax.backend import runtime
from omnijax.serving import limits
from omnijax.serving.protocols import HttpProtocol, WebSocketProtocol
from omnijax.serving.rates import LogRateLimit

logger = logging.getLogger(__name__)
logging.getLogger("uvicorn.error").addFilter(LogRateLimit(*limits.LOGGED_REFUSALS))

STOPPING = "Stopping once open requests have ended, or in %g s; a second signal stops at once"

TIDYING_S = 5
"""A server may take this long to end after the deadline of its open requests."""


def uvicorn_config(app: Any, **more: Any) -> uvicorn.Config:
    """Returns the settings with which every port of a server is answered."""
    return uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",
        timeout_keep_alive=75,
        http=HttpProtocol,
        ws=WebSocketProtocol,
        ws_max_size=limits.MESSAGE_BYTES,
        ws_per_message_deflate=False,  # It would compress audio on the event loop, and to little effect.
        ws_ping_timeout=None,  # A client that is busy playing answers late.
        **more,
    )


class Server(uvicorn.Server):
    """Runs an application from `create_app`. When told to stop, it lets speech that has begun come to its end."""

    _announces = True

    def __init__(self, app: fastapi.FastAPI) -> None:
        self._service = app.state.service
        super().__init__(uvicorn_config(app))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begins a stop that ends with status 0. A second signal ends the process."""
        self.should_exit = True
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Waits for the open requests and WebSockets, and cuts off those that are left at the deadline."""
        service, settings, loop = self._service, self._service.settings, asyncio.get_running_loop()
        if self._announces:
            logger.info(STOPPING, settings.drain_s)
        service.draining, deadline = True, loop.time() + settings.drain_s
        cutting_off = loop.call_later(settings.drain_s, self._cut_off)  # With no delay, uvloop's handle has no time.
        for server in () if settings.listen_early else self.servers:
            server.close()
        # uvicorn would close the port and the WebSockets at once.
        while (service.sockets or service.open_requests) and loop.time() < deadline and not self.force_exit:
            await asyncio.sleep(0.05)
        if self._announces:
            log_peak_memory()
        self.config.timeout_graceful_shutdown = int(max(deadline - loop.time(), 0)) + TIDYING_S // 2
        await super().shutdown(sockets)
        cutting_off.cancel()

    def _cut_off(self) -> None:
        if connections := list(self.server_state.connections):
            logger.warning("Cutting off %d connections that are still open (--drain-timeout)", len(connections))
        for connection in connections:
            connection.transport.abort()


def log_peak_memory() -> None:
    """Logs the peak GPU memory. Does nothing on a CPU."""
    if peak := runtime.peak_bytes():
        logger.info("Peak device memory: %.2f GB", peak / 1e9)
