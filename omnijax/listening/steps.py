"""Runs a Python generator of requests as a script, so that rules which span requests read from top to bottom."""

import concurrent.futures
import functools
from collections.abc import Generator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from omnijax.engine.client import EngineClient
from omnijax.engine.request import Chunk, Event, Failed, Finished, Request
from omnijax.engine.script import Action, Emit, Fail, ScriptRunner, Submit, background_thread

T = TypeVar("T")


class Answer(NamedTuple):
    """Holds all that came of one request."""

    chunks: list[np.ndarray]
    finished: Finished


Steps = Generator[Request, Answer, T]
"""Yields one request after another, is sent the answer to each, and returns a result."""


class _StepsScript(Generic[T]):
    def __init__(self, steps: Steps[T]) -> None:
        self._steps, self._chunks = steps, list[np.ndarray]()

    def on_input(self, item: Any) -> list[Action]:
        try:
            return [Submit(self._steps.send(item))]
        except StopIteration as end:
            return [Emit(end.value)]
        except Exception as error:
            return [Fail(error)]

    def on_event(self, event: Event) -> list[Action]:
        if isinstance(event, Failed):
            return [Fail(event.error)]
        if isinstance(event, Chunk):
            self._chunks.append(event.items)
            return []
        chunks, self._chunks = self._chunks, []
        return self.on_input(Answer(chunks, event))


def start(engine: EngineClient, steps: Steps[T]) -> concurrent.futures.Future[T]:
    """Starts the steps on an engine, and returns a future of their result. Cancelling it ends their request.

    The steps run on a thread that no speech waits for.
    """
    future, call_soon = concurrent.futures.Future[T](), background_thread("omnijax-listening")

    def settle(outcome: Any) -> None:
        if future.set_running_or_notify_cancel():
            future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)

    runners = [ScriptRunner(engine, _StepsScript(steps), settle, call_soon)]
    call_soon(functools.partial(runners[0].send, None))
    future.add_done_callback(lambda _: runners.pop().cancel())
    return future
