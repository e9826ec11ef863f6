"""Turns a conversation and its options into a request: every check first, and only then the encoders."""

import collections
import dataclasses
import secrets
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from omnijax.chat.messages import Fetch, MediaPart, Message, local_file, read_messages
from omnijax.chat.model import TALKER, THINKER, VOCODER, ChatPrompts, Medium
from omnijax.chat.options import ChatOptions
from omnijax.chat.vectors import MediaVectors
from omnijax.engine.client import EngineClient
from omnijax.engine.request import Request
from omnijax.errors import ContextError, InputError
from omnijax.options import described
from omnijax.voices.store import OPENAI_VOICES, VoiceStore


class Turn(NamedTuple):
    """Holds the request for one reply, and the engine that it is meant for."""

    request: Request
    engine: EngineClient
    options: ChatOptions
    prompt_tokens: int
    media_tokens: dict[str, int]
    has_system: bool  # whether the conversation has a system message


class TurnMaker:
    """Makes turns for one model. It may be used from several threads, and keeps the vectors of recent media."""

    def __init__(self, prompts: ChatPrompts, engine: EngineClient) -> None:
        self.prompts, self._engine, self.vectors = prompts, engine, MediaVectors()
        self.store = VoiceStore()

    def options(self, given: Mapping[str, Any]) -> ChatOptions:
        """Checks a request's options, and gives every one a value."""
        options = dataclasses.replace(self.prompts.defaults, seed=secrets.randbits(63)).updated(given)
        if options.speak and not self.prompts.voices:
            raise InputError("this model has no talker, so it answers in text alone; ask for no speech", "speak")
        voice = self._voice(options.voice) if options.speak else ""
        return dataclasses.replace(options, seed=int(options.seed) % 2**64, voice=voice)

    def turn(
        self,
        messages: Any,
        options: ChatOptions,
        *,
        streamed: bool,
        fetch: Fetch = local_file,
        abandoned: threading.Event | None = None,
    ) -> Turn:
        """Makes a turn, which blocks while media are read and encoded. Setting `abandoned` cuts that short."""
        conversation = read_messages(messages)
        stored = self._stored_clip(options.voice) if options.speak else None
        conversation = self.prompts.for_speech(conversation, stored, options) if options.speak else conversation
        has_system = any(each.role == "system" for each in conversation)
        prompt = self.prompts.prompt(conversation, self._open_media(conversation, options, fetch), options)
        room = self._checked_room(len(prompt.rows), "messages")
        limited = "max_tokens", "min_tokens", *["max_codes"] * (not self.prompts.talks_afterwards)
        limits: Any = {name: min(getattr(options, name), room) for name in limited}
        options, engine = dataclasses.replace(options, **limits), self._engine.choose(prompt.topic)
        inputs = self.prompts.inputs(prompt, self.vectors.of(prompt.runs, engine, abandoned), options)
        if options.speak and self.prompts.clones_voices:
            inputs[VOCODER] = self.prompts.cloning_input(prompt, stored, options, engine)
        if TALKER in inputs and (options.stop or options.stop_token_ids):
            inputs[TALKER] = dataclasses.replace(inputs[TALKER], is_open=True)
        media_tokens = collections.Counter[str]()
        for run in prompt.runs:
            media_tokens[run.kind] += run.rows.stop - run.rows.start
        request = Request(inputs=inputs, outputs=(THINKER, VOCODER), streamed=streamed)
        return Turn(request, engine, options, len(prompt.rows), dict(media_tokens), has_system)

    def clip_of(self, voice: str) -> bytes | None:
        """Returns the clip of a stored voice, or None for one of the model's own. Raises for any other name."""
        return self._stored_clip(self._voice(voice))

    def _voice(self, name: str) -> str:
        voices, folded = self.prompts.voices, name.strip().casefold()
        if known := next((voice for voice in voices if voice.casefold() == folded), None):
            return known
        if folded in ("", "default"):
            return voices[0]
        if self.prompts.clones_voices and (stored := self.store.get(name)):
            return stored.name
        if folded in OPENAI_VOICES:
            return voices[OPENAI_VOICES.index(folded) % len(voices)]
        others = " and those that are stored with `omnijax voices add`" * self.prompts.clones_voices
        raise InputError(f"there is no voice {described(name)}; the voices are {', '.join(voices)}{others}", "voice")

    def _stored_clip(self, name: str) -> bytes | None:
        if name in self.prompts.voices:
            return None
        if (stored := self.store.read(name)) is None:
            raise InputError(f"the voice {described(name)} has just been deleted", "voice")
        return stored[1]

    def _open_media(self, messages: list[Message], options: ChatOptions, fetch: Fetch) -> dict[str, Sequence[Medium]]:
        media, rows = {}, 0
        for part in (part for message in messages for part in message.parts if isinstance(part, MediaPart)):
            media[part.where] = self.prompts.open_media(part.loaded(fetch), options)
            self._checked_room(rows := rows + sum(medium.tokens for medium in media[part.where]), part.where)
        return media

    def _checked_room(self, rows: int, where: str) -> int:
        if (room := self.prompts.room(rows)) < 1:
            subject = "the conversation has" if where == "messages" else f"with {where}, the media have"
            raise ContextError(f"{subject} {rows:,} tokens, and a prompt may have {rows + room - 1:,}", where)
        return room
