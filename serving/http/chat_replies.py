"""Writes a chat's reply as OpenAI does, whole or in chunks, or in vllm-omni's chunks."""

import base64
import json
import time
import uuid
from typing import Any

import numpy as np

from omnijax.audio.formats import Layout
from omnijax.chat.script import ChatEvent, Outcome
from omnijax.serving.encoding.admission import Admission, Place
from omnijax.serving.encoding.reply import ReplyEncoder

KEPT_S = 3600
"""How long a spoken reply may be named by its audio's id."""

# Clients join the base64 of a stream's slices before they decode it. A multiple of this has no padding, and splits
# no sample.
_SLICE_BYTES = 6
_NO_SAMPLES = np.zeros((0, 1), np.int16)

Chunks = list[dict[str, Any]]


class Sound:
    """Encodes the speech of one reply at its place on an encoder. `close` gives the place back."""

    def __init__(self, admission: Admission, place: Place, name: str) -> None:
        self.id, self.expires_at = f"audio-{uuid.uuid4().hex}", int(time.time()) + KEPT_S
        self._admission, self._place, self._name = admission, place, name
        self._encoder, self._held = ReplyEncoder(admission, place), b""

    async def file(self, samples: np.ndarray) -> str:
        """Returns [samples, 1] as one complete file, in base64."""
        self._encoder.close()
        self._encoder = ReplyEncoder(self._admission, self._place)
        size = (await self._encoder.write(samples, last=True)).size
        return base64.b64encode(await self._encoder.read(size)).decode()

    async def slice(self, samples: np.ndarray, *, last: bool = False) -> str:
        """Returns the next bytes of the reply's one file, in base64."""
        data = self._held + (await self._encoder.write(samples, last=last)).data
        end = len(data) if last else len(data) - len(data) % _SLICE_BYTES
        self._held = data[end:]
        return base64.b64encode(data[:end]).decode()

    def metadata(self, samples: int) -> dict[str, Any]:
        """Returns vllm-omni's description of a file."""
        layout: Layout = self._place.recipe.target
        return {"format": self._name, "sample_rate_hz": layout.sample_rate, "frame_count": samples, "channels": 1}

    def close(self) -> None:
        """Frees the encoder."""
        self._encoder.close()
        self._admission.leave(self._place)


class Completion:
    """Makes a reply's objects in OpenAI's dialect. Without `writes`, its text is only the speech's transcript."""

    def __init__(self, model: str, sound: Sound | None, *, writes: bool) -> None:
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._sound, self._writes, self._has_named_audio = sound, writes, False

    async def whole(self, events: list[ChatEvent], outcome: Outcome) -> dict[str, Any]:
        """Returns the reply as one object."""
        message: dict[str, Any] = {"role": "assistant", "content": outcome.text if self._writes else None}
        choice = {"index": 0, "message": message, "finish_reason": outcome.finish_reason, "logprobs": None}
        if sound := self._sound:
            samples = np.concatenate([each.audio.T for each in events if each.audio.size] or [_NO_SAMPLES])
            data = await sound.file(samples)
            message["audio"] = {
                "id": sound.id,
                "data": data,
                "expires_at": sound.expires_at,
                "transcript": outcome.text,
            }
            choice["audio_metadata"] = sound.metadata(len(samples))
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": _usage(outcome)}

    def opening(self) -> Chunks:
        """Returns the chunks with which a stream begins."""
        return [self._chunk({"role": "assistant"})]

    async def chunks(self, event: ChatEvent) -> Chunks:
        """Returns the chunks that carry an event."""
        if self._sound and event.audio.size:
            data = await self._sound.slice(event.audio.T)
            return [self._chunk(self._audio(data=data))] if data else []
        delta = self._audio(transcript=event.text) if self._sound else {}
        return [self._chunk(delta | ({"content": event.text} if self._writes else {}))]

    async def closing(self, outcome: Outcome) -> Chunks:
        """Returns the chunks with which the choice ends."""
        deltas: list[dict[str, Any]] = [{"content": ""}] if self._writes and not outcome.text else []
        if self._sound:
            rest = await self._sound.slice(_NO_SAMPLES, last=True)
            if rest or not outcome.usage.num_codes or not outcome.text:  # A client needs every field of the audio.
                deltas.append(self._audio(data=rest, **({} if outcome.text else {"transcript": ""})))
            deltas.append({"audio": {"expires_at": self._sound.expires_at}})
        return [*map(self._chunk, deltas), self._chunk({}, finish_reason=outcome.finish_reason)]

    def usage(self, outcome: Outcome) -> Chunks:
        """Returns the chunk that follows those, if it is asked for."""
        return [self._chunk({}) | {"choices": [], "usage": _usage(outcome)}]

    def _audio(self, **fields: str) -> dict[str, Any]:
        """Returns a delta of the audio. Only the first has the id, since clients join the strings that repeat."""
        assert self._sound
        named, self._has_named_audio = {} if self._has_named_audio else {"id": self._sound.id}, True
        return {"audio": named | fields}

    def _chunk(self, delta: dict[str, Any], **fields: Any) -> dict[str, Any]:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None, **fields}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}


class ModalCompletion(Completion):
    """Streams as vllm-omni does: a chunk names its modality, and its content is text or a complete file."""

    def opening(self) -> Chunks:
        return [self._chunk({"role": "assistant", "content": ""}) | {"modality": "text"}]

    async def chunks(self, event: ChatEvent) -> Chunks:
        if self._sound and event.audio.size:
            delta, metadata = {"content": await self._sound.file(event.audio.T)}, self._sound.metadata(event.audio.size)
            return [self._chunk(delta, audio_metadata=metadata) | {"modality": "audio"}]
        return [self._chunk({"content": event.text}) | {"modality": "text"}] if self._writes else []

    async def closing(self, outcome: Outcome) -> Chunks:
        # A client takes the content of every audio chunk for a file, so the chunk that has none counts as text.
        return [self._chunk({"content": ""}, finish_reason=outcome.finish_reason) | {"modality": "text"}]


def as_events(chunks: Chunks) -> bytes:
    """Returns chunks as server-sent events."""
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()


def _usage(outcome: Outcome) -> dict[str, Any]:
    usage, media = outcome.usage, outcome.usage.media_tokens
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {
            "text_tokens": usage.prompt_tokens - sum(media.values()),
            "audio_tokens": media.get("audio", 0),
            "image_tokens": media.get("image", 0) + media.get("video", 0),
            "cached_tokens": usage.cached_tokens,
        },
        "completion_tokens_details": {"text_tokens": usage.completion_tokens, "audio_tokens": usage.num_codes},
    }
