"""Follows one reply through the engine, and turns its events into text, sound and an outcome."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from omnijax.chat.model import TALKER, THINKER, ChatPrompts
from omnijax.chat.turns import Turn
from omnijax.chat.writing import ReplyText
from omnijax.engine.request import Chunk, Event, Failed, Finished, FinishReason
from omnijax.engine.script import Action, Append, Emit, Fail, Script, Submit

_SILENCE = np.zeros((1, 0), np.float32)


class ChatEvent(NamedTuple):
    """Carries the next text or the next sound of a reply. The other is empty."""

    text: str
    audio: np.ndarray  # float32 [channels, samples]; int16 in a server


class Usage(NamedTuple):
    """Counts the tokens of a prompt and its reply."""

    prompt_tokens: int
    completion_tokens: int
    num_codes: int
    cached_tokens: int  # of the prompt's, those that an earlier turn had computed
    media_tokens: dict[str, int]  # of the prompt's, by "audio", "image" and "video"


class Outcome(NamedTuple):
    """Ends a reply. `finish_reason` is "length" if its text or its speech was cut off."""

    text: str
    token_ids: np.ndarray  # with the token that ended the reply, unless it was cut off
    codes: np.ndarray
    finish_reason: FinishReason
    usage: Usage
    waited_s: float = 0  # for a slot


class ChatScript(Script):
    """Emits `ChatEvent`s and then an `Outcome`.

    Where a reply may meet a stop, the talker is given only the tokens whose text is certain. A talker that starts
    once the text is whole gets a second request, on the same engine.
    """

    def __init__(self, prompts: ChatPrompts, turn: Turn) -> None:
        self._prompts, self._turn, talker = prompts, turn, turn.request.inputs.get(TALKER)
        self._text = ReplyText(prompts.tokenizer.bytes_of, turn.options.stop, turn.options.stop_token_ids)
        self._guards_talker, self._num_given = talker is not None and talker.is_open, 0
        self._written: Finished | None = None  # the thinker's request, while the talker's runs

    def on_input(self, item: None) -> list[Action]:
        """Starts the reply."""
        request = self._turn.request
        if self._prompts.talks_afterwards:
            request = dataclasses.replace(request, inputs={THINKER: request.inputs[THINKER]})
        return [Submit(request)]

    def on_event(self, event: Event) -> list[Action]:
        if isinstance(event, Failed):
            return [Fail(event.error)]
        if isinstance(event, Finished):
            return [*_text_events(self._text.end()), self._after(event)]
        if event.stage != THINKER:
            return [Emit(ChatEvent("", event.items.reshape(-1, event.items.shape[-1]).T))]
        return self._on_tokens(event)

    def _on_tokens(self, chunk: Chunk) -> list[Action]:
        text, has_ended = self._text, not len(chunk.items)
        tokens = chunk.items[: self._turn.options.max_tokens - len(text.tokens), 0].tolist() if not has_ended else []
        actions = _text_events(text.end() if has_ended else "".join(map(text.add, tokens)))
        if self._guards_talker and (text.num_certain > self._num_given or has_ended or text.has_stopped):
            count, self._num_given = text.num_certain - self._num_given, text.num_certain
            self._guards_talker = not (has_ended or text.has_stopped)
            actions.append(Append(TALKER, np.zeros((count, 1), np.int32), last=not self._guards_talker))
        if text.has_stopped:
            actions.append(Append(THINKER, np.zeros((0, 1), np.int32), max_frames=1))
        return actions

    def _after(self, finished: Finished) -> Action:
        """Returns the talker's request if that is still to come, and otherwise the outcome."""
        prompts, turn, text = self._prompts, self._turn, self._text
        if self._written:
            return Emit(self._outcome(self._written._replace(results={**self._written.results, **finished.results})))
        frames, is_to_speak = finished.results[THINKER].frames, prompts.talks_afterwards and turn.options.speak
        if not (is_to_speak and (talker := prompts.talker_input(frames, text.num_certain, turn.options))):
            return Emit(self._outcome(finished))
        self._written = finished
        inputs = {TALKER: talker} | {name: given for name, given in turn.request.inputs.items() if name != THINKER}
        order: Any = {"follows": True, "gives_way": not turn.request.streamed}
        return Submit(dataclasses.replace(turn.request, inputs=inputs, **order))

    def _has_end_token(self) -> bool:
        """Tells whether the token that ends a reply has come as a frame."""
        ends = self._prompts.end_token, *self._prompts.other_end_tokens
        return any(token in ends for token in self._text.tokens[-1:])

    def _outcome(self, finished: Finished) -> Outcome:
        text, thought, spoken = self._text, finished.results[THINKER], finished.results.get(TALKER)
        lacks_end = not (text.has_stopped or self._prompts.talks_afterwards) and thought.finish_reason == "stop"
        tokens = np.array(text.tokens + [self._prompts.end_token] * lacks_end, np.int32)
        has_end = lacks_end or self._has_end_token()
        codes = spoken.frames[:, 0] if spoken else np.zeros(0, np.int32)
        is_cut = not (text.has_stopped or has_end) or (spoken is not None and spoken.finish_reason == "length")
        usage = Usage(self._turn.prompt_tokens, len(tokens), len(codes), thought.rows_reused, self._turn.media_tokens)
        return Outcome(text.text, tokens, codes, "length" if is_cut else "stop", usage, finished.waited_s)


def _text_events(text: str) -> list[Action]:
    return [Emit(ChatEvent(text, _SILENCE))] if text else []
