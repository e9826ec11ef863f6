"""Defines what the rest of the project knows about a family's prompts."""

import abc
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from omnijax.options import Options
from omnijax.text import splitting
from omnijax.text.rewriting import Rewritten
from omnijax.text.tokenizer import AnyTokenizer

SpeakerCodes = Sequence[np.ndarray | None]
"""Holds codes [frames, Q] for each speaker, or None for one who has no clip."""


class Prompt(NamedTuple):
    """Holds a talker's input for one piece of text."""

    rows: np.ndarray  # int32 [rows, 1 + Q]
    primer: np.ndarray  # int32 [frames, Q]: what the speech continues. The codec hears it first, unplayed
    unplayed: int = 0  # how many frames of the primer the talker has still to draw
    later_ids: Sequence[int] = ()  # the text ids of the rows after the prompt
    carried_rows: int = 0  # the first rows, which earlier turns had too
    shared_rows: int = 0  # the first rows, which every prompt in this voice has
    audio_rows: int | None = None  # how many rows hold a frame, if a text row's codes do not tell it from those
    redrawn: np.ndarray | None = None  # the frames after the primer of what the speech continues, if it has more


class Layout(NamedTuple):
    """Holds a prompt and its speech as the rows that the backbone reads, up to those that end the speech."""

    rows: np.ndarray  # int32 [rows, 1 + Q]
    learnt: np.ndarray  # bool, of the same shape: the entries that the authors' loss counts
    places: np.ndarray  # int32 [frames, Q]: the row that holds each code

    @classmethod
    def of(cls, prompt: Prompt, later: np.ndarray, frames: np.ndarray, delays: np.ndarray | int = 0) -> "Layout":
        """Puts the rows `later` after a prompt. Frame f lies in row f of them, or for each codebook `delays` later."""
        rows, codebooks = np.vstack([prompt.rows, later]).astype(np.int32), np.arange(frames.shape[1])
        places = (len(prompt.rows) + np.indices(frames.shape)[0] + delays).astype(np.int32)
        learnt = np.zeros(rows.shape, bool)
        learnt[len(prompt.rows) :, 0] = learnt[places, 1 + codebooks] = True
        return cls(rows, learnt, places)


class Turn(NamedTuple):
    """Holds a piece that has been spoken, so that a later prompt can continue from it."""

    text: str
    frames: np.ndarray  # int32 [frames, Q]
    rows: np.ndarray = np.zeros((0, 0), np.int32)  # the part of its prompt that was not carried over
    later_ids: Sequence[int] = ()
    drawn: Sequence[np.ndarray] = ()  # its frames, played or not, if the talker is not steady


class Utterance(NamedTuple):
    """Holds one turn of a conversation that a talker is trained on."""

    role: str  # "user" or "assistant"
    text: str
    frames: np.ndarray  # int32 [frames, Q]


class PromptBuilder(abc.ABC):
    """Builds one family's prompts, and says which options and references the family takes."""

    tokenizer: AnyTokenizer
    defaults: Options  # the authors' sampling settings and frame budget
    takes: frozenset[str] = frozenset()  # the options that it honours, besides those that every model does
    needs: tuple[str, ...] = ()  # those that it cannot do without
    drops: frozenset[str] = frozenset()  # those that its authors' code accepts and leaves out of the prompt
    speakers = 1  # how many references it takes
    is_dialogue = False  # whether the text says which of them speaks
    needs_text = True
    needs_transcript = False  # whether a reference must come with `ref_text`. It is then cloned, and never continued
    spare_steps = 0  # how many steps of one prompt may give nothing to play
    levels_references = True  # whether a clip's loudness is adjusted before it is encoded
    knows_pauses = False  # whether it was taught [pause 1.5s]. For other models the silence is made.
    spells_numbers = False  # whether its authors write numbers out as words by default
    tags: tuple[re.Pattern[str], ...] = ()  # marks of its own in a text, which are neither respelt nor normalised

    piece_length = 600  # letters' worth of a long text in one prompt: about 40 s
    least_cap_s = 4.0  # the time that even the shortest text may take
    turns_remembered = 1  # how many earlier pieces `build` can use
    rows_remembered: float = float("inf")  # and how many of their rows
    converses = False  # whether a new utterance also goes on from them
    clones_first_piece = True  # whether a long text with no voice may take its first piece as the reference

    @abc.abstractmethod
    def build(self, text: str, references: SpeakerCodes, options: Options, before: Sequence[Turn] = ()) -> Prompt:
        """Returns the prompt for `text` in the voices of `references`. The speech goes on from the turns `before`."""

    def lay_out(self, prompt: Prompt, frames: np.ndarray, *, as_drawn: bool = False) -> Layout:
        """Returns the rows of a prompt and then of frames [frames, Q], for scoring and training.

        They are as the authors' training data has them, or `as_drawn`, as the talker would have drawn them.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot lay speech out as rows")

    def lay_out_conversation(self, references: SpeakerCodes, utterances: Sequence[Utterance]) -> Layout:
        """Returns the rows of a conversation, in which the assistant's speech is learnt. The family `converses`."""
        raise NotImplementedError(f"{type(self).__name__} cannot lay a conversation out as rows")

    def pieces(self, text: str, most: int, *, by_sentence: bool) -> list[str]:
        """Cuts a text into pieces of up to `most` letters' worth, one for each prompt."""
        return splitting.pieces(text, most, by_sentence=by_sentence)

    def mark_speakers(self, text: Rewritten) -> None:
        """Writes the other spellings of a speaker's tag as [S1]."""
        return

    def clean(self, text: Rewritten) -> None:
        """Cleans a text before it is cut, as the authors' front end does by default."""
        return

    def cleaned_piece(self, piece: str) -> str:
        """Does the authors' cleaning that must come after the cutting, because it takes sentence ends away."""
        return piece

    def cleaned_options(self, options: Options) -> Options:
        """Returns the options with the authors' cleaning done to those that are text."""
        return options

    def pause_s(self, piece: str) -> float:
        """Returns the seconds of silence between `piece` and the next."""
        return 0


class LivePromptBuilder(PromptBuilder):
    """Builds prompts for a talker that reads a token at each step, and so can begin before the text has ended."""

    lead: int  # how many tokens it must have before its first frame
    cut_context = 64  # how many of the last characters of what it has left uncut `cut` is shown again

    @abc.abstractmethod
    def cut(self, text: str) -> tuple[list[str], str]:
        """Splits text that is still arriving into the parts that can be tokenised now, and the rest."""

    @abc.abstractmethod
    def begin(self, ids: Sequence[int], references: SpeakerCodes, options: Options, before: Sequence[Turn]) -> Prompt:
        """Returns the prompt that ends with `ids`, the first tokens of the text."""


def encode(tokenizer: AnyTokenizer, text: str, options: Options) -> list[int]:
    """Tokenises a user's text. Special tokens in it count as plain text unless the options allow them."""
    return tokenizer.template(text) if options.get("allow_special_tokens") else tokenizer.literal(text)


def text_rows(ids: Sequence[int], num_codebooks: int, pad: int) -> np.ndarray:
    """Returns a row for each text id, with `pad` in place of every code."""
    rows = np.empty((len(ids), 1 + num_codebooks), np.int32)
    rows[:, 0], rows[:, 1:] = ids, pad
    return rows


def audio_rows(text_id: int, codes: np.ndarray) -> np.ndarray:
    """Returns a row for each frame of codes [rows, Q], all with one text id."""
    rows = np.empty((len(codes), 1 + codes.shape[1]), np.int32)
    rows[:, 0], rows[:, 1:] = text_id, codes
    return rows


def clips_of(references: SpeakerCodes) -> list[np.ndarray]:
    """Returns the codes of the speakers who have a clip."""
    return [codes for codes in references if codes is not None]


def check_vocabulary(tokenizer: AnyTokenizer, vocab_size: int) -> None:
    """Raises if the tokenizer has more ids than the text table has rows, which the device would not notice."""
    if tokenizer.size > vocab_size:
        raise ValueError(f"the tokenizer has {tokenizer.size} ids, the text table {vocab_size} rows")
