"""Chooses the rules for each sentence of a text by its language, and leaves other languages as they are."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from omnijax.text import splitting
from omnijax.text.numerals import chinese, english
from omnijax.text.numerals.rules import ADDRESS, Rules
from omnijax.text.rewriting import Edit
from omnijax.text.scripts import HAN, HANGUL, KANA, MARKS

CONTEXT_CHARS = 200
"""How much of the text around a sentence decides its language, if the sentence alone does not."""

_HAN, _KANA_OR_HANGUL = re.compile(f"[{HAN}]"), re.compile(f"[{KANA}{HANGUL}](?<!・)")
_LATIN_WORD = re.compile(r"[A-Za-zÀ-ÖØ-öø-ɏḀ-ỿ]+(?:['’][A-Za-zÀ-ÿ]+)?")
_OTHER_WORD = re.compile(rf"(?:[^\W\d_A-Za-zª-ɏḀ-ỿ⅐-⅞{HAN}]|[{MARKS}]){{2,}}")
_NOT_PROSE = re.compile(rf"(?<![\w.%+-]){ADDRESS}|\[S\d+\]")
_CODE = re.compile(r"\b[A-Za-z]{0,8}-?\d\w*")  # such as H2O or B-52, which belongs to no language
_RIVALS = re.findall(r"\w+", "ca cs da de es et fi fr hr hu id it lt lv ms nl no pl pt ro sk sl sv sw tl tr vi")
# How far the identifier's score for another language must lead that for English, or lag it, to be believed.
# A few English words may lead by 8 or more, so a sentence needs twice that to count as foreign among English ones.
_SURELY_OTHER, _SURELY_ENGLISH = 9.0, -2.0
_NAME = re.compile(r"(?<=\S) +[A-ZÀ-Þ]\w*")
# The rules see full-width digits, and the marks between them, as plain ones.
_WIDE_NUMBER = re.compile(r"\d(?:[．：／－]?\d|，(?=\d{3}(?!\d))(?<=[０-９]，))*")
_NARROW = str.maketrans("０１２３４５６７８９．：／－，\xa0\u202f", "0123456789.:/-,  ")


def spelling_edits(text: str, language: str | None, *, numerals_only: bool, before: str = "") -> Iterator[Edit]:
    """Yields the edits that turn a text's numbers into words.

    `language` is a full name, or None to tell it from the text. `before` is what was said just before the text.
    """
    if language not in (None, "English", "Chinese", "Cantonese"):
        return
    plain = _WIDE_NUMBER.sub(lambda match: match[0].translate(_NARROW), re.sub("[\xa0\u202f]", " ", text))
    end, whole = 0, before + text
    for sentence in splitting.sentences(text):
        start, end = end, end + len(sentence)
        if numerals_only and not re.search(r"\d", sentence):
            continue
        around = whole[max(len(before) + start - CONTEXT_CHARS, 0) : len(before) + end + CONTEXT_CHARS]
        rules = _rules_by_script(sentence, around, language)
        edits = list(rules.edits(plain, start, end, numerals_only=numerals_only)) if rules else []
        if edits and (rules is chinese.RULES or language or _is_english(sentence, around)):
            yield from edits


def _rules_by_script(sentence: str, around: str, language: str | None) -> Rules | None:
    """Returns the rules for the script that a sentence is in, or for that around it if it has no letters."""
    for text in (sentence, around):
        text = _NOT_PROSE.sub(" ", text)
        han, latin, other = (len(pattern.findall(text)) for pattern in (_HAN, _LATIN_WORD, _OTHER_WORD))
        if han and han >= latin - 1:
            return None if not language and _KANA_OR_HANGUL.search(around) else chinese.RULES
        if other and 2 * other >= latin:
            return None
        if latin > 1:
            return english.RULES
    return chinese.RULES if language in ("Chinese", "Cantonese") else english.RULES


def _is_english(sentence: str, around: str) -> bool:
    """Tells whether a sentence in Latin letters is English. One that is too short to tell is taken to be."""
    for text, bar in ((_NAME.sub(" ", sentence), 2 * _SURELY_OTHER), (around, _SURELY_OTHER)):
        if len(words := " ".join(_LATIN_WORD.findall(_CODE.sub(" ", _NOT_PROSE.sub(" ", text))))) > 2:
            scores = dict(_identifier().rank(f" {words.lower()} "))
            lead = max(scores[code] for code in _RIVALS) - scores["en"]
            if lead < _SURELY_ENGLISH or lead > bar:
                return lead < 0
    return True


@functools.cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE)
    identifier.set_languages(["en", *_RIVALS])
    return identifier
