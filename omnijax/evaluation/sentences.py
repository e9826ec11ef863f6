"""Reads what is to be spoken: a list of sentences, or a Seed-TTS meta file."""

import logging
from pathlib import Path
from typing import NamedTuple

from omnijax.errors import InputError
from omnijax.text.tables import read_lines
from omnijax.training.clip_paths import find_clip

logger = logging.getLogger(__name__)


class Sentence(NamedTuple):
    """Holds one text to say, and perhaps the voice to say it in."""

    name: str
    text: str
    ref_audio: Path | None = None
    ref_text: str | None = None


def read_sentences(path: Path, encoding: str | None = None) -> list[Sentence]:
    """Reads a list of sentences, or a Seed-TTS meta file if most lines have a bar.

    Raises if any line is bad, after logging all that are.
    """
    lines = {number: line.strip() for number, line in enumerate(read_lines(path, encoding), 1) if line.strip()}
    if not lines:
        raise InputError(f"{path} holds no sentences")
    is_meta = 2 * sum("|" in line for line in lines.values()) > len(lines)
    sentences = []
    for number, line in lines.items():
        try:
            sentence = _from_meta(line, path.parent) if is_meta else Sentence(f"line {number}", line)
            if not any(map(str.isalnum, sentence.text)):
                raise InputError("it has no words to say")
            sentences.append(sentence)
        except InputError as error:
            logger.warning("%s, line %d: %s", path, number, error)
    if len(sentences) < len(lines):
        raise InputError(f"{len(lines) - len(sentences)} of the lines of {path} cannot be used")
    return sentences


def _from_meta(line: str, folder: Path) -> Sentence:
    match [cell.strip() for cell in line.removesuffix("|").split("|")]:
        case [name, text]:
            return Sentence(name, text)
        case [name, text, clip]:
            return Sentence(name, text, find_clip(clip, folder))
        case [name, ref_text, clip, text] | [name, ref_text, clip, text, _]:
            return Sentence(name, text, find_clip(clip, folder), ref_text)
    raise InputError("it must be NAME|REFERENCE TEXT|REFERENCE CLIP|TEXT, or NAME|TEXT")
