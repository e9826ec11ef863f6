"""Gives every request an id, and checks its key, its origin and its size before any route sees it."""

import asyncio
import re
import urllib.parse
import uuid

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omnijax import logs
from omnijax.serving import limits
from omnijax.serving.base_service import BaseService
from omnijax.serving.errors import Refusal
from omnijax.serving.http.sites import is_from_another_site
from omnijax.serving.http.transcriptions import TRANSCRIPTIONS
from omnijax.serving.keys import Key, current_key, digest_of

KEY_PROTOCOL = "openai-insecure-api-key."
"""Starts the subprotocol in which a page sends its API key, perhaps percent-encoded, since it cannot set headers."""

_REQUEST_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}")
_VOICES, _OUTCOMES = "/v1/audio/voices", "/v1/audio/speech/"


class Gate:
    """Admits or refuses each request, as ASGI middleware, and puts its id in `scope["request_id"]`."""

    def __init__(self, app: ASGIApp, service: BaseService) -> None:
        self._app, self._service, self._settings = app, service, service.settings
        self._body_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Passes a request on to the app, or refuses it before anything of its body is read."""
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        scope["request_id"] = request_id = given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            if message["type"].endswith(("http.response.start", "websocket.accept")):
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
            await send(message)

        current_key.set(key := self._key(scope, headers))
        logs.key_name.set(key.name if key else None)
        if refusal := self._refusal(scope, headers, key):
            await self._service.failed(request_id, refusal).response()(scope, receive, send_with_id)
        elif scope.get("method") == "POST":
            await self._with_limited_body(scope, receive, send_with_id)
        else:
            await self._app(scope, receive, send_with_id)

    def _refusal(self, scope: Scope, headers: Headers, key: Key | None) -> HTTPException | None:
        """Returns the error to refuse a request with, or None to admit it."""
        path, only_reads = (
            scope["path"].removeprefix(scope.get("root_path", "")),
            scope.get("method") in ("GET", "HEAD"),
        )
        is_about_a_voice = path.startswith(_VOICES) and not (path.rstrip("/") == _VOICES and only_reads)
        if self._service.keys.required:
            if path.startswith("/v1") and not key:
                message = "the API key is missing or wrong; send it as Authorization: Bearer <key>"
                return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
            if key and is_about_a_voice and not key.may_change_voices:
                return Refusal(403, "this key may not add or delete voices, or fetch their clips", "voices_forbidden")
        elif (is_about_a_voice or not only_reads) and is_from_another_site(headers, self._settings.origins, only_reads):
            return HTTPException(403, "pages of other web sites may call this server only with its --allow-origin")
        # How a stream ended may still be asked, and so may the probes and the metrics.
        if self._service.draining and path.startswith("/v1") and not (only_reads and path.startswith(_OUTCOMES)):
            return Refusal(503, "the server is stopping", "draining")
        if scope["type"] == "websocket" and len(self._service.sockets) >= limits.SOCKETS:
            return HTTPException(429, f"the server is busy: {limits.SOCKETS} WebSockets are open")
        if scope.get("method") != "POST":
            return None
        if self._service.open_requests >= limits.OPEN_REQUESTS:
            return HTTPException(429, f"the server is busy: {self._service.open_requests} requests are open")
        declared = headers.get("content-length", "")
        return self._size_refusal(scope, size := int(declared[:20]) if declared.isdecimal() else 0, size)

    def _size_refusal(self, scope: Scope, size: int, uncounted: int = 0) -> HTTPException | None:
        """Returns an error if a body of `size` bytes, or all open bodies plus `uncounted`, would pass the limit."""
        is_upload = self._service.transcriber and scope["path"].endswith(TRANSCRIPTIONS)
        is_upload = is_upload and Headers(scope=scope).get("content-type", "").startswith("multipart/form-data")
        if size > (most := limits.UPLOAD_BYTES if is_upload else limits.BODY_BYTES):
            return HTTPException(413, f"the body is larger than {most >> 20} MiB; send a shorter clip")
        if self._body_bytes + uncounted > limits.ALL_BODIES_BYTES:
            return HTTPException(429, "the server is busy: it holds as many clips as it can")
        return None

    def _key(self, scope: Scope, headers: Headers) -> Key | None:
        """Returns the valid key that the request offers, if there is one."""
        if not self._service.keys.required:
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token.strip()] if scheme.lower() == "bearer" else []
        named = [p.removeprefix(KEY_PROTOCOL) for p in scope.get("subprotocols", ()) if p.startswith(KEY_PROTOCOL)]
        offered += [*named, *(urllib.parse.unquote(each, "latin-1") for each in named)]
        found = (self._service.keys.find(digest_of(token.encode("latin-1", "replace"))) for token in offered)
        return next(filter(None, found), None)

    async def _with_limited_body(self, scope: Scope, receive: Receive, send: Send) -> None:
        received, complete = 0, False

        async def limited() -> Message:
            nonlocal received, complete
            if complete:
                return await receive()
            try:
                async with asyncio.timeout(limits.BODY_PAUSE_S):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"nothing more of the body came for {limits.BODY_PAUSE_S} s") from None
            size, complete = len(message.get("body", b"")), not message.get("more_body")
            received += size
            self._body_bytes += size
            if refusal := self._size_refusal(scope, received):
                raise refusal
            return message

        self._service.open_requests += 1
        try:
            await self._app(scope, limited, send)
        finally:
            self._service.open_requests -= 1
            self._body_bytes -= received
