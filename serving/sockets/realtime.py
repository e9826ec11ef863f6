"""The WebSocket /v1/realtime: the part of OpenAI's Realtime API that clients use for speech alone."""

import asyncio
import base64
import contextlib
import time
import uuid
from typing import Any

import fastapi
import pydantic
from starlette.exceptions import HTTPException

from omnijax.errors import InputError, OverloadedError
from omnijax.serving import limits
from omnijax.serving.errors import Refusal
from omnijax.serving.jobs import Job
from omnijax.serving.schema import CustomVoice, Name, Respellings, SpeechFields, Text, TextFields
from omnijax.serving.service import Service
from omnijax.serving.sockets.events import EventSession, Format, Metadata, part_of
from omnijax.serving.unused_fields import drop_unused
from omnijax.text.pronunciations import Pronunciations

# The rest of a client's instructions beg a chat model to read the text and not answer it.
_STYLE_MARK = "Delivery instructions:"


class _Output(pydantic.BaseModel):
    format: Format | None = None
    voice: Name | CustomVoice | None = None
    speed: float | None = pydantic.Field(default=None, ge=0.25, le=4)


class _Audio(pydantic.BaseModel):
    output: _Output = _Output()


class _SessionOptions(pydantic.BaseModel):
    """Holds the settings of a session, or of one response."""

    audio: _Audio = _Audio()
    instructions: Text | None = None
    normalize: bool | None = None
    pronunciations: Respellings | None = None

    def over(self, earlier: "_SessionOptions") -> "_SessionOptions":
        changed = {name: value for name, value in self.audio.output if value is not None}
        audio = _Audio(output=earlier.audio.output.model_copy(update=changed))
        given = {name: value for name in _SessionOptions.model_fields if (value := getattr(self, name)) is not None}
        return earlier.model_copy(update=given | {"audio": audio})


class _Part(pydantic.BaseModel):
    text: Text


class _Item(pydantic.BaseModel):
    content: list[_Part]


class _Response(_SessionOptions):
    input: list[_Item] = pydantic.Field(min_length=1)
    metadata: Metadata = None


class RealtimeSession(EventSession):
    """Serves one Realtime socket. Its responses are independent of each other, and run side by side."""

    service: Service

    def __init__(self, service: Service, socket: fastapi.WebSocket) -> None:
        super().__init__(service, socket)
        self._settings = _SessionOptions(audio=_Audio(output=_Output(format=Format(), voice="alloy", speed=1)))
        self._running: dict[str, tuple[asyncio.Task[None], dict[str, Any]]] = {}
        self._stop_reason = "cancelled"

    @property
    def busy(self) -> bool:
        """Tells whether any response is running."""
        return bool(self._running)

    async def greet(self) -> None:
        """Sends session.created, for which clients wait before they send anything."""
        await self.send("session.created", session=self._session())

    async def handle(self, kind: str, message: dict[str, Any]) -> None:
        """Acts on a client's event. There is no conversation here, only texts to speak."""
        if kind == "session.update":
            settings = _SessionOptions.model_validate(part_of(message, "session")).over(self._settings)
            fields = SpeechFields.model_validate({"voice": settings.audio.output.voice})
            drop_unused(fields, self.service.tts, self.service.compat)
            self.service.tts.speakers.store.check_name(fields.voice_name or "")
            Pronunciations(settings.pronunciations or {})  # A bad table is refused now.
            self._settings = settings
            await self.send("session.updated", session=self._session())
        elif kind == "response.create":
            await self._create(_Response.model_validate(part_of(message, "response")))
        elif kind == "response.cancel":
            wanted = message.get("response_id")
            if not (chosen := [name for name in self._running if wanted in (None, name)]):
                raise Refusal(400, "no such response is running", "response_cancel_not_active")
            for response in await self._cancel(chosen):
                await self._done(response, "cancelled", reason="client_cancelled")
        else:
            known = "session.update, response.create and response.cancel"
            raise InputError(f"{kind!r:.60} is not supported: this server only speaks, and takes {known}", "type")

    async def stop(self, reason: str) -> None:
        """Cancels every response."""
        self._stop_reason = reason
        await self._cancel(list(self._running))

    def _session(self) -> dict[str, Any]:
        fixed = {"type": "realtime", "object": "realtime.session", "output_modalities": ["audio"]}
        return {**fixed, "id": self.id, "model": self.service.tts.name, **self._settings.model_dump()}

    async def _create(self, asked: _Response) -> None:
        if self.service.draining:
            raise HTTPException(503, "the server is stopping")
        if len(self._running) >= limits.RESPONSES_PER_SOCKET:
            raise OverloadedError(f"{len(self._running)} responses are running on this socket already")
        settings = asked.over(self._settings)
        output = settings.audio.output
        fields = TextFields.model_validate(
            {
                "input": " ".join(part.text for item in asked.input for part in item.content),
                "instructions": (settings.instructions or "").partition(_STYLE_MARK)[2].strip() or None,
                "sample_rate": (output.format or Format()).rate,
                "response_format": (output.format or Format()).file_format,
                "normalize": settings.normalize,
                "word_timestamps": False,  # This API has no place for them.
                "pronunciations": settings.pronunciations,
                "channels": 1,
                "voice": output.voice,
                "speed": output.speed,
            }
        )
        name = f"resp_{uuid.uuid4().hex}"
        response: dict[str, Any] = {"id": name, "object": "realtime.response", "output": [], "metadata": asked.metadata}
        await self.send("response.created", response=response | {"status": "in_progress"})
        self._running[name] = asyncio.create_task(self._respond(fields, response)), response

    async def _respond(self, fields: TextFields, response: dict[str, Any]) -> None:
        service, name, arrived = self.service, response["id"], time.monotonic()
        place = {"response_id": name, "item_id": name.replace("resp", "item"), "output_index": 0, "content_index": 0}
        details: dict[str, Any]
        try:
            validated = await service.validate(fields, "pcm")
            pieces = await service.pieces(validated.narrator, fields.input)
            with await Job.alone(service, validated, pieces, f"{self.id}.{name}", arrived, streamed=True) as job:
                try:
                    async with contextlib.aclosing(job.stream()) as stream:
                        async for data in stream:
                            if data:
                                await self.send(
                                    "response.output_audio.delta", **place, delta=base64.b64encode(data).decode()
                                )
                finally:
                    job.abort_reason = self._stop_reason
            await self.send("response.output_audio.done", **place)
            response["usage"] = job.outcome()["usage"]
            response |= job.warning()
            cut_off = job.stats.finish_reason == "length"
            status, details = ("incomplete", {"reason": "max_output_tokens"}) if cut_off else ("completed", {})
        except Exception as error:
            status, details = "failed", {"error": service.failed(f"{self.id}.{name}", error).body}
        del self._running[name]
        await self._done(response, status, **details)

    async def _cancel(self, names: list[str]) -> list[dict[str, Any]]:
        cancelled = [self._running.pop(name) for name in names]
        for task, _ in cancelled:
            task.cancel()
        await asyncio.gather(*(task for task, _ in cancelled), return_exceptions=True)
        return [response for _, response in cancelled]

    async def _done(self, response: dict[str, Any], status: str, **details: Any) -> None:
        ending = {"status": status, "status_details": {"type": status, **details} if details else None}
        await self.send("response.done", response=response | ending)
