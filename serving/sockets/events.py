"""What both kinds of /v1/realtime share: events with ids of their own, errors that leave the socket open."""

import uuid
from typing import Any

from omnijax.errors import InputError
from omnijax.serving import limits
from omnijax.serving.errors import Failure
from omnijax.serving.sockets.session import Session


class EventSession(Session):
    """Speaks in the events of OpenAI's Realtime API."""

    async def send(self, kind: str, **fields: Any) -> None:
        """Sends an event, with an id of its own."""
        await super().send(kind, event_id=f"event_{uuid.uuid4().hex}", **fields)

    async def report(self, failure: Failure, message: dict[str, Any]) -> None:
        """Sends an error event. The socket stays open."""
        event_id = given[: limits.NAME_CHARS] if isinstance(given := message.get("event_id"), str) else None
        await self.send("error", error=failure.body | {"event_id": event_id})


def part_of(message: dict[str, Any], name: str) -> dict[str, Any]:
    """Returns the object that an event must have under `name`."""
    if not isinstance(part := message.get(name), dict):
        raise InputError(f"{message['type']} needs an object in {name}", name)
    return part
