"""Loads the model that a server's flags name, whichever kind it is."""

from collections.abc import Container
from typing import Any

from omnijax.api import TextToSpeech
from omnijax.api.chat_loading import load_chat, remote_chat
from omnijax.api.loading import load, load_prompts, load_random
from omnijax.api.transcriber_loading import load_transcriber, remote_transcriber
from omnijax.engine.client import EngineClient
from omnijax.errors import InputError
from omnijax.families.pairing import checked_pair
from omnijax.families.registry import RANDOM_CHATS, RANDOM_TRANSCRIBERS, checked_table, with_side_parts, with_variant
from omnijax.families.sources import open_model, open_part, part_of, roles_of
from omnijax.serving.base_service import Served
from omnijax.serving.settings import Launch
from omnijax.voices.references import CodeCache
from omnijax.voices.store import VoiceStore

# Each has the aliases of its random weights, its name, and the flags that it does not take.
_OTHER_ROLES: dict[str, tuple[Container[str], str, tuple[str, ...]]] = {
    "transcriber": (RANDOM_TRANSCRIBERS, "a transcriber", ("codec", "variant", "quantize", "transcriber")),
    "chat": (RANDOM_CHATS, "a chat model", ("codec", "variant")),
}


def fetch_and_check(launch: Launch) -> None:
    """Downloads and checks the model without touching a GPU, so that a mistake is one line and not one an engine."""
    model, role = _model_and_role(launch)
    if launch.random_weights:
        return
    if launch.transcriber:
        checked_table(open_part(launch.transcriber, "transcriber"))
    if role != "talker":
        with_side_parts(files := open_part(model, role), checked_table(files))
    else:
        parts = open_model(model, launch.codec)
        checked_pair(with_variant(part_of(parts, "talker", model), launch.variant), parts["codec"])


def load_model(launch: Launch) -> Served:
    """Loads the model, with its engine in this process."""
    dtype, streams, random = launch.dtype, launch.max_streams, launch.random_weights
    model, role = _model_and_role(launch)
    alone: Any = {"max_streams": streams, "for_server": True, "random_weights": bool(random)}
    if role == "transcriber":
        return load_transcriber(model, dtype, **alone)
    if role == "chat":
        alone |= {"transcriber": launch.transcriber, "max_conversations": launch.max_conversations}
        chat = load_chat(model, dtype, launch.quantize, **alone)
        chat.store = VoiceStore(launch.voices_dir)
        return chat
    shared: Any = {"max_streams": streams, "quantize": launch.quantize, "transcriber": launch.transcriber}
    if random:
        tts = load_random(random, dtype, for_server=True, **shared)
    else:
        tts = load(launch.model, launch.codec, dtype, for_server=True, variant=launch.variant, **shared)
    tts.speakers.store = VoiceStore(launch.voices_dir)
    return tts


def remote_model(launch: Launch, name: str, engine: EngineClient, codes: CodeCache) -> Served:
    """Returns the model without its weights, for a worker whose `engine` is in another process."""
    model, role = _model_and_role(launch)
    is_random = bool(launch.random_weights)
    if role == "transcriber":
        return remote_transcriber(model, is_random, engine)
    ears = remote_transcriber(launch.transcriber, is_random, engine) if launch.transcriber else None
    if role == "chat":
        chat = remote_chat(model, is_random, engine)
        chat.transcriber, chat.store = ears, VoiceStore(launch.voices_dir)
        return chat
    talker, requests = load_prompts(launch.model, launch.variant, launch.random_weights, engine.info)
    tts = TextToSpeech(name, talker, None, requests, engine)
    tts.references.cache, tts.speakers.store = codes, VoiceStore(launch.voices_dir)
    tts.transcriber = ears
    return tts


def _model_and_role(launch: Launch) -> tuple[str, str]:
    """Returns the model, and "talker", "transcriber" or "chat". Raises if flags for another kind go with it."""
    model, roles = launch.random_weights or launch.model or "demo", roles_of(launch.model) if launch.model else []
    if launch.max_conversations and not (launch.random_weights in RANDOM_CHATS or "chat" in roles):
        raise InputError(f"{model} does not converse in full duplex, so it takes no --max-conversations")
    for role, (aliases, kind, flags) in _OTHER_ROLES.items():
        if launch.random_weights in aliases or role in roles:
            if flag := next((flag for flag in flags if getattr(launch, flag)), None):
                raise InputError(f"{model} is {kind}, so it takes no --{flag}")
            return model, role
    return model, "talker"
