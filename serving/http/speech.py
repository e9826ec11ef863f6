"""POST /v1/audio/speech: whole, streamed, or as server-sent events."""

import base64
import contextlib
import functools
import json
import time
from typing import Any

import fastapi
from starlette.exceptions import HTTPException

from omnijax.audio.formats import G711_FORMATS, MEDIA_TYPES
from omnijax.serving.http.replies import STREAM_HEADERS, LiveResponse, Outlet, event, header_text
from omnijax.serving.jobs import Job
from omnijax.serving.keys import current_key
from omnijax.serving.schema import SpeechRequest
from omnijax.serving.service import Service

_MAX_TIMESTAMP_BYTES = 4096
_REPLIES: dict[int | str, dict[str, Any]] = {
    200: {"description": "Audio", "content": {kind: {} for kind in (*MEDIA_TYPES.values(), "text/event-stream")}}
}


def add_routes(app: fastapi.FastAPI, service: Service) -> None:
    """Adds the speech route, and the one that says how a stream ended."""

    @app.post("/v1/audio/speech", response_class=fastapi.Response, responses=_REPLIES)
    async def speech(body: SpeechRequest, request: fastapi.Request) -> fastapi.Response:
        """Speaks `input`, and replies with audio. pcm is 16-bit little-endian, at X-Sample-Rate with X-Channels.

        As events, the reply is a speech.audio.delta with `audio` in base64 for each chunk, and then speech.audio.done
        with `finish_reason` and `usage`, or speech.audio.error. A raw stream that fails is cut off.
        Word times come in X-Word-Timestamps, or as a speech.audio.timestamps after each piece.
        """
        return LiveResponse(functools.partial(_speak, service, body, request.scope["request_id"], time.monotonic()))

    @app.get("/v1/audio/speech/{request_id}")
    async def outcome(request_id: str) -> dict[str, Any]:
        """Returns the finish reason, usage and times of one of the last 1,024 replies, by its X-Request-Id."""
        if (known := await service.monitor.outcome(_private(request_id))) is None:
            raise HTTPException(404, "no recent reply has finished under that id")
        return {"request_id": request_id, **known}


async def _speak(service: Service, body: SpeechRequest, request_id: str, arrived: float, outlet: Outlet) -> None:
    delivery = body.delivery(body.response_format or service.compat.file_format, service.compat)
    service.tts.requests.check_text(body.input)
    service.tts.engine.load().check_room(streamed=delivery != "whole")
    validated = await service.validate(body, service.compat.file_format)
    pieces = await service.pieces(validated.narrator, body.input)
    outlet.headers = {
        "Content-Type": "text/event-stream" if delivery == "sse" else MEDIA_TYPES[validated.file_format],
        "X-Sample-Rate": validated.layout.sample_rate,
        "X-Channels": validated.layout.channels,
        "X-Bit-Depth": 8 if validated.file_format in G711_FORMATS else 16,
        "X-Frame-Seconds": f"{service.tts.frame_s:.9g}",
        "X-Seed": validated.narrator.seed if body.seed is None else body.seed,
        "X-Ignored-Fields": header_text(body.ignored),
    }
    try:
        with await Job.alone(service, validated, pieces, request_id, arrived, streamed=delivery != "whole") as job:
            outlet.headers["X-Warning"] = header_text(job.notices, "; ")
            if delivery == "whole":
                await _send_whole(service, job, outlet, body.subtitles)
            else:
                await _send_stream(service, job, outlet, body.subtitles, events=delivery == "sse")
    except Exception as error:
        if not outlet.started:
            raise
        problem = service.failed(request_id, error).body | {"partial_audio": True, "action": "discard"}
        if delivery == "sse":
            await outlet.write(event("speech.audio.error", error=problem))


async def _send_whole(service: Service, job: Job, outlet: Outlet, subtitles: str | None) -> None:
    await job.record()
    service.monitor.remember(_private(job.id), job.outcome(subtitles))
    outlet.headers |= _closing_headers(job) | (_timestamps_header(job) if job.stats.timer else {})
    outlet.headers["Content-Disposition"] = f'attachment; filename="speech.{job.validated.file_format}"'
    async for block in job.blocks():
        await outlet.write(block)
    await outlet.write(b"", last=True)


async def _send_stream(service: Service, job: Job, outlet: Outlet, subtitles: str | None, *, events: bool) -> None:
    outlet.headers |= {**STREAM_HEADERS, "X-SGLang-Omni-Speech-Id": job.id}
    async with contextlib.aclosing(job.stream()) as stream:
        async for data in stream:
            if events and data:
                audio = base64.b64encode(data).decode()
                data = event("speech.audio.delta", audio=audio, response_format=job.validated.file_format)
            if events and (timestamps := job.new_timestamps()):
                data += event("speech.audio.timestamps", timestamps=timestamps)
            if job.finished:
                service.monitor.remember(_private(job.id), outcome := job.outcome(subtitles))
                data += event("speech.audio.done", **outcome) if events else b""
                outlet.headers["X-Finish-Reason"] = job.stats.finish_reason
            if data or job.finished:
                await outlet.write(data, last=job.finished)


def _private(request_id: str) -> str:
    """Returns the name under which only this request's key finds an outcome, whose subtitles hold the text."""
    return f"{key.name}/{request_id}" if (key := current_key.get()) and key.name else request_id


def _timestamps_header(job: Job) -> dict[str, object]:
    if len(text := json.dumps(job.new_timestamps(), separators=(",", ":"))) <= _MAX_TIMESTAMP_BYTES:
        return {"X-Word-Timestamps": text}
    return {"X-Word-Timestamps-Omitted": f"oversize; bytes={len(text)}; GET /v1/audio/speech/{job.id} has them"}


def _closing_headers(job: Job) -> dict[str, object]:
    usage = job.outcome()["usage"]
    inputs, outputs, details = usage["input_tokens"], usage["output_tokens"], usage["input_token_details"]
    counts = {"Input-Tokens": inputs, "Output-Tokens": outputs, "Total-Tokens": inputs + outputs}
    return {
        "Content-Length": job.size,
        "X-Finish-Reason": job.stats.finish_reason,
        "X-Warning": header_text([*job.notices, *job.stats.notices], "; "),
        "X-Prompt-Tokens": inputs,
        "X-Completion-Tokens": outputs,
        "X-Engine-Time": f"{job.elapsed_s:.3f}",
        "X-VLLM-OMNI-Input-Text-Tokens": details["text_tokens"],
        "X-VLLM-OMNI-Input-Audio-Tokens": details["audio_tokens"],
        **{f"X-{peer}-{name}": count for peer in ("VLLM-OMNI", "SGLang-Omni") for name, count in counts.items()},
    }
