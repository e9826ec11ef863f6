"""Runs one reply of a chat on the event loop, and accounts for it."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, Self

from omnijax.chat.model import ChatPrompts
from omnijax.chat.script import ChatEvent, ChatScript, Outcome
from omnijax.chat.turns import Turn
from omnijax.engine.script import ScriptRunner
from omnijax.errors import OverloadedError
from omnijax.serving.keys import current_key
from omnijax.serving.metrics import Playback, Summary
from omnijax.serving.monitor import Monitor
from omnijax.serving.pools import on_this_loop

logger = logging.getLogger(__name__)


class ChatJob:
    """Yields a reply's `ChatEvent`s, and then has its `outcome`. It must be closed, which cancels what is left.

    `release` gives back the stream of its key.
    """

    def __init__(
        self,
        prompts: ChatPrompts,
        turn: Turn,
        monitor: Monitor,
        request_id: str,
        arrived: float,
        release: Callable[[], None],
    ) -> None:
        self.turn, self.id, self._monitor, self._arrived, self._release = turn, request_id, monitor, arrived, release
        self.outcome: Outcome | None = None
        self.abort_reason = "closed"
        self._sample_rate, self._key, self._ended = prompts.sample_rate or 1, current_key.get(), False
        self._playback, self._num_samples = Playback(), 0
        self._events: asyncio.Queue[ChatEvent | Outcome | Exception] = asyncio.Queue()
        self._runner = ScriptRunner(turn.engine, ChatScript(prompts, turn), self._events.put_nowait, on_this_loop())
        self._runner.send(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ChatEvent:
        if self._ended:
            raise StopAsyncIteration
        if isinstance(event := await self._events.get(), ChatEvent):
            if samples := event.audio.shape[1]:
                self._playback.add(time.monotonic() - self._arrived, samples / self._sample_rate)
                self._num_samples += samples
            return event
        if isinstance(event, Exception):
            # A refusal is logged and counted as the 429 that it becomes.
            self._end(None if isinstance(event, OverloadedError) else "error")
            raise event
        self._end(None)
        self._succeed(event)
        raise StopAsyncIteration

    def close(self) -> None:
        """Stops every stage of a reply that has not ended, and counts it as given up for `abort_reason`."""
        self._end(self.abort_reason)

    def _end(self, abort_reason: str | None) -> None:
        if not self._ended:
            self._ended = True
            self._runner.cancel()
            self._release()
            if abort_reason:
                self._monitor.count("aborted", abort_reason)
                logger.info("%s: %s after %.2f s of audio", self.id, abort_reason, self._seconds)

    @property
    def _seconds(self) -> float:
        return self._num_samples / self._sample_rate

    def _succeed(self, outcome: Outcome) -> None:
        self.outcome, usage, elapsed_s = outcome, outcome.usage, time.monotonic() - self._arrived
        sizes = usage.prompt_tokens, usage.completion_tokens, self._num_samples, self._seconds
        playing = self.turn.request.streamed, self._playback.first_audio_s, self._playback.underrun_s
        key_name = self._key.name if self._key else None
        self._monitor.record(Summary(outcome.finish_reason, *sizes, elapsed_s, outcome.waited_s, *playing, key_name))
        made = f"{usage.completion_tokens} tokens and {self._seconds:.2f} s of audio"
        logger.info("%s: %s, %s in %.3f s", self.id, outcome.finish_reason, made, elapsed_s)
