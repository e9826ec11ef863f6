"""Reads a chat's server-sent events, in OpenAI's dialect or vllm-omni's."""

import json

from omnijax.bench.events import Events


class ChatEvents(Events):
    """Picks the audio out of a chat's chunks, and notes an error among them."""

    _error = ""

    def add(self, body: bytes) -> list[bytearray]:
        *lines, self._unfinished = (self._unfinished + body).split(b"\n")
        audio = []
        for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
            self.is_done |= data == b"[DONE]"
            try:
                audio += [] if self.is_done else self._audio_of(json.loads(data))
            except (ValueError, LookupError, TypeError, AttributeError):
                self._error = "the stream has an event that is no chunk of a chat"
        return [bytearray(each, "ascii", "replace") for each in audio if each]

    @property
    def fault(self) -> str | None:
        return self._error or (None if self.is_done else "the reply lacks its last event")

    def _audio_of(self, chunk: dict) -> list[str | None]:
        if "error" in chunk:
            self._error = f"the stream failed: {chunk['error']['message']}"
            return []
        deltas = [choice["delta"] for choice in chunk["choices"]]
        if chunk.get("modality") == "audio":
            return [delta.get("content") for delta in deltas]
        return [(delta.get("audio") or {}).get("data") for delta in deltas]
