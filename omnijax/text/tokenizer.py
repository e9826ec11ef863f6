"""Tokenises with a checkpoint's tokenizer, so that what a user wrote never becomes a control token."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from omnijax.errors import CheckpointError

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A byte-level vocabulary spells a printable byte as itself, and the others with the characters from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTES = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class Tokenizer:
    """Tokenises with a tokenizer.json, or with Qwen's vocab.json and the files beside it.

    Added tokens, such as <|im_end|>, are recognised in a template and spelt out in what a user wrote.
    """

    def __init__(self, path: Path) -> None:
        try:
            definition: dict[str, Any] = (
                _qwen_definition(path) if path.name == "vocab.json" else json.loads(path.read_bytes())
            ) | {
                "truncation": None,
                "padding": None,
            }
            self._full = compile_tokenizer(definition)
            self._plain = compile_tokenizer(definition | {"added_tokens": []})
        except Exception as error:  # tokenizers raises a bare Exception.
            raise CheckpointError(f"cannot read the tokenizer {path}: {error}") from None
        self._added = {token["id"]: token["content"] for token in definition.get("added_tokens", [])}
        vocabulary = definition["model"]["vocab"]
        self.controls = frozenset(token["id"] for token in definition.get("added_tokens", []) if token.get("special"))
        self._by_name = by_name = vocabulary if isinstance(vocabulary, dict) else {}
        self._unknown = by_name.get(definition["model"].get("unk_token"))
        self._is_unknown = functools.lru_cache(4096)(lambda character: self._unknown in self.literal(character))
        self.size = 1 + max([len(vocabulary) - 1, *by_name.values(), *self._added])

    def template(self, text: str) -> list[int]:
        """Returns the ids of trusted text, in which added tokens are recognised."""
        return _ids(self._full, text)

    def literal(self, text: str) -> list[int]:
        """Returns the ids of a user's text, in which added tokens are spelt out."""
        return _ids(self._plain, text)

    def filled(self, template: str, values: Sequence[str]) -> list[int]:
        """Returns the ids of `template` with a user's values in its {} places.

        The whole is tokenised at once, because tokens merge across the joins. Only where a value spells
        an added token is the text cut, to spell that token out.
        """
        ids: list[int] = []
        pending, *between = template.split("{}")
        for value, after in zip(values, between, strict=True):
            if any(spelling in value for spelling in self._added.values()):
                ids += self.template(pending) + self.literal(value)
                pending = after
            else:
                pending += value + after
        return ids + self.template(pending)

    def bytes_of(self, token: int) -> bytes:
        """Returns the UTF-8 of a byte-level vocabulary's token, which may be part of a character.

        A control token has none, and nor has an id that the vocabulary lacks.
        """
        if token in self._added:
            return b"" if token in self.controls else self._added[token].encode()
        return spelt_bytes(self._spellings.get(token, ""))

    @functools.cached_property
    def _spellings(self) -> dict[int, str]:
        return {token: spelling for spelling, token in self._by_name.items()}

    def unknown_characters(self, text: str) -> str:
        """Returns the characters of `text` that the vocabulary has no token for, each once."""
        if self._unknown is None:
            return ""
        return "".join(filter(self._is_unknown, dict.fromkeys(text)))


class SentencePieceTokenizer:
    """Tokenises with a SentencePiece model.

    Its control tokens, the pieces in angle brackets, are recognised in a template and spelt out in what a user wrote.
    """

    def __init__(self, path: Path) -> None:
        import sentencepiece

        try:
            self._model = model = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
            self.size = model.get_piece_size()
            pieces = model.id_to_piece(list(range(self.size)))
        except (OSError, RuntimeError) as error:
            raise CheckpointError(f"cannot read the tokenizer {path}: {error}") from None
        self._spelt = {
            index: [byte for character in piece for byte in self._spell(character)]
            for index, piece in enumerate(pieces)
            if re.fullmatch("<.+>", piece) and not (model.is_byte(index) or model.is_unknown(index))
        }

    def template(self, text: str) -> list[int]:
        """Returns the ids of trusted text, in which control tokens are recognised."""
        return self._model.encode(text)

    def literal(self, text: str) -> list[int]:
        """Returns the ids of a user's text, in which control tokens are spelt out.

        They are spelt out after tokenising, since normalising can make a control token too.
        """
        return [spelt for index in self.template(text) for spelt in self._spelt.get(index, (index,))]

    def filled(self, template: str, values: Sequence[str]) -> list[int]:
        """Returns the ids of `template`, which must hold no control token, with a user's values in its {} places."""
        return self.literal(template.format(*values))

    def unknown_characters(self, text: str) -> str:
        """Returns the characters of `text` that the vocabulary has no token for, each once."""
        return "".join(c for c in dict.fromkeys(text) if self._model.unk_id() in self._model.encode(c))

    def _spell(self, character: str) -> list[int]:
        if not self._model.is_unknown(index := self._model.piece_to_id(character)):
            return [index]
        return [self._model.piece_to_id(f"<0x{byte:02X}>") for byte in character.encode()]


AnyTokenizer = Tokenizer | SentencePieceTokenizer


def spelt_bytes(spelling: str) -> bytes:
    """Returns the bytes that a byte-level vocabulary spells in this way."""
    return spelling.translate(_BYTES).encode("latin-1", "replace")


def open_tokenizer(path: Path) -> AnyTokenizer:
    """Opens a tokenizer.model, a tokenizer.json, or a vocab.json with the rest of Qwen's files beside it."""
    return SentencePieceTokenizer(path) if path.suffix == ".model" else Tokenizer(path)


def _qwen_definition(vocabulary: Path) -> dict[str, Any]:
    """Returns what a tokenizer.json would hold, built from Qwen's vocab.json and the files beside it."""
    lines = vocabulary.with_name("merges.txt").read_text("utf-8-sig").split("\n")
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    added = json.loads(vocabulary.with_name("tokenizer_config.json").read_bytes())["added_tokens_decoder"]
    steps = [
        {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False},
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False},
    ]
    return {
        "version": "1.0",
        "added_tokens": [{"id": int(index), **token} for index, token in added.items()],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": json.loads(vocabulary.read_bytes()), "merges": merges},
    }


def compile_tokenizer(definition: dict[str, Any]) -> Any:
    """Returns the tokenizer that the contents of a tokenizer.json define, ready to encode."""
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
    # From tokenizers 1.0 on, only a compiled tokenizer can encode.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False).ids)
