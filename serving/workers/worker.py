"""A worker's process: every route, and no device."""

import asyncio
import concurrent.futures
import os
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import fastapi
import jax

from omnijax.engine.client import EngineInfo
from omnijax.engine.pool import EnginePool
from omnijax.logs import log_to_stderr
from omnijax.serving.app import app_of, service_of
from omnijax.serving.draining import Server
from omnijax.serving.duplex_service import DuplexService
from omnijax.serving.launch import freeze_gc, other_names, start_encoders
from omnijax.serving.models import remote_model
from omnijax.serving.settings import Launch
from omnijax.serving.workers.hub import WorkerCodeCache, WorkerMonitor, share_calls
from omnijax.serving.workers.link import Link
from omnijax.serving.workers.remote import RemoteEngine, SharedLoad

_CHECK_S = 0.02


class WorkerConfig(NamedTuple):
    """Tells a worker about the model, and about each engine that runs it."""

    launch: Launch
    name: str
    infos: Sequence[EngineInfo]
    loads: Sequence[SharedLoad]
    number: int = 0  # among the workers


class _Commands:
    """Takes the main process's calls."""

    answer_call: Callable[..., concurrent.futures.Future | None]  # if the model converses in full duplex

    def __init__(self) -> None:
        self.may_listen, self.must_stop = threading.Event(), threading.Event()
        self.listening: concurrent.futures.Future[None] = concurrent.futures.Future()

    def listen(self) -> concurrent.futures.Future[None]:
        self.may_listen.set()
        return self.listening

    def stop(self) -> None:
        self.must_stop.set()


class _WorkerServer(Server):
    """Tells the main process when it takes connections, and stops when that one says so."""

    _announces = False

    def __init__(self, app: fastapi.FastAPI, commands: _Commands) -> None:
        super().__init__(app)
        self._commands = commands

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        following = asyncio.create_task(self._follow_commands())
        await super().serve(sockets)
        following.cancel()

    async def _follow_commands(self) -> None:
        while not self.started:
            await asyncio.sleep(_CHECK_S)
        self._commands.listening.set_result(None)
        while not self._commands.must_stop.is_set():
            await asyncio.sleep(_CHECK_S)
        self.should_exit = True


def run(config: WorkerConfig, hub_end: socket.socket, ends: Sequence[socket.socket], listener: socket.socket) -> None:
    """Serves on `listener`, through an engine at each of `ends`. It ends at once if the main process does."""
    jax.config.update("jax_platforms", "cpu")
    log_to_stderr(config.launch.log)
    launch, hub, commands = config.launch, Link(hub_end), _Commands()
    hub.start(commands, on_end=lambda: os._exit(1))
    admission = start_encoders(launch)

    links = zip(ends, config.infos, config.loads, strict=True)
    engines = EnginePool([RemoteEngine(end, info, load.read) for end, info, load in links])
    model = remote_model(launch, config.name, engines, WorkerCodeCache(hub))
    service = service_of(model, other_names(launch, model), launch.settings, WorkerMonitor(hub), admission)
    app = app_of(service)
    if isinstance(service, DuplexService):
        commands.answer_call = service.calls.answer
        share_calls(service.calls, config.number, hub)
    freeze_gc()
    sys.setswitchinterval(0.001)  # The links' threads should not wait long for the event loop.
    commands.may_listen.wait()
    _WorkerServer(app, commands).run([listener])
