"""Defines the fields of a chat request, in OpenAI's and vllm-omni's spellings, and what they mean."""

import json
from typing import Any, Literal, Self

import pydantic
from pydantic import Field

from omnijax.errors import InputError
from omnijax.serving.schema import CustomVoice, Name
from omnijax.serving.settings import Compat

OPENAI_CHAT_MODELS = (
    *("gpt-audio", "gpt-audio-mini", "gpt-4o-audio-preview", "gpt-4o-mini-audio-preview", "gpt-4o", "gpt-4o-mini"),
    *("gpt-realtime", "gpt-realtime-mini", "gpt-4o-realtime-preview", "gpt-4o-mini-realtime-preview"),
)

_DRAWING = ("temperature", "top_k", "top_p", "repetition_penalty")
_THINKERS = (*_DRAWING, "frequency_penalty", "presence_penalty", "stop", "stop_token_ids", "min_tokens", "max_tokens")
_MEDIA = ("use_audio_in_video", "fps", "min_pixels", "max_pixels")
_OF_SPEECH = ("audio", "voice", "speaker")
# What the model cannot do, with the values that ask for none of it.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "web_search_options": (),
}


class AudioOutput(pydantic.BaseModel):
    """Says how the reply is spoken."""

    voice: Name | CustomVoice | None = Field(None, description="One of the model's voices, or one of OpenAI's names")
    format: Literal["wav", "mp3", "flac", "opus", "aac", "pcm16", "pcm"] | None = Field(
        None, description="By default wav, and pcm16 in a stream"
    )


class StreamOptions(pydantic.BaseModel):
    """Says what a stream has beside the reply."""

    include_usage: bool | None = None


class StageSampling(pydantic.BaseModel):
    """Says how one stage draws. The talker takes `max_tokens`, `seed` and the first four."""

    model_config = pydantic.ConfigDict(allow_inf_nan=False)

    temperature: float | None = Field(None, ge=0, le=2, description="0 is greedy. By default the model's")
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    seed: int | None = Field(None, description="Fixes the text and the speech. By default it is random, and in X-Seed")


class MediaSettings(pydantic.BaseModel):
    """Says how images and video are read."""

    use_audio_in_video: bool | None = None
    fps: float | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    max_slice_nums: int | None = Field(None, description="The most slices of an image, for MiniCPM-o")


class ChatRequest(StageSampling):
    """Asks for the next turn of a conversation. The sampling settings are those of its text.

    A null counts as a field left out. Unknown fields are ignored, and named in X-Ignored-Fields.
    """

    model_config = pydantic.ConfigDict(extra="allow")

    model: Name | None = Field(None, description="The served name, or one of OpenAI's audio models")
    messages: list[Any] = Field(description="Parts may be text, image_url, input_audio, audio_url and video_url")
    modalities: list[Literal["text", "audio"]] | None = Field(None, min_length=1)
    audio: AudioOutput | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_completion_tokens: int | None = Field(None, description="Caps the text, in place of max_tokens")
    voice: Name | CustomVoice | None = Field(None, description="Another place for audio.voice")
    speaker: Name | CustomVoice | None = Field(None, description="Another place for audio.voice")
    sampling_params_list: list[StageSampling] | None = Field(None, max_length=3, description="Thinker, talker, vocoder")
    mm_processor_kwargs: MediaSettings | None = None

    @pydantic.model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, neutral in _NEUTRAL.items():
            if (value := (self.model_extra or {}).get(name)) is not None and value not in neutral:
                taken = f", or set it to {json.dumps(neutral[0])}" if neutral else ""
                raise InputError(f"this model does not support {name} as given; leave it out{taken}", name)
        return self

    def ignored(self, *, speaks: bool) -> list[str]:
        """Returns the names of the fields that have no effect."""
        unused = (self.model_extra or {}) | ({} if speaks else {name: getattr(self, name) for name in _OF_SPEECH})
        return [name for name, value in unused.items() if value is not None and name not in _NEUTRAL]

    def wanted(self, compat: Compat, can_speak: bool) -> set[str]:
        """Returns the modalities of the reply."""
        usual = {"text", "audio"} if compat.chat_by_modality and can_speak else {"text"}
        return {str(name) for name in self.modalities or ()} or usual

    def file_format(self, compat: Compat) -> str:
        """Returns the audio's format, as the client spelt it."""
        usual = "pcm16" if self.stream and not compat.chat_by_modality else "wav"
        return (self.audio and self.audio.format) or usual

    def options(self) -> dict[str, tuple[str, Any]]:
        """Returns, by the name of each of the reply's options, the field that gives it and its value."""
        thinker, talker, *_ = (self.sampling_params_list or []) + 2 * [StageSampling.model_construct()]
        first, second, media = "sampling_params_list.0.", "sampling_params_list.1.", self.mm_processor_kwargs
        given = [  # The later of two wins.
            *((f"talker_{name}", second + name, getattr(talker, name)) for name in _DRAWING),
            ("max_codes", second + "max_tokens", talker.max_tokens),
            ("seed", second + "seed", talker.seed),
            *((name, first + name, getattr(thinker, name)) for name in (*_THINKERS, "seed")),
            *((name, name, getattr(self, name)) for name in (*_THINKERS, "seed")),
            ("max_tokens", "max_completion_tokens", self.max_completion_tokens),
            ("min_tokens", "ignore_eos", 2**30 if self.ignore_eos or thinker.ignore_eos else None),
            *((name, f"mm_processor_kwargs.{name}", media and getattr(media, name)) for name in _MEDIA),
            ("max_slices", "mm_processor_kwargs.max_slice_nums", media and media.max_slice_nums),
            ("voice", "speaker", self.speaker),
            ("voice", "voice", self.voice),
            ("voice", "audio.voice", self.audio and self.audio.voice),
        ]
        return {
            name: (field, value.id if isinstance(value, CustomVoice) else value)
            for name, field, value in given
            if value not in (None, "")
        }
