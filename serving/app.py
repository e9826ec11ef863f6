"""Puts the routes together."""

import time
from typing import Any

import fastapi
import prometheus_client
from fastapi.responses import JSONResponse
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection

from omnijax.api import Chat, TextToSpeech, Transcriber
from omnijax.errors import InputError
from omnijax.serving.base_service import BaseService, Served
from omnijax.serving.chat_service import ChatService
from omnijax.serving.description import describe
from omnijax.serving.duplex_service import DuplexService
from omnijax.serving.encoding.admission import Admission
from omnijax.serving.errors import EXPECTED_ERRORS
from omnijax.serving.http import batch, chat, pages, speech, transcriptions, voices
from omnijax.serving.http.gate import Gate
from omnijax.serving.http.parsing import JsonRoute
from omnijax.serving.http.sites import origins
from omnijax.serving.monitor import Monitor
from omnijax.serving.service import Service
from omnijax.serving.settings import ServerSettings
from omnijax.serving.sockets.duplex.connection import CallConnection, is_off
from omnijax.serving.sockets.realtime import RealtimeSession
from omnijax.serving.sockets.text import TextSession
from omnijax.serving.sockets.voice_chat.session import VoiceChatSession
from omnijax.serving.starting import HEALTH, LIVENESS

_SPEECH_PATHS = ("/v1/audio/speech{rest:path}", "/v1/audio/voices{rest:path}", "/v1/realtime")
_CHAT_ADVICE = f'send messages to POST {chat.ROUTE}, with "modalities": ["text", "audio"] for speech'
_DUPLEX = "/v1/duplex"
_ERROR: dict[int | str, dict[str, Any]] = {"4XX": {"description": '{"error": {"message", "type", "param", "code"}}'}}


def create_app(
    tts: TextToSpeech | Transcriber | Chat, other_names: tuple[str, ...] = (), settings: ServerSettings | None = None
) -> fastapi.FastAPI:
    """Returns an ASGI application that serves `tts`, which requests may also call by `other_names`."""
    return app_of(service_of(tts, other_names, settings or ServerSettings()))


def service_of(
    model: Served,
    other_names: tuple[str, ...],
    settings: ServerSettings,
    monitor: Monitor | None = None,
    admission: Admission | None = None,
) -> BaseService:
    """Returns the service for a model of this kind."""
    if isinstance(model, TextToSpeech):
        return Service(model, other_names, settings, monitor, admission)
    if isinstance(model, Chat):
        return (DuplexService if model.conversations else ChatService)(model, other_names, settings, monitor, admission)
    assert isinstance(model, Transcriber)
    return BaseService(model, other_names, settings, monitor, model)


def app_of(service: BaseService) -> fastapi.FastAPI:
    """Returns an ASGI application with every route of a service."""
    # FastAPI's own pages load their scripts from a CDN.
    app = fastapi.FastAPI(title="omnijax", docs_url=None, redoc_url=None, responses=_ERROR)
    app.state.service = service
    app.router.route_class = JsonRoute
    app.add_middleware(Gate, service=service)
    if sites := origins(service.settings.origins):
        app.add_middleware(CORSMiddleware, sites, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"])

    async def respond(request: HTTPConnection, error: Exception) -> fastapi.Response:
        return service.failed(request.scope["request_id"], error).response()

    for kind in (*EXPECTED_ERRORS, Exception):
        app.add_exception_handler(kind, respond)
    if isinstance(service, Service):
        for add_speech_routes in (speech.add_routes, batch.add_routes, voices.add_routes, _add_sockets):
            add_speech_routes(app, service)
        _refuse(app, (chat.ROUTE,), f"{service.model.name} does not chat; send a text to POST /v1/audio/speech")
    elif isinstance(service, DuplexService):
        for add_duplex_routes in (chat.add_routes, voices.add_routes, _add_calls):
            add_duplex_routes(app, service)
        _refuse(app, _SPEECH_PATHS[:1], f"{service.model.name} converses, and reads no texts out; {_CHAT_ADVICE}")
    elif isinstance(service, ChatService):
        for add_chat_routes in (chat.add_routes, chat.add_voice_list, _add_voice_chat):
            add_chat_routes(app, service)
        _refuse(app, _SPEECH_PATHS, f"{service.model.name} answers messages in its own voices; {_CHAT_ADVICE}")
    else:
        advice = f"send a clip to POST {transcriptions.TRANSCRIPTIONS}"
        other = "or serve a model that speaks, with this one as its --transcriber"
        _refuse(app, _SPEECH_PATHS, f"{service.model.name} does not speak; {advice}, {other}")
        _refuse(app, (chat.ROUTE,), f"{service.model.name} does not chat; {advice}")
    if not isinstance(service, DuplexService):
        _refuse(app, (_DUPLEX,), f"{service.model.name} does not listen while it speaks; see docs/duplex.md")
    transcriptions.add_routes(app, service)
    _add_status(app, service)
    pages.add_routes(app, _pages_of(service))
    describe(app, service)
    return app


def _add_sockets(app: fastapi.FastAPI, service: Service) -> None:
    @app.websocket("/v1/audio/speech/stream")
    async def text_socket(socket: fastapi.WebSocket) -> None:
        await TextSession(service, socket).run()

    @app.websocket("/v1/realtime")
    async def realtime(socket: fastapi.WebSocket) -> None:
        await RealtimeSession(service, socket).run()


def _add_voice_chat(app: fastapi.FastAPI, service: ChatService) -> None:
    @app.websocket("/v1/realtime")
    async def realtime(socket: fastapi.WebSocket) -> None:
        await VoiceChatSession(service, socket).run()


def _add_calls(app: fastapi.FastAPI, service: DuplexService) -> None:
    @app.websocket("/v1/realtime")
    async def realtime(socket: fastapi.WebSocket) -> None:
        await (VoiceChatSession if is_off(socket, "duplex") else CallConnection)(service, socket).run()

    @app.websocket(_DUPLEX)
    async def duplex(socket: fastapi.WebSocket) -> None:
        await CallConnection(service, socket).run()


def _pages_of(service: BaseService) -> dict[str, str]:
    """Returns the playground's pages that suit the model, by their paths."""
    if isinstance(service, DuplexService):
        return {"/": "call.html", "/call": "call.html", "/chat": "chat.html"}
    if isinstance(service, ChatService):
        return {"/": "chat.html"}
    return {"/": "index.html" if isinstance(service, Service) else "docs.html"}


def _refuse(app: fastapi.FastAPI, paths: tuple[str, ...], message: str) -> None:
    """Answers what no earlier route takes at these paths with an error that says where to go instead."""

    async def refuse(connection: HTTPConnection) -> None:
        raise InputError(message, "model")

    for path in paths:
        app.add_api_route(path, refuse, methods=["GET", "POST", "DELETE"], include_in_schema=False)
        app.add_api_websocket_route(path, refuse)


def _add_status(app: fastapi.FastAPI, service: BaseService) -> None:
    model = {"id": service.model.name, "object": "model", "created": int(time.time()), "owned_by": "omnijax"}
    served, ears = [model], service.transcriber
    if ears and ears is not service.model:
        served.append(model | {"id": ears.name})
    if isinstance(service, Service):
        model |= vars(service.tts.layout) | {"follows_voices": service.tts.follows_voices}
        model |= {"transcriber": ears and ears.name}
    if isinstance(service, ChatService):
        model |= {"chats": True, "sample_rate": service.chat.sample_rate, "channels": 1}
    if isinstance(service, DuplexService):
        model |= {"duplex": True}

    @app.get(HEALTH)
    async def health() -> JSONResponse:
        """Answers 200 while the server takes requests, and 503 while it starts or stops, or if an engine is lost."""
        if service.draining:
            left = service.open_requests + len(service.sockets)
            return JSONResponse({"status": "draining", "stage": "draining", "open_requests": left}, 503)
        if service.model.engine.load().healthy:
            return JSONResponse(await service.monitor.health())
        return JSONResponse({"status": "unhealthy"}, 503)

    @app.get(LIVENESS)
    async def liveness() -> JSONResponse:
        """Answers 200 unless an engine is lost, which only a restart mends."""
        alive = service.model.engine.load().healthy
        return JSONResponse({"status": "alive" if alive else "unhealthy"}, 200 if alive else 503)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        """Lists the model that is served, and then its transcriber if it has one."""
        return {"object": "list", "data": served}

    @app.get("/v1/models/{name:path}")
    async def named_model(name: str) -> dict[str, Any]:
        """Describes the served model, under any name that a request may use for it."""
        if name not in service.names and name in transcriptions.model_names(service):
            return served[-1]
        service.check_model(name)
        return model

    @app.get("/v1/audio/models")
    async def audio_models() -> dict[str, Any]:
        """Lists the served model, in the form that Open WebUI asks for."""
        return {"models": [{"id": model["id"], "name": model["id"]}]}

    @app.get("/metrics", response_class=fastapi.responses.PlainTextResponse)
    async def metrics() -> fastapi.Response:
        """Returns the metrics in Prometheus's text format."""
        return fastapi.Response(await service.monitor.metrics_text(), media_type=prometheus_client.CONTENT_TYPE_LATEST)
