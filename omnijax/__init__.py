"""Open speech models in JAX.

>>> import omnijax
>>> omnijax.load("demo").speak("Hello.").save("hello.wav")
"""

import importlib
from typing import TYPE_CHECKING, Any

from omnijax import _moved  # noqa: F401 (importing it is enough)
from omnijax.errors import CheckpointError, ContextError, DeviceMemoryError, EngineError, InputError, OmnijaxError
from omnijax.options import Options

if TYPE_CHECKING:
    from omnijax.api import Chat, Generation, Reply, Speech, Talker, TextToSpeech, Transcriber
    from omnijax.api.chat_loading import load_chat
    from omnijax.api.loading import load, load_codec, load_talker
    from omnijax.api.transcriber_loading import load_transcriber
    from omnijax.engine.codec import Codec
    from omnijax.listening.transcript import Transcript, Word

__all__ = [
    "Chat",
    "CheckpointError",
    "Codec",
    "ContextError",
    "DeviceMemoryError",
    "EngineError",
    "Generation",
    "InputError",
    "OmnijaxError",
    "Options",
    "Reply",
    "Speech",
    "Talker",
    "TextToSpeech",
    "Transcriber",
    "Transcript",
    "Word",
    "load",
    "load_chat",
    "load_codec",
    "load_talker",
    "load_transcriber",
]

# Imported on first use, so that `omnijax --help` does not wait for JAX.
_HOMES = {
    "Chat": "api",
    "Codec": "engine.codec",
    "Generation": "api",
    "Reply": "api",
    "Speech": "api",
    "Talker": "api",
    "TextToSpeech": "api",
    "Transcriber": "api",
    "Transcript": "listening.transcript",
    "Word": "listening.transcript",
    "load": "api.loading",
    "load_chat": "api.chat_loading",
    "load_codec": "api.loading",
    "load_talker": "api.loading",
    "load_transcriber": "api.transcriber_loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'omnijax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"omnijax.{_HOMES[name]}"), name)
