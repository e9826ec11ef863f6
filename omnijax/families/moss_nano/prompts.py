"""Builds the Nano talker's prompts, which are Local's with every field left empty."""

import re
from collections.abc import Sequence

import numpy as np

from omnijax.errors import InputError
from omnijax.families.moss_local.model import LocalTalker
from omnijax.families.moss_local.prompts import LocalPrompts
from omnijax.families.moss_nano import chunks as nano_chunks
from omnijax.families.moss_nano.cleaning import clean
from omnijax.options import Options
from omnijax.speech.prompt import Layout, Prompt, SpeakerCodes, Turn, clips_of
from omnijax.text import splitting
from omnijax.text.rewriting import Rewritten
from omnijax.text.tokenizer import AnyTokenizer

CHUNK_TOKENS = 75

_JOINED_LINES = re.compile(r"(?<=[a-z][.!?])(?=[A-Z][a-z ])")  # The cleaning leaves no space between them.


class NanoPrompts(LocalPrompts):
    """Builds Nano's prompts. As in its authors' code, each piece of a long text stands alone, with a pause after it."""

    takes = frozenset({"ref_text", "num_codebooks"})
    speakers = 1
    levels_references = False
    turns_remembered = 0
    spells_numbers = True

    def __init__(self, model: LocalTalker, tokenizer: AnyTokenizer) -> None:
        super().__init__(model, tokenizer)
        self.knows_pauses = False
        self.defaults = Options(temperature=0.8, top_k=25, top_p=0.95, repetition_penalty=1.2, max_frames=375)

    def build(self, text: str, references: SpeakerCodes, options: Options, before: Sequence[Turn] = ()) -> Prompt:
        """Returns the prompt for `text`. Codebooks that are not asked for are left out of the reference too."""
        if (used := options.get("num_codebooks") or self._num_codebooks) > self._num_codebooks:
            raise InputError(f"num_codebooks must be from 1 to {self._num_codebooks}, not {used}", "num_codebooks")
        return super().build(text, [self._padded(codes[:, :used]) for codes in clips_of(references)], options)

    def lay_out(self, prompt: Prompt, frames: np.ndarray, *, as_drawn: bool = False) -> Layout:
        """Returns the rows of a prompt and its frames, which may have only the first codebooks."""
        layout = super().lay_out(prompt, self._padded(frames))
        layout.learnt[:, 1:] &= layout.rows[:, 1:] != self._tokens.audio_pad
        return layout

    def pieces(self, text: str, most: int, *, by_sentence: bool) -> list[str]:
        """Cuts a text into pieces by their count of tokens, and not of letters."""
        parts = [text]
        if by_sentence:
            parts = splitting.pieces(_JOINED_LINES.sub(" ", text), most, by_sentence=True)
        cut = (nano_chunks.chunks(part, self._count_tokens, CHUNK_TOKENS, keeps_numbers=True) for part in parts)
        return [chunk for chunks in cut for chunk in chunks]

    def clean(self, text: Rewritten) -> None:
        clean(text)

    def cleaned_options(self, options: Options) -> Options:
        """Cleans a reference's transcript as the text is cleaned."""
        clean(transcript := Rewritten(options.get("ref_text") or ""))
        return {**options, "ref_text": transcript.text} if transcript.text else options

    def pause_s(self, piece: str) -> float:
        """Returns the seconds of silence after `piece`, which are longer if it has only a few words."""
        return 0.4 if len(piece.split()) <= 4 else 0.24

    def _padded(self, codes: np.ndarray) -> np.ndarray:
        """Returns codes with the pad in each codebook that they lack."""
        missing = self._num_codebooks - codes.shape[1]
        return np.pad(codes, ((0, 0), (0, missing)), constant_values=self._tokens.audio_pad)

    def _count_tokens(self, text: str) -> int:
        return len(self.tokenizer.literal(text))

    def _joined(self, transcript: str, text: str) -> str:
        return transcript + text
