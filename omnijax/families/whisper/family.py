"""Describes this family to the registry."""

from omnijax.families.family import Family
from omnijax.families.whisper.listener import WhisperListener
from omnijax.families.whisper.sizes import NAMES, published_sizes
from omnijax.families.whisper.weights import whisper_table

_ALIASES = {f"whisper-{name}": name for name in NAMES} | {"whisper-turbo": "large-v3-turbo"}

FAMILY = Family(
    role="transcriber",
    model_types=("whisper",),
    table=whisper_table,
    files=("generation_config.json", "tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json"),
    listener=WhisperListener,
    aliases={alias: f"openai/whisper-{name}" for alias, name in _ALIASES.items()},
    random_transcribers={alias: published_sizes(name) for alias, name in _ALIASES.items()},
)
