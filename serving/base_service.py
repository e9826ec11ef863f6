"""What the routes share whatever the model does: its names, the keys, the counts of open work, and the monitor."""

import functools
import logging
import tempfile
from collections.abc import Callable
from typing import Any, Protocol

from omnijax.api import Transcriber
from omnijax.engine.client import EngineClient
from omnijax.errors import InputError, OverloadedError
from omnijax.serving import limits
from omnijax.serving.errors import EXPECTED_ERRORS, Failure, UnknownModelError, failure_of
from omnijax.serving.keys import Key
from omnijax.serving.monitor import LocalMonitor, Monitor
from omnijax.serving.pools import ThreadPool
from omnijax.serving.rates import LogRateLimit
from omnijax.serving.schema import data_of
from omnijax.serving.settings import ServerSettings
from omnijax.voices.references import Clip, WrappedClip

logger = logging.getLogger("omnijax.serving.service")
logger.addFilter(LogRateLimit(*limits.LOGGED_REFUSALS))


class Served(Protocol):
    """Is any model that a server runs."""

    name: str
    engine: EngineClient


class BaseService:
    """Serves `model`, which requests may also call by `other_names`. `transcriber` may be that model, or another."""

    def __init__(
        self,
        model: Served,
        other_names: tuple[str, ...],
        settings: ServerSettings,
        monitor: Monitor | None = None,
        transcriber: Transcriber | None = None,
    ) -> None:
        self.model, self.transcriber, self.settings, self.compat = model, transcriber, settings, settings.compat
        self.names = (model.name, *other_names)
        self.sockets: set[Any] = set()
        self.keys, self.draining = settings.keys(), False
        self.open_requests = self.temporary_bytes = 0
        self.monitor = monitor or LocalMonitor(model.engine.load, model.name, self.compat.metrics_prefix)
        self._fetching = ThreadPool(16, "omnijax-fetching")

    def check_model(self, name: str | None) -> None:
        """Raises unless the name is left out or stands for the served model."""
        if name and name not in self.names:
            raise UnknownModelError(f"there is no model {name!r:.100} here; use {self.model.name!r}", "model")

    def require_transcriber(self, field: str) -> Transcriber:
        """Returns the transcriber, or raises an error about the `field` that needs one."""
        if self.transcriber is None:
            raise InputError("this server has no model that listens; start it with --transcriber whisper-base", field)
        return self.transcriber

    async def clip(self, place: str) -> Clip:
        """Returns the clip at a data URL, path or URL. The last two are read each time, since they may change."""
        if place[:5].lower() == "data:":
            return WrappedClip(place, functools.partial(data_of, place))
        return await self._fetching.run(self.settings.allowed.read, place)

    async def take_stream(self, key: Key | None) -> Callable[[], None]:
        """Counts a stream of a named key, or raises at that key's limit. Returns the function that releases it."""
        # The limit may have changed since a socket was opened.
        if not (key and key.name and (key := self.keys.find(key.digest)) and key.name):
            return lambda: None
        if not await self.monitor.take_stream(key.name, key.max_streams):
            raise OverloadedError(f"this key has as many texts or calls under way as it may: {key.max_streams}")
        return functools.partial(self.monitor.release_stream, key.name)

    def failed(self, request_id: str, error: BaseException) -> Failure:
        """Logs and counts an error, and returns what the client is to be told."""
        failure = failure_of(error)
        if failure.status == 500:
            trace = None if isinstance(error, EXPECTED_ERRORS) else error
            logger.error("%s: %d, %r", request_id, failure.status, str(error), exc_info=trace)
            self.monitor.count("failed", "error")
        elif failure.status == 507:
            logger.error("%s: %d, %s, in %s", request_id, failure.status, failure.message, tempfile.tempdir)
            self.monitor.count("failed", "error")
        elif failure.status not in (404, 405) or failure.param:
            logger.info("%s: %d, %.300r", request_id, failure.status, failure.message)
            self.monitor.count("failed", "overloaded" if failure.status in (429, 503) else "invalid")
        return failure
