"""Defines and checks a request's options, which are the same in Python, on the command line and over HTTP."""

import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict, cast

from omnijax.errors import InputError

_SURROGATE = re.compile("[\ud800-\udfff]")

Rule = tuple[Callable[[Any], bool], str]
"""Holds an option's test, and the words for what passes it."""

FLAG: Rule = (lambda x: isinstance(x, bool), "True or False")


class Options(TypedDict, total=False):
    """Lists the options of a request. One that is left out, or None, takes the model's own default."""

    ref_text: str | None
    """Gives the reference's transcript. With it the model continues the reference; without it, it imitates it."""
    ref_mode: Literal["clone", "continuation"] | None
    """Forces imitating or continuing the reference, whatever transcript the voice has."""
    language: str | None
    """Names the language in full and in English, such as "French"."""
    instructions: str | None
    duration_frames: int | None
    """Asks in the prompt for speech of this many frames. It never cuts speech off."""
    quality: str | None
    sound_event: str | None
    ambient_sound: str | None
    temperature: float | None
    """Sets how freely codes are drawn. 0 takes the likeliest, but still samples the stop, or speech might never end."""
    top_k: int | None
    """Draws from only this many of the likeliest codes. 0 keeps every code."""
    top_p: float | None
    repetition_penalty: float | None
    repetition_window: int | None
    """Sets how many of the last frames the repetition penalty looks at."""
    stop_temperature: float | None
    """Sets the temperature of the decision to stop."""
    greedy: bool | None
    """Takes the likeliest choice everywhere, the decision to stop included. It is meant for tests."""
    seed: int | None
    """Seeds the sampling with any 64-bit integer, signed or not. It is random by default."""
    max_frames: int | None
    """Cuts the speech off after this many frames. Without it, speech ends at a cap that is scaled to the text."""
    split: Literal["auto", "sentence", "none"] | None
    """Says how to cut a long text: by default into the fewest prompts; with "sentence", into timed sentences."""
    normalize: bool | None
    """True speaks numbers, dates, money and units as words, and drops Markdown and emoji. False changes nothing."""
    pronunciations: Mapping[str, str] | None
    """Gives the respelling of each word or phrase that the model says wrongly, such as {"SQL": "sequel"}."""
    word_timestamps: bool | None
    """Finds when each word of the text is spoken."""
    transcriber: str | os.PathLike[str] | None
    """Names the model that does that, in place of the one that was loaded with the talker."""
    num_codebooks: int | None
    allow_special_tokens: bool | None
    """Lets a spelling such as <|im_end|> in the text become the control token."""
    prefix_codes: Any
    """Gives codes [frames, Q] to continue from, apart from the references. The text must begin with their words."""
    user_text: str | None
    """Gives the user's words that the speech replies to."""
    user_codes: Any
    """Gives the codes [frames, Q] of the user saying `user_text`."""


EVERY_MODELS_OPTIONS = frozenset(
    {"temperature", "top_k", "top_p", "repetition_penalty", "stop_temperature", "greedy", "seed", "max_frames"}
    | {"ref_mode", "split", "allow_special_tokens", "normalize", "pronunciations", "word_timestamps", "transcriber"}
)


def described(value: object) -> str:
    """Returns a wrong value as an error may quote it. Errors are logged, so a broken text is not quoted."""
    return "one with half of a surrogate pair" if isinstance(value, str) and not is_text(value) else f"{value!r:.60}"


def is_text(value: object) -> bool:
    """Returns whether `value` is a string with no lone surrogate, which is what undecodable bytes turn into."""
    return isinstance(value, str) and not _SURROGATE.search(value)


def _integer_in(least: float, most: float = math.inf) -> Callable[[Any], bool]:
    return lambda x: isinstance(x, numbers.Integral) and not isinstance(x, bool) and least <= int(x) <= most


def _number_in(least: float, most: float) -> Callable[[Any], bool]:
    return lambda x: isinstance(x, numbers.Real) and not isinstance(x, bool) and not x < least and x <= most


def number_rule(least: float, most: float) -> Rule:
    """Returns the rule for a number within those limits."""
    return _number_in(least, most), f"a number from {least:g} to {most:g}"


def integer_rule(least: int, most: float = math.inf, wanted: str = "") -> Rule:
    """Returns the rule for a whole number within those limits. `wanted` must name an upper limit that matters."""
    return _integer_in(least, most), wanted or f"a whole number, {least} or more"


def _one_of(*choices: str) -> tuple[Callable[[Any], bool], str]:
    return (lambda x: isinstance(x, str) and x in choices), " or ".join(choices)


_TEXT = (is_text, "valid Unicode text")
_CODES = (lambda x: hasattr(x, "__len__") and not isinstance(x, str | bytes), "codes [frames, Q]")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "ref_text": _TEXT,
    "ref_mode": _one_of("clone", "continuation"),
    "language": _TEXT,
    "instructions": _TEXT,
    "duration_frames": (_integer_in(0, 10**9), "a whole number from 0 to a billion"),
    "quality": _TEXT,
    "sound_event": _TEXT,
    "ambient_sound": _TEXT,
    "temperature": (_number_in(0, 1000), "a number from 0 to 1000"),
    "top_k": (_integer_in(-1), "a whole number (0 or -1 keeps every code)"),
    "top_p": (_number_in(1e-9, 1), "a number above 0 and at most 1"),
    "repetition_penalty": (_number_in(0.001, 1000), "a number from 0.001 to 1000"),
    "stop_temperature": (_number_in(0, 1000), "a number from 0 to 1000"),
    "repetition_window": (_integer_in(1), "a whole number, 1 or more"),
    "greedy": FLAG,
    "seed": (_integer_in(-(2**63), 2**64 - 1), "a 64-bit integer"),
    "max_frames": (_integer_in(1), "a whole number, 1 or more"),
    "split": _one_of("auto", "sentence", "none"),
    "normalize": FLAG,
    "pronunciations": (lambda x: isinstance(x, Mapping), "a mapping from each word to its respelling"),
    "word_timestamps": FLAG,
    "transcriber": (lambda x: isinstance(x, str | os.PathLike), "an alias, a hub id or a folder"),
    "num_codebooks": (_integer_in(1), "a whole number, 1 or more"),
    "allow_special_tokens": FLAG,
    "prefix_codes": _CODES,
    "user_text": _TEXT,
    "user_codes": _CODES,
}


def checked_options(options: Mapping[str, Any]) -> Options:
    """Returns the options that are not None. Raises `InputError` for an unknown name or an invalid value."""
    return cast(Options, checked_by(_RULES, options))


def checked_by(rules: Mapping[str, tuple[Callable[[Any], bool], str]], options: Mapping[str, Any]) -> dict[str, Any]:
    """Does what `checked_options` does, given each option's test and the words for what passes it."""
    for name, value in options.items():
        if name not in rules:
            close = difflib.get_close_matches(name, rules, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the options are {', '.join(rules)}"
            raise InputError(f"unknown option {name}; {hint}", name)
        accepts, wanted = rules[name]
        if value is not None and not accepts(value):
            raise InputError(f"{name} must be {wanted}, not {described(value)}", name)
    return {name: value for name, value in options.items() if value is not None}
