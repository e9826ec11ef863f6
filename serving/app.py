"""The routes."""

import time
from collections.abc import Callable, Coroutine
from typing import Any

import anyio
import fastapi
import pydantic_core
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omnijax.api import TextToSpeech
from omnijax.audio.writing import Layout
from omnijax.references import WrappedClip
from omnijax.serving.errors import UnknownModelError, add_error_handlers
from omnijax.serving.schema import OPENAI_MODELS, SpeechRequest
from omnijax.serving.speech import SpeechResponse

MAX_BODY_BYTES = 64 << 20
_QUICK_TEXT_CHARS, _QUICK_REFERENCE_CHARS = 2000, 2 << 20  # each about a millisecond of work


def create_app(tts: TextToSpeech, other_names: tuple[str, ...] = ()) -> fastapi.FastAPI:
    """An ASGI application that serves `tts`, which requests may also call by `other_names`."""
    # The interactive pages load their scripts from a CDN, so only /openapi.json is served.
    app = fastapi.FastAPI(title="omnijax", docs_url=None, redoc_url=None)
    app.add_middleware(_LimitBody)
    app.router.route_class = _QuickJsonRoute
    add_error_handlers(app)
    encoding, preparing = anyio.CapacityLimiter(4), anyio.CapacityLimiter(2)
    started = int(time.time())

    @app.get("/health")
    async def health() -> JSONResponse:
        """200 while the engine can take requests, 503 if its device is lost."""
        if tts.engine.healthy:
            return JSONResponse({"status": "healthy"})
        return JSONResponse({"status": "unhealthy"}, 503)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        """The one model that is served."""
        model = {"id": tts.name, "object": "model", "created": started, "owned_by": "omnijax"}
        return {"object": "list", "data": [model]}

    @app.post("/v1/audio/speech")
    async def speech(body: SpeechRequest) -> fastapi.Response:
        """Speaks `input`."""
        if body.model and body.model not in (tts.name, *other_names, *OPENAI_MODELS):
            raise UnknownModelError(f"there is no model {body.model!r:.100} here; use {tts.name!r}", "model")
        reference = WrappedClip(body.ref_audio, body.reference) if body.ref_audio else None

        def respond() -> fastapi.Response:
            request = tts.prepare(body.input, reference, body.voice_name(), **body.options())
            return SpeechResponse(tts.engine, request, body, Layout(tts.sample_rate, tts.channels))

        # Every busy thread takes turns at the GIL with the engine, so quick work is done here, in order of arrival.
        if reference and (len(reference.text) > _QUICK_REFERENCE_CHARS or not tts.references.knows(reference)):
            return await anyio.to_thread.run_sync(respond, limiter=encoding)
        texts = (body.input, body.ref_text, body.instructions)
        if sum(len(text or "") for text in texts) > _QUICK_TEXT_CHARS or body.file_format == "mp3":
            return await anyio.to_thread.run_sync(respond, limiter=preparing)
        return respond()

    return app


class _QuickJsonRequest(fastapi.Request):
    """Python's parser holds the GIL for a millisecond over a reference clip, ten times as long as pydantic's."""

    async def json(self) -> Any:
        try:
            return pydantic_core.from_json(await self.body(), cache_strings=False)
        except ValueError:  # Python's takes more, such as a byte order mark, and FastAPI knows its errors.
            return await super().json()


class _QuickJsonRoute(fastapi.routing.APIRoute):
    def get_route_handler(self) -> Callable[[fastapi.Request], Coroutine[Any, Any, fastapi.Response]]:
        handler = super().get_route_handler()

        async def handle(request: fastapi.Request) -> fastapi.Response:
            return await handler(_QuickJsonRequest(request.scope, request.receive))

        return handle


class _LimitBody:
    """Refuses a body as soon as it is known to be too large."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def limited() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:
                raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB; send a shorter clip")
            return message

        await self._app(scope, limited, send)
