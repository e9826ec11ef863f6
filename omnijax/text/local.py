"""Prompts of the Local talker. Each piece is tokenised alone, as the authors do: joining them changes the ids."""

from collections.abc import Sequence

import numpy as np

from omnijax.errors import InputError
from omnijax.models.local import LocalTalker
from omnijax.options import Options
from omnijax.text.prompt import Prompt, PromptBuilder, Turn
from omnijax.text.tokenizer import Tokenizer

_FIELDS = {
    "instructions": "Instruction",
    "duration_frames": "Tokens",
    "quality": "Quality",
    "sound_event": "Sound Event",
    "ambient_sound": "Ambient Sound",
    "language": "Language",
}
_FIELDS_TEMPLATE = "".join(f"\n- {label}:\n{{}}" for label in _FIELDS.values()) + "\n- Text:\n"


class LocalPrompts(PromptBuilder):
    """Plain without a reference, a clone with references, and a continuation with one and its `ref_text`."""

    def __init__(self, model: LocalTalker, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.defaults = Options(temperature=1.7, top_k=25, top_p=0.8, repetition_penalty=1.0, max_frames=4096)
        self._tokens, self._num_codebooks = model.config.tokens, model.num_codebooks
        if tokenizer.size > model.config.vocab_size:
            raise ValueError(f"the tokenizer has {tokenizer.size} ids, the text table {model.config.vocab_size} rows")
        t, ids = self._tokens, tokenizer.template
        self._head = self._text_rows([t.turn_start, *ids("user\n"), *ids("<user_inst>\n- Reference(s):\n")])
        self._no_reference = self._text_rows(ids("None"))
        self._tail = self._text_rows(
            [*ids("\n</user_inst>"), t.turn_end, *ids("\n"), t.turn_start, *ids("assistant\n"), t.audio_start]
        )

    def build(
        self, text: str, references: Sequence[np.ndarray], options: Options, before: Sequence[Turn] = ()
    ) -> Prompt:
        """After an earlier piece, the prompt is the one that would have made both, with that piece's frames in it."""
        if options.get("num_codebooks", self._num_codebooks) != self._num_codebooks:
            raise InputError(f"this model always draws {self._num_codebooks} codebooks", "num_codebooks")
        primer = np.zeros((0, self._num_codebooks), np.int32)
        if before:
            primer, text = before[-1].frames, f"{before[-1].text} {text}"
        elif transcript := (options.get("ref_text") or "").strip():
            if len(references) != 1:
                raise InputError(f"ref_text needs exactly one reference clip, not {len(references)}", "ref_text")
            primer, references, text = references[0], [], f"{transcript} {text}"

        values = [str(options.get(name, "")).strip() or "None" for name in _FIELDS]
        if options.get("allow_special_tokens"):
            ids = self.tokenizer.template(_FIELDS_TEMPLATE.format(*values)) + self.tokenizer.template(text)
        else:
            ids = self.tokenizer.filled(_FIELDS_TEMPLATE, values) + self.tokenizer.literal(text)
        voices = [self._reference_rows(codes) for codes in references] or [self._no_reference]
        spoken = _audio_rows(self._tokens.assistant_slot, primer)
        return Prompt(np.concatenate([self._head, *voices, self._text_rows(ids), self._tail, spoken]), primer)

    def _reference_rows(self, codes: np.ndarray) -> np.ndarray:
        start, end = self._text_rows([self._tokens.audio_start, self._tokens.audio_end])
        return np.vstack([start, _audio_rows(self._tokens.user_slot, codes), end])

    def _text_rows(self, ids: Sequence[int]) -> np.ndarray:
        rows = np.full((len(ids), 1 + self._num_codebooks), self._tokens.audio_pad, np.int32)
        rows[:, 0] = ids
        return rows


def _audio_rows(text_id: int, codes: np.ndarray) -> np.ndarray:
    return np.insert(codes.astype(np.int32), 0, text_id, axis=1)
