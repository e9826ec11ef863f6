"""Completes the OpenAPI description with what only the running server knows: its key, and its defaults."""

from typing import Any

import fastapi

from omnijax.serving.base_service import BaseService
from omnijax.serving.service import Service

_SAMPLING = ("temperature", "top_k", "top_p", "repetition_penalty", "repetition_window", "stop_temperature")
_OVERVIEW = """Send JSON with Content-Type: application/json. A field that is left out takes the default that is shown.
An error is {"error": {"message", "type", "param", "code"}}. After 429 or 503, wait for the seconds in Retry-After.
Every reply of a route has an X-Request-Id, which is the request's own if it sent one."""


def describe(app: fastapi.FastAPI, service: BaseService) -> None:
    """Has the application's description name the served model's defaults, and say how the key is sent."""
    plain = app.openapi

    def openapi() -> dict[str, Any]:
        api, needs_key = plain(), service.keys.required
        key = "Routes under /v1 need" if needs_key else "This server has no key. With one, routes under /v1 need"
        api["info"]["description"] = f"{key} the header Authorization: Bearer KEY.\n{_OVERVIEW}"
        api["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path, methods in api["paths"].items():
            for operation in methods.values() if needs_key and path.startswith("/v1") else ():
                operation["security"] = [{"key": []}]
        for schema in api["components"]["schemas"].values():
            if isinstance(service, Service) and "sample_rate" in (fields := schema.get("properties", {})):
                for name, value in _defaults(service).items():
                    fields[name]["default"] = value
                fields["sample_rate"]["description"], fields["channels"]["description"] = _layout_notes(service)
        return api

    app.openapi = openapi  # type: ignore[method-assign]


def _defaults(service: Service) -> dict[str, Any]:
    own: Any = service.tts.requests.defaults
    fixed = {"model": service.tts.name, "voice": "default", "speed": 1, "split": "auto"}
    sampling = {name: own[name] for name in _SAMPLING if name in own}
    return {**fixed, "response_format": service.compat.file_format, **sampling}


def _layout_notes(service: Service) -> tuple[str, str]:
    tts, compat = service.tts, service.compat

    def default(own: int, for_pcm: int | None) -> str:
        return f"By default {own}" + (f", and for pcm {for_pcm}" if for_pcm not in (None, own) else "")

    rate, channels = default(tts.sample_rate, compat.pcm_rate), default(tts.channels, compat.pcm_channels)
    return f"Of the reply, in Hz. {rate}", f"1 or 2. {channels}"
