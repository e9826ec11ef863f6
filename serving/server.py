"""`omnijax serve`: loads a model, compiles everything, and only then listens."""

import contextlib
import logging
import time

from omnijax.serving.address import bind, listen, url_of
from omnijax.serving.draining import Server
from omnijax.serving.launch import ready_app
from omnijax.serving.settings import Launch
from omnijax.serving.workers.pool import Workers

__all__ = ["Server", "serve", "serve_one"]

logger = logging.getLogger(__name__)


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


def serve_one(launch: Launch, host: str, port: int, workers: int | None = 0) -> None:
    """Runs one engine in this process, until it is interrupted.

    `workers` further processes answer HTTP. With 0 this one does, and None chooses for the device and the host.
    """
    started = time.monotonic()
    with bind(host, port, launch.settings) as listener, contextlib.closing(Workers(launch, listener, workers)) as pool:
        url, app = url_of(host, listener.getsockname()[1]), ready_app(launch, pool.spawn)
        pool.listen(app.state.service) if pool.processes else listen(listener)
        logger.info("Ready in %.1f s on %s", time.monotonic() - started, url)
        pool.serve() if pool.processes else Server(app).run([listener])
