"""Lists, stores, returns and deletes voices, in replies that OpenAI's, vllm-omni's and sglang-omni's clients read."""

import functools
import logging
import re
from typing import Annotated, Any

import fastapi

from omnijax.api import Transcriber
from omnijax.errors import InputError
from omnijax.serving.duplex_service import DuplexService
from omnijax.serving.errors import error_object, json_response
from omnijax.serving.service import Service
from omnijax.voices.store import MAX_CLIP_BYTES, OPENAI_VOICES, Voice, voice_key

logger = logging.getLogger(__name__)

Optional = Annotated[str | None, fastapi.Form()]

_AUDIO_TYPE = re.compile(r"audio/[a-z0-9.-]{1,60}")
_ANY_TYPE = "application/octet-stream"
_CLIP_HEADERS = {"Cache-Control": "no-store", "Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}
_CLIP_REPLIES: dict[int | str, dict[str, Any]] = {
    200: {"description": "The clip", "content": {"audio/*": {}, _ANY_TYPE: {}}}
}


def add_routes(app: fastapi.FastAPI, service: Service | DuplexService) -> None:
    """Adds the voice routes."""
    # Only a model that speaks texts makes a voice of its own for each of OpenAI's names.
    built_in = ("default", *(OPENAI_VOICES if isinstance(service, Service) else ()))

    @app.get("/v1/audio/voices")
    async def list_voices() -> fastapi.Response:
        """Lists every name that `voice` takes, and the details of those that were uploaded."""
        uploaded = await service.texts.run(lambda: [voice for voice in service.store if not voice.made_by])
        names = {name: name for name in built_in} | {voice_key(v.name): v.name for v in uploaded}
        ordered = [names[key] for key in sorted(names)]
        voices = ordered if service.compat.lists_voice_names else [{"id": name, "name": name} for name in ordered]
        return json_response({"voices": voices, "uploaded_voices": [_details(voice) for voice in uploaded]})

    @app.post("/v1/audio/voices")
    async def add_voice(
        name: Annotated[str, fastapi.Form()],
        audio_sample: fastapi.UploadFile,
        consent: Optional = None,
        ref_text: Optional = None,
        speaker_description: Optional = None,
        transcribe: Annotated[bool, fastapi.Form()] = False,
    ) -> fastapi.Response:
        """Stores a clip under a name, or replaces the voice of that name, and replies with its details.

        `name` has up to 100 characters. `audio_sample` is an audio file of at least a second, and best of 10 to 20 s.
        With `ref_text`, its transcript, the model continues the clip. Without it, `transcribe` stores what the server's
        transcriber hears, which the reply shows. The other two fields are notes.
        """
        voice = Voice(
            name=name,
            ref_text=(ref_text or "").strip() or None,
            description=speaker_description,
            consent=consent,
            mime_type=audio_sample.content_type,
        )
        ears = service.require_transcriber("transcribe") if transcribe and not voice.ref_text else None
        try:
            stored = await service.clips.run(
                lambda: _store(service, voice, audio_sample.file.read(MAX_CLIP_BYTES + 1), ears)
            )
        except InputError as error:
            fields = {"ref_audio": "audio_sample", "description": "speaker_description"}
            raise InputError(str(error), fields.get(error.param or "", error.param)) from None
        logger.info("Stored the voice %r", stored.name)
        details = _details(stored)
        openai = {"id": stored.name, "object": "audio.voice", "type": "audio_sample"}
        return json_response({**openai, **details, "success": True, "voice": details})

    @app.get("/v1/audio/voices/{name}/audio", response_class=fastapi.Response, responses=_CLIP_REPLIES)
    async def voice_clip(name: str) -> fastapi.Response:
        """Returns a stored voice's clip, as it was uploaded."""
        if (stored := await service.clips.run(service.store.read, name)) is None:
            return _not_found(name)
        voice, clip = stored
        return fastapi.Response(clip, headers=_CLIP_HEADERS, media_type=_media_type(voice))

    @app.delete("/v1/audio/voices/{name}")
    async def delete_voice(name: str) -> fastapi.Response:
        """Deletes a voice and its clip."""
        if not await service.texts.run(service.store.delete, name):
            return _not_found(name)
        logger.info("Deleted the voice %.110r", name)
        openai = {"id": name, "object": "audio.voice.deleted", "deleted": True}
        return json_response({**openai, "success": True, "message": f"Deleted the voice {name}"})


def _store(service: Service | DuplexService, voice: Voice, clip: bytes, ears: Transcriber | None) -> Voice:
    hear = functools.cache(lambda: ears.transcript_of(clip, "ref_audio")) if ears else None
    return service.store.add(voice, clip, lambda: service.check_voice(clip, hear() if hear else voice.ref_text), hear)


def _not_found(name: str) -> fastapi.Response:
    error = error_object(404, f"there is no stored voice called {name!r:.100}", "name", "voice_not_found")
    return json_response({"success": False, "error": error}, 404)


def _media_type(voice: Voice) -> str:
    """Returns the type that the uploader stated, if it is one of audio. Any other could make a browser run the clip."""
    stated = (voice.mime_type or "").partition(";")[0].strip().lower()
    return stated if _AUDIO_TYPE.fullmatch(stated) else _ANY_TYPE


def _details(voice: Voice) -> dict[str, Any]:
    notes = {"ref_text": voice.ref_text, "speaker_description": voice.description}
    always = {name: getattr(voice, name) for name in ("name", "consent", "created_at", "file_size", "mime_type")}
    return always | {"embedding_source": "audio", "embedding_dim": None} | {k: v for k, v in notes.items() if v}
