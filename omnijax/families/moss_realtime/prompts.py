"""Builds the Realtime talker's prompts: a conversation, in which the text runs twelve tokens ahead of the speech."""

import functools
import re
from collections.abc import Sequence

import numpy as np

from omnijax.errors import InputError
from omnijax.families.moss_realtime.model import RealtimeTalker
from omnijax.options import Options
from omnijax.speech.prompt import (
    Layout,
    LivePromptBuilder,
    Prompt,
    SpeakerCodes,
    Turn,
    Utterance,
    audio_rows,
    check_vocabulary,
    clips_of,
    encode,
    text_rows,
)
from omnijax.text.tokenizer import AnyTokenizer

# The model was trained on these words.
_SYSTEM = (
    "<|im_start|>system\nYou are a highly expressive text-to-speech (TTS) engine developed by Mosi Intelligence. \n"
    "You possess natural language understanding, emotional modeling, and multi-style speech generation capabilities, "
    "allowing you to generate the corresponding speech based on the text given in the assistant.<|im_end|>\n"
)
_VOICE = "<|im_start|>context\nThe assistant section should be synthesized using the following voice timbre:"
_END, _USER, _ASSISTANT = "<|im_end|>\n", "<|im_start|>user\n", "<|im_start|>assistant\n"

_BREAK = re.compile(r"[。！？!?.…,，;；:：—–\-)\]]\s*|\n")
_LEAST_PART_CHARS, _LONG_PART_CHARS = 8, 32


class RealtimePrompts(LivePromptBuilder):
    """Builds Realtime's prompts. Each repeats the earlier turns, so nothing stays on the device between turns."""

    takes = frozenset({"repetition_window", "user_text", "user_codes"})
    lead = 12
    spare_steps = 16
    levels_references = False
    turns_remembered = 1000
    rows_remembered = 2048
    converses = True

    def __init__(self, model: RealtimeTalker, tokenizer: AnyTokenizer) -> None:
        check_vocabulary(tokenizer, model.config.vocab_size)
        self.tokenizer, self._config = tokenizer, model.config
        self.defaults = Options(temperature=0.8, top_k=30, top_p=0.6, repetition_penalty=1.1, repetition_window=50)
        self.defaults["max_frames"] = 1001
        self._rows = functools.partial(text_rows, num_codebooks=model.num_codebooks, pad=model.config.audio_pad)
        self._template_rows = functools.cache(lambda text: self._rows(tokenizer.template(text)))

    def build(self, text: str, references: SpeakerCodes, options: Options, before: Sequence[Turn] = ()) -> Prompt:
        """Returns a prompt with the first tokens of `text`. The rest are its `later_ids`, one for each step."""
        ids = encode(self.tokenizer, text, options)
        return self.begin(ids[: self.lead], references, options, before)._replace(later_ids=ids[self.lead :])

    def begin(self, ids: Sequence[int], references: SpeakerCodes, options: Options, before: Sequence[Turn]) -> Prompt:
        """Returns the prompt that ends with `ids`. The start of speech is marked on the last token's own row."""
        if not ids:
            raise InputError("there is no text to speak", "text")
        config, clips = self._config, clips_of(references)
        system = self._system_rows(clips)
        carried = np.concatenate([system, *map(self._turn_rows, before)])
        user = self._user_rows(options)
        header = [*user, self._template_rows(_END + _ASSISTANT if user or before else _ASSISTANT)]
        rows = np.concatenate([carried, *header, self._rows(ids)])
        rows[-1, 1] = config.audio_start
        primer, shared = np.zeros((0, config.num_codebooks), np.int32), len(system) if clips else 0
        return Prompt(rows, primer, carried_rows=len(carried), shared_rows=shared)

    def lay_out(self, prompt: Prompt, frames: np.ndarray, *, as_drawn: bool = False) -> Layout:
        """Returns the rows of a prompt, its frames and the end mark, beside as much of the text as they reach."""
        config = self._config
        later = np.vstack([audio_rows(config.text_pad, frames), self._rows([config.text_pad])])
        later[: len(prompt.later_ids), 0], later[-1, 1] = prompt.later_ids[: len(later)], config.audio_end
        layout = Layout.of(prompt, later, frames)
        layout.learnt[:, 0], layout.learnt[-1, 1] = False, True
        return layout

    def lay_out_conversation(self, references: SpeakerCodes, utterances: Sequence[Utterance]) -> Layout:
        """Returns the rows of a conversation as the authors train on it. Unlike in serving, turns keep an end mark."""
        rows = self._system_rows(clips_of(references))
        turns: list[Layout] = []
        for index, (role, text, frames) in enumerate(utterances):
            ids, header = self.tokenizer.literal(text), _END * bool(index) + (_USER if role == "user" else _ASSISTANT)
            opening = np.vstack([rows, self._template_rows(header), self._rows(ids[: self.lead])])
            opening[-1, 1] = self._config.audio_start
            turn = self.lay_out(Prompt(opening, frames[:0], later_ids=ids[self.lead :]), frames)
            turns += [turn] * (role != "user")
            rows = np.vstack([turn.rows, self._rows(ids[self.lead + len(frames) + 1 :])])
        learnt = np.zeros_like(turns[-1].learnt)
        for turn in turns:
            learnt[: len(turn.rows)] |= turn.learnt
        return Layout(turns[-1].rows, learnt, np.vstack([turn.places for turn in turns]))

    def cut(self, text: str) -> tuple[list[str], str]:
        """Cuts arriving text at each mark that follows a few characters, and a long remainder at its last space."""
        parts, start = [], 0
        for mark in _BREAK.finditer(text):
            if mark.end() - start >= _LEAST_PART_CHARS:
                parts.append(text[start : (start := mark.end())])
        if len(text) - start >= _LONG_PART_CHARS and (space := text.rfind(" ", start)) >= 0:
            parts.append(text[start : (start := space + 1)])
        return parts, text[start:]

    def _system_rows(self, clips: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the rows that open a conversation, with the voice's clip if there is one."""
        if not clips:
            return self._template_rows(_SYSTEM)
        voice = audio_rows(self._config.reference_slot, clips[0])
        return np.vstack([self._template_rows(_SYSTEM + _VOICE), voice, self._template_rows(_END)])

    def _turn_rows(self, turn: Turn) -> np.ndarray:
        """Returns the rows of an earlier turn: its own prompt rows, then its frames beside their text ids."""
        spoken = audio_rows(self._config.text_pad, np.array(turn.drawn).reshape(-1, self._config.num_codebooks))
        spoken[: len(turn.later_ids), 0] = turn.later_ids[: len(spoken)]
        return np.vstack([turn.rows, spoken])

    def _user_rows(self, options: Options) -> list[np.ndarray]:
        """Returns the rows of what the user said, with their audio if given. The list is empty with no `user_text`."""
        config, said, codes = self._config, (options.get("user_text") or "").strip("\n"), options.get("user_codes")
        if not said.strip():
            if codes is not None:
                raise InputError("the user's audio needs its transcript, user_text", "user_text")
            return []
        ids = self.tokenizer.filled(_END + _USER + "{}", [said])
        if codes is None:
            return [self._rows(ids)]
        first = len(self._template_rows(_END + _USER)) + min(len(self.tokenizer.literal(said)), self.lead)
        rows = self._rows(ids + [config.text_pad] * (first + len(codes) + 1 - len(ids)))
        rows[first - 1, 1], rows[first : first + len(codes), 1:], rows[first + len(codes), 1] = (
            config.audio_start,
            codes,
            config.audio_end,
        )
        return [rows]
