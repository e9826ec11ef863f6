"""Chats with a model that reads text, sound, images and video, and answers in text and speech."""

import contextlib
import dataclasses
import functools
import logging
import os
import queue
from collections.abc import Generator
from typing import Any

import numpy as np

from omnijax.api.duplex import DuplexSession
from omnijax.api.transcriber import Transcriber
from omnijax.audio.reading import to_float
from omnijax.audio.writing import Layout, writing_file
from omnijax.chat.model import VOCODER, ChatModel, ChatPrompts, DecodeClip
from omnijax.chat.script import ChatEvent, ChatScript, Outcome, Usage
from omnijax.chat.turns import Turn, TurnMaker
from omnijax.duplex.conversation import Conversations
from omnijax.engine.client import EngineClient
from omnijax.engine.request import FinishReason, TransformInput
from omnijax.engine.script import ScriptRunner
from omnijax.errors import InputError
from omnijax.voices.store import VoiceStore

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Reply:
    """Holds a finished reply. `finish_reason` is "length" if its text or its speech was cut off."""

    text: str
    token_ids: np.ndarray  # int32, with the token that ended the reply unless it was cut off
    codes: np.ndarray  # int32, the talker's; none in a reply of text alone
    audio: np.ndarray  # float32 [channels, samples]; likewise
    sample_rate: int
    finish_reason: FinishReason
    seed: int
    usage: Usage

    def save(self, path: str | os.PathLike[str], speed: float | None = None) -> None:
        """Writes the speech as .wav, .mp3, .flac, .opus, .aac or .pcm, as the name asks. `speed` keeps the pitch."""
        if not self.audio.size:
            raise InputError("this reply has no speech to save: it is empty, or was asked for with speak=False")
        with writing_file(path, Layout(self.sample_rate, len(self.audio)), speed) as writer:
            writer.write(self.audio.T)


class ReplyStream:
    """Yields a reply's `ChatEvent`s as they are made. Closing it, or dropping it, cancels the reply."""

    def __init__(self, events: Generator[ChatEvent, None, Reply]) -> None:
        self._events, self.close = events, events.close
        self.reply: Reply | None = None  # once the last event has been taken

    def __iter__(self) -> "ReplyStream":
        return self

    def __next__(self) -> ChatEvent:
        try:
            return next(self._events)
        except StopIteration as end:
            self.reply = self.reply or end.value
            raise


class Chat:
    """Answers conversations. Calls from several threads are batched together, and share what their prompts share.

    `model` has no weights where the engine is in another process.
    """

    def __init__(
        self,
        name: str,
        model: ChatModel,
        prompts: ChatPrompts,
        engine: EngineClient,
        transcriber: Transcriber | None = None,
    ) -> None:
        self.name, self.model, self.prompts, self.engine = name, model, prompts, engine
        self.turns, self.voices, self.sample_rate = TurnMaker(prompts, engine), prompts.voices, prompts.sample_rate
        self.transcriber, self._has_warned = transcriber, False
        self.conversations = prompts.duplex and Conversations(prompts.duplex, engine)

    @property
    def store(self) -> VoiceStore:
        """Returns the stored voices, which a model that clones voices takes by name. It may be assigned."""
        return self.turns.store

    @store.setter
    def store(self, store: VoiceStore) -> None:
        self.turns.store = store

    def reply(
        self,
        messages: Any,
        speak: bool | None = None,
        voice: str | None = None,
        greedy: bool = False,
        seed: int | None = None,
        max_tokens: int | None = None,
        noise: np.ndarray | None = None,
        **options: Any,
    ) -> Reply:
        """Returns the next turn of a conversation. Its speech is decoded whole, with the authors' solver.

        Args:
            messages: OpenAI's messages, or a text as the user's only one. docs/chat.md lists the parts.
            speak: Whether to answer in speech too. By default a model does if it can.
            voice: One of `voices`, in any case, or for MiniCPM-o a stored voice. By default the first.
            greedy: Takes the likeliest token and code everywhere.
            seed: Fixes the text, the codes and the noise. It is random by default.
            max_tokens: Cuts the text off after this many tokens.
            noise: Floats [mel frames, bins] in place of the vocoder's random start, as far as they go.
            options: The other fields of `ChatOptions`.
        """
        given = {"speak": speak, "voice": voice, "greedy": greedy, "seed": seed, "max_tokens": max_tokens}
        turn = self._turn(messages, {**given, "noise": noise, **options}, streamed=False)
        inputs = dict(turn.request.inputs)
        vocoder = inputs.pop(VOCODER, None)
        events = ReplyStream(self._events(turn._replace(request=dataclasses.replace(turn.request, inputs=inputs))))
        with contextlib.closing(events):
            list(events)
        assert events.reply
        if not isinstance(vocoder, TransformInput):
            return events.reply
        return dataclasses.replace(events.reply, audio=self._decode_clip(events.reply.codes, vocoder)[None])

    def stream(
        self,
        messages: Any,
        speak: bool | None = None,
        voice: str | None = None,
        greedy: bool = False,
        seed: int | None = None,
        max_tokens: int | None = None,
        noise: np.ndarray | None = None,
        **options: Any,
    ) -> ReplyStream:
        """Yields the text and the speech of `reply` as they are made. The speech is decoded in the authors' windows."""
        given = {"speak": speak, "voice": voice, "greedy": greedy, "seed": seed, "max_tokens": max_tokens}
        return ReplyStream(self._events(self._turn(messages, {**given, "noise": noise, **options}, streamed=True)))

    def duplex(
        self,
        instructions: str | None = None,
        ref_audio: Any = None,
        greedy: bool = False,
        seed: int | None = None,
        *,
        voice: str | None = None,
        **options: Any,
    ) -> DuplexSession:
        """Opens a conversation in which the model listens while it speaks.

        Args:
            instructions: The system prompt. By default the authors'.
            ref_audio: A clip of the voice, which the model also hears. Without one it speaks in its sample voice.
            greedy: Takes the likeliest token and code everywhere.
            seed: Fixes the text, the codes and the noise. It is random by default.
            voice: The name of a stored voice, whose clip is used if there is no `ref_audio`.
            options: The other fields of `DuplexOptions`.
        """
        if not self.conversations:
            raise InputError(f"{self.name} does not converse in full duplex; use reply or stream, or load minicpm-o")
        self.engine.use_changed_weights()
        if voice and ref_audio is None:
            ref_audio = self.turns.clip_of(voice)
        given = {"instructions": instructions, "greedy": greedy, "seed": seed, **options}
        return DuplexSession(self.conversations, self.conversations.options(given), ref_audio)

    def warm_up(self) -> None:
        """Compiles every program of the engine now, so that no stream does."""
        self.engine.warm_up()

    @functools.cached_property
    def _decode_clip(self) -> DecodeClip:
        return self.model.clip_decoder()

    def _turn(self, messages: Any, given: dict[str, Any], *, streamed: bool) -> Turn:
        self.engine.use_changed_weights()
        options = self.turns.options(given | ({"speak": bool(self.voices)} if given["speak"] is None else {}))
        turn = self.turns.turn(messages, options, streamed=streamed)
        if options.speak and not turn.has_system and not self._has_warned:
            self._has_warned = True
            logger.warning("This model speaks well only after its authors' system message; pass speech_system=True")
        return turn

    def _events(self, turn: Turn) -> Generator[ChatEvent, None, Reply]:
        inbox, chunks = queue.SimpleQueue[ChatEvent | Outcome | Exception](), [np.zeros((1, 0), np.float32)]
        runner = ScriptRunner(turn.engine, ChatScript(self.prompts, turn), inbox.put)
        try:
            runner.send(None)
            while isinstance(event := inbox.get(), ChatEvent):
                chunks.append(np.array(to_float(event.audio)))
                yield ChatEvent(event.text, chunks[-1].copy())
        finally:
            runner.cancel()
        if isinstance(event, Exception):
            raise event
        text, tokens, codes, reason, usage, _ = event
        return Reply(text, tokens, codes, np.hstack(chunks), self.sample_rate, reason, turn.options.seed, usage)
