"""Which prompt builder belongs to which `model_type`, or to which variant of a type that has them."""

from collections.abc import Callable
from typing import Any

from omnijax.text import delay
from omnijax.text.local import LocalPrompts
from omnijax.text.nano import NanoPrompts
from omnijax.text.prompt import PromptBuilder
from omnijax.text.realtime import RealtimePrompts
from omnijax.text.tokenizer import AnyTokenizer

PROMPT_BUILDERS: dict[str, Callable[[Any, AnyTokenizer], PromptBuilder]] = {
    "moss_tts_local": LocalPrompts,
    "moss_tts_nano": NanoPrompts,
    "moss_tts_realtime": RealtimePrompts,
    "tts": delay.DelayPrompts,
    "tts_v1_5": delay.NormalisingPrompts,
    "ttsd": delay.DialoguePrompts,
    "sound_effect": delay.SoundEffectPrompts,
    "voice_generator": delay.VoiceDesignPrompts,
}
