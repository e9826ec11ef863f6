"""A checkpoint's tokenizer, used so that users' text stays text."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from omnijax.errors import CheckpointError


class Tokenizer:
    """Added tokens, such as <|im_end|>, are recognised in a template and spelt out in what a user wrote."""

    def __init__(self, path: Path) -> None:
        try:
            definition = json.loads(path.read_bytes()) | {"truncation": None, "padding": None}
            self._full = _compiled(definition)
            self._plain = _compiled(definition | {"added_tokens": []})
        except Exception as error:  # tokenizers raises a bare Exception.
            raise CheckpointError(f"cannot read the tokenizer {path}: {error}") from None
        self._added = {token["id"]: token["content"] for token in definition.get("added_tokens", [])}
        vocabulary = definition["model"]["vocab"]
        by_name = vocabulary if isinstance(vocabulary, dict) else {}
        self._unknown = by_name.get(definition["model"].get("unk_token"))
        self._is_unknown = functools.lru_cache(4096)(lambda character: self._unknown in self.literal(character))
        self.size = 1 + max([len(vocabulary) - 1, *by_name.values(), *self._added])

    def template(self, text: str) -> list[int]:
        """Ids of trusted text."""
        return _ids(self._full, text)

    def literal(self, text: str) -> list[int]:
        """Ids of a user's text."""
        return _ids(self._plain, text)

    def filled(self, template: str, values: Sequence[str]) -> list[int]:
        """Ids of `template` with a user's values in its {} places.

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

    def unknown_characters(self, text: str) -> str:
        """The characters of `text` that the vocabulary has no token for, each once."""
        if self._unknown is None:
            return ""
        return "".join(filter(self._is_unknown, dict.fromkeys(text)))


def _compiled(definition: dict[str, Any]) -> Any:
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
    # From tokenizers 1.0 on, only a compiled tokenizer can encode.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False).ids)
