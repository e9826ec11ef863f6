"""Builds the Local talker's prompts. Each part is tokenised alone, as the authors do: joining them changes the ids."""

import functools
from collections.abc import Sequence

import numpy as np

from omnijax.families.moss_local.model import LocalTalker
from omnijax.options import Options
from omnijax.speech import template
from omnijax.speech.prompt import (
    Layout,
    Prompt,
    PromptBuilder,
    SpeakerCodes,
    Turn,
    audio_rows,
    check_vocabulary,
    clips_of,
    encode,
    text_rows,
)
from omnijax.text.tokenizer import AnyTokenizer

_FORM = template.FIELD_LINES + template.TEXT_LABEL
_CHANGING_FIELDS = template.FIELDS.keys() - {"language"}


class LocalPrompts(PromptBuilder):
    """Builds Local's prompts: plain with no reference, a clone with some, a continuation with one and `ref_text`."""

    takes = frozenset({*template.FIELDS, "ref_text"})
    speakers = 16

    def __init__(self, model: LocalTalker, tokenizer: AnyTokenizer) -> None:
        check_vocabulary(tokenizer, model.config.vocab_size)
        self.tokenizer = tokenizer
        self.defaults = Options(temperature=1.7, top_k=25, top_p=0.8, repetition_penalty=1.0, max_frames=4096)
        # A model whose tokenizer lacks or drops the tag's characters, as the built-in voice's does, never learnt it.
        self.knows_pauses = not tokenizer.unknown_characters("[pause 1.5s]") and all(map(tokenizer.literal, "[]"))
        self._tokens, self._num_codebooks = model.config.tokens, model.num_codebooks
        tokens, ids = self._tokens, tokenizer.template
        self._text_rows = functools.partial(text_rows, num_codebooks=model.num_codebooks, pad=tokens.audio_pad)
        self._head = self._text_rows([tokens.turn_start, *ids("user\n"), *ids(template.OPENING)])
        self._no_reference = self._text_rows(ids("None"))
        self._around_a_reference = self._text_rows([tokens.audio_start]), self._text_rows([tokens.audio_end])
        self._form = functools.lru_cache(4)(self._form_rows)  # Most requests fill it in alike.
        self._tail = self._text_rows(
            [
                *ids(template.CLOSING),
                tokens.turn_end,
                *ids("\n"),
                tokens.turn_start,
                *ids("assistant\n"),
                tokens.audio_start,
            ]
        )

    def build(self, text: str, references: SpeakerCodes, options: Options, before: Sequence[Turn] = ()) -> Prompt:
        """Returns the prompt for `text`.

        After an earlier piece, it is the prompt that would have made both, with that piece's frames in it.
        """
        primer = np.zeros((0, self._num_codebooks), np.int32)
        if before:
            primer, text = before[-1].frames, f"{before[-1].text} {text}"
        elif (transcript := options.get("ref_text") or "").strip():
            primer, references, text = template.continued_clip(references), [], self._joined(transcript, text)

        parts, start, end = [], *self._around_a_reference
        for codes in clips_of(references):
            parts += [start, audio_rows(self._tokens.user_slot, codes), end]
        form = self._form(bool(options.get("allow_special_tokens")), *template.field_values(options))
        words = self._text_rows(encode(self.tokenizer, text, options))
        spoken = audio_rows(self._tokens.assistant_slot, primer)
        voice = np.concatenate([self._head, *(parts or [self._no_reference])])
        # Fields such as a duration change from request to request, while the voice stays.
        shared = len(voice) + len(form) * options.keys().isdisjoint(_CHANGING_FIELDS)
        has_voice = bool(parts or (len(primer) and not before))
        return Prompt(np.concatenate([voice, form, words, self._tail, spoken]), primer, shared_rows=shared * has_voice)

    def lay_out(self, prompt: Prompt, frames: np.ndarray, *, as_drawn: bool = False) -> Layout:
        tokens = self._tokens
        later = np.vstack([audio_rows(tokens.assistant_slot, frames), self._text_rows([tokens.audio_end])])
        return Layout.of(prompt, later, frames)

    def _joined(self, transcript: str, text: str) -> str:
        """Returns a reference's transcript followed by the text to speak."""
        return f"{transcript.strip()} {text}"

    def _form_rows(self, trusted: bool, *values: str) -> np.ndarray:
        """Returns the rows of the filled-in form. Special tokens in `values` count only if they are `trusted`."""
        ids = self.tokenizer.template(_FORM.format(*values)) if trusted else self.tokenizer.filled(_FORM, values)
        return self._text_rows(ids)
