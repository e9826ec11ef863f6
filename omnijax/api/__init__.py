"""The Python API: loading a model, and the objects that speak and listen."""

from omnijax.api.speech import Speech
from omnijax.api.talker import Generation, Talker
from omnijax.api.text_to_speech import RefAudio, TextToSpeech
from omnijax.api.transcriber import Transcriber

__all__ = ["Generation", "RefAudio", "Speech", "Talker", "TextToSpeech", "Transcriber"]
