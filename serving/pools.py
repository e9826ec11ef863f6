"""The threads that keep slow work off the event loop, and the way back to it."""

import asyncio
import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from omnijax.audio.reading import before_long_clip
from omnijax.errors import OverloadedError
from omnijax.serving import limits

T = TypeVar("T")


def on_this_loop() -> Callable[..., None]:
    """Returns a function by which any thread has the running event loop make a call, unless that loop has closed."""
    loop = asyncio.get_running_loop()

    def call_soon(work: Callable[..., None], *arguments: Any) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(work, *arguments)

    return call_soon


class ThreadPool(concurrent.futures.ThreadPoolExecutor):
    """Runs one kind of slow work off the event loop, so that a backlog of one kind holds up no other."""

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Runs a function and returns its result. If the caller is cancelled first, the work is never begun."""
        return await asyncio.wrap_future(self.submit(work, *arguments))


class ClipPool(ThreadPool):
    """Decodes and encodes enough clips at once for the engine to pack them, but only a few long ones.

    A small file can hold minutes of sound, so a clip counts as long from the moment that its decoding shows it.
    """

    def __init__(self) -> None:
        super().__init__(limits.CLIPS_AT_ONCE, "omnijax-clips")
        self._long_clips = threading.Semaphore(limits.LONG_CLIPS_AT_ONCE)
        self._long_or_waiting = threading.Semaphore(limits.LONG_CLIPS_WITH_WAITING)  # The rest are for short clips.

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await super().run(self._within_memory, functools.partial(work, *arguments))

    def _within_memory(self, work: Callable[[], T]) -> T:
        with contextlib.ExitStack() as held:

            @functools.cache  # Work with two long clips must not wait for a second turn while it holds one.
            def take_turn() -> None:
                for turns, wait_s in ((self._long_or_waiting, 0), (self._long_clips, limits.LONG_CLIP_WAIT_S)):
                    if not turns.acquire(timeout=wait_s):
                        raise OverloadedError("the server is busy: it is encoding as many long clips as it can")
                    held.callback(turns.release)

            held.callback(before_long_clip.reset, before_long_clip.set(take_turn))
            return work()
