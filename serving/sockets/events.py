"""What both kinds of /v1/realtime share: formats of sound, events with ids, and errors that leave the socket open."""

import json
import uuid
from typing import Annotated, Any, Literal, Self

import pydantic

from omnijax.errors import InputError
from omnijax.serving import limits
from omnijax.serving.errors import Failure
from omnijax.serving.sockets.session import Session

_FILE_FORMATS = {"audio/pcm": "pcm", "audio/pcmu": "mulaw", "audio/pcma": "alaw"}


class Format(pydantic.BaseModel):
    """Says how mono sound is sent."""

    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int = pydantic.Field(default=24000, ge=4000, le=192_000)

    @pydantic.model_validator(mode="after")
    def _default_to_the_telephones_rate(self) -> Self:
        if self.type != "audio/pcm" and "rate" not in self.model_fields_set:
            self.rate = 8000
        return self

    @property
    def file_format(self) -> str:
        """Returns the format's name among those of files."""
        return _FILE_FORMATS[self.type]


def _small(metadata: dict[str, Any] | None) -> dict[str, Any] | None:
    if len(json.dumps(metadata)) > limits.METADATA_BYTES:
        raise InputError(f"metadata must be at most {limits.METADATA_BYTES >> 10} KiB of JSON", "metadata")
    return metadata


Metadata = Annotated[dict[str, Any] | None, pydantic.AfterValidator(_small)]


class EventSession(Session):
    """Speaks in the events of OpenAI's Realtime API."""

    async def send(self, kind: str, **fields: Any) -> None:
        """Sends an event, with an id of its own."""
        await super().send(kind, event_id=new_event_id(), **fields)

    async def report(self, failure: Failure, message: dict[str, Any]) -> None:
        """Sends an error event. The socket stays open."""
        await self.send("error", error=failure.body | {"event_id": event_id_of(message)})


def new_event_id() -> str:
    """Returns an id for one of the server's events."""
    return f"event_{uuid.uuid4().hex}"


def event_id_of(message: dict[str, Any]) -> str | None:
    """Returns the id that a client gave its event, if it gave one."""
    return given[: limits.NAME_CHARS] if isinstance(given := message.get("event_id"), str) else None


def part_of(message: dict[str, Any], name: str) -> dict[str, Any]:
    """Returns the object that an event must have under `name`."""
    if not isinstance(part := message.get(name), dict):
        raise InputError(f"{message['type']} needs an object in {name}", name)
    return part
