"""Parses JSON within the server's limits."""

import json
from collections.abc import Callable, Coroutine
from typing import Any

import fastapi
from starlette.exceptions import HTTPException

from omnijax.serving import limits


def parse_json(data: bytes) -> Any:
    """Parses a JSON body or message, refusing one that has too many values or is nested too deep.

    Raises an `HTTPException`, the one error that FastAPI lets out of a body's parser.
    """
    # A value takes many times its bytes once parsed, so they are counted first.
    if len(data) > 2 * limits.JSON_VALUES and sum(map(data.count, (b",", b"[", b"{"))) > limits.JSON_VALUES:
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


class _Request(fastapi.Request):
    async def json(self) -> Any:
        """Returns the body as `parse_json` reads it."""
        return parse_json(await self.body())

    def form(self, **options: Any) -> Any:
        """Returns the form. Its fields are held in memory, so it may have only a few."""
        return super().form(**options | {"max_fields": limits.FORM_FIELDS, "max_files": limits.FORM_FIELDS})


class JsonRoute(fastapi.routing.APIRoute):
    """Serves a route whose body is parsed by `parse_json`."""

    def get_route_handler(self) -> Callable[[fastapi.Request], Coroutine[Any, Any, fastapi.Response]]:
        """Returns FastAPI's handler, wrapped to give it a request that parses its body with `parse_json`."""
        handler = super().get_route_handler()

        async def handle(request: fastapi.Request) -> fastapi.Response:
            return await handler(_Request(request.scope, request.receive))

        return handle
