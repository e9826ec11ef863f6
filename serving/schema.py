"""Defines the fields of a speech request, in OpenAI's, vllm-omni's and sglang-omni's spellings, and what they mean."""

import binascii
import re
from typing import Annotated, Any, Literal, Self

import pybase64
import pydantic
from pydantic import Field

from omnijax.audio.formats import Layout, output_layout
from omnijax.errors import InputError
from omnijax.options import Options
from omnijax.serving import limits
from omnijax.serving.settings import Compat
from omnijax.text.languages import language_name

OPENAI_MODELS = ("tts-1", "tts-1-hd", "gpt-4o-mini-tts", "gpt-4o-mini-tts-2025-12-15")

Text = Annotated[str, Field(max_length=limits.TEXT_CHARS)]
Name = Annotated[str, Field(max_length=limits.NAME_CHARS)]
Respellings = Annotated[dict[str, str], Field(max_length=limits.PRONUNCIATIONS)]
Frames = Annotated[int, Field(ge=1, le=10**9)]

_SAMPLING = ("temperature", "top_k", "top_p", "repetition_penalty", "repetition_window", "stop_temperature", "seed")
_UNCHANGED_OPTIONS = (
    *_SAMPLING,
    "ref_text",
    "ref_mode",
    "instructions",
    "quality",
    "sound_event",
    "ambient_sound",
    "user_text",
    "normalize",
    "pronunciations",
    "word_timestamps",
)
_DURATION_PREFIX = re.compile(r"\s*\$\{token:(\d{1,9})\}")


class CustomVoice(pydantic.BaseModel):
    """Names an uploaded voice by its id, as OpenAI's API does."""

    id: Name


class Reference(pydantic.BaseModel):
    """Gives a reference clip in one of `audio_path`, `ref_audio`, `audio` and `data`, and its transcript in `text`."""

    audio_path: str | None = None
    ref_audio: str | None = None
    audio: str | None = None
    data: str | None = Field(None, description="The file in base64")
    text: Text | None = None


class SpeechFields(pydantic.BaseModel):
    """Says how to speak: in which voice, in which audio format and with which sampling settings.

    A null counts as a field left out. Unknown fields are ignored, and named in X-Ignored-Fields.
    """

    model_config = pydantic.ConfigDict(extra="allow", allow_inf_nan=False)

    model: Name | None = Field(None, description="The served name, or one of OpenAI's speech models")
    voice: Name | CustomVoice | None = Field(None, description="A stored voice, or one of OpenAI's names")
    instructions: Text | None = Field(None, description="How to speak")
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm", "mulaw", "alaw"] | None = None
    speed: float | None = Field(None, ge=0.25, le=4, description="The pitch is kept")
    sample_rate: int | None = Field(None, description="Of the reply, in Hz")
    channels: int | None = Field(None, description="1 or 2")
    ref_audio: str | None = Field(None, description="A data: URL, or an allowed path or URL. It wins over voice")
    ref_audio_2: str | None = Field(None, description="The second speaker of a dialogue")
    ref_text: Text | None = Field(None, description="The clip's transcript, to continue from it")
    ref_mode: Literal["clone", "continuation"] | None = None
    language: Name | None = Field(None, description="A name, an ISO code, or Auto")
    quality: Text | None = None
    sound_event: Text | None = None
    ambient_sound: Text | None = None
    user_text: Text | None = Field(None, description="What the speech replies to")
    duration_seconds: float | None = Field(None, ge=0, le=86400, description="A wish, and never a cut-off")
    duration_frames: Frames | None = Field(None, description="The same, in frames")
    max_new_tokens: int | None = Field(None, ge=1, description="A cap, in frames: 80 ms for MOSS, 46 ms for Audio8")
    seed: int | None = Field(None, description="Makes the speech repeatable. By default it is random, and in X-Seed")
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    repetition_window: int | None = Field(None, description="In frames")
    stop_temperature: float | None = Field(None, description="For the decision to stop")
    num_codebooks: int | None = None
    split: Literal["auto", "sentence", "none"] | None = Field(None, description="How a long text is cut into prompts")
    normalize: bool | None = Field(None, description="Speaks numbers and dates as words, and drops Markdown and emoji")
    pronunciations: Respellings | None = Field(None, description="Words and their respellings, beside the server's own")
    subtitles: Literal["srt", "vtt"] | None = Field(None, description="Returned in the last event, or a batch result")
    word_timestamps: bool | None = Field(None, description="Finds each word's times. The server needs --transcriber")

    speaker: Name | CustomVoice | None = Field(None, description="Another name for voice")
    references: list[Reference] | None = Field(None, max_length=2, description="Another form of ref_audio and ref_text")
    token_count: Frames | None = Field(None, description="Another name for duration_frames")
    duration_tokens: Frames | None = Field(None, description="Another name for duration_frames")
    extra_params: dict[str, Any] | None = Field(None, description="Another place for the sampling settings")
    speaker_embedding: list[Any] | None = Field(None, description="Not supported; see ref_audio")

    _dropped: tuple[str, ...] = ()

    @pydantic.model_validator(mode="after")
    def _merge_aliases(self) -> Self:
        """Copies each alias into its main field, the only one that is read later."""
        self.voice, self.speaker = _voice_name(self.voice), _voice_name(self.speaker)
        self._merge_alias("voice", self.speaker, "speaker")
        self._merge_alias("duration_frames", self.token_count, "token_count")
        self._merge_alias("duration_frames", self.duration_tokens, "duration_tokens")
        for name in _SAMPLING if self.extra_params else ():
            self._merge_alias(name, (self.extra_params or {}).get(name), "extra_params")
        for name, item in zip(("ref_audio", "ref_audio_2"), self.references or (), strict=False):
            clips = {item.audio_path, item.ref_audio, item.audio, item.data and f"data:;base64,{item.data}"} - {
                None,
                "",
            }
            if len(clips) != 1:
                raise InputError("each of references needs one clip: audio_path, or data in base64", "references")
            self._merge_alias(name, clips.pop(), "references")
        texts = [item.text for item in self.references or () if item.text]
        if len(texts) > 1:
            texts = [text if text.startswith("[S") else f"[S{index}] {text}" for index, text in enumerate(texts, 1)]
        self._merge_alias("ref_text", " ".join(texts) or None, "references")
        return self

    def _merge_alias(self, name: str, value: Any, alias: str) -> None:
        """Sets the field `name` to a value that was sent as `alias`. Raises if the two disagree."""
        if value is not None:
            if getattr(self, name) not in (None, "", value):
                raise InputError(f"{alias} and {name} disagree; send one of them", alias)
            setattr(self, name, value)

    @property
    def voice_name(self) -> str | None:
        """Returns the name of the voice that was asked for, or None for no voice."""
        return _voice_name(self.voice)

    @property
    def ignored(self) -> list[str]:
        """Returns the names of the fields that were sent and that nothing reads."""
        nested = (f"extra_params.{name}" for name in self.extra_params or () if name not in _SAMPLING)
        return [*(self.model_extra or ()), *nested, *self._dropped]

    def drop(self, *names: str) -> None:
        """Clears those of the named fields that have a value, and counts them as ignored."""
        for name in names:
            if getattr(self, name) is not None:
                setattr(self, name, None)
                self._dropped += (name,)

    def spelling(self, option: str | None) -> str | None:
        """Returns the name of the field under which an option was sent."""
        aliases = ("duration_seconds", "token_count", "duration_tokens") if option == "duration_frames" else ()
        return next((name for name in aliases if getattr(self, name)), option)

    def layout(self, file_format: str, native: Layout, compat: Compat) -> Layout:
        """Returns the rate and channels of the reply.

        PCM's default comes from `compat`: clients play it as their own server sends it, whatever the headers say.
        """
        pcm = Layout(compat.pcm_rate or native.sample_rate, compat.pcm_channels or native.channels)
        return output_layout(file_format, pcm if file_format == "pcm" else native, self.sample_rate, self.channels)

    def options(self, frame_s: float) -> Options:
        """Returns the fields that the model reads, as its options. `frame_s` is the length of a frame."""
        options: Any = {name: getattr(self, name) for name in (*_UNCHANGED_OPTIONS, "num_codebooks", "duration_frames")}
        if self.duration_seconds:
            frames = max(int(self.duration_seconds / frame_s + 1e-6), 1)
            if self.duration_frames not in (None, frames):
                raise InputError(
                    f"duration_seconds is {frames} frames, and another field asks for {self.duration_frames}",
                    "duration_seconds",
                )
            options["duration_frames"] = frames
        split = self.split or ("sentence" if self.subtitles else None)
        return options | {"language": language_name(self.language), "max_frames": self.max_new_tokens, "split": split}


class TextFields(SpeechFields):
    """Gives a text in `input`, and says how to speak it."""

    input: Text = Field(description="Any length up to the limit; it is spoken in one voice")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _default_input_for_sounds(cls, fields: Any) -> Any:
        """Lets a request for an `ambient_sound` leave out `input`."""
        return {"input": "", **fields} if isinstance(fields, dict) and fields.get("ambient_sound") else fields

    @pydantic.model_validator(mode="after")
    def _merge_duration_prefix(self) -> Self:
        """Moves a leading ${token:N} from the text into `duration_frames`."""
        if prefix := _DURATION_PREFIX.match(self.input):
            self._merge_alias("duration_frames", int(prefix[1]), "input")
            self.input = self.input[prefix.end() :].lstrip()
        return self


class SpeechRequest(TextFields):
    """Asks POST /v1/audio/speech to speak a text, and says how to speak it and how to send the audio."""

    stream: bool | None = Field(None, description="False sends the whole file. By default all but wav and flac stream")
    stream_format: Literal["audio", "sse"] | None = Field(None, description="Raw audio, or server-sent events")

    def delivery(self, file_format: str, compat: Compat) -> Literal["whole", "audio", "sse"]:
        """Returns how the reply is sent: whole, as a stream of audio, or as server-sent events.

        A file whose header holds its length is sent whole unless a stream is asked for, as is one with word times.
        """
        asked = self.stream_format or (compat.stream_alone if self.stream else None)
        prefers_whole = file_format in ("wav", "flac") or self.word_timestamps
        if asked != "sse" and (self.stream is False or (prefers_whole and not asked)):
            return "whole"
        return asked or "audio"


def _voice_name(voice: str | CustomVoice | None) -> str | None:
    name = (voice.id if isinstance(voice, CustomVoice) else voice or "").strip()
    return None if name.lower() in ("", "default") else name


def data_of(url: str) -> bytes:
    """Returns the bytes of the file in a base64 data: URL."""
    header, comma, payload = url.rpartition(",")  # A browser's media type may list its codecs, with commas.
    if not (comma and header.lower().endswith(";base64")):
        raise InputError("ref_audio must be a data URL: data:audio/wav;base64,<the file in base64>", "ref_audio")
    try:
        if "%" in payload:  # Quoted-printable is the same escape, and its decoder makes no object for each one.
            payload = binascii.a2b_qp(payload.replace("=", "").replace("%", "=")).decode("ascii")
        # Line breaks, the URL-safe alphabet and missing padding are all met in the wild.
        # The standard library's decoder would hold the GIL, and so every stream, for the whole of a long clip.
        if (data := pybase64.b64decode(payload.replace("-", "+").replace("_", "/") + "==")) or not payload:
            return data
    except ValueError:
        pass
    raise InputError("ref_audio is not valid base64", "ref_audio")
