"""Defines the events of a call's client. Fields that are not listed here are ignored."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AliasChoices, BaseModel, Field

from omnijax.errors import InputError
from omnijax.serving import limits
from omnijax.serving.errors import Refusal, failure_of
from omnijax.serving.schema import CustomVoice, Name, Text
from omnijax.serving.sockets.voice_chat import schema as turn_based

Count = Annotated[int, Field(ge=0, le=2**53)]
Milliseconds = Annotated[float, Field(ge=0, le=2**53)]


@contextlib.contextmanager
def coded(code: str) -> Iterator[None]:
    """Gives a refusal of the block's input the code that clients know it by."""
    try:
        yield
    except (InputError, pydantic.ValidationError) as error:
        failure = failure_of(error)
        raise Refusal(failure.status, failure.message, failure.code or code, failure.param) from None


class TurnDetection(turn_based.TurnDetection):
    """Says how the server finds the user's speech."""

    min_speech_duration_ms: int = Field(default=96, ge=0, le=turn_based.MAX_PADDING_MS)

    @property
    def least_speech_ms(self) -> int:
        return self.min_speech_duration_ms


class Direction(BaseModel):
    """Holds the settings of the sound that goes one way."""

    format: Any = None
    sample_rate_hz: Any = None
    voice: Name | CustomVoice | None = None
    turn_detection: Any = None


class Directions(BaseModel):
    """Holds settings where OpenAI's API has them. The older names beside it win."""

    input: Direction = Direction()
    output: Direction = Direction()


class Script(BaseModel):
    """Decides every unit in the model's place, for timing. `words` is gone round and round, and 0 listens."""

    words: list[Annotated[int, Field(ge=0, le=17)]] = Field(min_length=1, max_length=1024)
    context_rows: Count = 0


class Extras(BaseModel, extra="allow"):
    """Is `extra_body`, which also has the model's options."""

    auto_response: bool | None = None
    script: Script | None = None


class Session(BaseModel):
    """Holds what a session.update names."""

    model: Name | None = None
    modalities: turn_based.Modalities | None = Field(
        default=None, validation_alias=AliasChoices("modalities", "output_modalities")
    )
    instructions: Text | None = None
    initial_user_text: Text | None = None
    ref_audio: str | None = None
    voice: Name | CustomVoice | None = None
    temperature: Any = None
    max_output_tokens: turn_based.TokenLimit | None = Field(
        default=None, validation_alias=AliasChoices("max_output_tokens", "max_response_output_tokens")
    )
    input_audio_format: Any = None
    output_audio_format: Any = None
    sample_rate_hz: Any = None
    turn_detection: Any = None
    audio: Directions | None = None
    idle_timeout_s: float | None = Field(default=None, gt=0, le=limits.LONGEST_CALL_IDLE_S)
    tools: turn_based.Tools = []
    extra_body: Extras | None = None


class Resume(BaseModel):
    """Is session.resume."""

    session_id: Name
    resume_token: Name
    last_received_server_event_seq: Count = 0


class EventAck(BaseModel):
    """Is session.event_ack."""

    server_event_seq: Count


class Append(BaseModel):
    """Is input_audio_buffer.append. Its sound and its frames are checked as they are decoded."""

    audio: Any = None
    format: Any = None
    sample_rate_hz: Any = None
    is_speech: bool | None = None
    force_listen: bool | None = None
    force_barge_in: bool | None = None
    video_frames: Any = None


class Commit(BaseModel):
    """Is input_audio_buffer.commit."""

    response_create: bool | None = Field(
        default=None, validation_alias=AliasChoices("response_create", "create_response")
    )


class AboutResponse(BaseModel):
    """Is an event that may name a response."""

    response_id: Name | None = None


class PlaybackAck(AboutResponse):
    """Is playback.ack."""

    played_ms: Milliseconds
    committed_ms: Milliseconds | None = None
    item_id: Name | None = None


class Part(BaseModel):
    """Holds what is recorded of one part of an item that a client writes."""

    type: Literal["input_text", "output_text", "text", "input_audio", "output_audio", "audio", "input_image"]
    text: Text | None = None
    transcript: Text | None = None


class NewItem(BaseModel):
    """Holds a message that a client writes."""

    type: Literal["message"] = "message"
    id: Name | None = None
    role: Literal["system", "user", "assistant"] = "user"
    content: list[Part] = Field(min_length=1, max_length=turn_based.MAX_PARTS)


class Create(BaseModel):
    """Is conversation.item.create."""

    item: NewItem
    previous_item_id: Name | None = None
