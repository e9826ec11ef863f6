"""Loads the model that a server's flags name, whichever kind it is."""

from typing import Any

from omnijax.api import TextToSpeech
from omnijax.api.loading import load, load_prompts, load_random, load_transcriber, remote_transcriber
from omnijax.engine.client import EngineClient
from omnijax.errors import InputError
from omnijax.families.pairing import checked_pair
from omnijax.families.registry import RANDOM_TRANSCRIBERS, checked_table, with_variant
from omnijax.families.sources import is_transcriber, open_model, open_part, part_of
from omnijax.serving.base_service import Served
from omnijax.serving.settings import Launch
from omnijax.voices.references import CodeCache
from omnijax.voices.store import VoiceStore


def fetch_and_check(launch: Launch) -> None:
    """Downloads and checks the model without touching a GPU, so that a mistake is one line and not one an engine."""
    alone = _lone_transcriber(launch)
    if launch.random_weights:
        return
    if transcriber := alone or launch.transcriber:
        checked_table(open_part(transcriber, "transcriber"))
    if not alone:
        parts = open_model(model := launch.model or "demo", launch.codec)
        checked_pair(with_variant(part_of(parts, "talker", model), launch.variant), parts["codec"])


def load_model(launch: Launch) -> Served:
    """Loads the model, with its engine in this process."""
    dtype, streams, random = launch.dtype, launch.max_streams, launch.random_weights
    if alone := _lone_transcriber(launch):
        return load_transcriber(alone, dtype, max_streams=streams, for_server=True, random_weights=bool(random))
    shared: Any = {"max_streams": streams, "quantize": launch.quantize, "transcriber": launch.transcriber}
    if random:
        tts = load_random(random, dtype, for_server=True, **shared)
    else:
        tts = load(launch.model, launch.codec, dtype, for_server=True, variant=launch.variant, **shared)
    tts.speakers.store = VoiceStore(launch.voices_dir)
    return tts


def remote_model(launch: Launch, name: str, engine: EngineClient, codes: CodeCache) -> Served:
    """Returns the model without its weights, for a worker whose `engine` is in another process."""
    if alone := _lone_transcriber(launch):
        return remote_transcriber(alone, bool(launch.random_weights), engine)
    talker, requests = load_prompts(launch.model, launch.variant, launch.random_weights, engine.info)
    tts = TextToSpeech(name, talker, None, requests, engine)
    tts.references.cache, tts.speakers.store = codes, VoiceStore(launch.voices_dir)
    if launch.transcriber:
        tts.transcriber = remote_transcriber(launch.transcriber, bool(launch.random_weights), engine)
    return tts


def _lone_transcriber(launch: Launch) -> str | None:
    """Returns the model if it is itself a transcriber. Raises if flags for a model that speaks go with it."""
    if not (launch.random_weights in RANDOM_TRANSCRIBERS or (launch.model and is_transcriber(launch.model))):
        return None
    for flag in ("codec", "variant", "quantize", "transcriber"):
        if getattr(launch, flag):
            raise InputError(f"{launch.random_weights or launch.model} is a transcriber, so it takes no --{flag}")
    return launch.random_weights or launch.model
