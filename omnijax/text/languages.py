"""Names the languages that the MOSS-TTS authors list, as the prompt spells them."""

from omnijax.errors import InputError

_BY_CODE = {
    "ar": "Arabic",
    "cs": "Czech",
    "da": "Danish",
    "de": "German",
    "el": "Greek",
    "en": "English",
    "es": "Spanish",
    "fa": "Persian (Farsi)",
    "fi": "Finnish",
    "fr": "French",
    "he": "Hebrew",
    "hi": "Hindi",
    "hu": "Hungarian",
    "it": "Italian",
    "ja": "Japanese",
    "ko": "Korean",
    "mk": "Macedonian",
    "ms": "Malay",
    "nl": "Dutch",
    "pl": "Polish",
    "pt": "Portuguese",
    "ro": "Romanian",
    "ru": "Russian",
    "sv": "Swedish",
    "sw": "Swahili",
    "th": "Thai",
    "tl": "Tagalog",
    "tr": "Turkish",
    "vi": "Vietnamese",
    "yue": "Cantonese",
    "zh": "Chinese",
}
# ISO 639-2 and 639-3, and the withdrawn codes that some systems still send.
_OTHER_CODES = {
    **{"ara": "ar", "arb": "ar", "ces": "cs", "cze": "cs", "dan": "da", "deu": "de", "ger": "de", "ell": "el"},
    **{"gre": "el", "eng": "en", "spa": "es", "fas": "fa", "per": "fa", "pes": "fa", "fin": "fi", "fra": "fr"},
    **{"fre": "fr", "heb": "he", "iw": "he", "hin": "hi", "hun": "hu", "ita": "it", "jpn": "ja", "kor": "ko"},
    **{"mkd": "mk", "mac": "mk", "msa": "ms", "may": "ms", "zsm": "ms", "zlm": "ms", "nld": "nl", "dut": "nl"},
    **{"pol": "pl", "por": "pt", "ron": "ro", "rum": "ro", "rus": "ru", "swe": "sv", "swa": "sw", "swh": "sw"},
    **{"tha": "th", "tgl": "tl", "fil": "tl", "tur": "tr", "vie": "vi", "zho": "zh", "chi": "zh", "cmn": "zh"},
}
_BY_NAME = {name.lower(): name for name in _BY_CODE.values()} | dict.fromkeys(("persian", "farsi"), _BY_CODE["fa"])
_BY_NAME |= {"filipino": "Tagalog", "mandarin": "Chinese"}


def short_code(tag: str) -> str:
    """Returns the language of a tag in lower case: "pt" for "pt-br", and "de" for "deu"."""
    code, *subtags = tag.replace("_", "-").split("-")
    code = _OTHER_CODES.get(code, code)
    return "yue" if code == "zh" and "yue" in subtags else code


def language_name(language: str | None) -> str | None:
    """Returns the prompt's name for a language, given its name in any case or a code such as "fr", "deu" or "pt-BR".

    Returns None for "auto" or no language, and raises for one that is not known.
    """
    wanted = (language or "").strip().lower()
    if wanted in ("", "auto"):
        return None
    if name := _BY_NAME.get(wanted) or _BY_CODE.get(short_code(wanted)):
        return name
    known = ", ".join(sorted(_BY_CODE.values()))
    raise InputError(f"language {language!r:.40} is not known; use Auto, an ISO code, or one of {known}", "language")
