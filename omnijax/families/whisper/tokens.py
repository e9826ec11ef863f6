"""Reads which ids are Whisper's control tokens, and turns text into tokens and back."""

import dataclasses
import json
import re
from collections.abc import Iterable
from typing import Any

from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.config_file import ConfigFile
from omnijax.errors import CheckpointError
from omnijax.families.whisper.model import WhisperConfig
from omnijax.text.tokenizer import compile_tokenizer, spelt_bytes

_LANGUAGE = re.compile(r"<\|([a-z]{2,3})\|>")
_DEFINITIONS = ("tokenizer.json", "vocab.json")
_ENGLISH_END = 50256  # in the vocabulary of the models for English alone


@dataclasses.dataclass(frozen=True)
class Controls:
    """Holds the ids of the control tokens. Text lies below `end`, and times lie above `untimed`."""

    end: int
    start: int
    untimed: int
    languages: tuple[tuple[str, int], ...]  # codes and their ids; none in a model for English alone
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    latest_first_time: int  # in rows of the encoder

    @property
    def transcribe(self) -> int:
        """Returns the token that asks for the speech in its own language."""
        return self.untimed - 4

    @property
    def previous(self) -> int:
        """Returns the token that begins a prompt."""
        return self.untimed - 2

    @property
    def no_speech(self) -> int:
        """Returns the token that follows `start` when nobody speaks."""
        return self.untimed - 1

    @property
    def first_time(self) -> int:
        """Returns the token of a window's start. Each one after it is a row of the encoder later."""
        return self.untimed + 1


class Vocabulary:
    """Tokenises with a checkpoint's tokenizer.json, or its vocab.json and merges.txt. Text never becomes a control."""

    def __init__(self, files: Checkpoint) -> None:
        path = files.file(next((name for name in _DEFINITIONS if name in files.files), _DEFINITIONS[0]))
        try:
            definition = json.loads(path.read_bytes())
            if path.name == "vocab.json":
                definition = _definition(definition, files.file("merges.txt").read_text("utf-8-sig"))
            self.added = {token["content"]: token["id"] for token in definition.get("added_tokens", [])}
            plain: Any = {"added_tokens": [], "post_processor": None, "truncation": None, "padding": None}
            self._tokenizer = compile_tokenizer(definition | plain)
            self._spellings = {index: spelling for spelling, index in definition["model"]["vocab"].items()}
        except Exception as error:  # tokenizers raises a bare Exception.
            raise CheckpointError(f"cannot read the tokenizer {path}: {error}") from None
        self.added |= files.optional_settings("added_tokens.json").values

    def encode(self, text: str) -> list[int]:
        """Returns the tokens of a user's text."""
        return list(self._tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False).ids)

    def bytes_of(self, token: int) -> bytes:
        """Returns the UTF-8 that a text token stands for, which may be part of a character."""
        return spelt_bytes(self._spellings.get(token, ""))

    def decode(self, tokens: Iterable[int]) -> str:
        """Returns the text of some text tokens."""
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")


def read_controls(files: Checkpoint, config: WhisperConfig, vocabulary: Vocabulary) -> Controls:
    """Returns the control tokens that generation_config.json names. An older checkpoint has them in its tokenizer."""
    generation, size = files.optional_settings("generation_config.json"), config.vocab_size
    settings = ConfigFile({**files.config.values, **generation.values}, files.name)
    end, start = (files.config.token(key, vocab_size=size) for key in ("eos_token_id", "decoder_start_token_id"))
    untimed = settings.token(
        "no_timestamps_token_id", vocab_size=size, default=vocabulary.added.get("<|notimestamps|>")
    )
    if not end < start < untimed - 4:
        raise settings.error("its control tokens are not in Whisper's order: end, start, languages, tasks, times")
    named = settings.section("lang_to_id", optional=True).values or vocabulary.added
    languages = [(found[1], token) for name, token in named.items() if (found := _LANGUAGE.fullmatch(name))]
    is_multilingual = settings.get("is_multilingual", default=end != _ENGLISH_END)

    def listed(key: str) -> tuple[int, ...]:
        tokens = settings.get(key, default=[])
        if not isinstance(tokens, list) or not all(isinstance(token, int) for token in tokens):
            raise settings.error(f"{key} must be a list of token ids")
        return tuple(token for token in tokens if 0 <= token < size)

    return Controls(
        end=end,
        start=start,
        untimed=untimed,
        languages=tuple(sorted(pair for pair in languages if is_multilingual and start < pair[1] < untimed)),
        suppressed=listed("suppress_tokens"),
        suppressed_first=listed("begin_suppress_tokens"),
        latest_first_time=settings.integer("max_initial_timestamp_index", default=50, least=0),
    )


def _definition(vocabulary: dict[str, int], merges: str) -> dict[str, Any]:
    """Returns what a tokenizer.json would hold."""
    pairs = [line.split() for line in merges.split("\n") if line.strip() and not line.startswith("#version")]
    return {
        "version": "1.0",
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": pairs},
    }
