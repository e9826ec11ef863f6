"""Describes how each kind of server is asked for streamed PCM, and what it then sends."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from omnijax.bench.clips import FRAME_S
from omnijax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Profile:
    """Describes the requests that one kind of server takes, and the PCM that it sends.

    The rate, channels and frame are those of Local v1.5, and count only where a reply's headers name none.
    """

    fields: Mapping[str, Any]
    sample_rate: int
    channels: int
    chooses_layout: bool = False  # whether a request may name the rate and channels
    takes_references: bool = True
    takes_max_frames: bool = True
    continues: bool = True  # whether `ref_text` makes the model continue the reference
    frame_s: float = FRAME_S

    @property
    def file_format(self) -> str:
        """Returns the format that replies are asked to have."""
        return str(self.fields.get("response_format", "pcm"))

    def with_format(self, file_format: str) -> "Profile":
        """Returns a profile that asks for another format."""
        return dataclasses.replace(self, fields={**self.fields, "response_format": file_format})

    def request_fields(self) -> dict[str, Any]:
        """Returns the fields that every request carries."""
        layout = {"sample_rate": self.sample_rate, "channels": self.channels} if self.chooses_layout else {}
        return {"response_format": "pcm", **self.fields, **layout}


PROFILES = {
    "omnijax": Profile({"stream_format": "audio"}, 48000, 2, chooses_layout=True),
    # `stream` alone would select server-sent events, and `sample_rate` is refused.
    "vllm-omni": Profile({"stream": True, "stream_format": "audio"}, 48000, 2),
    # `stream_format` alone would not stream.
    "sglang-omni": Profile({"stream": True}, 48000, 1, continues=False),
    "openai": Profile(
        {"model": "gpt-4o-mini-tts", "voice": "alloy"}, 24000, 1, takes_references=False, takes_max_frames=False
    ),
}


def profile_named(name: str) -> Profile:
    """Returns the profile of that name, or raises an error that lists the choices."""
    if name not in PROFILES:
        raise InputError(f"there is no profile {name!r}; choose from {', '.join(PROFILES)}")
    return PROFILES[name]
