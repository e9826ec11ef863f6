"""Serves one socket of a conversation: its settings, the user's turns, and which response runs."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import fastapi
import numpy as np
from starlette.exceptions import HTTPException

from omnijax.audio.voice_activity import SAMPLE_RATE
from omnijax.errors import InputError, OverloadedError
from omnijax.serving import limits
from omnijax.serving.chat_service import ChatService
from omnijax.serving.errors import Refusal
from omnijax.serving.schema import CustomVoice
from omnijax.serving.sockets.events import EventSession, part_of
from omnijax.serving.sockets.voice_chat import schema
from omnijax.serving.sockets.voice_chat.conversation import Content, Conversation, Item, messages_of, new_id, read_item
from omnijax.serving.sockets.voice_chat.microphone import Microphone, Started
from omnijax.serving.sockets.voice_chat.response import Response

_INLINE_BYTES = 16 << 10  # An append that is larger is heard on a thread.
_TRANSCRIBER, _TRANSCRIBE = "You are a speech recognition model.", "Transcribe the audio into text."


class VoiceChatSession(EventSession):
    """Holds one conversation. One response at a time writes to it, and a few more may run outside it."""

    service: ChatService

    def __init__(self, service: ChatService, socket: fastapi.WebSocket) -> None:
        super().__init__(service, socket)
        self._settings = self._checked(schema.Settings(output_modalities=["audio" if service.chat.voices else "text"]))
        self._microphone, self._conversation = Microphone(self._settings.audio.input), Conversation()
        self._turn_id = new_id("item")  # of the item that the input buffer will become
        self._responses: list[Response] = []
        self._transcribing: set[asyncio.Task[None]] = set()
        self._starting = asyncio.Lock()
        self._owes_response = self._has_spoken = False
        self._handlers: dict[str, Callable[[dict[str, Any]], Awaitable[None]]] = {
            "session.update": self._update,
            "input_audio_buffer.append": self._append,
            "input_audio_buffer.commit": lambda _: self._commit(self._microphone.commit()),
            "input_audio_buffer.clear": self._clear,
            "conversation.item.create": self._create_item,
            "conversation.item.retrieve": self._retrieve,
            "conversation.item.truncate": self._truncate,
            "conversation.item.delete": self._delete,
            "response.create": self._create_response,
            "response.cancel": self._cancel,
        }

    @property
    def busy(self) -> bool:
        """Tells whether a response is running."""
        return bool(self._responses)

    async def greet(self) -> None:
        """Sends session.created, for which clients wait before they send anything."""
        await self.send("session.created", session=self._described())

    async def handle(self, kind: str, message: dict[str, Any]) -> None:
        """Acts on a client's event."""
        if kind not in self._handlers:
            raise InputError(f"{kind!r:.60} is not supported; the events are {', '.join(self._handlers)}", "type")
        await self._handlers[kind](message)

    async def stop(self, reason: str) -> None:
        """Cancels every response and transcription."""
        async with self._starting:
            self._owes_response = False
        for task in self._transcribing:
            task.cancel()
        while self._responses:
            await self._responses[0].cancel("client_cancelled", reason)

    def _described(self) -> dict[str, Any]:
        fixed = {"type": "realtime", "object": "realtime.session", "id": self.id, "model": self.service.chat.name}
        return fixed | self._settings.model_dump()

    def _checked(self, settings: schema.Settings) -> schema.Settings:
        """Returns the settings with the model's own name for their voice. Raises if the model cannot follow them."""
        output, chat = settings.audio.output, self.service.chat
        voice = output.voice.id if isinstance(output.voice, CustomVoice) else output.voice
        voice = chat.turns.options({"speak": settings.speaks or bool(chat.prompts.voices), "voice": voice}).voice
        return settings.updated({"audio": {"output": {"voice": voice}}})

    async def _update(self, message: dict[str, Any]) -> None:
        changes = part_of(message, "session")
        if (model := changes.get("model")) and model != self._socket.query_params.get("model"):
            self.service.check_model(str(model))
        settings = self._checked(self._settings.updated(changes))
        has_spoken = self._has_spoken or any(each.item.audio_ms for each in self._responses)
        if has_spoken and settings.audio.output.voice != self._settings.audio.output.voice:
            raise Refusal(400, "the voice cannot change once the model has spoken", "cannot_update_voice")
        self._settings = settings
        self._microphone.configure(settings.audio.input)
        await self.send("session.updated", session=self._described())

    async def _append(self, message: dict[str, Any]) -> None:
        data, hear = schema.Append.model_validate(message).audio, self._microphone.append
        rule = self._settings.audio.input.turn_detection
        for event in hear(data) if len(data) <= _INLINE_BYTES else await self.service.clips.run(hear, data):
            assert rule
            if isinstance(event, Started):
                await self.send(
                    "input_audio_buffer.speech_started", audio_start_ms=event.start_ms, item_id=self._turn_id
                )
                if rule.interrupt_response:
                    self._owes_response = False
                    if writing := self._writing:
                        await writing.cancel("turn_detected")
            else:
                await self.send("input_audio_buffer.speech_stopped", audio_end_ms=event.end_ms, item_id=self._turn_id)
                await self._commit(event.samples)
                self._owes_response |= rule.create_response
                await self._respond_if_owed()

    async def _commit(self, samples: np.ndarray) -> None:
        item, self._turn_id = Item("user", [Content("input_audio", media=samples)], self._turn_id), new_id("item")
        self._conversation.add(item)
        before = self._conversation.before(item)
        await self.send("input_audio_buffer.committed", previous_item_id=before, item_id=item.id)
        await self._announce(item)
        if self._settings.audio.input.transcription:
            self._transcribing.add(task := asyncio.create_task(self._transcribe(item.id, item.content[0], samples)))
            task.add_done_callback(self._transcribing.discard)

    async def _transcribe(self, item_id: str, part: Content, samples: np.ndarray) -> None:
        """Asks the model for the text of a turn, in a request of its own."""
        event, where = "conversation.item.input_audio_transcription", {"item_id": item_id, "content_index": 0}
        asking = Item("user", [Content("input_audio", media=samples), Content("input_text", _TRANSCRIBE)])
        try:
            if len(self._transcribing) > limits.SIDE_RESPONSES:
                raise OverloadedError(f"{limits.SIDE_RESPONSES} turns are being transcribed on this socket already")
            messages = messages_of([asking], _TRANSCRIBER)
            with await self.service.start_chat(messages, f"{self.id}.{item_id}", speak=False) as job:
                part.text = "".join([each.text async for each in job])
        except Exception as error:
            await self.send(f"{event}.failed", **where, error=self.service.failed(self.id, error).body)
        else:
            usage = {"type": "duration", "seconds": len(samples) / SAMPLE_RATE}
            await self.send(f"{event}.completed", **where, transcript=part.text, usage=usage)

    async def _clear(self, message: dict[str, Any]) -> None:
        self._microphone.clear()
        self._turn_id = new_id("item")
        await self.send("input_audio_buffer.cleared")

    async def _create_item(self, message: dict[str, Any]) -> None:
        asked = schema.Create.model_validate(message)
        if asked.item.id == self._turn_id:
            raise InputError("that id belongs to the turn that is being spoken", "item.id")
        self._conversation.add(item := await self._read(asked.item, "item"), asked.previous_item_id)
        await self._announce(item)

    async def _read(self, given: schema.NewItem, where: str) -> Item:
        has_media = any(part.audio or part.image_url for part in given.content)
        arguments = given, self._settings.audio.input.format, where
        return await self.service.clips.run(read_item, *arguments) if has_media else read_item(*arguments)

    async def _announce(self, item: Item) -> None:
        for step in ("added", "done"):
            before = self._conversation.before(item)
            await self.send(f"conversation.item.{step}", previous_item_id=before, item=item.described())

    async def _retrieve(self, message: dict[str, Any]) -> None:
        item = self._conversation.find(schema.AboutItem.model_validate(message).item_id)
        await self.send("conversation.item.retrieved", item=item.described())

    async def _truncate(self, message: dict[str, Any]) -> None:
        asked = schema.Truncate.model_validate(message)
        (item := self._conversation.find(asked.item_id)).check_truncation(asked.audio_end_ms)
        await self._stop_writing(item)
        item.truncate(asked.audio_end_ms)
        await self.send("conversation.item.truncated", **asked.model_dump())

    async def _delete(self, message: dict[str, Any]) -> None:
        item = self._conversation.find(schema.AboutItem.model_validate(message).item_id)
        await self._stop_writing(item)
        self._conversation.items = [each for each in self._conversation.items if each is not item]
        await self.send("conversation.item.deleted", item_id=item.id)

    async def _stop_writing(self, item: Item) -> None:
        if (writing := self._writing) and writing.item is item:
            await writing.cancel("client_cancelled")

    @property
    def _writing(self) -> Response | None:
        """Returns the response that writes to the conversation, until its last event is out."""
        return next((each for each in self._responses if each.conversation), None)

    async def _create_response(self, message: dict[str, Any]) -> None:
        given = {} if message.get("response") is None else part_of(message, "response")
        asked, settings = schema.ResponseRequest.model_validate(given), self._checked(self._settings.updated(given))
        items = None if asked.input is None else [await self._given(*each) for each in enumerate(asked.input)]
        joins = asked.conversation != "none"
        if joins and (ending := self._writing) and not ending.is_running:
            await ending.ended()
        async with self._starting:
            if joins and (writing := self._writing):
                message_text = f"the response {writing.id} is still running; cancel it, or wait for response.done"
                raise Refusal(400, message_text, "conversation_already_has_active_response")
            if not joins and sum(not each.conversation for each in self._responses) >= limits.SIDE_RESPONSES:
                raise OverloadedError(f"{limits.SIDE_RESPONSES} responses are running outside the conversation already")
            await self._start(settings, items, joins, asked.metadata)

    async def _given(self, index: int, given: schema.NewItem) -> Item:
        if given.type == "item_reference":
            return self._conversation.find(given.id or "")
        return await self._read(given, f"response.input[{index}]")

    async def _respond_if_owed(self) -> None:
        """Answers the user's last turn, unless that must wait for the response that is running."""
        async with self._starting:
            if self._owes_response and not self._writing and not self.service.draining:
                await self._start(self._settings, None, True, None)

    async def _start(
        self, settings: schema.Settings, items: list[Item] | None, joins: bool, metadata: dict[str, Any] | None
    ) -> None:
        if self.service.draining:
            raise HTTPException(503, "the server is stopping")
        self._owes_response &= not joins
        items, conversation = (
            self._conversation.items if items is None else items,
            self._conversation if joins else None,
        )
        response = Response(self.service, self.send, settings, items, conversation, metadata)
        await response.start(self.id, self._after)
        self._responses.append(response)

    async def _after(self, response: Response) -> None:
        self._responses.remove(response)
        self._has_spoken |= bool(response.item.audio_ms)
        await self._respond_if_owed()

    async def _cancel(self, message: dict[str, Any]) -> None:
        wanted = message.get("response_id")
        chosen = next((each for each in self._responses if each.id == wanted), None) if wanted else self._writing
        if not (chosen and chosen.is_running):
            raise Refusal(400, "no such response is running", "response_cancel_not_active")
        await chosen.cancel("client_cancelled")
