"""Builds the Delay talkers' prompts. Text is tokenised whole between control tokens, as tokens merge across fields."""

import functools
import re
from collections.abc import Sequence

import numpy as np

from omnijax.errors import InputError
from omnijax.families.moss_delay import cleaning
from omnijax.families.moss_delay.model import DelayTalker
from omnijax.families.moss_delay.normalising import normalised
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
    text_rows,
)
from omnijax.text.rewriting import Rewritten
from omnijax.text.tokenizer import AnyTokenizer

_SPEAKER = re.compile(r"\[S\d\]")


class DelayPrompts(PromptBuilder):
    """Builds MOSS-TTS's prompts: plain with no reference, a clone with some, a continuation with one and `ref_text`."""

    takes = frozenset({*template.FIELDS, "ref_text", "prefix_codes"})
    speakers = 5
    _sampling = Options(temperature=1.7, top_p=0.8, top_k=25, repetition_penalty=1.0, max_frames=4096)
    _form = template.FIELD_LINES + template.TEXT_LABEL + "{}" + template.CLOSING

    def __init__(self, model: DelayTalker, tokenizer: AnyTokenizer) -> None:
        check_vocabulary(tokenizer, model.config.vocab_size)
        self.tokenizer, self.defaults = tokenizer, {**self._sampling, "stop_temperature": 1.5}
        self._tokens, self._num_codebooks, self._pad = model.config.tokens, model.num_codebooks, model.codebook_size
        self._rows = functools.partial(text_rows, num_codebooks=model.num_codebooks, pad=self._pad)
        # The first frame takes Q steps, and a continuation draws up to Q again. The rest allows for a pause in text.
        self.spare_steps = 2 * model.num_codebooks + 32

    def build(
        self, text: str | None, references: SpeakerCodes, options: Options, before: Sequence[Turn] = ()
    ) -> Prompt:
        """Returns the prompt for `text`.

        A prefix is cut off before its last rows, so its last frames are drawn again.
        """
        tokens, prefix = self._tokens, options.get("prefix_codes")
        if before:
            prefix, text = before[-1].frames, f"{before[-1].text} {text}"
        elif transcript := (options.get("ref_text") or "").strip():
            text = self._joined(transcript, text or "")
            if prefix is None:
                prefix, references = self._continued(references)

        blocks, pending = [self._rows([tokens.turn_start])], "user\n" + template.OPENING
        for index, (label, codes) in enumerate(self._reference_entries(references)):
            pending += "\n" * bool(index) + label
            if codes is not None:
                blocks += [
                    self._rows([*self.tokenizer.template(pending), tokens.audio_start]),
                    audio_rows(tokens.user_slot, self._delayed(codes)),
                ]
                blocks.append(self._rows([tokens.audio_end]))
                pending = ""
        shared = sum(map(len, blocks)) if clips_of(references) else 0
        kept: Options = {name: value for name, value in options.items() if name not in self.drops}  # type: ignore[assignment]
        values = [*template.field_values(kept), "None" if text is None else self._cleaned(text, options)]
        if options.get("allow_special_tokens"):
            ids = self.tokenizer.template((pending + self._form).format(*values))
        else:
            ids = self.tokenizer.filled(pending + self._form, values)
        ids += [
            tokens.turn_end,
            *self.tokenizer.template("\n"),
            tokens.turn_start,
            *self.tokenizer.template("assistant\n"),
        ]
        blocks.append(self._rows(ids))
        if prefix is None:
            return Prompt(np.concatenate(blocks), np.zeros((0, self._num_codebooks), np.int32), shared_rows=shared)
        blocks += [self._rows([tokens.audio_start]), audio_rows(tokens.speaking, self._delayed(prefix)[: len(prefix)])]
        primer = prefix[: max(len(prefix) - self._num_codebooks + 1, 0)]
        # The authors cut one frame more than the prefix from the sound.
        redrawn = prefix[len(primer) :]
        return Prompt(np.concatenate(blocks), primer, unplayed=len(redrawn) + 1, shared_rows=shared, redrawn=redrawn)

    def lay_out(self, prompt: Prompt, frames: np.ndarray, *, as_drawn: bool = False) -> Layout:
        """Returns the rows of a prompt and its block of speech.

        The talker draws its last frame's first code in a `closing` row. In training data that is a `speaking` row.
        """
        tokens, codebooks = self._tokens, np.arange(self._num_codebooks)
        opening = self._rows([tokens.audio_start] if prompt.redrawn is None else [])
        prefix = prompt.primer if prompt.redrawn is None else np.vstack([prompt.primer, prompt.redrawn])
        block = audio_rows(tokens.closing, self._delayed(np.vstack([prefix, frames]))[len(prefix) :])
        block[: len(frames) - as_drawn, 0] = tokens.speaking
        ending = self._rows([tokens.audio_end, tokens.turn_end, *self.tokenizer.template("\n")])
        return Layout.of(prompt, np.vstack([opening, block, ending]), frames, len(opening) + codebooks)

    def _reference_entries(self, references: SpeakerCodes) -> list[tuple[str, np.ndarray | None]]:
        """Returns the label and codes of each entry in the prompt's list of references."""
        return [(f"[S{i}]:\n", codes) for i, codes in enumerate(references, 1) if codes is not None] or [("None", None)]

    def _continued(self, references: SpeakerCodes) -> tuple[np.ndarray, SpeakerCodes]:
        """Returns the codes that `ref_text` transcribes, and the references that stay in the prompt."""
        return template.continued_clip(references), []

    def _joined(self, transcript: str, text: str) -> str:
        """Returns a reference's transcript followed by the text to speak."""
        return f"{transcript} {text}"

    def _cleaned(self, text: str, options: Options) -> str:
        """Returns the text as this variant expects it, which by default is unchanged."""
        return text

    def _delayed(self, codes: np.ndarray) -> np.ndarray:
        """Shifts codebook k of codes [frames, Q] down by k rows, into a padded [frames + Q - 1, Q]."""
        count = self._num_codebooks
        delayed = np.full((len(codes) + count - 1, count), self._pad, np.int32)
        delayed[np.arange(len(codes))[:, None] + np.arange(count), np.arange(count)] = codes
        return delayed


class NormalisingPrompts(DelayPrompts):
    """Builds MOSS-TTS-v1.5's prompts, whose text is normalised first."""

    knows_pauses = True

    def _cleaned(self, text: str, options: Options) -> str:
        return text if options.get("normalize") is False else normalised(text)


class DialoguePrompts(DelayPrompts):
    """Builds MOSS-TTSD's prompts, whose text has [S1], [S2] and so on before each speaker's lines."""

    drops = frozenset({"duration_frames"})
    takes = DelayPrompts.takes - drops
    is_dialogue = True
    piece_length = 1300  # so that the piece before has every speaker in it
    clones_first_piece = False
    _sampling = Options(temperature=1.1, top_p=0.9, top_k=50, repetition_penalty=1.1, max_frames=8192)
    _form = template.FIELD_LINES + "\n- Scene:\nNone" + template.TEXT_LABEL + "{}" + template.CLOSING

    def pieces(self, text: str, most: int, *, by_sentence: bool) -> list[str]:
        """Cuts a dialogue into pieces. One that begins within a speaker's lines gets that speaker's tag."""
        pieces, speaker = [], ""
        for piece in super().pieces(text, most, by_sentence=by_sentence):
            if (tags := _SPEAKER.findall(piece)) and piece.endswith(tags[-1]):
                piece = piece.removesuffix(tags[-1]).rstrip()
            if piece:
                pieces.append(piece if _SPEAKER.match(piece) or not speaker else f"{speaker} {piece}")
            speaker = tags[-1] if tags else speaker
        if not pieces:
            raise InputError("there is no text to speak", "text")
        return pieces

    def mark_speakers(self, text: Rewritten) -> None:
        text.unwrap(r"\[(\d+)\]", "[S", "]")

    def cleaned_piece(self, piece: str) -> str:
        return cleaning.dialogue(piece)

    def cleaned_options(self, options: Options) -> Options:
        """Cleans the references' transcript as the text is cleaned."""
        transcript = cleaning.dialogue(options.get("ref_text") or "")
        return {**options, "ref_text": transcript} if transcript else options

    def _reference_entries(self, references: SpeakerCodes) -> list[tuple[str, np.ndarray | None]]:
        entries = [(f"[S{i}]: None" if codes is None else f"[S{i}]:\n", codes) for i, codes in enumerate(references, 1)]
        return entries or [("None", None)]

    def _continued(self, references: SpeakerCodes) -> tuple[np.ndarray, SpeakerCodes]:
        return np.concatenate(clips_of(references) or [template.continued_clip(references)]), references

    def _joined(self, transcript: str, text: str) -> str:
        return f"{'' if _SPEAKER.match(transcript) else '[S1] '}{transcript} {text}"


class SoundEffectPrompts(DelayPrompts):
    """Builds MOSS-SoundEffect's prompts, in which `ambient_sound` describes the sound."""

    takes = frozenset({"ambient_sound", "duration_frames"})
    needs = ("ambient_sound",)
    speakers = 0
    needs_text = False
    least_cap_s = 60.0
    turns_remembered = 0
    clones_first_piece = False
    _sampling = Options(temperature=1.5, top_p=0.6, top_k=50, repetition_penalty=1.2, max_frames=4096)

    def pieces(self, text: str, most: int, *, by_sentence: bool) -> list[str]:
        """Returns the text as one piece, since a sound is made from one prompt."""
        return [text]


class VoiceDesignPrompts(DelayPrompts):
    """Builds MOSS-VoiceGenerator's prompts, in which `instructions` describes the speaker."""

    takes = frozenset({"instructions", "language"})
    needs = ("instructions",)
    speakers = 0
    clones_first_piece = False
    _sampling = Options(temperature=1.5, top_p=0.6, top_k=50, repetition_penalty=1.1, max_frames=4096)

    def cleaned_piece(self, piece: str) -> str:
        return cleaning.designed_text(piece)

    def cleaned_options(self, options: Options) -> Options:
        """Cleans the description of the speaker, unless nothing would be left of it."""
        instructions = cleaning.description(options.get("instructions") or "")
        return {**options, "instructions": instructions} if instructions else options
