"""Names the languages that Whisper knows, by the codes in its tokens."""

from omnijax.errors import InputError
from omnijax.text.languages import short_code

_LISTED = """
af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian, bg bulgarian, bn bengali,
bo tibetan, br breton, bs bosnian, ca catalan, cs czech, cy welsh, da danish, de german, el greek, en english,
es spanish, et estonian, eu basque, fa persian, fi finnish, fo faroese, fr french, gl galician, gu gujarati, ha hausa,
haw hawaiian, he hebrew, hi hindi, hr croatian, ht haitian creole, hu hungarian, hy armenian, id indonesian,
is icelandic, it italian, ja japanese, jw javanese, ka georgian, kk kazakh, km khmer, kn kannada, ko korean, la latin,
lb luxembourgish, ln lingala, lo lao, lt lithuanian, lv latvian, mg malagasy, mi maori, mk macedonian, ml malayalam,
mn mongolian, mr marathi, ms malay, mt maltese, my myanmar, ne nepali, nl dutch, nn nynorsk, no norwegian, oc occitan,
pa punjabi, pl polish, ps pashto, pt portuguese, ro romanian, ru russian, sa sanskrit, sd sindhi, si sinhala,
sk slovak, sl slovenian, sn shona, so somali, sq albanian, sr serbian, su sundanese, sv swedish, sw swahili, ta tamil,
te telugu, tg tajik, th thai, tk turkmen, tl tagalog, tr turkish, tt tatar, uk ukrainian, ur urdu, uz uzbek,
vi vietnamese, yi yiddish, yo yoruba, yue cantonese, zh chinese
"""
LANGUAGES = dict(entry.strip().split(" ", 1) for entry in _LISTED.split(","))
"""The name of each language in lower case, as OpenAI's API gives it, by its code."""

_OTHER_NAMES = {
    **dict.fromkeys(("farsi", "persian (farsi)"), "fa"),
    "filipino": "tl",
    "mandarin": "zh",
    "burmese": "my",
    "jv": "jw",
    "nb": "no",
}
_CODES = {name: code for code, name in LANGUAGES.items()} | _OTHER_NAMES


def language_code(language: str | None, known: tuple[str, ...]) -> str | None:
    """Returns one of the `known` codes, given a name in any case or a code such as "fr", "deu" or "pt-BR".

    Returns None for "auto" or no language, and raises for one that is not known.
    """
    if language is not None and not isinstance(language, str):
        raise InputError(f"language must be a name or an ISO code, not {language!r:.40}", "language")
    if (wanted := (language or "").strip().lower()) in ("", "auto"):
        return None
    short = short_code(wanted)
    code = _CODES.get(wanted) or _CODES.get(short, short)
    if code == "yue" and code not in known:  # Before large-v3, Cantonese counts as Chinese.
        code = "zh"
    if code not in known:
        choices = ", ".join(sorted(known))
        raise InputError(f"this model does not know the language {language!r:.40}; it knows {choices}", "language")
    return code
