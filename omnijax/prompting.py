"""Checks a user's text and options against a model, and makes the engine's request from them."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from omnijax.engine.request import Request
from omnijax.errors import InputError
from omnijax.options import Options, checked_options, is_text
from omnijax.text.prompt import PromptBuilder, Turn

_CHARACTERS_IN_A_NOTICE = 20
_PIECE_LENGTH = 600  # about 40 s
_CONTEXT_ROWS_PER_LETTER = 6  # for two pieces' text and speech, and a reference
_PRIMER_FRAMES = 16  # of an earlier piece: enough for the codec to join the two smoothly


class RequestMaker:
    """Holds what one model expects: its prompts, its defaults and its limits."""

    def __init__(
        self, prompts: PromptBuilder, defaults: Options, context_rows: int, max_text_chars: int | None
    ) -> None:
        self.prompts, self.context_rows, self.max_text_chars = prompts, context_rows, max_text_chars
        self.defaults: Options = {**prompts.defaults, **defaults}
        self.piece_length = min(max_text_chars or _PIECE_LENGTH, max(context_rows // _CONTEXT_ROWS_PER_LETTER, 1))

    def check_text(self, text: str) -> None:
        """Raises unless there is something to say."""
        _check_unicode(text)
        if not text.strip():
            raise InputError("there is no text to speak", "text")

    def make(
        self, text: str, references: Sequence[np.ndarray], options: Mapping[str, Any], before: Sequence[Turn] = ()
    ) -> Request:
        """One prompt, with the text as it is. Speech ends with "length" at `max_frames` or when the context is full."""
        _check_unicode(text)
        chosen: Any = {**self.defaults, **checked_options(options)}
        if chosen.get("ref_mode") == "clone":
            chosen.pop("ref_text", None)
        elif chosen.get("ref_mode") and not chosen.get("ref_text", "").strip():
            raise InputError("ref_mode continuation needs the reference's transcript, ref_text", "ref_mode")
        rows, primer = self.prompts.build(text, references, chosen, before)
        if len(rows) >= self.context_rows and 2 * (frames := sum(map(len, references))) > len(rows):
            raise InputError(
                f"the reference is too long for this model: it takes {frames} of the {self.context_rows} rows that "
                "the model holds, speech included; 3 to 30 s works best",
                "ref_audio",
            )
        if len(rows) >= self.context_rows:
            raise InputError(
                f"the prompt takes {len(rows)} rows (one for each token, and each frame of a reference), and this "
                f"model holds {self.context_rows} including the speech; send the text in shorter pieces",
                "text",
            )
        greedy = chosen.get("greedy", False)
        return Request(
            rows=rows,
            primer=primer[-_PRIMER_FRAMES:] if before else primer,
            max_frames=min(int(chosen["max_frames"]), self.context_rows - len(rows)),
            seed=int(chosen.get("seed", secrets.randbits(63))) % 2**64,
            temperature=0 if greedy else chosen["temperature"],
            top_k=min(int(chosen["top_k"]), 2**31 - 1),
            top_p=chosen["top_p"],
            repetition_penalty=chosen["repetition_penalty"],
            stop_temperature=0 if greedy else chosen.get("stop_temperature", 1),
            notices=self.notices(text),
            audio_rows=int(np.sum(rows[:, 1] != rows[0, 1])),  # Every prompt opens with a row of text.
        )

    def notices(self, text: str, *, one_prompt: bool = True) -> tuple[str, ...]:
        """What the user should know about how the text will come out."""
        notices = []
        if unknown := self.prompts.tokenizer.unknown_characters(text):
            shown = unknown[:_CHARACTERS_IN_A_NOTICE]
            notices.append(f"this model cannot read {shown!r}, and will skip or garble those characters")
        if one_prompt and self.max_text_chars and len(text) > self.max_text_chars:
            notices.append(
                f"this model speaks up to {self.max_text_chars} characters well, and the text has {len(text)}; "
                "send it a sentence at a time"
            )
        return tuple(notices)


def _check_unicode(text: str) -> None:
    if not is_text(text):
        raise InputError(f"the text must be a string of valid Unicode, not {text!r:.60}", "text")
