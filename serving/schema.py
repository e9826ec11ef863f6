"""The body of POST /v1/audio/speech, and what its fields mean together."""

import base64
import urllib.parse
from typing import Literal

import pydantic

from omnijax.audio.writing import Layout, output_layout
from omnijax.errors import InputError
from omnijax.options import Options
from omnijax.text.languages import language_name

OPENAI_MODELS = ("tts-1", "tts-1-hd", "gpt-4o-mini-tts", "gpt-4o-mini-tts-2025-12-15")
OPENAI_VOICES = frozenset(
    ("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage", "shimmer", "verse")
)
MAX_INPUT_CHARS = 100_000

# OpenAI's clients play PCM as this, whatever the headers say.
_OPENAI_PCM = Layout(24000, 1)


class CustomVoice(pydantic.BaseModel):
    """OpenAI's way of naming an uploaded voice."""

    id: str


class SpeechRequest(pydantic.BaseModel):
    """A null counts as a field left out. Unknown fields are ignored, and named in X-Ignored-Fields."""

    model_config = pydantic.ConfigDict(extra="allow")

    input: str = pydantic.Field(max_length=MAX_INPUT_CHARS)
    model: str | None = None
    voice: str | CustomVoice | None = None
    instructions: str | None = pydantic.Field(None, max_length=MAX_INPUT_CHARS)
    response_format: Literal["mp3", "wav", "pcm"] | None = None
    speed: float | None = None
    stream: bool | None = None
    stream_format: Literal["audio", "sse"] | None = None
    sample_rate: int | None = None
    channels: int | None = None
    ref_audio: str | None = pydantic.Field(None, description="A data: URL")
    ref_text: str | None = pydantic.Field(None, max_length=MAX_INPUT_CHARS)
    language: str | None = None
    seed: int | None = None
    max_new_tokens: int | None = pydantic.Field(None, ge=1, description="In frames of audio")
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None

    @property
    def file_format(self) -> str:
        """mp3 unless the request says otherwise."""
        return self.response_format or "mp3"

    @property
    def delivery(self) -> Literal["whole", "audio", "sse"]:
        """A WAV is sent whole unless a stream is asked for, so that the lengths in its header are right."""
        if self.stream_format == "sse" or (self.stream and not self.stream_format):
            return "sse"
        if self.stream is False or (self.file_format == "wav" and not self.stream_format):
            return "whole"
        return "audio"

    def layout(self, native: Layout) -> Layout:
        """The rate and channels of the reply."""
        default = _OPENAI_PCM if self.file_format == "pcm" else native
        return output_layout(self.file_format, default, self.sample_rate, self.channels)

    def voice_name(self) -> str | None:
        """None for the names that stand for the model's own choice of speaker."""
        name = self.voice.id if isinstance(self.voice, CustomVoice) else self.voice
        return None if not name or name.lower() in OPENAI_VOICES | {"default"} else name

    def options(self) -> Options:
        """The fields that the model reads."""
        if self.speed not in (None, 1):
            raise InputError(f"speed {self.speed} is not supported, only 1.0", "speed")
        return Options(
            ref_text=self.ref_text,
            language=language_name(self.language),
            instructions=self.instructions,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            repetition_penalty=self.repetition_penalty,
            seed=self.seed,
            max_frames=self.max_new_tokens,
        )

    def reference(self) -> bytes | None:
        """The file in `ref_audio`. The server opens no path and no address on a client's word."""
        if not self.ref_audio:
            return None
        header, comma, payload = self.ref_audio.partition(",")
        if not (comma and header.lower().startswith("data:") and header.lower().endswith(";base64")):
            raise InputError("ref_audio must be a data URL: data:audio/wav;base64,<the file in base64>", "ref_audio")
        if "%" in payload:
            payload = urllib.parse.unquote(payload)
        try:
            # Line breaks, the URL-safe alphabet and missing padding are all met in the wild.
            if (data := base64.b64decode(payload.replace("-", "+").replace("_", "/") + "==")) or not payload:
                return data
        except ValueError:
            pass
        raise InputError("ref_audio is not valid base64", "ref_audio")
