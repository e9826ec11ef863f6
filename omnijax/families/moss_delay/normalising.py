"""Cleans up markdown, spacing and punctuation, as was done to MOSS-TTS-v1.5's text in training."""

from omnijax.text import cleaning
from omnijax.text.cleaning import ANY, PATH, SOME
from omnijax.text.rewriting import Rewritten

_FILE_NAME = rf"(?={PATH}{ANY}[._/+:-])[A-Za-z0-9](?:{PATH}{ANY}[A-Za-z0-9])?"
_HEADING = rf"{cleaning.AFTER_A_SENTENCE}[【〖『「]([^】〗』」]{SOME})[】〗』」]\s*"
_MAX_CHARS = 20_000  # more than a prompt can hold


def normalised(text: str) -> str:
    """Returns the cleaned-up text. Addresses, file names and the like are left as they are, as is a very long text."""
    if len(text) > _MAX_CHARS:
        return text
    cleaning.drop_unseen(cleaned := Rewritten(text))
    lines = (line.strip() for line in cleaned.text.split("\n"))
    cleaned = Rewritten("。".join(cleaning.LINE_MARKS.sub("", line, count=1) for line in lines if line))
    with cleaning.hiding_addresses(cleaned, _FILE_NAME):
        cleaning.mend_spaces(cleaned)
        for _ in range(2):  # One heading may follow another.
            cleaned.sub(_HEADING, lambda heading: f"{heading[1]}{heading[2]}。")
        cleaning.mend_punctuation(cleaned)
        cleaning.mend_spaces(cleaned)
    return cleaned.text
