"""The WebSocket /v1/audio/speech/stream: text goes in as it is written, and speech comes out sentence by sentence."""

from typing import Any

import fastapi
import pydantic

from omnijax.api.conversation import user_turn
from omnijax.errors import InputError
from omnijax.options import Options
from omnijax.serving import limits
from omnijax.serving.errors import Failure
from omnijax.serving.jobs import Feed, Job
from omnijax.serving.schema import SpeechFields, Text
from omnijax.serving.service import Service
from omnijax.serving.settings import Granularity
from omnijax.serving.sockets.session import POLICY_VIOLATION, RESTARTING, Session
from omnijax.serving.sockets.text_outbox import Outbox, Unit, error_fields, fields_of
from omnijax.speech.prompting import check_unicode
from omnijax.text import splitting
from omnijax.text.markdown import CodeBlocks

_QUICK_CHARS = 2000


class SessionConfig(SpeechFields):
    """Holds the fields of session.config."""

    stream_audio: bool | None = None
    split_granularity: Granularity | None = None


class _TextMessage(pydantic.BaseModel):
    text: Text


class _UserMessage(_TextMessage):
    audio: str | None = None


class TextSession(Session):
    """Speaks each unit of arriving text as soon as it is complete. An outbox keeps what is sent in order."""

    service: Service

    def __init__(self, service: Service, socket: fastapi.WebSocket) -> None:
        super().__init__(service, socket)
        self.idle_limit_s = limits.FIRST_MESSAGE_S
        self._feed: Feed | None = None
        self._granularity: Granularity | None = None  # None for speech that follows the text token by token
        self._text = ""  # not yet a whole unit
        self._code: CodeBlocks | None = None  # It drops code before the text is cut, if the text is normalised.
        self._live: Unit | None = None  # being spoken while it is written
        self._user = Options()  # what the next unit replies to
        self._outbox = Outbox(self)
        self._utterance = self._sentence = self._segment = self._committed = 0

    @property
    def busy(self) -> bool:
        """Tells whether an utterance has begun, or something waits to be sent."""
        return bool(self._outbox.items or self._in_utterance)

    @property
    def awaits_client(self) -> bool:
        """Tells whether all the text so far has been spoken."""
        return all(item is self._live for item in self._outbox.items)

    @property
    def _in_utterance(self) -> bool:
        return bool(self._text.strip()) or self._sentence > self._committed

    async def handle(self, kind: str, message: dict[str, Any]) -> None:
        """Acts on a client's message. The first must be session.config."""
        if kind == "session.config":
            await self._configure(message)
        elif self._feed is None:
            raise InputError("the first message must be session.config", "type")
        elif kind == "input.cancel":
            await self._cancel()
        elif kind == "session.close":
            # What has been asked for is still sent. A client that wants none of it closes the socket.
            await self._flush()
            self._outbox.post({"type": kind})
        elif len(self._outbox.items) >= limits.UNITS_PER_SOCKET:
            raise InputError("too much is waiting to be sent on this socket; read it before sending more")
        elif kind == "input.text":
            await self._append(_TextMessage.model_validate(message).text)
        elif kind == "input.user":
            await self._listen(_UserMessage.model_validate(message))
        elif kind == "input.commit":
            await self._flush()
            counts = {"segment_sentences": self._sentence - self._committed, "total_sentences": self._sentence}
            self._outbox.post(
                {"type": "input.committed", "session_id": self.id, "segment_index": self._segment, **counts}
            )
            self._segment, self._committed = self._segment + 1, self._sentence
        elif kind == "input.done":
            await self._flush()
            self._outbox.post({"type": "session.done", **self._end_utterance()})
            if self.service.draining:
                self._outbox.post({"type": "session.close", "code": RESTARTING})
        else:
            known = "input.text, input.user, input.commit, input.done, input.cancel, session.config or session.close"
            raise InputError(f"there is no message type {kind!r:.60}; use {known}", "type")

    async def report(self, failure: Failure, message: dict[str, Any]) -> None:
        """Sends an error. Only a bad first message ends the session."""
        await self.send("error", **error_fields(failure))
        if self._feed is None:
            await self.close(POLICY_VIOLATION, "the session was not configured")

    async def stop(self, reason: str) -> None:
        """Drops all text and speech. Nothing that was posted is sent after this returns."""
        if self._feed:
            self._feed.narration.cancel()
        await self._outbox.clear(reason)
        self._code = self._code and CodeBlocks()
        self._live, self._text, self._user = None, "", Options()

    async def _configure(self, message: dict[str, Any]) -> None:
        if self._in_utterance:
            raise InputError("session.config must come between utterances; send input.done first", "type")
        compat, nested = self.service.compat, isinstance(message.get("session"), dict)
        config = SessionConfig.model_validate(message["session"] if nested else message)
        if config.subtitles:
            raise InputError("subtitles are not sent on a socket; each audio.done has its duration_s", "subtitles")
        validated = await self.service.validate(config, "pcm" if config.stream_audio else compat.socket_format)
        # A bad option is refused now, and the rules for numbers are loaded off the event loop.
        await self.service.texts.run(validated.narrator.checked_pieces, "Page 1.")
        self._feed = Feed(self.service, validated, streamed=bool(config.stream_audio))
        self._granularity = config.split_granularity or (
            None if validated.narrator.takes_live_text else compat.socket_granularity
        )
        self._code = CodeBlocks() if validated.narrator.reader.normalizes and self._granularity else None
        self.idle_limit_s = limits.IDLE_S
        if nested or compat.acknowledges_config:
            chosen = {"stream_audio": self._feed.streamed, "split_granularity": self._granularity}
            await self.send("session.configured", session_id=self.id, response_format=validated.file_format, **chosen)

    async def _append(self, text: str) -> None:
        if self._outbox.waiting_chars + len(self._text) + len(text) > limits.TEXT_CHARS:
            raise InputError(f"at most {limits.TEXT_CHARS} characters may wait to be spoken on a socket", "text")
        check_unicode(text)
        self._text += self._code.add(text) if self._code else text
        if self._granularity is None:
            return self._write_live()
        if self._granularity == "none":
            return
        most, clauses = self.service.tts.requests.piece_length, self._granularity == "clause"

        def split() -> tuple[list[str], str]:
            return splitting.finished_units(self._text, most, clauses=clauses)

        units, self._text = split() if len(self._text) <= _QUICK_CHARS else await self.service.texts.run(split)
        for unit in units:
            await self._say(unit)

    async def _listen(self, said: _UserMessage) -> None:
        if self._in_utterance:
            raise InputError("input.user must come before an utterance's text", "type")
        try:
            tts, clip = self.service.tts, await self.service.clip(said.audio) if said.audio else None
            self._user = await self.service.clips.run(user_turn, tts.requests, tts.references, said.text, clip)
        except InputError as error:
            raise InputError(str(error), "audio" if error.param == "ref_audio" else error.param) from None

    def _write_live(self) -> None:
        if self._live is None and self._text.strip():
            self._working_feed().narration.begin(**self._opening())
            self._live = self._post_unit(self._text)
            self._live.job.notices = self._live.job.validated.narrator.notices(self._text)
        if self._live:
            text, self._text = self._text, ""
            if self._live.chars >= 0:
                self._live.chars += len(text)
                self._outbox.waiting_chars += len(text)
                self._live.job.feed.narration.write(text)

    async def _flush(self) -> None:
        text, self._text = (self._text + (self._code.flush() if self._code else "")).strip(), ""
        if self._live:
            self._live.job.feed.narration.end()
            self._live = None
        elif splitting.has_words(text) or (text and not self._sentence):
            await self._say(text)

    async def _say(self, text: str) -> None:
        try:
            pieces = await self.service.pieces(self._working_feed().validated.narrator, text)
            if (feed := self._working_feed()).narration.script.is_idle and not self._sentence:
                self.service.tts.engine.load().check_room(streamed=feed.streamed)  # before any audio.start is sent
            feed.narration.say(pieces, **self._opening())
        except Exception as error:
            failure = self.service.failed(self.id, error)
            return self._outbox.post({"type": "error", **error_fields(failure), "text": text})
        unit = self._post_unit(text)
        unit.chars, unit.job.notices = len(text), feed.validated.narrator.notices(pieces)
        self._outbox.waiting_chars += len(text)

    def _working_feed(self) -> Feed:
        assert self._feed is not None
        if self._feed.narration.ended:
            self._feed = Feed(self.service, self._feed.validated, streamed=self._feed.streamed)
        return self._feed

    def _opening(self) -> dict[str, Any]:
        """Returns the options with which the next unit begins."""
        user, self._user = self._user, Options()
        return {"follows": self._sentence > 0, "fresh": self._sentence == 0, "extra": user}

    def _post_unit(self, text: str) -> Unit:
        assert self._feed is not None
        unit_id = f"{self.id}.{self._utterance}.{self._sentence}"
        place = {"id": unit_id, "utterance_index": self._utterance, "sentence_index": self._sentence}
        self._outbox.post(unit := Unit(Job(self.service, self._feed, unit_id), text, place))
        self._sentence += 1
        return unit

    async def _cancel(self) -> None:
        """Drops everything, and names the utterance that was being heard, whose text may already be complete."""
        unsent = {item["type"]: item for item in reversed(self._outbox.items) if isinstance(item, dict)}
        heard = unsent.get("session.done")
        current = self._end_utterance() if heard is None or self._sentence or self._text else None
        await self.stop("cancelled")
        await self.send("input.cancelled", **fields_of(heard or current or {}))
        if "session.close" in unsent:
            await self.close()

    def _end_utterance(self) -> dict[str, Any]:
        ended = {"session_id": self.id, "utterance_index": self._utterance, "total_sentences": self._sentence}
        self._utterance += 1
        self._code = self._code and CodeBlocks()
        self._sentence = self._segment = self._committed = 0
        return ended
