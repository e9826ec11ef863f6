"""Cuts a long text exactly where Nano's authors do, so that it sounds as it does with their code."""

import re
from collections.abc import Callable, Iterator

_SENTENCE_MARKS, _CLAUSE_MARKS = ".!?。！？；;", ",，、；;：:"
_CLOSERS = re.escape("\"'”’)]}）】》」』")
_CJK = re.compile("[\u4e00-\u9fff\u3400-\u4dbf\u3040-\u30ff\uac00-\ud7af]")
_INNER_MARK = re.compile(r"(?<=\d)[,，：](?=\d)|(?<=[!-~])(?:[.:?;!](?=[a-z\d/])|\.(?=[A-Z](?![a-z ])))")
# Noncharacters stand in for such marks while the text is cut.
_INNER_MARKS, _STAND_INS = ",，：.:?;!", "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4\ufdd5\ufdd6\ufdd7"
_HIDE, _SHOW = str.maketrans(_INNER_MARKS, _STAND_INS), str.maketrans(_STAND_INS, _INNER_MARKS)
_LOOK_BACK_CHARS = 24
_MAX_CHARS_PER_TOKEN = 64  # so that the search in a text with no marks does not take quadratic time

CountTokens = Callable[[str], int]


def chunks(text: str, count: CountTokens, budget: int, *, keeps_numbers: bool = False) -> list[str]:
    """Cuts a text into pieces of at most `budget` tokens. A text that makes one piece is left as it is.

    The authors cut at every mark. With `keeps_numbers`, one inside a number or an address is no place to cut.
    """
    if keeps_numbers:
        hidden = _INNER_MARK.sub(lambda mark: mark[0].translate(_HIDE), text)
        return [chunk.translate(_SHOW) for chunk in chunks(hidden, lambda part: count(part.translate(_SHOW)), budget)]
    packed: list[str] = []
    for piece in _pieces(_tidied(text), count, budget):
        # A run of unknown characters counts as one token, however long it is.
        if not packed or len(packed[-1]) > _MAX_CHARS_PER_TOKEN * budget or count(packed[-1]) + count(piece) > budget:
            packed.append(piece)
        else:
            packed[-1] += piece if _CJK.search(packed[-1] + piece) else f" {piece}"
    return packed if len(packed) > 1 else [text]


def _tidied(text: str) -> str:
    """Collapses spaces and ends the text with a sentence mark. Text that is not CJK also gets a capital."""
    text = re.sub(r"[ \r\n]+", " ", text.strip())
    if _CJK.search(text):
        return text if text[-1] in _SENTENCE_MARKS else f"{text}。"
    return text[:1].upper() + text[1:] + "." * text[-1:].isalnum()


def _split(text: str, marks: str) -> list[str]:
    """Splits a text after each of `marks` and the closing quotes or brackets that follow it."""
    parts = re.findall(f"[^{marks}]*[{marks}][{_CLOSERS}]*|[^{marks}]+", text)
    return [part.strip() for part in parts if part.strip()]


def _pieces(text: str, count: CountTokens, budget: int) -> Iterator[str]:
    """Yields sentences, and cuts those over the budget into clauses and then into parts that fit."""
    for sentence in _split(text, _SENTENCE_MARKS):
        for rest in [sentence] if count(sentence) <= budget else _split(sentence, _CLAUSE_MARKS):
            while (reach := _reach(rest, count, budget)) < len(rest) or count(rest) > budget:
                cut = _cut(rest[: _MAX_CHARS_PER_TOKEN * budget], reach, count, budget)
                yield rest[:cut].strip()
                rest = rest[cut:].strip()
            if rest:
                yield rest


def _reach(text: str, count: CountTokens, budget: int) -> int:
    """Returns a length beyond which no start of the text fits the budget, so that no longer one need be counted."""
    reach, most = budget, min(len(text), _MAX_CHARS_PER_TOKEN * budget)
    while reach < most and count(text[:reach]) <= 2 * budget:
        reach *= 2
    return min(reach, most)


def _cut(text: str, reach: int, count: CountTokens, budget: int) -> int:
    """Returns where to cut a text so that its start fits the budget, at a space or mark if one is near.

    The token count is not quite monotonic in the length, so the order of this search matters.
    """
    low, high, fits = 1, len(text), 1
    while low <= high:
        middle = (low + high) // 2
        if middle <= reach and count(text[:middle].strip()) <= budget:
            fits, low = middle, middle + 1
        else:
            high = middle - 1
    ends = range(fits, max(fits - _LOOK_BACK_CHARS, 0), -1)
    return next((end for end in ends if text[end - 1] in f" {_SENTENCE_MARKS}{_CLAUSE_MARKS}"), fits)
