"""POST /v1/audio/transcriptions: whole in OpenAI's five formats, or as server-sent events."""

import asyncio
import contextlib
import functools
import io
import logging
import math
import threading
import time
from collections.abc import AsyncGenerator, Callable
from typing import IO, Annotated, Any, Literal

import fastapi

from omnijax.api import Transcriber
from omnijax.errors import InputError, OverloadedError
from omnijax.families.sources import ALIASES
from omnijax.listening.transcript import Transcript
from omnijax.serving import limits
from omnijax.serving.base_service import BaseService
from omnijax.serving.errors import UnknownModelError, json_response
from omnijax.serving.http.replies import STREAM_HEADERS, LiveResponse, Outlet, event
from omnijax.serving.keys import current_key
from omnijax.serving.pools import ThreadPool

logger = logging.getLogger(__name__)

TRANSCRIPTIONS = "/v1/audio/transcriptions"

_OPENAI_MODELS = ("whisper-1", "gpt-4o-transcribe", "gpt-4o-mini-transcribe")
_TEXT = "text/plain; charset=utf-8"
_REPLIES: dict[int | str, dict[str, Any]] = {
    200: {"description": "The transcript", "content": {kind: {} for kind in ("text/plain", "text/event-stream")}}
}

_Format = Literal["json", "text", "srt", "verbose_json", "vtt"]
_Granularities = list[Literal["word", "segment"]] | None
_Name = Annotated[str | None, fastapi.Form(max_length=limits.NAME_CHARS)]


def model_names(service: BaseService) -> tuple[str, ...]:
    """Returns what a request may call the transcriber. There is nothing if the server has none."""
    if (ears := service.transcriber) is None:
        return ()
    aliases = (name for pair in ALIASES.items() if ears.name in pair for name in pair)
    return ears.name, *aliases, *_OPENAI_MODELS, *(service.names if ears is service.model else ())


def add_routes(app: fastapi.FastAPI, service: BaseService) -> None:
    """Adds the transcription route."""
    clips = _Clips(service)

    @app.post(TRANSCRIPTIONS, responses=_REPLIES)
    async def transcriptions(
        request: fastapi.Request,
        file: fastapi.UploadFile,
        model: _Name = None,
        language: _Name = None,
        prompt: Annotated[str | None, fastapi.Form()] = None,
        response_format: Annotated[_Format, fastapi.Form()] = "json",
        temperature: Annotated[float, fastapi.Form(ge=0, le=1)] = 0,
        granularities: Annotated[_Granularities, fastapi.Form(alias="timestamp_granularities[]")] = None,
        timestamp_granularities: Annotated[_Granularities, fastapi.Form(include_in_schema=False)] = None,
        stream: Annotated[bool, fastapi.Form()] = False,
    ) -> fastapi.Response:
        """Transcribes `file`, which may be audio or video of up to 12 hours. Without `language` that is detected.

        verbose_json has the times of segments, or of whatever timestamp_granularities[] lists. With `stream`, the reply
        is a transcript.text.delta for each piece of up to 30 s, and then transcript.text.done.
        """
        ears, wanted = service.require_transcriber("model"), granularities or timestamp_granularities or ["segment"]
        if model and model not in model_names(service):
            raise UnknownModelError(f"there is no transcriber {model!r:.100} here; use {ears.name!r}", "model")
        if "word" in wanted and response_format in ("json", "text"):
            raise InputError("word times need the response_format verbose_json", "timestamp_granularities")
        if stream and response_format not in ("json", "text"):
            raise InputError("a stream has only text; leave stream out, or use the response_format json", "stream")
        options: Any = {"language": language, "word_timestamps": "word" in wanted, "prompt": prompt}
        request_id = request.scope["request_id"]
        clip, file.file = file.file, io.BytesIO()  # FastAPI may close an upload before the reply's work begins.
        pieces = clips.hear(clip, functools.partial(ears.transcribe, temperature=temperature, **options), request_id)
        if stream:
            return LiveResponse(functools.partial(_send_events, service, pieces, request_id))
        return LiveResponse(functools.partial(_send_whole, ears, pieces, response_format, wanted))


class _Clips:
    """Gives each clip a thread, which decodes it and waits for the engine."""

    def __init__(self, service: BaseService) -> None:
        self._service, self._threads = service, ThreadPool(limits.TRANSCRIPTIONS, "omnijax-transcriptions")
        self._places = threading.Semaphore(limits.TRANSCRIPTIONS)

    async def hear(
        self, clip: IO[bytes], transcribe: Callable[..., Transcript], request_id: str
    ) -> AsyncGenerator[Transcript, None]:
        """Yields each piece's transcript. Once it is closed, the clip is dropped at the end of a piece."""
        loop, key, started = asyncio.get_running_loop(), current_key.get(), time.monotonic()
        heard, is_closed = asyncio.Queue[Transcript | None](), False

        def pass_on(piece: Transcript) -> None:
            if is_closed:
                raise InputError("the client has gone")
            loop.call_soon_threadsafe(heard.put_nowait, piece)

        def end(held: contextlib.ExitStack, done: asyncio.Future[Transcript]) -> None:
            done.exception()  # It counts as seen, even if the client has gone.
            held.close()
            heard.put_nowait(None)

        with contextlib.ExitStack() as held:
            held.enter_context(clip)
            if not self._places.acquire(blocking=False):
                raise OverloadedError(f"the server is busy: it is transcribing {limits.TRANSCRIPTIONS} clips")
            held.callback(self._places.release)
            held.callback(await self._service.take_stream(key))
            whole = asyncio.wrap_future(self._threads.submit(transcribe, clip, progress=pass_on))
            whole.add_done_callback(functools.partial(end, held.pop_all()))
        try:
            while piece := await heard.get():
                yield piece
        finally:
            is_closed = True
        audio_s, elapsed_s = whole.result().duration, time.monotonic() - started
        self._service.monitor.record_transcription(audio_s, elapsed_s, key.name if key else None)
        logger.info("%s: transcribed %.2f s of audio in %.3f s", request_id, audio_s, elapsed_s)


async def _send_whole(
    ears: Transcriber, pieces: AsyncGenerator[Transcript, None], form: _Format, wanted: list[Any], outlet: Outlet
) -> None:
    heard = Transcript.joined([piece async for piece in pieces])
    if form in ("text", "srt", "vtt"):
        body = (await asyncio.to_thread(heard.formatted, "txt" if form == "text" else form)).encode()
    else:
        fields = await asyncio.to_thread(_verbose, ears, heard, wanted) if form != "json" else {"text": heard.text}
        body = bytes(json_response(fields | {"usage": _usage(heard)}).body)
    outlet.headers = {"Content-Type": "application/json" if "json" in form else _TEXT, "Content-Length": len(body)}
    outlet.headers["X-Content-Type-Options"] = "nosniff"
    await outlet.write(body, last=True)


async def _send_events(
    service: BaseService, pieces: AsyncGenerator[Transcript, None], request_id: str, outlet: Outlet
) -> None:
    outlet.headers = {"Content-Type": "text/event-stream", **STREAM_HEADERS}
    text = ""
    try:
        async with contextlib.aclosing(pieces):
            async for heard in pieces:
                delta = "".join(segment.text for segment in heard.segments)
                if delta := delta if text else delta.lstrip():
                    text += delta
                    await outlet.write(event("transcript.text.delta", delta=delta))
        await outlet.write(event("transcript.text.done", text=text.rstrip()), last=True)
    except Exception as error:
        if not outlet.started:
            raise
        await outlet.write(event("error", error=service.failed(request_id, error).body))


def _verbose(ears: Transcriber, heard: Transcript, wanted: list[Any]) -> dict[str, Any]:
    fields = heard.as_dict() | {"language": ears.listener.language_name(heard.language or "")}
    return {key: value for key, value in fields.items() if key not in ("words", "segments") or key[:-1] in wanted}


def _usage(heard: Transcript) -> dict[str, Any]:
    return {"type": "duration", "seconds": math.ceil(heard.duration)}
