"""Turns every failure into a reply in OpenAI's error envelope."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import fastapi
import pydantic
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from omnijax.errors import InputError, OmnijaxError, OverloadedError
from omnijax.files import system_cause
from omnijax.voices.store import VoiceStoreError

EXPECTED_ERRORS = (OmnijaxError, RequestValidationError, pydantic.ValidationError, HTTPException)

_FIELD_NAMES = {"text": "input", "max_frames": "max_new_tokens"}
_CODES = {401: "invalid_api_key", 429: "overloaded"}


class UnknownModelError(InputError):
    """Reports that the request names a model that this server does not have."""


class Refusal(HTTPException):
    """Refuses a request with a status, and with a code that clients can tell from that status's usual one."""

    def __init__(self, status: int, message: str, code: str, param: str | None = None) -> None:
        super().__init__(status, message)
        self.code, self.param = code, param


class Failure(NamedTuple):
    """Holds what a client is told of an error."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] | None = None

    @property
    def body(self) -> dict[str, Any]:
        """Returns the object that goes under "error" in a reply or event."""
        return error_object(self.status, self.message, self.param, self.code or _CODES.get(self.status))

    def response(self) -> fastapi.Response:
        """Returns the failure as a whole HTTP reply. One with status 429 or 503 has Retry-After."""
        headers = self.headers or ({"Retry-After": "1"} if self.status in (429, 503) else None)
        return json_response({"error": self.body}, self.status, headers)


def error_object(status: int, message: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    """Returns OpenAI's error object, with its message, type, param and code."""
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"message": message, "type": kind, "param": param, "code": code}


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> fastapi.Response:
    """Returns a JSON reply. It is in ASCII, because it may quote text that UTF-8 cannot encode."""
    return fastapi.Response(json.dumps(content), status, headers, "application/json")


def failure_of(error: BaseException) -> Failure:
    """Returns what a client is told of `error`. The server's own paths and bugs are for its log, and are left out."""
    # FastAPI turns whatever goes wrong with an upload into an error of its own.
    unexpected = error.__cause__ if isinstance(error, HTTPException) else error
    if not isinstance(unexpected, EXPECTED_ERRORS) and (cause := system_cause(unexpected)):
        return Failure(507, f"the server cannot write a temporary file: {cause}")
    match error:
        case Refusal():
            return Failure(error.status_code, error.detail, error.param, error.code)
        case UnknownModelError():
            return Failure(404, str(error), error.param, "model_not_found")
        case InputError():
            return Failure(400, str(error), _FIELD_NAMES.get(error.param or "", error.param))
        case RequestValidationError():
            problem = error.errors()[0]
            return _validation_failure(problem, problem["loc"][1:])
        case pydantic.ValidationError():
            return _validation_failure(error.errors()[0], error.errors()[0]["loc"])
        case OverloadedError():
            return Failure(429, str(error))
        case HTTPException():
            return Failure(error.status_code, error.detail, headers=error.headers)
        case VoiceStoreError():
            return Failure(500, "a stored voice could not be read or written; the server's log says why")
        case OmnijaxError():
            return Failure(500, str(error))
    return Failure(500, "an internal error occurred; the server's log has the details")


def _validation_failure(problem: Mapping[str, Any], location: tuple[str | int, ...]) -> Failure:
    """Returns the failure for one of pydantic's validation errors, naming the field at `location`."""
    if isinstance(cause := problem.get("ctx", {}).get("error"), InputError):
        return failure_of(cause)
    if not location or not isinstance(location[0], str):
        return Failure(400, "the body must be a JSON object, sent with Content-Type: application/json")
    # Among the fields are pydantic's names for the types that it tried.
    field = ".".join(str(part) for part in location if part not in ("str", "constrained-str", "CustomVoice"))
    message = "it must be an object" if problem["type"] in ("model_type", "model_attributes_type") else problem["msg"]
    if "UploadFile" in message:
        message = f"it must be a file; with curl, write -F {field}=@clip.wav"
    return Failure(400, f"{field}: {message}", field)
