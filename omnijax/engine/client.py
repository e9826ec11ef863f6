"""What the rest of the project knows of an engine, whether it is in this process, in another, or one of several."""

import queue
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from omnijax.engine.request import Chunk, Event, Failed, Finished, Request, Sink
from omnijax.errors import InputError, OverloadedError
from omnijax.models.interfaces import CodecFormat


class EngineInfo(NamedTuple):
    """Holds the facts about an engine that never change."""

    audio: CodecFormat | None  # None without a codec
    context_rows: int  # the most that one prompt and its frames may take
    model_digest: str = ""  # which tells its talker's weights from others


class Load(NamedTuple):
    """Says how busy an engine is. Every field is a count, so the loads of several engines add up."""

    requests: int  # running or waiting
    running: int  # those that hold a slot
    idle: int  # those of the running that have long waited for input, and so would give their slot up
    capacity: int  # how many may run while someone is listening
    slots: int
    max_queue: int  # negative for no limit
    pages: int
    free_pages: int
    lost_devices: int
    background_running: int = 0  # those of the running that nobody is listening to
    background_waiting: int = 0
    shared_rows: int = 0  # prompt rows that were taken from a shared prefix, since the start
    conversations: int = 0  # in full duplex
    max_conversations: int = 0  # how many the memory and the time allow now
    speaking: int = 0  # conversations that hold a talker and a vocoder
    units: int = 0  # answered, since the start
    late_units: int = 0  # those of them that came in real time, and took over half a second
    deferred_turns: int = 0  # units that had to listen, since every talker and vocoder was in use

    @property
    def healthy(self) -> bool:
        """Tells whether every device still works."""
        return not self.lost_devices

    def check_room(self, *, streamed: bool = True) -> None:
        """Raises if a new request would be refused. A listener is not refused for the background work that waits."""
        ahead, at_once = self.requests - self.idle, self.slots
        if streamed:
            ahead -= self.background_waiting
            at_once = max(min(self.capacity + self.background_running, self.slots), self.running - self.idle)
        if 0 <= self.max_queue <= ahead - at_once:
            raise OverloadedError(f"the server is busy: {at_once} requests are running and {self.max_queue} wait")

    def check_room_for_conversation(self) -> None:
        """Raises if a new conversation would be refused."""
        if not self.max_conversations:
            raise OverloadedError("no memory was left for conversations in full duplex; see --max-conversations")
        if self.conversations >= self.max_conversations:
            raise OverloadedError(
                f"the server is full: it can keep {self.conversations} conversations in real time; try again later"
            )


class Handle(Protocol):
    """Steers a request that has been submitted. Each call posts a message, and returns at once."""

    def append(self, stage: str, items: np.ndarray, *, last: bool = False, max_frames: int | None = None) -> None:
        """Adds to a stage's open input, and with `last` closes it. `max_frames` lowers a generator's cap.

        To lower the cap alone, the input need not be open.
        """

    def cancel(self) -> None:
        """Ends the request with `Failed`, unless it has ended, and frees its slot."""


class Line(Protocol):
    """Steers a conversation, which unlike a request has no end of its own. Each call returns at once."""

    def send(self, message: Any) -> None:
        """Passes plain data, which must not be changed afterwards, to the chain that holds the conversation."""

    def close(self) -> None:
        """Ends the conversation with `Failed`, unless it has ended, and frees all that it holds."""


class EngineClient(Protocol):
    """Takes requests from any thread."""

    info: EngineInfo

    def load(self) -> Load:
        """Returns the current request counts and capacity."""

    def submit(self, request: Request, sink: Sink) -> Handle:
        """Queues a request. A refusal is either raised here or arrives as `Failed`."""

    def choose(self, topic: bytes = b"") -> "EngineClient":
        """Returns the one engine that a new series of requests should stay on.

        Those with the same `topic`, a digest, get the same engine and so its cache, unless it is much the busiest.
        """
        return self

    def connect(self, opening: Any, sink: Callable[[Any], None]) -> Line:
        """Opens a conversation. Its events end with one `Failed`. A refusal is raised here, or is that event."""
        raise InputError("this model does not converse in full duplex; minicpm-o does")

    def choose_for_conversation(self) -> "EngineClient":
        """Returns the one engine that has the most room for a conversation."""
        return self

    def warm_up(self) -> None:
        """Compiles every program now, unless that is another process's job."""
        return None

    def use_changed_weights(self) -> bool:
        """Takes up weights that have been assigned to the model in this process. Returns whether there were any."""
        return False


def run_to_end(engine: EngineClient, request: Request) -> tuple[list[np.ndarray], Finished]:
    """Waits for a request, and returns its chunks' items and its last event. An interruption cancels it."""
    inbox, chunks = queue.SimpleQueue[Event](), []
    handle = engine.submit(request, inbox.put)
    try:
        while isinstance(event := inbox.get(), Chunk):
            chunks.append(event.items)
    finally:
        handle.cancel()
    if isinstance(event, Failed):
        raise event.error
    return chunks, event
