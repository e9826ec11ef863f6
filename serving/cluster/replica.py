"""One engine and its routes, as a replica of a Ray Serve deployment."""

import asyncio
import contextlib
import dataclasses
import logging
import os
from typing import Any

import ray
from ray import serve
from starlette.types import Message, Receive, Scope, Send

from omnijax.backend import runtime
from omnijax.errors import EngineError
from omnijax.logs import log_to_stderr
from omnijax.serving.app import app_of, service_of
from omnijax.serving.base_service import Served
from omnijax.serving.cluster.board import POST_EVERY_S
from omnijax.serving.cluster.loopback import confine_replica
from omnijax.serving.encoding.runners import usual_encoders
from omnijax.serving.launch import other_names, prepared, ready_model, start_encoders, with_encoders
from omnijax.serving.monitor import LocalMonitor
from omnijax.serving.settings import Launch

logger = logging.getLogger(__name__)

_BOARD_TIMEOUT_S = 2.0


class _ReplicaMonitor(LocalMonitor):
    """Answers for all replicas through the board. While that is away, a replica answers for itself."""

    def __init__(self, model: Served, launch: Launch, board: Any, name: str, wanted: int) -> None:
        super().__init__(model.engine.load, model.name, launch.settings.compat.metrics_prefix)
        self._board, self._name, self._wanted = board, name, wanted

    async def post(self, drained: bool) -> bool:
        """Posts this replica's metrics and outcomes, and returns whether the board says that it is to stop."""
        outcomes = dict(self.outcomes)
        draining = await self._ask("post", self._name, self.metrics.text().decode(), outcomes, drained)
        for request_id in () if draining is None else outcomes:
            self.outcomes.pop(request_id, None)
        return bool(draining)

    async def health(self) -> dict[str, Any]:
        ready = len({self._name, *(await self._ask("replicas") or ())})
        return {"status": "healthy" if ready >= self._wanted else "degraded", "replicas": ready, "wanted": self._wanted}

    async def metrics_text(self) -> bytes:
        return await self._ask("metrics") or await super().metrics_text()

    async def outcome(self, request_id: str) -> dict[str, Any] | None:
        for _ in range(4):  # The replica that spoke may not have posted yet.
            if known := await super().outcome(request_id) or await self._ask("outcome", request_id):
                return known
            await asyncio.sleep(POST_EVERY_S)
        return None

    async def _ask(self, method: str, *arguments: Any) -> Any:
        with contextlib.suppress(Exception):
            async with asyncio.timeout(_BOARD_TIMEOUT_S):
                return await getattr(self._board, method).remote(*arguments)
        return None


class _ToReplica:
    """Passes requests to the replica's routes. Ray wants an application before there is a model to make it from."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": f"{(await receive())['type']}.complete"})
            return

        async def without_id(message: Message) -> None:  # Ray adds the same one.
            if "headers" in message:
                message["headers"] = [header for header in message["headers"] if header[0] != b"x-request-id"]
            await send(message)

        replica: Any = serve.get_replica_context().servable_object
        await replica.answer(scope, receive, without_id)


@serve.ingress(_ToReplica())
class Replica:
    """Runs one engine and its routes. Ray replaces a replica whose process dies, or whose device is lost."""

    def __init__(self, launch: Launch, board: Any, wanted: int) -> None:
        log_to_stderr(launch.log)
        confine_replica()
        self._resources, name = contextlib.ExitStack(), serve.get_replica_context().replica_id.unique_id
        model = ready_model(self._resources.enter_context(prepared(launch)))
        self._monitor = _ReplicaMonitor(model, launch, board, name, wanted)
        admission = start_encoders(with_share_of_encoders(launch, _cards_of_node(), wanted))
        self._service = service_of(model, other_names(launch, model), launch.settings, self._monitor, admission)
        self._routes = app_of(self._service)
        self._deadlines: set[asyncio.Timeout] = set()  # one for each open request
        self._posting: asyncio.Task[None] | None = None
        logger.info("Replica %s is ready, as process %d", name, os.getpid())

    async def answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answers a request. If it is cut off, its reply has no last chunk, so Ray drops the connection."""
        try:
            async with asyncio.timeout(None) as deadline:
                self._deadlines.add(deadline)
                await self._routes(scope, receive, send)
        except TimeoutError:
            if not deadline.expired():
                raise
        finally:
            self._deadlines.discard(deadline)

    async def check_health(self) -> None:
        """Raises if the device is lost. Ray also calls it before any request, which starts the posts to the board."""
        self._posting = self._posting or asyncio.create_task(self._keep_posting())
        if not self._service.model.engine.load().healthy:
            raise EngineError("the device failed and could not be set up again")

    async def _keep_posting(self) -> None:
        """Posts to the board for good, and drains once that says so."""
        service = self._service
        while True:
            drained = service.draining and not (service.open_requests or service.sockets)
            if await self._monitor.post(drained) and not service.draining:
                service.draining = True
                asyncio.get_running_loop().call_later(service.settings.drain_s, self._cut_off)
            await asyncio.sleep(POST_EVERY_S)

    def _cut_off(self) -> None:
        if self._deadlines:
            logger.warning("Cutting off %d requests that are still open (--drain-timeout)", len(self._deadlines))
        for deadline in self._deadlines:
            deadline.reschedule(0)


def with_share_of_encoders(launch: Launch, cards: int, replicas: int) -> Launch:
    """Settles a replica's encoders, so that those on a node with that many cards together have a plain server's."""
    if launch.encoders is None:
        sharing = min(cards, replicas)
        launch = dataclasses.replace(launch, encoders=usual_encoders(sharing, sharing))
    return with_encoders(launch, min(cards, 1), 0)


def _cards_of_node() -> int:
    """Returns how many cards this replica's node has, or 0 if the replica runs on the CPU."""
    if not runtime.on_gpu():
        return 0
    (node,) = (node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
    return max(int(node["Resources"].get("GPU", 0)), 1)
