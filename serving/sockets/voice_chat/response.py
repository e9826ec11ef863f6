"""Runs one response of a conversation, and sends its events in the order that OpenAI's clients expect."""

import asyncio
import base64
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from omnijax.audio.formats import Layout
from omnijax.audio.writing import Writer
from omnijax.chat.script import Usage
from omnijax.errors import ContextError
from omnijax.serving.chat_jobs import ChatJob
from omnijax.serving.chat_service import ChatService
from omnijax.serving.sockets.voice_chat.conversation import (
    Content,
    Conversation,
    Item,
    messages_of,
    new_id,
    without_oldest,
)
from omnijax.serving.sockets.voice_chat.schema import Settings

Send = Callable[..., Awaitable[None]]

_REPLY_ROWS = 3000  # A prompt leaves room for a minute of speech, or for a quarter of a short context.


class Response:
    """Answers `items`. With a `conversation`, its own item joins that."""

    def __init__(
        self,
        service: ChatService,
        send: Send,
        settings: Settings,
        items: Sequence[Item],
        conversation: Conversation | None,
        metadata: dict[str, Any] | None,
    ) -> None:
        self._service, self._send, self._settings, self.conversation = service, send, settings, conversation
        self._items, self._metadata = [item for item in items if not item.is_empty], metadata
        self.id, self.item = new_id("resp"), Item("assistant", [], status="in_progress")
        self._part = Content("output_audio" if settings.speaks else "output_text", "")
        self._place = {"response_id": self.id, "output_index": 0}
        self._where = self._place | {"item_id": self.item.id, "content_index": 0}
        self._text_event = "response.output_audio_transcript" if settings.speaks else "response.output_text"
        self._usage, self._sent_bytes, self._reason, self._abort_reason = Usage(0, 0, 0, 0, {}), 0, "", "cancelled"

    @property
    def is_running(self) -> bool:
        """Tells whether it may still make text or sound."""
        return not self._work.done()

    async def start(self, request_id: str, then: Callable[["Response"], Awaitable[None]]) -> None:
        """Announces the response and sets it going. `then` is called after its last event."""
        if self.conversation:
            self.conversation.add(self.item)
        await self._send("response.created", response=self._described("in_progress") | {"output": []})
        await self._send_item("added")
        self.item.content, self.item.audio_ms = [self._part], 0 if self._settings.speaks else None
        await self._send_part("added")
        self._work = asyncio.create_task(self._answer(name := f"{request_id}.{self.id}"))
        self._task = asyncio.create_task(self._end(name, then))

    async def cancel(self, reason: str, abort_reason: str = "cancelled") -> None:
        """Stops every stage, and waits until the last event is out. `abort_reason` is for the metrics."""
        if self.is_running:
            self._reason, self._abort_reason = reason, abort_reason
            self._work.cancel()
        await self.ended()

    async def ended(self) -> None:
        """Waits until the last event is out."""
        await asyncio.wait([self._task])

    async def _answer(self, name: str) -> str:
        """Sends the text and the sound as they come, and returns why they ended."""
        output, rate = self._settings.audio.output, self._service.chat.prompts.sample_rate
        with await self._job(name) as job, contextlib.ExitStack() as held:
            self._usage = Usage(job.turn.prompt_tokens, 0, 0, 0, job.turn.media_tokens)
            held.callback(lambda: setattr(job, "abort_reason", self._abort_reason))
            writer = None
            async for event in job:
                if event.text:
                    self._part.text = (self._part.text or "") + event.text
                    await self._send(f"{self._text_event}.delta", **self._where, delta=event.text)
                if event.audio.size:
                    if not writer:
                        layouts = Layout(rate, 1), Layout(output.format.rate, 1)
                        writer = Writer(output.format.file_format, *layouts, streamed=True, speed=output.speed)
                        held.callback(writer.close)
                    await self._send_sound(writer.write(event.audio.T))
            if writer:
                await self._send_sound(writer.finish())
        assert job.outcome
        self._usage = job.outcome.usage
        return job.outcome.finish_reason

    async def _job(self, name: str) -> ChatJob:
        """Starts the reply on as many of the latest turns as leave it room, and forgets the others."""
        settings, prompts, items = self._settings, self._service.chat.prompts, self._items
        has_own = bool(items) and items[0].role == "system"
        system = settings.instructions or ("" if has_own else prompts.speech_system)
        limit = None if settings.max_output_tokens == "inf" else settings.max_output_tokens
        options: dict[str, Any] = {"speak": settings.speaks, "voice": settings.audio.output.voice, "max_tokens": limit}
        while True:
            fewer = without_oldest(items) if self.conversation else None
            try:
                job = await self._service.start_chat(messages_of(items, system), name, **options)
            except ContextError:
                if fewer is None:
                    raise
            else:
                if fewer is None or prompts.room(job.turn.prompt_tokens) >= min(_REPLY_ROWS, prompts.room(0) // 4):
                    break
                job.close()
            items = fewer
        for dropped in set(self._items) - set(items):
            dropped.forget()
        return job

    async def _send_sound(self, data: bytes) -> None:
        if data:
            sent_as = self._settings.audio.output.format
            self._sent_bytes += len(data)
            self.item.audio_ms = -(
                -1000 * self._sent_bytes // (sent_as.rate * (2 if sent_as.type == "audio/pcm" else 1))
            )
            await self._send("response.output_audio.delta", **self._where, delta=base64.b64encode(data).decode())

    async def _end(self, name: str, then: Callable[["Response"], Awaitable[None]]) -> None:
        await asyncio.wait([self._work])
        details: dict[str, Any]
        if self._work.cancelled():
            status, details = "cancelled", {"reason": self._reason}
        elif error := self._work.exception():
            status, details = "failed", {"error": self._service.failed(name, error).body}
        elif self._work.result() == "length":
            status, details = "incomplete", {"reason": "max_output_tokens"}
        else:
            status, details = "completed", {}
        self.item.status = "completed" if status == "completed" else "incomplete"
        if speaks := self._settings.speaks:
            await self._send("response.output_audio.done", **self._where)
        text = {"transcript" if speaks else "text": self._part.text}
        await self._send(f"{self._text_event}.done", **self._where, **text)
        await self._send_part("done")
        await self._send_item("done")
        ending = {"status_details": {"type": status, **details} if details else None, "usage": _usage(self._usage)}
        await self._send("response.done", response=self._described(status) | ending)
        await then(self)

    async def _send_item(self, step: str) -> None:
        await self._send(f"response.output_item.{step}", **self._place, item=self.item.described())
        if self.conversation:
            before = self.conversation.before(self.item)
            await self._send(f"conversation.item.{step}", previous_item_id=before, item=self.item.described())

    async def _send_part(self, step: str) -> None:
        part = self._part.described() | {"type": self._part.type.removeprefix("output_")}
        await self._send(f"response.content_part.{step}", **self._where, part=part)

    def _described(self, status: str) -> dict[str, Any]:
        settings = self._settings
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": None,
            "output": [self.item.described()],
            "output_modalities": settings.output_modalities,
            "max_output_tokens": settings.max_output_tokens,
            "audio": {"output": settings.audio.output.model_dump(exclude={"speed"})},
            "usage": None,
            "metadata": self._metadata,
        }


def _usage(usage: Usage) -> dict[str, Any]:
    """Counts the thinker's tokens, as the route of completions does, and gives the codes beside them."""
    audio, image = (usage.media_tokens.get(kind, 0) for kind in ("audio", "image"))
    return {
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "input_token_details": {
            "text_tokens": usage.prompt_tokens - audio - image,
            "audio_tokens": audio,
            "image_tokens": image,
            "cached_tokens": usage.cached_tokens,
        },
        "output_token_details": {"text_tokens": usage.completion_tokens, "audio_tokens": usage.num_codes},
    }
