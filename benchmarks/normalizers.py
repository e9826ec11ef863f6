"""Counts how many of 200 sentences `normalize` and each library read as a person would.

The sentences and their accepted readings are model-labelled. In a reading, (a|b) is a choice and [a] may be left out.
Case, spaces, punctuation, British spellings, "oh" for zero and the "and" of "hundred and five" make no difference.
A sentence in another language must stay as it is. The libraries are told which of English and Chinese a sentence is in,
and are not given the others. They need: pip install wetext nemo_text_processing num2words cn2an

`--held-out` takes 85 other sentences, written without sight of the rules, and also shows three answers in Markdown.
"""

import argparse
import functools
import importlib
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from omnijax.text import markdown
from omnijax.text.numerals.spelling import spelling_edits
from omnijax.text.rewriting import Rewritten

Normalizer = Callable[[str], str]

SENTENCES, HELD_OUT = (
    [(*line.split("\t"), "")[:3] for line in Path(__file__).with_name(name).read_text("utf-8").splitlines()]
    for name in ("normalizer_sentences.tsv", "normalizer_held_out.tsv")
)
ANSWERS = Path(__file__).with_name("normalizer_answers")
_ALIKE = {
    r"\b(?:oh|o)\b(?!')": "zero",
    r"(?<=hundred) and|(?<=thousand) and": "",
    "metre": "meter",
    "幺": "一",
    "〇": "零",
}


def is_right(text: str, reading: str, said: str) -> bool:
    """Tells whether what was made of a text is one of its accepted readings."""
    if not reading:
        return said == text
    said = said.lower()
    for pattern, same in _ALIKE.items():
        said = re.sub(pattern, same, said)
    pattern = reading.replace(" ", "").replace("[", "(?:").replace("]", ")?")
    return bool(re.fullmatch(pattern, re.sub(r"""[\s.,;:!?'"()，。、-]""", "", said)))


def ours(text: str) -> str:
    """Returns a text as `normalize` reads it when it is not told the language."""
    (spoken := Rewritten(text)).edit(spelling_edits(text, None, numerals_only=False))
    return spoken.text


def our_answer(path: Path) -> str:
    """Returns a file of Markdown as `normalize` reads it."""
    markdown.drop_marks(text := Rewritten(path.read_text("utf-8")))
    return ours(text.text)


def normalizer(name: str, language: str) -> Normalizer | None:
    """Returns one library's function for a language, or None if it has none."""
    if name == "omnijax":
        return ours
    if language == "other" or (name, language) in (("num2words", "zh"), ("cn2an", "en")):
        return None
    library: Any = importlib.import_module(name + ".text_normalization.normalize" * name.startswith("nemo"))
    if name == "wetext":
        return library.Normalizer(lang=language, operator="tn").normalize
    if name == "num2words":  # It names a number, and does not find one.
        return functools.partial(
            re.sub, r"\d+(?:,\d{3})*(?:\.\d+)?", lambda n: library.num2words(n[0].replace(",", ""))
        )
    if name == "cn2an":
        return functools.partial(library.transform, method="an2cn")
    return library.Normalizer(input_case="cased", lang=language).normalize


def score(read: Normalizer, language: str, sentences: list[tuple[str, ...]]) -> dict[str, Any]:
    """Returns the count of right readings in one language, the time for each sentence, and the wrong readings."""
    cases, wrong = [case[1:] for case in sentences if case[0] == language], {}
    read(cases[0][0])
    started = time.process_time()
    for text, reading in cases:
        try:
            said = read(text)
        except Exception as error:
            said = type(error).__name__
        if not is_right(text, reading, said):
            wrong[text] = said
    milliseconds = round(1000 * (time.process_time() - started) / len(cases), 2)
    return {"right": len(cases) - len(wrong), "of": len(cases), "ms_per_sentence": milliseconds, "wrong": wrong}


def main() -> None:
    """Scores the libraries that are named."""
    from benchmarks.harness import report

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["omnijax", "wetext", "nemo_text_processing", "num2words", "cn2an"])
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    sentences = HELD_OUT if args.held_out else SENTENCES
    codes = dict.fromkeys(case[0] for case in sentences)
    results = {
        name: {code: score(read, code, sentences) for code in codes if (read := normalizer(name, code))}
        for name in args.names
    }
    answers = {"answers": {path.name: our_answer(path) for path in sorted(ANSWERS.iterdir())}} if args.held_out else {}
    report({"labels": "model-labelled", "normalizers": results, **answers}, args.json)


if __name__ == "__main__":
    main()
