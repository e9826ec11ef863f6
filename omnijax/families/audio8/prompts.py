"""Builds the Audio8 talker's prompts. Each part is tokenised alone, as the authors do: joining them changes the ids."""

import re
from collections.abc import Sequence

import numpy as np

from omnijax.errors import InputError
from omnijax.families.audio8.model import Audio8Talker
from omnijax.options import Options
from omnijax.speech.prompt import (
    Layout,
    Prompt,
    PromptBuilder,
    SpeakerCodes,
    Turn,
    check_vocabulary,
    clips_of,
    encode,
    text_rows,
)
from omnijax.text.tokenizer import AnyTokenizer

_SYSTEM, _TASK = "<|im_start|>system\n", "convert the provided text to speech"
_SHORT_SPEAKER_TAG, _SPEAKER_TAG = re.compile(r"<speaker:(\d+)>"), re.compile(r"<\|speaker:\d+\|>")


def cleaned(text: str) -> str:
    """Returns a text with single spaces, and with each <speaker:N> in the spelling that the model knows."""
    return " ".join(_SHORT_SPEAKER_TAG.sub(r"<|speaker:\1|>", text).split())


def cleaned_transcript(text: str) -> str:
    """Returns a cleaned transcript that names its speaker."""
    text = cleaned(text)
    return text if _SPEAKER_TAG.search(text) else f"<|speaker:0|>{text}"


class Audio8Prompts(PromptBuilder):
    """Builds Audio8's prompts: plain, or a clone of one clip with its transcript. Each piece of a text stands alone."""

    takes = frozenset({"ref_text"})
    needs_transcript = True
    levels_references = False
    tags = _SPEAKER_TAG, _SHORT_SPEAKER_TAG
    piece_length = 150  # Its authors advise no more characters than that.
    turns_remembered = 0

    def __init__(self, model: Audio8Talker, tokenizer: AnyTokenizer) -> None:
        check_vocabulary(tokenizer, model.config.vocab_size)
        self.tokenizer, self._config = tokenizer, model.config
        self.defaults = Options(temperature=0.7, top_k=50, top_p=0.9, repetition_penalty=1.0, max_frames=1024)
        self._plain = self._fixed(_SYSTEM, _TASK)
        self._before_transcript = self._fixed(_SYSTEM, f"{_TASK} reference to the following:\n\nText:\n")
        self._before_clip = self._fixed("\n\nSpeech:\n")
        self._before_text = self._fixed("<|im_end|>\n", "<|im_start|>user\n")
        self._after_text = self._fixed("<|im_end|>\n", "<|im_start|>assistant\n<|voice|>")

    def build(self, text: str, references: SpeakerCodes, options: Options, before: Sequence[Turn] = ()) -> Prompt:
        clips, transcript = clips_of(references), (options.get("ref_text") or "").strip()
        if clips and not transcript:
            raise InputError(
                "this model clones a clip or a stored voice only with its transcript; give ref_text (--ref-text), "
                "or name a transcriber (--transcriber whisper-base)",
                "ref_text",
            )
        if transcript and not clips:
            raise InputError("ref_text needs exactly one reference clip, not 0", "ref_text")
        voice = [self._plain]
        if clips:
            said = self._written(cleaned_transcript(transcript), options)
            voice = [self._before_transcript, said, self._before_clip, self.frame_rows(clips[0])]
        head = np.concatenate([*voice, self._before_text])
        return Prompt(
            rows=np.concatenate([head, self._written(cleaned(text), options), self._after_text]),
            primer=np.zeros((0, self._config.num_codebooks), np.int32),
            shared_rows=len(head) if clips else 0,
            audio_rows=sum(map(len, clips)),
        )

    def lay_out(self, prompt: Prompt, frames: np.ndarray, *, as_drawn: bool = False) -> Layout:
        return Layout.of(prompt, np.vstack([self.frame_rows(frames), self._fixed("<|im_end|>\n")]), frames)

    def frame_rows(self, frames: np.ndarray) -> np.ndarray:
        """Returns the row of each of frames [frames, Q]."""
        return np.column_stack([frames[:, 0] + self._config.first_code_id, frames]).astype(np.int32)

    def _fixed(self, *parts: str) -> np.ndarray:
        ids = [index for part in parts for index in self.tokenizer.template(part)]
        return text_rows(ids, self._config.num_codebooks, 0)

    def _written(self, text: str, options: Options) -> np.ndarray:
        return text_rows(encode(self.tokenizer, text, options), self._config.num_codebooks, 0)
