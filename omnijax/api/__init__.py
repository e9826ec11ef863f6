"""The Python API: loading a model, and the objects that speak, listen and chat."""

from omnijax.api.chat import Chat, Reply
from omnijax.api.speech import Speech
from omnijax.api.talker import Generation, Talker
from omnijax.api.text_to_speech import RefAudio, TextToSpeech
from omnijax.api.transcriber import Transcriber

__all__ = ["Chat", "Generation", "RefAudio", "Reply", "Speech", "Talker", "TextToSpeech", "Transcriber"]
