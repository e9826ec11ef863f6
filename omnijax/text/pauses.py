"""Reads the two tags that ask for a pause: [pause 1.5s] and <break time="1500ms"/>."""

import re

from omnijax.errors import InputError

MAX_PAUSE_S = 30
MAX_TOTAL_PAUSE_S = 3600  # of one text

_STRENGTHS_S = {"none": 0, "x-weak": 0.1, "weak": 0.25, "medium": 0.5, "strong": 0.75, "x-strong": 1.25}
_LENGTH = r"(?:\d{1,20}(?:[.,]\d{0,20})?|\.\d{1,20}) {0,3}(?:ms|s|secs?|seconds?)"
_ATTRIBUTE = r"""\s{1,8}(?:time|strength) ?= ?["'“”]?[\w.,+ -]{0,48}["'“”]?"""
TAG = re.compile(
    rf"\[ ?pause:?\s{{0,8}}-?{_LENGTH} ?\]|<break(?:{_ATTRIBUTE}){{0,2}}\s{{0,8}}/?>(?: ?</break>)?", re.IGNORECASE
)
_TAGS = re.compile(rf"\s?(?:(?:{TAG.pattern})\s*)+", re.IGNORECASE)
_TIME = re.compile(r"""(?:pause:?|time ?= ?["'“”]?)\s*([\d.,]+) *(ms|s|secs?|seconds?)\b""", re.IGNORECASE)
_STRENGTH = re.compile(r"""strength ?= ?["'“”]?([\w-]*)""", re.IGNORECASE)
_OPENING = re.compile(r"[\[<][^\[\]<>]{0,160}\Z|<break[^<>]{0,160}(?<!/)> ?(?:<[^<>]{0,7})?\Z", re.IGNORECASE)


def has_pause(text: str) -> bool:
    """Returns whether a text has either tag."""
    return ("[" in text or "<" in text) and bool(TAG.search(text))


def seconds_of(tag: str) -> float:
    """Returns how long a tag's pause is. Raises if it says so in no known way, or is past the limit."""
    if (time := _TIME.search(tag)) and re.fullmatch(_LENGTH, time[1] + time[2], re.IGNORECASE):
        number = time[1].replace(",", "" if (in_ms := time[2].lower() == "ms") else ".")
        return checked_pause(float(number) / (1000 if in_ms else 1))
    strength = match[1].lower() if (match := _STRENGTH.search(tag)) else "medium"
    if tag[0] == "[" or "time" in tag.lower() or strength not in _STRENGTHS_S:
        raise InputError(f'{tag!r} gives no length of time; write [pause 1.5s] or <break time="1500ms"/>', "text")
    return _STRENGTHS_S[strength]


def checked_pause(seconds: float) -> float:
    """Returns the length of a pause, or of several in a row. Raises if it is past the limit."""
    if seconds > MAX_PAUSE_S:
        raise InputError(f"a pause may last up to {MAX_PAUSE_S} s, and the text asks for {seconds:g} s", "text")
    return seconds


def check_total(seconds: float) -> None:
    """Raises if the pauses of one text add up to more than the limit."""
    if seconds > MAX_TOTAL_PAUSE_S:
        raise InputError(f"the pauses of one text may add up to {MAX_TOTAL_PAUSE_S} s; send it in parts", "text")


def check(text: str) -> None:
    """Raises if a tag is wrong, or the pauses of a text are past a limit. Pauses in a row count as one."""
    check_total(sum(checked_pause(sum(pauses_s(row[0]))) for row in _TAGS.finditer(text)))


def pauses_s(text: str) -> list[float]:
    """Returns the length in seconds of each pause that the text asks for."""
    return [seconds_of(tag) for tag in TAG.findall(text)] if has_pause(text) else []


def model_tag(tag: str) -> str:
    """Returns either tag in the one form that models were taught."""
    return tag if re.fullmatch(r"\[pause \d+(\.\d+)?s\]", tag) else f"[pause {round(seconds_of(tag), 3)}s]"


def without_pauses(text: str) -> str:
    """Returns a text with a space in place of its tags."""
    return _TAGS.sub(" ", text).strip() if has_pause(text) else text


def unfinished_tag(text: str) -> int:
    """Returns where a tag may be beginning at the end of a text that is still arriving, or else the text's length."""
    if match := _OPENING.search(text, max(len(text) - 180, 0)):
        start = match[0].lower().replace("[ ", "[")[:6]
        if "[pause".startswith(start) or "<break".startswith(start):
            return match.start()
    return len(text)
