"""Counts the PCM in a chat's server-sent events, in OpenAI's dialect or vllm-omni's."""

import json


class ChatEvents:
    """Takes a stream's body in any parts."""

    def __init__(self) -> None:
        self._unfinished = b""

    def audio_bytes(self, part: bytes) -> int:
        """Returns the bytes of audio in the events that this part completes. An error event raises `ValueError`."""
        *lines, self._unfinished = (self._unfinished + part).split(b"\n")
        count = 0
        for chunk in (json.loads(line[5:]) for line in lines if line.startswith(b"data:") and b"{" in line):
            if "error" in chunk:
                raise ValueError(chunk["error"]["message"])
            for delta in (choice["delta"] for choice in chunk["choices"]):
                data = (
                    delta.get("content") if chunk.get("modality") == "audio" else (delta.get("audio") or {}).get("data")
                )
                count += len((data or "").rstrip("=")) * 3 // 4
        return count
