"""Checks a user's text and options against a model, and makes the engine's request from them."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from omnijax.engine.request import Request
from omnijax.errors import InputError
from omnijax.options import Options, checked_options, is_text
from omnijax.text.prompt import PromptBuilder

_CHARACTERS_IN_A_NOTICE = 20


class RequestMaker:
    """Holds what one model expects: its prompts, its defaults and its limits."""

    def __init__(
        self, prompts: PromptBuilder, defaults: Options, context_rows: int, max_text_chars: int | None
    ) -> None:
        self.prompts, self.context_rows, self.max_text_chars = prompts, context_rows, max_text_chars
        self.defaults: Options = {**prompts.defaults, **defaults}

    def make(self, text: str, references: Sequence[np.ndarray], options: Mapping[str, Any]) -> Request:
        """One prompt, with the text as it is. Speech ends with "length" at `max_frames` or when the context is full."""
        if not is_text(text):
            raise InputError(f"the text must be a string of valid Unicode, not {text!r:.60}", "text")
        chosen: Any = {**self.defaults, **checked_options(options)}
        rows, primer = self.prompts.build(text, references, chosen)
        if len(rows) >= self.context_rows:
            raise InputError(
                f"the prompt takes {len(rows)} rows (one for each token, and each frame of a reference), and this "
                f"model holds {self.context_rows} including the speech; send the text in shorter pieces",
                "text",
            )
        greedy = chosen.get("greedy", False)
        return Request(
            rows=rows,
            primer=primer,
            max_frames=min(int(chosen["max_frames"]), self.context_rows - len(rows)),
            seed=int(chosen.get("seed", secrets.randbits(63))) % 2**64,
            temperature=0 if greedy else chosen["temperature"],
            top_k=min(int(chosen["top_k"]), 2**31 - 1),
            top_p=chosen["top_p"],
            repetition_penalty=chosen["repetition_penalty"],
            stop_temperature=0 if greedy else 1,
            notices=self._notices(text),
        )

    def _notices(self, text: str) -> tuple[str, ...]:
        notices = []
        if unknown := self.prompts.tokenizer.unknown_characters(text):
            shown = unknown[:_CHARACTERS_IN_A_NOTICE]
            notices.append(f"this model cannot read {shown!r}, and will skip or garble those characters")
        if self.max_text_chars and len(text) > self.max_text_chars:
            notices.append(
                f"this model speaks up to {self.max_text_chars} characters well, and the text has {len(text)}; "
                "send it a sentence at a time"
            )
        return tuple(notices)
