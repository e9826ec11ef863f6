"""Cleans the text of TTSD and VoiceGenerator as their authors' front ends do by default."""

import itertools
import re

_TURN = re.compile(r"(\[S\d+\])")
_LAUGH = re.compile(r"\bha(?:\s{0,16}ha)+\b", re.IGNORECASE)
_DIALOGUE_RULES = (
    (re.compile(r'[【】《》（）『』「」"“”‘’～~_-]'), ""),
    (re.compile("哈哈+"), "[笑]"),
    (_LAUGH, "[laugh]"),
    (re.compile(r"——|……|\.\.\.|[⸺―—…；：、]"), "，"),
    (re.compile("[;:]"), ","),
    (re.compile("(?<=[，。？！,.?!])[，。？！,.?!]+"), ""),
)
_ASIDES = re.compile(r"\[[^\]]{0,1000}\]"), re.compile(r"\{[^}]{0,1000}\}")
_BRACKETS = "【】《》（）『』「」～"
_MARK_BEFORE_A_MARK = re.compile("[，。！？,.!?;；](?=[，。！？,.!?;；])")


def dialogue(text: str) -> str:
    """Returns a dialogue with plain punctuation, tags for laughter, and one tag for each run of a speaker's lines."""
    untagged, *tagged = _TURN.split(re.sub(r"\[(\d+)\]", r"[S\1]", text.replace("\n", " ")))
    turns = itertools.groupby(zip(tagged[::2], tagged[1::2], strict=True), key=lambda turn: turn[0])
    return _line(untagged) + "".join(tag + "".join(_line(line) for _, line in lines) for tag, lines in turns)


def designed_text(text: str) -> str:
    """Returns VoiceGenerator's text without its asides in square or curly brackets, and with plain punctuation."""
    return _MARK_BEFORE_A_MARK.sub("", _without_brackets(text, _BRACKETS).replace('"', "")).strip()


def description(text: str) -> str:
    """Returns the description of a voice cleaned as the text is. One in Chinese also gets Chinese commas."""
    text = _MARK_BEFORE_A_MARK.sub("", _without_brackets(text, f"{_BRACKETS}_-")).strip()
    return text.replace(",", "，") if re.search("[\u4e00-\u9fff]", text) else text


def _line(line: str) -> str:
    """Cleans what a speaker says. Only its end may be a Chinese full stop, and that is never a comma."""
    for pattern, new in _DIALOGUE_RULES:
        line = pattern.sub(new, line)
    line = line.strip()
    return line[:-1].replace("。", "，") + {"，": "。", ",": "."}.get(line[-1], line[-1]) if len(line) > 1 else line


def _without_brackets(text: str, marks: str) -> str:
    text = text.replace("\n", " ")
    for aside in _ASIDES:
        text = aside.sub("", text)
    return re.sub(f"[{marks}]", "，", text)
