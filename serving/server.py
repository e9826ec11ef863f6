"""`omnijax serve`: loads a model, compiles everything, and only then takes requests."""

import contextlib
import logging
import time

import jax

from omnijax.backend import runtime
from omnijax.errors import InputError
from omnijax.logs import STATUS
from omnijax.serving.address import bind, listen, url_of
from omnijax.serving.app import app_of, service_of
from omnijax.serving.base_service import Served
from omnijax.serving.draining import Server, log_peak_memory
from omnijax.serving.encoding.admission import Admission
from omnijax.serving.launch import other_names, prepared, ready_model, start_encoders, with_encoders
from omnijax.serving.models import fetch_and_check
from omnijax.serving.settings import Launch
from omnijax.serving.starting import answering_early
from omnijax.serving.workers.engine_process import choose_cards
from omnijax.serving.workers.processes import Processes, usual_workers

__all__ = ["Server", "serve", "serve_gpus", "serve_one"]

logger = logging.getLogger(STATUS)

_READY = "Ready in %.1f s on %s"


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
    """Runs `serve_one` for a caller that has no `Launch`. A request may wait in the queue for any time."""
    launch = Launch(model, codec, dtype, None, quantize, random_weights, max_streams, max_queue, max_wait_s=None)
    serve_one(launch, host, port)


def serve_one(launch: Launch, host: str, port: int, workers: int | None = 0) -> None:
    """Runs one engine in this process, until it is interrupted.

    `workers` further processes answer HTTP. With 0 this one does, and None chooses for the device and the host.
    """
    started = time.monotonic()
    with (
        bind(host, port, launch.settings) as listener,
        answering_early(listener, launch.settings.listen_early) as stop_answering_early,
        prepared(launch) as launch,
        contextlib.closing(Processes(launch, listener)) as others,
    ):
        admissions: list[Admission] = []  # of this process, if it answers HTTP

        def start_others(model: Served) -> None:
            gpus = int(runtime.on_gpu())
            if count := usual_workers(gpus) if workers is None else workers:
                others.start_workers_for(model, count)
            else:
                admissions.append(start_encoders(with_encoders(launch, gpus, 0)))

        url, model = url_of(host, listener.getsockname()[1]), ready_model(launch, start_others)
        if others.workers:
            others.host(model.engine)
            others.listen(stop_answering_early)
            logger.info(_READY, time.monotonic() - started, url)
            others.serve()
            log_peak_memory()
        else:
            service = service_of(model, other_names(launch, model), launch.settings, admission=admissions[0])
            server = Server(app_of(service))
            stop_answering_early()
            listen(listener)
            logger.info(_READY, time.monotonic() - started, url)
            server.run([listener])


def serve_gpus(launch: Launch, host: str, port: int, gpus: int, workers: int | None = None) -> None:
    """Runs an engine process on each of `gpus` cards behind the same workers, until it is interrupted.

    This process then uses no card. It keeps the metrics and the outcomes of replies.
    """
    if workers == 0:
        raise InputError("--gpus needs at least one worker to answer HTTP; leave --workers out, or raise it")
    started, cards = time.monotonic(), choose_cards(gpus)
    jax.config.update("jax_platforms", "cpu")
    with (
        bind(host, port, launch.settings) as listener,
        answering_early(listener, launch.settings.listen_early) as stop_answering_early,
        prepared(launch) as launch,
        contextlib.closing(Processes(launch, listener)) as others,
    ):
        url = url_of(host, listener.getsockname()[1])
        fetch_and_check(launch)
        others.start_engines(cards, workers or usual_workers(sum(card.name is not None for card in cards)) or 1)
        others.listen(stop_answering_early)
        logger.info(_READY, time.monotonic() - started, url)
        others.serve()
