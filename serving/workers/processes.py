"""Starts a server's other processes, joins them up, watches them, and stops them."""

import contextlib
import logging
import multiprocessing.resource_tracker
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from omnijax.backend import process, progress, runtime
from omnijax.engine.client import EngineClient, EngineInfo
from omnijax.engine.pool import total_load
from omnijax.errors import OmnijaxError
from omnijax.serving.address import listen, twin_of
from omnijax.serving.base_service import Served
from omnijax.serving.draining import STOPPING, TIDYING_S
from omnijax.serving.launch import with_encoders
from omnijax.serving.monitor import LocalMonitor
from omnijax.serving.settings import Launch
from omnijax.serving.workers import engine_process, worker
from omnijax.serving.workers.hub import Hub
from omnijax.serving.workers.link import Link
from omnijax.serving.workers.remote import SharedLoad, host_engine
from omnijax.voices.references import CodeCache

logger = logging.getLogger(__name__)

_USUAL_WORKERS_PER_GPU = 4
_WATCH_EVERY_S = 0.02
_ENGINE_STOP_S = 10


def usual_workers(gpus: int) -> int:
    """Returns how many workers suit that many cards. It is 0 for none, or where there are too few cores to share."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 0
    return min(cores // 2, _USUAL_WORKERS_PER_GPU * gpus) if cores >= 4 else 0


class Processes:
    """Owns the workers and any engine processes. The end of one is the end of the server, as in a single process.

    Each worker has a socket of its own on `listener`'s port, and the system spreads new connections over them.
    """

    def __init__(self, launch: Launch, listener: socket.socket) -> None:
        self._launch, self._listener, self._name = launch, listener, ""
        self._context = multiprocessing.get_context("spawn")  # A fork would inherit the GPU's context.
        self.workers: list[BaseProcess] = []
        self._engines: dict[BaseProcess, Connection] = {}
        self._loads: list[SharedLoad] = []
        self._engine_ends: list[list[socket.socket]] = []  # by engine, and then by worker
        self._worker_ends: list[list[socket.socket]] = []  # by worker, and then by engine
        self._hub_ends: list[socket.socket] = []
        self._links: list[Link] = []

    def start_workers_for(self, model: Served, count: int) -> None:
        """Starts workers for the engine in this process. They get ready while it compiles."""
        self._wire(1, count)
        self._start_workers(model.name, [model.engine.info], int(runtime.on_gpu()))

    def host(self, engine: EngineClient) -> None:
        """Lets the workers use the engine in this process, which must be ready."""
        host_engine(engine, self._engine_ends[0], self._loads[0])
        sys.setswitchinterval(0.001)  # The other threads here only pass messages on, and in batches if they wait.

    def start_engines(self, cards: Sequence[engine_process.Card], workers: int) -> None:
        """Starts an engine on each card, and workers that use them all. Returns once every engine is ready."""
        self._wire(len(cards), workers)
        for card, ends, load in zip(cards, self._engine_ends, self._loads, strict=True):
            ours, theirs = self._context.Pipe()
            self._engines[self._start(engine_process.run, self._launch, card, ends, load, theirs)] = ours
            _close([theirs, *ends])
        names, infos = zip(*self._hear_from_engines(), strict=True)
        self._start_workers(names[0], infos, sum(card.name is not None for card in cards))
        self._hear_from_engines()
        logger.info("Engines: processes %s", ", ".join(str(each.pid) for each in self._engines))

    def listen(self, stop_answering_early: Callable[[], None]) -> None:
        """Returns once every worker takes connections."""
        progress.note("starting workers")
        prefix = self._launch.settings.compat.metrics_prefix
        monitor, codes = (
            LocalMonitor(lambda: total_load(x.read() for x in self._loads), self._name, prefix),
            CodeCache(),
        )
        # The twins would share the port with another server's, so this is the last moment to find it taken.
        listen(self._listener)
        self._listener.close()
        for end in self._hub_ends:
            self._links.append(link := Link(end))
            link.start(Hub(monitor, codes, self._links), on_end=lambda: None)
        answers = [link.ask("listen") for link in self._links]
        while not all(answer.done() and not answer.exception() for answer in answers):
            self._watch()
        stop_answering_early()
        logger.info("HTTP workers: processes %s", ", ".join(str(each.pid) for each in self.workers))

    def serve(self) -> None:
        """Waits for a signal, and then for the open requests to end."""
        signals = process.deferred_signals()
        while not signals:
            self._watch()
        logger.info(STOPPING, drain_s := self._launch.settings.drain_s)
        deadline = time.monotonic() + drain_s + TIDYING_S
        for link in self._links:
            link.tell("stop")
        while any(each.is_alive() for each in self.workers) and time.monotonic() < deadline:
            _check("engine", self._engines)  # A worker that fails now is reported once the others have drained.
            time.sleep(_WATCH_EVERY_S)
        _check("HTTP worker", [each for each in self.workers if each.exitcode])
        _close(self._engines.values())
        for each in self._engines:
            each.join(_ENGINE_STOP_S)

    def close(self) -> None:
        """Ends the processes that are left."""
        for each in (*self.workers, *self._engines):
            each.kill()
            each.join()

    def _wire(self, engines: int, workers: int) -> None:
        """Makes a socket pair between each engine and each worker."""
        pairs = [[socket.socketpair() for _ in range(workers)] for _ in range(engines)]
        self._engine_ends = [[pair[0] for pair in row] for row in pairs]
        self._worker_ends = [[pair[1] for pair in column] for column in zip(*pairs, strict=True)]
        self._loads = [SharedLoad() for _ in range(engines)]

    def _start_workers(self, name: str, infos: Sequence[EngineInfo], gpus: int) -> None:
        launch = with_encoders(self._launch, gpus, len(self._worker_ends))
        self._name, config = name, worker.WorkerConfig(launch, name, infos, self._loads)
        for number, ends in enumerate(self._worker_ends):
            (ours, theirs), twin = socket.socketpair(), twin_of(self._listener)
            self.workers.append(self._start(worker.run, config._replace(number=number), theirs, ends, twin))
            self._hub_ends.append(ours)
            _close([theirs, twin, *ends])

    def _start(self, target: Callable[..., None], *arguments: Any) -> BaseProcess:
        with _signals_blocked():
            (started := self._context.Process(target=target, args=arguments)).start()
        return started

    def _hear_from_engines(self) -> list[Any]:
        """Waits for the next message of every engine process, and raises at once if one sends an error."""
        messages: dict[BaseProcess, Any] = {}
        reached: dict[BaseProcess, progress.Progress] = {}
        while len(messages) < len(self._engines):
            self._watch()
            for each, pipe in self._engines.items():
                with contextlib.suppress(EOFError):  # The next watch says how it ended.
                    if each not in messages and pipe.poll():
                        messages[each] = pipe.recv()
                if isinstance(messages.get(each), Exception):
                    raise messages[each]
                if isinstance(messages.get(each), progress.Progress):
                    reached[each] = messages.pop(each)
                    progress.note(*min(reached.values(), key=lambda each: each.rank))
        return [messages[each] for each in self._engines]

    def _watch(self) -> None:
        """Raises if a process has ended, and otherwise sleeps for a moment."""
        _check("engine", self._engines)
        _check("HTTP worker", self.workers)
        time.sleep(_WATCH_EVERY_S)


def _check(kind: str, processes: Iterable[BaseProcess]) -> None:
    for each in processes:
        if each.exitcode is not None:
            raise OmnijaxError(f"the {kind} {each.pid} ended with status {each.exitcode}")


def _close(ends: Iterable[socket.socket | Connection]) -> None:
    """Closes this process's copies of sockets or pipes, so that their other ends notice when the holder goes."""
    for end in ends:
        end.close()


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Blocks Ctrl-C and SIGTERM, which a new process inherits for good: only the main process should act on them."""
    multiprocessing.resource_tracker.ensure_running()  # Starting it unblocks them.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
