"""Checks a user's text and options against a model, and makes the engine's request from them."""

import dataclasses
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from omnijax.engine.codec import checked_codes
from omnijax.engine.request import GeneratorInput, Request, TransformInput
from omnijax.engine.stages import CODEC, TALKER
from omnijax.errors import InputError
from omnijax.models.interfaces import TalkerModel
from omnijax.options import EVERY_MODELS_OPTIONS, Options, checked_options, described, is_text
from omnijax.speech.live_text import LivePiece
from omnijax.speech.prompt import LivePromptBuilder, Prompt, PromptBuilder, SpeakerCodes, Turn, clips_of
from omnijax.speech.reading import Reader
from omnijax.text import splitting
from omnijax.voices.references import too_long_for_the_model

_CHARACTERS_IN_A_NOTICE = 20
_CONTEXT_ROWS_PER_LETTER = 6  # for two pieces' text and speech, and a reference
_PRIMER_FRAMES = 16  # of an earlier piece: enough for the codec to join the two smoothly
_LEAST_EXPECTED_FRAMES = 16
_LARGEST = 2**30


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PieceRequest(Request):
    """Asks for one prompt to be spoken. The fields that it adds are for the user, and the engine does not read them."""

    notices: tuple[str, ...] = ()
    audio_rows: int = 0  # those of the prompt's rows that hold a frame
    carried_rows: int = 0  # the first rows, which are not this turn's own

    @property
    def talker(self) -> GeneratorInput:
        """Returns the talker's prompt and settings."""
        given = self.inputs[TALKER]
        assert isinstance(given, GeneratorInput)
        return given

    @property
    def rows(self) -> np.ndarray:
        """Returns the prompt, int32 [rows, 1 + Q]."""
        return self.talker.rows

    @property
    def primer(self) -> np.ndarray:
        """Returns the frames [frames, Q] that the codec decodes before the new ones, and does not play."""
        return self.inputs[CODEC].items

    def __getattr__(self, name: str) -> Any:
        """Reads the talker's settings, such as `seed`, as the request's own."""
        if name not in GeneratorInput.__dataclass_fields__:
            raise AttributeError(f"a request has no {name}")
        return getattr(self.talker, name)

    def with_talker(self, **changes: Any) -> "PieceRequest":
        """Returns a copy with some of the talker's settings changed."""
        return dataclasses.replace(self, inputs={**self.inputs, TALKER: dataclasses.replace(self.talker, **changes)})


class RequestMaker:
    """Makes requests for one model, whose prompts, defaults and limits it holds."""

    def __init__(
        self,
        prompts: PromptBuilder,
        defaults: Options,
        context_rows: int,
        max_text_chars: int | None,
        model: TalkerModel | None = None,
    ) -> None:
        self.prompts, self.context_rows, self.max_text_chars = prompts, context_rows, max_text_chars
        self.num_codebooks, self._codebook_size = (model.num_codebooks, model.codebook_size) if model else (0, 0)
        self.defaults: Options = {**prompts.defaults, **defaults}
        self.piece_length = min(
            max_text_chars or prompts.piece_length, max(context_rows // _CONTEXT_ROWS_PER_LETTER, 1)
        )
        self.live_prompts = prompts if isinstance(prompts, LivePromptBuilder) else None

    def check_text(self, text: str) -> None:
        """Raises unless there is something to say."""
        check_unicode(text)
        if self.prompts.needs_text and not text.strip():
            raise InputError("there is no text to speak", "text")

    def check_options(self, options: Mapping[str, Any], *, may_drop: bool = False) -> None:
        """Raises if an option that the model needs is missing, or one is given that it cannot honour."""
        given = [name for name, value in options.items() if value is not None and not _is_blank(value)]
        for name in self.prompts.needs:
            if name not in given:
                raise InputError(f"this model needs {name}, which says in words what to make", name)
        for name in given:
            honoured = (
                name in EVERY_MODELS_OPTIONS or name in self.prompts.takes or (may_drop and name in self.prompts.drops)
            )
            if name == "num_codebooks" and not honoured:
                if options[name] != self.num_codebooks:
                    raise InputError(f"this model always draws {self.num_codebooks} codebooks", name)
            elif not honoured:
                shown = "a duration" if name == "duration_frames" else name
                raise InputError(f"this model cannot honour {shown}; leave it out", name)

    def check_speakers(self, count: int) -> None:
        """Raises if the model takes fewer references."""
        if count > (most := self.prompts.speakers):
            raise InputError(
                f"this model takes {most or 'no'} reference clip{'s' * (most > 1)}, and ref_audio has {count}",
                "ref_audio",
            )

    def make(
        self, text: str | LivePiece, references: SpeakerCodes, options: Mapping[str, Any], before: Sequence[Turn] = ()
    ) -> PieceRequest:
        """Makes one prompt of the text as it is. Its speech ends with "length" at `max_frames` or a full context."""
        chosen = self._chosen(options)
        prompt = self._prompt(text, references, chosen, before)
        notices = [] if isinstance(text, LivePiece) else [*self.notices(text or "")]
        notices += [f"this model leaves {name} out of its prompt" for name in self.prompts.drops if name in chosen]
        rows, greedy = prompt.rows, chosen.get("greedy", False)
        words = text.text if isinstance(text, LivePiece) else text
        talker = GeneratorInput(
            rows=rows,
            shared=prompt.shared_rows,
            items=id_items(prompt.later_ids),
            is_open=isinstance(text, LivePiece) and text.is_open,
            max_frames=min(int(chosen["max_frames"]), self._room(prompt, references, text, chosen)),
            expected_frames=_LEAST_EXPECTED_FRAMES + splitting.spoken_length(words or ""),  # about one for each letter
            seed=int(chosen["seed"]) % 2**64 if "seed" in chosen else secrets.randbits(63),
            temperature=0 if greedy else chosen["temperature"],
            top_k=min(int(chosen["top_k"]), 2**31 - 1),
            top_p=chosen["top_p"],
            repetition_penalty=chosen["repetition_penalty"],
            stop_temperature=0 if greedy else chosen.get("stop_temperature", 1),
            repetition_window=min(chosen.get("repetition_window", _LARGEST), _LARGEST),
            num_codebooks=chosen.get("num_codebooks", _LARGEST),
            spare_steps=self.prompts.spare_steps,
            unplayed=prompt.unplayed,
        )
        primer = prompt.primer[-_PRIMER_FRAMES:] if before else prompt.primer
        codec = TransformInput(items=primer, skipped=len(primer) + prompt.unplayed, shared=0 if before else len(primer))
        return PieceRequest(
            inputs={TALKER: talker, CODEC: codec},
            outputs=(CODEC,),
            notices=tuple(notices),
            audio_rows=_audio_rows(prompt),
            carried_rows=prompt.carried_rows,
        )

    def prompt(self, text: str | LivePiece, references: SpeakerCodes, options: Mapping[str, Any]) -> Prompt:
        """Returns the prompt that `make` would send, or raises as it would."""
        prompt = self._prompt(text, references, chosen := self._chosen(options), ())
        self._room(prompt, references, text, chosen)
        return prompt

    def as_asked(self, text: Any, options: Mapping[str, Any]) -> Any:
        """Returns the text of a single prompt. It is changed only if `normalize` or `pronunciations` is given."""
        if not (options.get("normalize") or options.get("pronunciations")) or not is_text(text):
            return text
        given = checked_options({**options, "normalize": options.get("normalize") or False})
        return Reader(self.prompts, given).rewritten(text).text

    def notices(self, text: str, *, one_prompt: bool = True) -> tuple[str, ...]:
        """Returns what the user should know about how the text will come out."""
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

    def _chosen(self, options: Mapping[str, Any]) -> Any:
        """Returns the checked options, with the model's defaults for those that were left out."""
        chosen: Any = {**self.defaults, **checked_options(options)}
        if chosen.get("ref_mode") == "clone":
            if not self.prompts.needs_transcript:
                chosen.pop("ref_text", None)
        elif chosen.get("ref_mode") and ("ref_text" not in self.prompts.takes or self.prompts.needs_transcript):
            raise InputError("this model cannot continue a clip; leave ref_mode out", "ref_mode")
        elif chosen.get("ref_mode") and not chosen.get("ref_text", "").strip():
            raise InputError("ref_mode continuation needs the reference's transcript, ref_text", "ref_mode")
        self.check_options(chosen, may_drop=True)
        for name in chosen.keys() & {"prefix_codes", "user_codes"}:
            widths = range(self.num_codebooks, self.num_codebooks + 1)
            chosen[name] = checked_codes(chosen[name], widths, self._codebook_size, name)
        return chosen

    def _prompt(
        self, text: str | LivePiece, references: SpeakerCodes, chosen: Options, before: Sequence[Turn]
    ) -> Prompt:
        self.check_speakers(len(clips_of(references)))
        if isinstance(text, LivePiece):
            assert self.live_prompts and text.first_ids is not None
            return self.live_prompts.begin(text.first_ids, references, chosen, before)._replace(
                later_ids=text.later_ids
            )
        if text is not None or self.prompts.needs_text:
            check_unicode(text)
        return self.prompts.build(text, references, chosen, before)

    def _room(self, prompt: Prompt, references: SpeakerCodes, text: object, options: Mapping[str, Any]) -> int:
        """Returns how many frames fit after the prompt. If none do, it raises and names what to shorten."""
        rows, held = len(prompt.rows), self.context_rows
        if (room := held - rows - self.prompts.spare_steps) > 0:
            return room
        if 2 * (frames := sum(map(len, clips_of(references)))) > rows:
            raise too_long_for_the_model(frames, held)
        texts = {name: value for name, value in {"text": text, **options}.items() if isinstance(value, str)}
        longest = max(texts, key=lambda name: len(texts[name]), default="text")
        advice = "send the text in shorter pieces" if longest == "text" else f"shorten {longest}"
        raise InputError(
            f"the prompt takes {rows} rows (one for each token, and each frame of a reference), and this "
            f"model holds {held} including the speech; {advice}",
            longest,
        )


def id_items(ids: Sequence[int]) -> np.ndarray:
    """Returns text ids as a talker's items, one for each step: int32 [steps, 1]."""
    return np.array(ids, np.int32).reshape(-1, 1)


def check_unicode(text: object) -> None:
    """Raises unless `text` is a string that can be encoded."""
    if not is_text(text):
        raise InputError(f"the text must be a string of valid Unicode, not {described(text)}", "text")


def _audio_rows(prompt: Prompt) -> int:
    """Counts the rows that hold a frame. Every prompt opens with a row of text."""
    codes = prompt.rows[:, 1]
    return int(np.count_nonzero(codes != codes[0])) if prompt.audio_rows is None else prompt.audio_rows


def _is_blank(value: object) -> bool:
    return isinstance(value, str) and not value.strip()
