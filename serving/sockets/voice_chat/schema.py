"""Defines a conversation's settings and the client's events. Fields that are not listed here are ignored."""

import base64
import binascii
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, Field

from omnijax.audio.voice_activity import LEAST_SPEECH, SAMPLE_RATE
from omnijax.errors import InputError
from omnijax.serving import limits
from omnijax.serving.schema import CustomVoice, Name, Text
from omnijax.serving.sockets.events import Format, Metadata

MAX_PADDING_MS = 5000
MAX_PARTS = 64

# Ignoring these would leave a client with sound in another format, or with turns that it did not ask for.
_BETA_NAMES = {
    "input_audio_format": "audio.input.format",
    "output_audio_format": "audio.output.format",
    "turn_detection": "audio.input.turn_detection",
}


def _decoded(text: Any) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except (binascii.Error, TypeError, ValueError):
        raise InputError("audio must be a text in base64", "audio") from None


def _one_modality(asked: list[str]) -> list[str]:
    """Takes a request for both as one for audio, which comes with its transcript."""
    return ["audio" if "audio" in asked else "text"]


def _token_limit(limit: Any) -> Any:
    if limit != "inf" and not (type(limit) is int and 1 <= limit <= 4096):
        raise ValueError('it must be from 1 to 4096, or "inf"')
    return limit


def _no_tools(tools: list[Any] | None) -> list[Any]:
    if tools:
        raise InputError("tools must be left out: this model knows none", "tools")
    return []


Audio = Annotated[bytes, pydantic.BeforeValidator(_decoded)]
Modalities = Annotated[list[Literal["text", "audio"]], Field(min_length=1), pydantic.AfterValidator(_one_modality)]
TokenLimit = Annotated[Any, pydantic.AfterValidator(_token_limit)]
Tools = Annotated[list[Any] | None, pydantic.AfterValidator(_no_tools)]


class TurnDetection(BaseModel):
    """Says how the server finds the user's turns. It has one way, which also stands for semantic_vad."""

    type: Annotated[Literal["server_vad", "semantic_vad"], pydantic.AfterValidator(lambda _: "server_vad")] = (
        "server_vad"
    )
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=300, ge=0, le=MAX_PADDING_MS)
    silence_duration_ms: int = Field(default=500, ge=0, le=60_000)
    create_response: bool = True
    interrupt_response: bool = True
    idle_timeout_ms: Annotated[None, pydantic.BeforeValidator(lambda _: None)] = None

    @property
    def least_speech_ms(self) -> int:
        """Returns how long speech must last to count."""
        return 1000 * LEAST_SPEECH // SAMPLE_RATE


class Transcription(BaseModel):
    """Asks for the text of the user's turns. The served model writes it, whichever is named."""

    model: Name | None = None


class Input(BaseModel):
    """Holds the settings of the user's sound."""

    format: Format = Format()
    transcription: Transcription | None = None
    noise_reduction: Annotated[None, pydantic.BeforeValidator(lambda _: None)] = None
    turn_detection: TurnDetection | None = TurnDetection()


class Output(BaseModel):
    """Holds the settings of the model's sound."""

    format: Format = Format()
    voice: Name | CustomVoice = ""
    speed: float = Field(default=1.0, ge=0.25, le=4)


class AudioSettings(BaseModel):
    """Holds the settings of both directions."""

    input: Input = Input()
    output: Output = Output()


class Settings(BaseModel):
    """Holds the settings of a session, or of one response."""

    output_modalities: Modalities = ["audio"]
    instructions: Text = ""
    max_output_tokens: TokenLimit = "inf"
    tools: Tools = []
    audio: AudioSettings = AudioSettings()

    @property
    def speaks(self) -> bool:
        """Tells whether responses are spoken."""
        return self.output_modalities == ["audio"]

    def updated(self, changes: dict[str, Any]) -> "Settings":
        """Returns these settings with the fields that `changes` names, at any depth, replaced."""
        if beta := next((name for name in _BETA_NAMES if name in changes), None):
            raise InputError(f"{beta} belongs to the API's beta, which is not served; use {_BETA_NAMES[beta]}", beta)
        return Settings.model_validate(_merged(self.model_dump(), changes))


class Part(BaseModel):
    """Holds one part of a message that a client writes."""

    type: Literal["input_text", "output_text", "text", "input_audio", "output_audio", "input_image"]
    text: Text | None = None
    transcript: Text | None = None
    audio: Audio | None = None
    image_url: str | None = None


class NewItem(BaseModel):
    """Holds a message that a client writes, or in a response's input the id of one."""

    type: Literal["message", "item_reference"] = "message"
    id: Name | None = None
    role: Literal["system", "user", "assistant"] = "user"
    content: list[Part] = Field(default=[], max_length=MAX_PARTS)


class ResponseRequest(BaseModel):
    """Holds what a response has beside its settings."""

    conversation: Literal["auto", "none"] | None = None
    input: list[NewItem] | None = Field(default=None, max_length=limits.CONVERSATION_ITEMS)
    metadata: Metadata = None


class Append(BaseModel):
    """Is input_audio_buffer.append."""

    audio: Audio


class Create(BaseModel):
    """Is conversation.item.create."""

    item: NewItem
    previous_item_id: Name | None = None


class AboutItem(BaseModel):
    """Is an event that names an item."""

    item_id: Name


class Truncate(AboutItem):
    """Is conversation.item.truncate."""

    content_index: Literal[0] = 0
    audio_end_ms: int = Field(ge=0)


def _merged(old: Any, new: Any) -> Any:
    """Lays one JSON value over another. A null changes nothing, but where it switches something off."""
    if not isinstance(new, dict):
        return new
    merged = dict(old) if isinstance(old, dict) else {}
    for name, value in new.items():
        if value is not None or name in ("turn_detection", "transcription"):
            merged[name] = _merged(None if name == "format" else merged.get(name), value)
    return merged
