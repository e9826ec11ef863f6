"""Parses JSON within the server's limits."""

import asyncio
import json
import time
from collections.abc import Callable, Coroutine
from typing import Any

import fastapi
import numpy as np
from starlette.exceptions import HTTPException

from omnijax.serving import limits

_LARGE_BODY_BYTES = 1 << 20


def parse_json(data: bytes) -> Any:
    """Parses a JSON body or message, refusing one that has too many values or is nested too deep.

    Raises an `HTTPException`, the one error that FastAPI lets out of a body's parser.
    """
    # A value takes many times its bytes once parsed, so they are counted first.
    if len(data) > 2 * limits.JSON_VALUES and _most_values(data) > limits.JSON_VALUES:
        raise HTTPException(413, f"the JSON holds more than {limits.JSON_VALUES} values")
    too_deep = HTTPException(400, f"the JSON is nested more than {limits.JSON_DEPTH} deep")
    try:
        value = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise HTTPException(400, f"what was sent is not valid JSON: {error!s:.200}") from None
    level = [value]
    for _ in range(limits.JSON_DEPTH):
        level = [x for y in level if isinstance(y, dict | list) for x in (y.values() if isinstance(y, dict) else y)]
        if not level:
            return value
    raise too_deep


def _most_values(data: bytes) -> int:
    """Counts the marks that can come before a value. NumPy does that several times as fast as `bytes.count`."""
    text = np.frombuffer(data, np.uint8)
    return sum(int(np.count_nonzero(text == mark)) for mark in b",[{")


class _Request(fastapi.Request):
    large_body_turn: asyncio.Lock

    async def json(self) -> Any:
        """Returns the body as `parse_json` reads it.

        No audio is sent while a body is parsed. So large ones take turns, and each leaves as long a gap as it took.
        """
        if len(body := await self.body()) < _LARGE_BODY_BYTES:
            return parse_json(body)
        async with self.large_body_turn:
            started = time.thread_time()
            try:
                return parse_json(body)
            finally:
                await asyncio.sleep(time.thread_time() - started)

    def form(self, **options: Any) -> Any:
        """Returns the form. Its fields are held in memory, so it may have only a few."""
        return super().form(**options | {"max_fields": limits.FORM_FIELDS, "max_files": limits.FORM_FIELDS})


class JsonRoute(fastapi.routing.APIRoute):
    """Serves a route whose body is parsed by `parse_json`."""

    def get_route_handler(self) -> Callable[[fastapi.Request], Coroutine[Any, Any, fastapi.Response]]:
        """Returns FastAPI's handler, wrapped to give it a request that parses its body with `parse_json`."""
        handler, turn = super().get_route_handler(), asyncio.Lock()

        async def handle(request: fastapi.Request) -> fastapi.Response:
            request = _Request(request.scope, request.receive)
            request.large_body_turn = turn
            return await handler(request)

        return handle
