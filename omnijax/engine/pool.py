"""Several engines of one model, used as one."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from omnijax.engine.client import EngineClient, Handle, Line, Load
from omnijax.engine.request import Request, Sink

_WORTH_A_CACHE = 0.25  # of an engine's capacity


class EnginePool(EngineClient):
    """Sends each request to the engine with the fewest requests for its capacity. Equal engines take turns."""

    def __init__(self, engines: Sequence[EngineClient]) -> None:
        self._engines, self._turns = list(engines), itertools.count()
        self.info = min((engine.info for engine in engines), key=lambda info: info.context_rows)

    def load(self) -> Load:
        return total_load(engine.load() for engine in self._engines)

    def submit(self, request: Request, sink: Sink) -> Handle:
        return self.choose().submit(request, sink)

    def choose(self, topic: bytes = b"") -> EngineClient:
        idlest = min(self._in_turn(), key=_busyness)
        if topic:
            is_lost, busyness = _busyness(usual := self._engines[int.from_bytes(topic[:4]) % len(self._engines)])
            if not is_lost and busyness < min(_busyness(idlest)[1] + _WORTH_A_CACHE, 1):
                return usual
        return idlest

    def connect(self, opening: Any, sink: Callable[[Any], None]) -> Line:
        return self.choose_for_conversation().connect(opening, sink)

    def choose_for_conversation(self) -> EngineClient:
        return max(self._in_turn(), key=_room_for_conversations)

    def warm_up(self) -> None:
        for engine in self._engines:
            engine.warm_up()

    def _in_turn(self) -> list[EngineClient]:
        first = next(self._turns) % len(self._engines)
        return self._engines[first:] + self._engines[:first]


def total_load(loads: Iterable[Load]) -> Load:
    """Returns the load of several engines together."""
    return Load(*map(sum, zip(*loads, strict=True)))


def _busyness(engine: EngineClient) -> tuple[bool, float]:
    load = engine.load()
    return not load.healthy, (load.requests - load.idle) / max(load.capacity, 1)


def _room_for_conversations(engine: EngineClient) -> tuple[bool, int]:
    load = engine.load()
    return load.healthy, load.max_conversations - load.conversations
