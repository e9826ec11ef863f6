"""Holds one call, which outlives any of its connections: its settings, and what each of the client's events does."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from omnijax.audio.reading import to_float
from omnijax.duplex.conversation import RETUNABLE
from omnijax.errors import ContextError, InputError
from omnijax.serving.duplex_service import DuplexService
from omnijax.serving.errors import Failure, Refusal
from omnijax.serving.keys import current_key
from omnijax.serving.sockets.duplex import schema
from omnijax.serving.sockets.duplex.dialogue import Dialogue
from omnijax.serving.sockets.duplex.hearing import Heard, Hearing
from omnijax.serving.sockets.duplex.journal import Journal, error_of
from omnijax.serving.sockets.duplex.settings import WINDOW, Settings
from omnijax.serving.sockets.duplex.switchboard import FAILED, Ending
from omnijax.serving.sockets.events import part_of
from omnijax.serving.sockets.session import NORMAL
from omnijax.serving.sockets.voice_chat.conversation import new_id
from omnijax.serving.sockets.voice_chat.microphone import Started
from omnijax.voices.references import Clip

logger = logging.getLogger(__name__)

Message = dict[str, Any]


class Call:
    """Writes all that it has to say to its `journal`, so it never waits for the client."""

    def __init__(self, service: DuplexService, call_id: str) -> None:
        self._service, self.id, self.journal, self._prompts = service, call_id, Journal(), service.conversations.prompts
        self._dialogue = Dialogue(service, call_id, self.journal, self.report)
        self._hearing = Hearing(self.settings.input, self._prompts.input_rate)
        self._inputs, self._record = self._dialogue.inputs, self._dialogue.record
        self.ending: Ending | None = None
        self.wake, self._acting = self._dialogue.wake, asyncio.Lock()
        self._is_provisional = self._has_input = self._is_speaking = self._has_committed = False
        self._handlers: dict[str, Callable[[Message], Awaitable[None] | None]] = {
            "session.update": self._update,
            "session.heartbeat": lambda _: self.journal.write("session.heartbeat_ack", session_id=self.id),
            "session.event_ack": self._acknowledge_events,
            "session.close": lambda _: self.end(Ending("client_close", NORMAL)),
            "input_audio_buffer.append": self._append,
            "input_audio_buffer.commit": self._commit,
            "input_audio_buffer.clear": self._clear,
            "response.create": self._create_response,
            "response.cancel": self._cancel_response,
            "output_audio_buffer.clear": self._clear_output,
            "barge_in": self._barge_in,
            "input.cancel": self._barge_in,
            "playback.ack": self._acknowledge_playback,
            "conversation.item.create": self._record.create,
            "conversation.item.retrieve": self._record.retrieve,
            "conversation.item.truncate": self._record.truncate,
            "conversation.item.delete": self._record.delete,
        }

    @property
    def settings(self) -> Settings:
        """Returns what the client has chosen."""
        return self._dialogue.settings

    @property
    def is_responding(self) -> bool:
        """Tells whether a response is open."""
        return self._dialogue.response is not None

    def described(self) -> dict[str, Any]:
        """Returns the session as clients are shown it."""
        able = ("barge_in", "input_append", "playback_ack", "audio_truncate", "client_commit", "session_resume")
        capabilities = {f"supports_{name}": True for name in (*able, "model_native_turn_policy")}
        unit_ms = 1000 * self._prompts.unit_samples // self._prompts.input_rate
        fixed = {"type": "realtime", "object": "realtime.session", "id": self.id, "model": self._service.chat.name}
        state = {"epoch": self._dialogue.epoch, "capabilities": capabilities | {"chunk_period_ms": unit_ms}}
        return fixed | state | self.settings.described()

    async def open(self, session: Message, *, is_provisional: bool) -> None:
        """Opens the conversation, as one of its key's streams.

        The settings of a provisional one were not the client's choice, so all may be replaced until its first sound.
        """
        asked, self._is_provisional = schema.Session.model_validate(session), is_provisional
        settings = self._updated(asked)
        await self._service.check_room()
        self._release = await self._service.take_stream(current_key.get())
        try:
            await self._converse(settings, await self._clip_of(asked, settings))
        except BaseException:
            self._release()
            raise
        self._feeding = asyncio.create_task(self._feed())
        self._apply(settings)
        self._answer_initial_text()

    async def act(self, message: Message) -> None:
        """Acts on a client's event, or raises why not."""
        if (kind := message["type"]) == "session.resume":
            problem = f"{kind} must be the first event of a new connection, whose URL has no model or has autostart=0"
            raise Refusal(400, problem, "unsupported_session_resume")
        if kind == "input.text.append":
            raise Refusal(400, "this model takes no text during a call", "native_text_append_unsupported")
        if kind not in self._handlers:
            problem = f"{kind!r:.60} is not supported; the events are {', '.join(self._handlers)}"
            raise Refusal(400, problem, "unknown_event", "type")
        async with self._acting:
            if not self.ending and (waiting := self._handlers[kind](message)):
                await waiting

    def report(self, failure: Failure, event_id: str | None = None) -> None:
        """Writes an error event."""
        if not self.ending:
            self.journal.write("error", error=error_of(failure, event_id))

    def end(self, ending: Ending) -> None:
        """Frees all that the call holds, and writes its last events. It may be called again."""
        if self.ending:
            return
        self._feeding.cancel()
        self._dialogue.conversation.close()
        self._release()
        status, abort_reason = ("failed", "error") if ending.code == FAILED else ("cancelled", "closed")
        self._dialogue.finish(status, {"reason": ending.reason}, abort_reason)
        self.ending = ending
        self.journal.write(ending.event, session_id=self.id, reason=ending.reason)
        logger.info("%s: %s after %.0f s of sound", self.id, ending.reason, self._hearing.position_ms / 1000)

    async def _feed(self) -> None:
        try:
            await self._dialogue.run()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        failure = self._service.failed(self.id, error)
        self.report(failure := failure._replace(code="context_full") if isinstance(error, ContextError) else failure)
        self.end(Ending(error_of(failure, None)["code"], FAILED))

    def _updated(self, asked: schema.Session) -> Settings:
        self._service.check_model(asked.model)
        settings = self.settings.updated(asked, self._prompts)
        if settings.script and not self._service.settings.takes_scripts:
            raise InputError("only a server with --random-weights takes a script, as `omnijax bench` sends", "script")
        return settings

    def _clip_of(self, asked: schema.Session, settings: Settings) -> Awaitable[Clip | None]:
        return self._service.clip_of(asked.ref_audio, settings.voice, settings.options.speak)

    async def _converse(self, settings: Settings, clip: Clip | None) -> None:
        answers = self._dialogue.answers
        try:
            self._dialogue.conversation = await self._service.converse(settings.options, clip, answers.put_nowait)
        except ContextError as error:
            code = "invalid_sliding_window_config" if error.param in WINDOW else "context_full"
            raise Refusal(400, str(error), code, error.param) from None

    def _apply(self, settings: Settings) -> None:
        self._hearing.configure(settings.input, settings.turn_detection)
        self._dialogue.settings = settings
        self._dialogue.user_holds_turn &= bool(settings.turn_detection)
        self.journal.write("session.updated", session=self.described())

    def _answer_initial_text(self) -> None:
        if self.settings.options.initial_user_text:
            self._dialogue.expect_more(0)
            self._dialogue.respond()

    async def _update(self, message: Message) -> None:
        asked = schema.Session.model_validate(part_of(message, "session"))
        if not (refusal := self.settings.refusal_of(settings := self._updated(asked))):
            self._dialogue.conversation.retune({name: getattr(settings.options, name) for name in RETUNABLE})
            return self._apply(settings)
        if not self._is_provisional:
            raise refusal
        clip = await self._clip_of(asked, settings)
        self._dialogue.conversation.close()
        try:
            await self._service.check_room()
            await self._converse(settings, clip)
        except Exception as error:
            return self._fail(error)
        if self.ending:
            return self._dialogue.conversation.close()
        self._is_provisional = False
        self._apply(settings)
        return self._answer_initial_text()

    async def _append(self, message: Message) -> None:
        asked, dialogue, settings = schema.Append.model_validate(message), self._dialogue, self.settings
        hear = functools.partial(self._hearing.hear, asked, self._inputs.room_bytes)
        heard = hear() if self._hearing.is_quick(asked) else await self._service.live.run(hear)
        if self.ending:
            return
        self._is_provisional, self._has_input = False, self._has_input or bool(len(heard.samples))
        if asked.force_barge_in:
            self._overlap("client_force_barge_in")
        if settings.auto_response or heard.images or (heard.is_speech and not settings.turn_detection):
            # Where the detector's turns are committed, it holds the sound until then.
            samples = heard.samples if settings.auto_response or not settings.turn_detection else heard.samples[:0]
            self._inputs.add(samples, heard.images, heard.is_speech, bool(asked.force_listen))
        self._follow_speech(heard)
        if settings.auto_response:
            self._inputs.release(everything=True)
            dialogue.expect_more(len(heard.samples) / self._prompts.input_rate)
        dialogue.look_ahead()

    def _follow_speech(self, heard: Heard) -> None:
        if not (rule := self.settings.turn_detection):
            if heard.is_speech:
                self._speech_started(heard.start_ms)
            return
        for boundary in heard.boundaries:
            self._dialogue.user_holds_turn = isinstance(boundary, Started) and rule.interrupt_response
            if isinstance(boundary, Started):
                self._speech_started(boundary.start_ms)
                if rule.interrupt_response:
                    self._overlap("server_vad_speech_started")
            elif self.settings.auto_response:
                self._end_turn(boundary.end_ms)
            else:
                self._inputs.add(to_float(boundary.samples), (), True, False)
                self._inputs.pad()
                self._end_turn(boundary.end_ms, respond=rule.create_response)

    def _speech_started(self, start_ms: int) -> None:
        if not self._is_speaking:
            self._is_speaking = True
            where = {"audio_start_ms": start_ms, "item_id": self._record.turn_id}
            self.journal.write("input_audio_buffer.speech_started", **where)

    def _overlap(self, reason: str) -> None:
        """Lets the user's sound cancel the open response, if there is one."""
        if self.is_responding:
            decision = {"policy": "barge_in_on_speech", "action": "barge_in", "reason": reason, "metadata": {}}
            self.journal.write("overlap.decision", session_id=self.id, epoch=self._dialogue.epoch, **decision)
            self._dialogue.cancel("turn_detected")

    def _commit(self, message: Message) -> None:
        asked, auto_response = schema.Commit.model_validate(message), self.settings.auto_response
        if not self._has_input:
            raise Refusal(400, "no sound has been appended since the last commit", "input_audio_buffer_empty")
        detected = self._hearing.forget_turn()
        if self._is_speaking:
            if not auto_response:
                self._inputs.add(to_float(detected), (), True, False)
            self._inputs.pad(beyond=self._hearing.lead)
        self._end_turn(self._hearing.position_ms, respond=bool(asked.response_create) and not auto_response)
        self._has_input = self._dialogue.user_holds_turn = False
        if auto_response:
            self._inputs.release(everything=True)
        self._dialogue.expect_more(None)

    def _end_turn(self, end_ms: int, *, respond: bool = False) -> None:
        if self._is_speaking:
            self.journal.write("input_audio_buffer.speech_stopped", audio_end_ms=end_ms, item_id=self._record.turn_id)
        self._is_speaking, self._has_committed = False, not respond
        self._inputs.commit()
        self._record.commit()
        if respond:
            self._dialogue.respond()

    def _clear(self, message: Message) -> None:
        self._drop_input()
        self.journal.write("input_audio_buffer.cleared")

    def _drop_input(self) -> None:
        self._inputs.clear()
        self._hearing.forget_turn()
        self._record.turn_id = new_id("item")
        self._has_input = self._is_speaking = self._dialogue.user_holds_turn = False

    def _create_response(self, message: Message) -> None:
        if response := self._dialogue.response:
            raise Refusal(400, f"the response {response.id} is still open; cancel it", "response_already_active")
        if not self._has_committed and self._record.ends_in_text:
            raise Refusal(400, "this model answers only sound; see initial_user_text", "text_only_turn_unsupported")
        if not self._has_committed:
            raise Refusal(400, "append some sound and commit it first", "response_create_without_input")
        self._has_committed = False
        self._dialogue.respond()

    def _cancel_response(self, message: Message) -> None:
        wanted, response = schema.AboutResponse.model_validate(message).response_id, self._dialogue.response
        if not response or wanted not in (None, response.id):
            raise Refusal(400, "no such response is open", "response_not_active")
        self._dialogue.cancel("client_cancelled")

    def _clear_output(self, message: Message) -> None:
        wanted, response = schema.AboutResponse.model_validate(message).response_id, self._dialogue.response
        if not wanted or (response and wanted == response.id):
            self._dialogue.cancel("client_cancelled")
        self.journal.write("output_audio_buffer.cleared", response_id=wanted or (response and response.id))

    def _barge_in(self, message: Message) -> None:
        self._drop_input()
        self._dialogue.cancel("client_cancelled")

    def _acknowledge_playback(self, message: Message) -> None:
        about = {"type": "playback.acknowledged", "session_id": self.id, "epoch": self._dialogue.epoch}
        self.journal.write("playback.acknowledged", event=about | self._record.acknowledge(message))

    def _acknowledge_events(self, message: Message) -> None:
        with schema.coded("invalid_event_ack"):
            if (number := schema.EventAck.model_validate(message).server_event_seq) > self.journal.latest:
                raise InputError(f"server_event_seq is {number}, and the latest is {self.journal.latest}")
        self.journal.forget(number)
