"""POST /v1/audio/speech/batch: several texts in one call, each of which succeeds or fails alone."""

import asyncio
import base64
import contextlib
import functools
import json
import time
from typing import Annotated, Any

import fastapi
import pydantic

from omnijax.audio.formats import MEDIA_TYPES
from omnijax.errors import InputError
from omnijax.serving import limits
from omnijax.serving.errors import Failure
from omnijax.serving.http.replies import LiveResponse, Outlet, header_text
from omnijax.serving.jobs import Job
from omnijax.serving.keys import current_key
from omnijax.serving.schema import SpeechFields, TextFields
from omnijax.serving.service import Service

_VOICE = ("voice", "ref_audio", "ref_audio_2")
_DURATION = ("duration_seconds", "duration_frames")


def _item_or_error(value: Any, validate: pydantic.ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except pydantic.ValidationError as error:
        if not isinstance(value, dict):
            raise
        return error


class BatchRequest(SpeechFields):
    """Asks for several texts. The fields beside `items` are their defaults."""

    items: list[Annotated[TextFields, pydantic.WrapValidator(_item_or_error)]] = pydantic.Field(
        min_length=1, max_length=limits.BATCH_ITEMS
    )

    @property
    def parts(self) -> list[SpeechFields]:
        """Returns the batch's own fields and those of its valid items. An invalid item is held as its error."""
        return [self, *(item for item in self.items if isinstance(item, TextFields))]

    def filled(self, item: TextFields) -> TextFields:
        """Returns an item with the defaults filled in. One with its own voice or duration takes no part of those."""
        taken = {name for name in SpeechFields.model_fields if getattr(item, name) is None}
        if any(getattr(item, name) for name in _VOICE):
            taken -= {*_VOICE, "ref_text"}
        if any(getattr(item, name) for name in _DURATION):
            taken -= {*_DURATION}
        return item.model_copy(update={name: getattr(self, name) for name in taken})


def add_routes(app: fastapi.FastAPI, service: Service) -> None:
    """Adds the batch route."""

    @app.post("/v1/audio/speech/batch")
    async def batch(body: BatchRequest, request: fastapi.Request) -> fastapi.Response:
        """Speaks each of `items`. The fields beside them are their defaults.

        The reply has `total`, `succeeded`, `failed` and `results`, in order. A result has `index` and `status`. With
        "success" it has `audio_data` in base64, `format`, `sample_rate` and `finish_reason`; with "error", `error`.
        """
        service.check_model(body.model)
        if any((fields.model_extra or {}).get("stream") for fields in body.parts):
            raise InputError("a batch cannot stream; use /v1/audio/speech", "stream")
        service.tts.engine.load().check_room(streamed=False)
        return LiveResponse(functools.partial(_run, service, body, request.scope["request_id"]))


async def _run(service: Service, body: BatchRequest, request_id: str, outlet: Outlet) -> None:
    items = [item if isinstance(item, Exception) else body.filled(item) for item in body.items]
    # A batch that asked for every slot could fill the queue, and have its own items and other requests refused.
    key, at_once = current_key.get(), max(service.tts.engine.load().capacity // 2, 1)
    turn = asyncio.Semaphore(min(at_once, (key and key.max_streams) or at_once))

    async def speak(item: TextFields, item_id: str) -> Job | Failure:
        if isinstance(item, Exception):
            return service.failed(item_id, item)
        try:
            async with turn:
                arrived, validated = time.monotonic(), await service.validate(item, service.compat.file_format)
                pieces = await service.pieces(validated.narrator, item.input)
                with contextlib.ExitStack() as running:
                    job = await Job.alone(service, validated, pieces, item_id, arrived, streamed=False)
                    await running.enter_context(job).record()
                    recorded.push(running.pop_all())
            return job
        except Exception as error:
            return service.failed(item_id, error)

    with contextlib.ExitStack() as recorded:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(speak(item, f"{request_id}.{index}")) for index, item in enumerate(items)]
        results = [task.result() for task in tasks]
        parts = [*body.parts, *(item for item in items if isinstance(item, TextFields))]
        ignored = dict.fromkeys(name for fields in parts for name in fields.ignored)
        outlet.headers = {"Content-Type": "application/json", "X-Ignored-Fields": header_text(ignored)}
        failed = sum(isinstance(result, Failure) for result in results)
        counts = {"total": len(items), "succeeded": len(items) - failed, "failed": failed}
        await outlet.write(_unclosed(id=f"speech-batch-{request_id}", **counts) + b', "results": [')
        for index, result in enumerate(results):
            await _write_result(service, outlet, index, result, items[index])
            await outlet.write(b"]}" if (last := index == len(items) - 1) else b", ", last=last)


async def _write_result(service: Service, outlet: Outlet, index: int, result: Job | Failure, item: TextFields) -> None:
    """Writes one item's result a block at a time, since the audio may be too large for memory."""
    if isinstance(result, Failure):
        error = result.body if service.compat.batch_error_objects else result.message
        return await outlet.write(_unclosed(index=index, status="error", error=error) + b"}")
    validated = result.validated
    fields = {
        "format": validated.file_format,
        "media_type": MEDIA_TYPES[validated.file_format],
        **vars(validated.layout),
    }
    fields["seed"] = validated.narrator.seed if item.seed is None else item.seed
    head = _unclosed(index=index, status="success", **fields, **result.outcome(item.subtitles) | result.warning())
    await outlet.write(head + b', "audio_data": "')
    async for block in result.blocks():
        await outlet.write(base64.b64encode(block))
    await outlet.write(b'"}')


def _unclosed(**fields: object) -> bytes:
    return json.dumps(fields)[:-1].encode()
