"""POST /v1/chat/completions, whole or streamed, and the list of the model's voices."""

import contextlib
import functools
import json
import time
from collections.abc import Mapping
from typing import Any

import fastapi

from omnijax.audio.formats import Layout, output_layout
from omnijax.errors import InputError
from omnijax.serving.chat_jobs import ChatJob
from omnijax.serving.chat_schema import ChatRequest
from omnijax.serving.chat_service import ChatService
from omnijax.serving.encoding.encoder import Recipe
from omnijax.serving.http.chat_replies import Completion, ModalCompletion, Sound, as_events
from omnijax.serving.http.replies import STREAM_HEADERS, LiveResponse, Outlet, header_text
from omnijax.serving.keys import current_key

ROUTE = "/v1/chat/completions"

_REPLIES: dict[int | str, dict[str, Any]] = {
    200: {"description": "A chat.completion", "content": {"application/json": {}, "text/event-stream": {}}}
}
_DONE = b"data: [DONE]\n\n"


def add_routes(app: fastapi.FastAPI, service: ChatService) -> None:
    """Adds the chat route."""

    @app.post(ROUTE, response_class=fastapi.Response, responses=_REPLIES)
    async def completions(body: ChatRequest, request: fastapi.Request) -> fastapi.Response:
        """Answers `messages` in text, and with the modality "audio" in speech too. pcm16 is mono at 24 kHz.

        A stream that fails after it has begun ends with an event that has `error`.
        """
        return LiveResponse(functools.partial(_answer, service, body, request.scope["request_id"], time.monotonic()))


def add_voice_list(app: fastapi.FastAPI, service: ChatService) -> None:
    """Adds the route that lists the voices of a model which has only its own."""

    @app.get("/v1/audio/voices")
    async def voices() -> dict[str, Any]:
        """Lists the model's voices, the default first."""
        names = list(service.chat.voices)
        return {"voices": names if service.compat.lists_voice_names else [{"id": x, "name": x} for x in names]}


async def _answer(service: ChatService, body: ChatRequest, request_id: str, arrived: float, outlet: Outlet) -> None:
    service.check_model(body.model)
    wanted, given, streamed = body.wanted(service.compat, bool(service.chat.voices)), body.options(), bool(body.stream)
    fields = {"speak": "modalities"} | {name: field for name, (field, _) in given.items()}
    options = {name: value for name, (_, value) in given.items()} | {"speak": "audio" in wanted}
    messages = [await _with_transcript(service, each, index) for index, each in enumerate(body.messages)]
    with contextlib.ExitStack() as held:
        sound = None
        if "audio" in wanted and service.chat.voices:
            sound = held.enter_context(contextlib.closing(await _sound(service, body)))
        try:
            job = await service.start_chat(messages, request_id, streamed=streamed, arrived=arrived, **options)
        except InputError as error:
            error.param = fields.get(error.param or "", error.param)
            raise
        held.enter_context(job)
        dialect = ModalCompletion if service.compat.chat_by_modality else Completion
        reply = dialect(service.chat.name, sound, writes="text" in wanted)
        ignored = header_text(body.ignored(speaks=sound is not None))
        outlet.headers = {"X-Seed": job.turn.options.seed, "X-Ignored-Fields": ignored}
        if streamed:
            with_usage = bool(body.stream_options and body.stream_options.include_usage)
            return await _send_stream(service, job, reply, sound, outlet, with_usage=with_usage)
        events = [event async for event in job]
        assert job.outcome
        _keep_transcript(service, job, sound)
        data = json.dumps(await reply.whole(events, job.outcome)).encode()
    outlet.headers |= {"Content-Type": "application/json", "Content-Length": len(data)}
    await outlet.write(data, last=True)


async def _sound(service: ChatService, body: ChatRequest) -> Sound:
    name, source = body.file_format(service.compat), Layout(service.chat.sample_rate, 1)
    file_format, is_one_stream = name.removesuffix("16"), bool(body.stream) and not service.compat.chat_by_modality
    recipe = Recipe(file_format, source, output_layout(file_format, source, None, None), 1, is_one_stream)
    return Sound(service.admission, await service.admission.enter(recipe), name)


async def _send_stream(
    service: ChatService, job: ChatJob, reply: Completion, sound: Sound | None, outlet: Outlet, *, with_usage: bool
) -> None:
    outlet.headers |= {"Content-Type": "text/event-stream", **STREAM_HEADERS}
    opening = reply.opening()  # It waits for the first event, so that a refusal still gets its status.
    try:
        async for event in job:
            if chunks := opening + await reply.chunks(event):
                await outlet.write(as_events(chunks))
            opening = []
        assert job.outcome
        _keep_transcript(service, job, sound)
        ending = await reply.closing(job.outcome) + reply.usage(job.outcome) * with_usage
    except Exception as error:
        if not outlet.started:
            raise
        opening, ending = [], [{"error": service.failed(job.id, error).body}]
    await outlet.write(as_events(opening + ending) + _DONE, last=True)


def _keep_transcript(service: ChatService, job: ChatJob, sound: Sound | None) -> None:
    if sound and job.outcome:
        service.monitor.remember(_private(sound.id), {"transcript": job.outcome.text, "expires_at": sound.expires_at})


async def _with_transcript(service: ChatService, message: Any, index: int) -> Any:
    """Returns a message as it is, or with the text of the spoken reply that it only names."""
    if not isinstance(message, Mapping) or message.get("content") or not isinstance(message.get("audio"), Mapping):
        return message
    name, transcript = message["audio"].get("id"), message["audio"].get("transcript")
    if not isinstance(transcript, str):
        known = await service.monitor.outcome(_private(name[:100])) if isinstance(name, str) else None
        if not known or known.get("expires_at", 0) < time.time():
            where = f"messages[{index}].audio.id"
            raise InputError(f"{where} names no recent reply; send that reply's transcript as the content", where)
        transcript = known["transcript"]
    return {**message, "content": transcript}


def _private(audio_id: str) -> str:
    """Returns the name under which only this request's key finds a transcript."""
    return f"{key.name if (key := current_key.get()) and key.name else ''}/{audio_id}"
