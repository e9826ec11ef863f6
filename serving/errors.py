"""Every failure, in OpenAI's error envelope."""

import json
from collections.abc import Mapping
from typing import Any

import fastapi
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from omnijax.errors import EngineError, InputError, OverloadedError

_FIELD_NAMES = {"text": "input", "max_frames": "max_new_tokens"}


class UnknownModelError(InputError):
    """The request names a model that this server does not have."""


def error_object(status: int, message: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    """What goes under "error"."""
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"message": message, "type": kind, "param": param, "code": code}


def add_error_handlers(app: fastapi.FastAPI) -> None:
    """Makes `app` answer with the envelope, whatever was raised."""
    for kind in (InputError, OverloadedError, EngineError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _respond)


async def _respond(request: fastapi.Request, error: Exception) -> fastapi.Response:
    match error:
        case UnknownModelError():
            return _response(404, str(error), error.param, "model_not_found")
        case InputError():
            return _response(400, str(error), _FIELD_NAMES.get(error.param or "", error.param))
        case RequestValidationError():
            return _response(400, *_describe(error.errors()[0]))
        case OverloadedError():
            return _response(429, str(error), code="overloaded", headers={"Retry-After": "1"})
        case HTTPException():
            return _response(error.status_code, error.detail, headers=error.headers)
        case EngineError():
            return _response(500, str(error))
    return _response(500, "an internal error occurred; the server's log has the details")


def _describe(problem: Mapping[str, Any]) -> tuple[str, str | None]:
    if problem["type"] == "json_invalid":
        return f"the body is not valid JSON: {problem['ctx']['error']} (character {problem['loc'][-1]})", None
    field = next((part for part in problem["loc"][1:] if isinstance(part, str)), None)
    if field is None:
        return "the body must be a JSON object, sent with Content-Type: application/json", None
    return f"{field}: {problem['msg']}", field


def _response(
    status: int, message: str, param: str | None = None, code: str | None = None, headers: Mapping | None = None
) -> fastapi.Response:
    # ASCII, because a message may quote text that UTF-8 cannot encode.
    body = json.dumps({"error": error_object(status, message, param, code)})
    return fastapi.Response(body, status, headers, "application/json")
