"""The options of a request. They are the same in the Python API, on the command line and over HTTP."""

import difflib
import math
import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict, cast

from omnijax.errors import InputError

_SURROGATE = re.compile("[\ud800-\udfff]")


class Options(TypedDict, total=False):
    """An option that is left out, or None, takes the model's own default."""

    ref_text: str | None
    """The reference's transcript. With it the model continues the reference; without it, it imitates it."""
    ref_mode: Literal["clone", "continuation"] | None
    """Forces one or the other, whatever transcript the voice has."""
    language: str | None
    """A full English name, such as "French"."""
    instructions: str | None
    duration_frames: int | None
    """A wish that goes into the prompt. It never cuts speech off."""
    quality: str | None
    sound_event: str | None
    ambient_sound: str | None
    temperature: float | None
    """0 takes the likeliest code. The decision to stop is still sampled, or speech might never end."""
    top_k: int | None
    """0 keeps every code."""
    top_p: float | None
    repetition_penalty: float | None
    stop_temperature: float | None
    """For the decision to stop."""
    greedy: bool | None
    """Takes the likeliest choice everywhere, the decision to stop included. For tests."""
    seed: int | None
    """Any 64-bit integer, signed or not. Random by default."""
    max_frames: int | None
    """Cuts the speech off. Without it, speech ends at a cap that is scaled to the text."""
    split: Literal["auto", "sentence", "none"] | None
    """By default a long text gets as few prompts as it needs. With "sentence" each sentence gets one, and its times."""
    num_codebooks: int | None
    allow_special_tokens: bool | None
    """Lets a spelling such as <|im_end|> in the text become the control token."""


def is_text(value: object) -> bool:
    """False also for a string with a lone surrogate, which is what undecodable bytes turn into."""
    return isinstance(value, str) and not _SURROGATE.search(value)


def _whole(least: float, most: float = math.inf) -> Callable[[Any], bool]:
    return lambda x: isinstance(x, numbers.Integral) and not isinstance(x, bool) and least <= int(x) <= most


def _real(least: float, most: float) -> Callable[[Any], bool]:
    return lambda x: isinstance(x, numbers.Real) and not isinstance(x, bool) and not x < least and x <= most


def _one_of(*choices: str) -> tuple[Callable[[Any], bool], str]:
    return (lambda x: isinstance(x, str) and x in choices), " or ".join(choices)


_TEXT = (is_text, "valid Unicode text")
_FLAG = (lambda x: isinstance(x, bool), "True or False")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "ref_text": _TEXT,
    "ref_mode": _one_of("clone", "continuation"),
    "language": _TEXT,
    "instructions": _TEXT,
    "duration_frames": (_whole(0, 10**9), "a whole number from 0 to a billion"),
    "quality": _TEXT,
    "sound_event": _TEXT,
    "ambient_sound": _TEXT,
    "temperature": (_real(0, 1000), "a number from 0 to 1000"),
    "top_k": (_whole(-1), "a whole number (0 or -1 keeps every code)"),
    "top_p": (_real(1e-9, 1), "a number above 0 and at most 1"),
    "repetition_penalty": (_real(0.001, 1000), "a number from 0.001 to 1000"),
    "stop_temperature": (_real(0, 1000), "a number from 0 to 1000"),
    "greedy": _FLAG,
    "seed": (_whole(-(2**63), 2**64 - 1), "a 64-bit integer"),
    "max_frames": (_whole(1), "a whole number, 1 or more"),
    "split": _one_of("auto", "sentence", "none"),
    "num_codebooks": (_whole(1), "a whole number, 1 or more"),
    "allow_special_tokens": _FLAG,
}


def checked_options(options: Mapping[str, Any]) -> Options:
    """Validates `options` and drops those that are None."""
    for name, value in options.items():
        if name not in _RULES:
            close = difflib.get_close_matches(name, _RULES, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the options are {', '.join(_RULES)}"
            raise InputError(f"unknown option {name}; {hint}", name)
        accepts, wanted = _RULES[name]
        if value is not None and not accepts(value):
            raise InputError(f"{name} must be {wanted}, not {value!r:.60}", name)
    return cast(Options, {name: value for name, value in options.items() if value is not None})
