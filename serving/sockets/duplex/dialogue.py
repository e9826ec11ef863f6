"""Gives a call's units to the model one at a time, and turns what it makes of them into responses."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

from omnijax.duplex.conversation import Conversation, Unit
from omnijax.duplex.messages import Rows, Script
from omnijax.errors import InputError
from omnijax.serving import limits
from omnijax.serving.duplex_service import DuplexService
from omnijax.serving.errors import Failure
from omnijax.serving.keys import current_key
from omnijax.serving.sockets.duplex.inputs import Images, Input, InputBuffer
from omnijax.serving.sockets.duplex.journal import Journal
from omnijax.serving.sockets.duplex.record import Record
from omnijax.serving.sockets.duplex.response import Response
from omnijax.serving.sockets.duplex.settings import default_settings
from omnijax.serving.sockets.voice_chat.conversation import Item

_LATE_APPEND = 0.3  # of a unit. A client whose next append is that late has stopped sending.
_BURST_UNITS = 3
_FULL_INTERVAL = 0.8  # of a unit, so that on a full server a client that has fallen behind still catches up
_UNREAD_BYTES = 2 << 20  # of events, at which the model waits for the client to read


class Dialogue:
    """Holds the state of a call's turns. `run` feeds the model, and the other methods steer it without waiting.

    `report` is given the failures that the call survives.
    """

    conversation: Conversation

    def __init__(
        self, service: DuplexService, call_id: str, journal: Journal, report: Callable[[Failure], None]
    ) -> None:
        self._service, self._id, self._journal, self._report = service, call_id, journal, report
        self.settings = default_settings(service.conversations)
        prompts, key = service.conversations.prompts, current_key.get()
        self._unit_s, self._key_name = prompts.unit_samples / prompts.input_rate, key and key.name
        self.inputs, self.record = InputBuffer(prompts.unit_samples), Record(journal, self._stop_speaking)
        self.answers: asyncio.Queue[Unit | Exception] = asyncio.Queue()
        self.response: Response | None = None
        self.epoch, self.user_holds_turn = 0, False
        self._changed = asyncio.Event()
        self._seen: tuple[Images, asyncio.Task[Rows | None]] | None = None
        self._num_pushed = self._num_silent = self._num_declined = 0
        self._pushed_at = self._quiet_at = self._paced_until = 0.0
        self._owes_response = self._has_unanswered_speech = False

    async def run(self) -> None:
        """Feeds the model until it is cancelled, or raises why the conversation broke."""
        while True:
            given = await self._next_input()
            frames = await self._frames_of(given.images)
            self._pushed_at, epoch = time.monotonic(), self.epoch
            self.conversation.push(given.samples, frames, force_listen=self._must_listen(given), script=self._script())
            self._num_pushed += 1
            self._has_unanswered_speech |= given.is_speech
            if isinstance(unit := await self.answers.get(), Exception):
                raise unit
            self._service.monitor.record_unit(not unit.listening, time.monotonic() - given.arrived)
            if epoch == self.epoch:
                self._tell(unit, given)

    def wake(self) -> None:
        """Has `run` look again for something to do."""
        self._changed.set()

    def expect_more(self, after_s: float | None) -> None:
        """Notes that the client's next sound is due after so long, or with None that it has no more for now."""
        wait_s = 0 if after_s is None else min(after_s, self._unit_s) + _LATE_APPEND * self._unit_s
        self._quiet_at = time.monotonic() + wait_s
        self.wake()

    def look_ahead(self) -> None:
        """Begins to encode the next unit's frames, if they have come before its sound."""
        if not self._seen and (images := self.inputs.next_images):
            self._seen = images, asyncio.create_task(self._see(images))

    def respond(self) -> None:
        """Opens a response to the committed sound, at once or when the present one has ended."""
        self._owes_response = self.response is not None
        if not self.response:
            self.inputs.release()
            self._open_response()
            self._has_unanswered_speech = True
            self.wake()

    def cancel(self, reason: str) -> None:
        """Stops the model's turn. None of its sound that the client lacks is sent, and the conversation is kept."""
        self.epoch, self._owes_response = self.epoch + 1, False
        self.conversation.interrupt()
        self._journal.drop_sound()
        self.finish("cancelled", {"reason": reason})

    def finish(self, status: str, details: dict[str, Any], abort_reason: str = "cancelled") -> None:
        """Ends the open response, if there is one. `abort_reason` is for the metrics."""
        if response := self.response:
            self.response = None
            response.finish(status, details, self.record.before(response.item))
            if status == "completed":
                self._service.monitor.record(response.summary(self._key_name))
            else:
                self._service.monitor.count("aborted", abort_reason)
            if status == "completed" and self._owes_response:
                self.respond()

    async def _next_input(self) -> Input:
        """Waits for a unit of the client's, or during a turn until one of silence is due in its place."""
        while True:
            self._changed.clear()
            wait_s = self._due_at() - time.monotonic()
            if wait_s <= 0:
                break
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_s if math.isfinite(wait_s) else None):
                    await self._changed.wait()
        self._pace()
        self._num_silent = 0 if self.inputs.ready else self._num_silent + 1
        return self.inputs.ready.popleft() if self.inputs.ready else self.inputs.silence()

    def _due_at(self) -> float:
        if self._journal.unsent_bytes > _UNREAD_BYTES or not (self.inputs.ready or self.response):
            return math.inf
        awaits_answer = self.response and not (self.response.has_spoken or self.settings.auto_response)
        if self.inputs.ready or awaits_answer:  # Nothing is being played, so silence need not take its time.
            return self._paced_until
        return max(self._pushed_at + self._unit_s, self._quiet_at if self.settings.auto_response else 0)

    def _pace(self) -> None:
        """Holds a client that sends faster than real time to its share of the engines. Alone, it has them all."""
        load = self._service.chat.engine.load()
        share = min(max(load.conversations - 1, 0) / max(load.max_conversations - 1, 1), 1)
        interval_s = _FULL_INTERVAL * self._unit_s * share
        self._paced_until = max(self._paced_until, time.monotonic() - _BURST_UNITS * interval_s) + interval_s

    async def _frames_of(self, images: Images) -> Rows | None:
        seen, self._seen = self._seen, None
        if seen and seen[0] is images:
            return await seen[1]
        return await self._see(images) if images else None

    async def _see(self, images: Images) -> Rows | None:
        """Encodes frames. If that fails the client is told, and their unit goes on without them."""
        try:
            return await self._service.live.run(self.conversation.see, images, len(images))
        except Exception as error:
            failure = self._service.failed(self._id, error)
            self._report(failure._replace(code="invalid_video_frames") if isinstance(error, InputError) else failure)
            return None

    def _must_listen(self, given: Input) -> bool:
        if given.force_listen or self._num_silent >= limits.SILENT_UNITS:
            return True
        if self.settings.script:
            return False
        if not self.settings.auto_response:  # The model hears all that was committed before it answers.
            return not self.response or bool(self.inputs.ready)
        has_cause = self.response or self._has_unanswered_speech or given.is_speech or given.images
        return self.user_holds_turn or not has_cause

    def _script(self) -> Script | None:
        if not self.settings.script:
            return None
        words = self.settings.script.words
        now, following = (words[(self._num_pushed + step) % len(words)] for step in (0, 1))
        return Script(now, ends_turn=bool(now) and not following)

    def _tell(self, unit: Unit, given: Input) -> None:
        metadata = {"session_id": self._id, "epoch": self.epoch, "unit": given.number}
        if not unit.listening:
            response = self.response or self._open_response()
            self._has_unanswered_speech &= response.has_spoken
            response.speak(unit, given.arrived, metadata)
            if unit.end_of_turn:
                self.finish("completed", {})
        elif not self.response or self.response.has_spoken:
            self.finish("completed", {})
            self._write_listen(metadata)
        elif not self.inputs.ready:
            self._num_declined += 1
            if self._num_declined > limits.UNITS_BEFORE_ANSWER:
                self._write_listen(metadata, self.response.id)
                self.finish("completed", {})

    def _write_listen(self, metadata: dict[str, Any], response_id: str | None = None) -> None:
        """Says that the model listens. Clients take that for the end of a response whose id it has."""
        response = {"object": "realtime.response", "status": "listening", "metadata": metadata}
        named = {"response": response | {"id": response_id}, "response_id": response_id} if response_id else {}
        self._journal.write(
            "response.listen", **{"session_id": self._id, "epoch": self.epoch, "response": response} | named
        )

    def _open_response(self) -> Response:
        sent_as = self.settings.output if self.settings.options.speak else None
        self.response = response = Response(self._journal, sent_as, self._service.conversations.prompts.sample_rate)
        self.record.add(response.item)
        response.announce(self.record.before(response.item))
        self._num_silent = self._num_declined = 0
        return response

    def _stop_speaking(self, item: Item) -> None:
        if self.response and self.response.item is item:
            self.cancel("client_cancelled")
