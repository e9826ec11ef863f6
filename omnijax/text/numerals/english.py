"""Holds the rules for English, from the most particular to the most general."""

import re
import unicodedata
from re import Match

from omnijax.text.numerals import english_words as say
from omnijax.text.numerals.rules import ADDRESS, INTEGER, NUMBER, Rules, any_of, follows, precedes

RULES = Rules()

_SIGN = r"(?:(?<![\w)\]%°-])[-−])"
_SIGNED = rf"{_SIGN}?{NUMBER}"
_TO = r" ?[-–~] ?"
_END = r"(?![A-Za-z\d]|[.,:/]\d)"
_MONTH = rf"(?P<month>{any_of(say.MONTHS)})\b(?:(?<!May)(?<=\b\w{{3}})\.|(?<=Sept)\.)?"
_DAY, _TH = r"(?:3[01]|[12]\d|0?[1-9])", r"(?:st|nd|rd|th)"
_YEAR = r"(?:1\d|20)\d\d"
_HALF_DAY = r"(?i:[ap]\.m\b\.?|[ap]m\b)"
_CLOCK = r"(?:2[0-4]|[01]?\d)(?:[:.][0-5]\d(?::[0-5]\d)?)?"
_CURRENCY, _UNIT = any_of(say.CURRENCIES), any_of(say.UNITS)
_SCALE = r"(?: ?(?:thousand|million|billion|trillion|lakh|crore|bn|mn|tn)|MM|[kKmMbBT])\b"
_PER = rf"(?:/(?P<per>{_UNIT}|[a-z]{{3,12}})\b)?"
_ROMAN = r"(?=[IVXL])(?:XL|L?X{0,3})(?:IX|IV|V?I{0,3})\b"
_STREET = any_of({*say.STREETS, *say.STREETS.values()})
_COMPASS = any_of(say.COMPASS)
_BEFORE_A_YEAR = r"(?i:\b(?:in|since|by|from|until|till|before|after|during|year|circa|early|late|mid|AD)[ -]|© ?)"
_BEFORE_A_LABEL = r"\b(?:(?i:form|error|model|bus)|Boeing) "
_COUNTED = r" (?:people|men|women|children|feet|(?!(?:was|is|has|as|his|its|this|does)\b)[a-z]+[^\Wsu]s)\b"


def _stop(match: Match[str]) -> str:
    """Returns the full stop of an abbreviation, if it also ends the sentence."""
    ends = not match.string[match.end() : match.endpos].strip(" \n\"'”’)")
    return "." if match[0].endswith(".") and ends else ""


@RULES.rule(r"\[S\d{1,2}\]|\[\d{1,3}\]|<\|\w{1,40}\|>|/[^\s/\d]{0,40}[ˈˌːəɪʊʃθðŋ][^/\n]{0,200}/", is_numeral=False)
def _control(match: Match[str]) -> str:
    """Leaves a speaker's tag, a special token and phonetic spelling alone."""
    return match[0]


@RULES.rule(ADDRESS, is_numeral=False)
def _address(match: Match[str]) -> str:
    parts = re.findall(r"[A-Za-z]+|\d+|.", re.sub(r"^https?://|/$", "", match[0]))
    return " ".join(say.digits(part) or say.ADDRESS_MARKS.get(part, part) for part in parts)


@RULES.rule(r"(?m)(\d{1,3})[.)](?=[ \t]+\S)", is_numeral=False)
def _item(match: Match[str]) -> str | None:
    return f"{say.number(match[1])}," if match.start() == 0 or follows(match, r"\n[ \t]*|: ") else None


@RULES.rule(
    r"(?:(?:\+\d{1,3}|1)[ .-]?)?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}(?!\d)"
    r"|\+\d{1,3}(?:[ .-]?\(?\d{1,4}\)?){2,6}(?<=\d)|\(?0\d{1,4}\)?[ -]\d{3,4}[ -]?\d{3,4}(?!\d)"
    r"|\d{3}-\d{2}-\d{4}(?!\d)|\d{4}(?:[ -]\d{4}){3}(?!\d)|(?!\d\d0-\d\d\d0)\d{3}-\d{4}(?!\d)"
)
def _telephone(match: Match[str]) -> str | None:
    groups = re.findall(r"\d+", match[0])
    if sum(map(len, groups)) < 7 or all(re.fullmatch(_YEAR, group) for group in groups):
        return None
    words = ("eight hundred" if group == "800" and group in groups[:2] else say.digits(group) for group in groups)
    return "plus " * match[0].startswith("+") + ", ".join(words)


@RULES.rule(rf"\d{{3,12}}{_END}")
def _code(match: Match[str]) -> str | None:
    if follows(match, r"(?i:\b(?:room|rm\.|flight|suite|ste\.|route|highway|apartment|apt\.) #?)|\bBox "):
        return say.in_pairs(match[0]) if len(match[0]) < 5 else say.digits(match[0])
    cue = r"code|pin|zip|extension|ext\.|id|(?:account|phone|order|tracking|card|serial|reference) number"
    is_code = follows(match, rf"(?i:\b(?:{cue})(?: is|:)? #?|\b(?:card|account|number) end(?:s|ing) (?:in |with )?)")
    is_code = is_code or (len(match[0]) > 4 and follows(match, "#"))
    is_dialled = match[0] == "911" or follows(match, r"(?i:\b(?:call|dial|text|phone)(?:ed)? )")
    is_dialled = is_dialled and not precedes(match, rf"{_COUNTED}| ?(?:{_UNIT}|{_CURRENCY})(?![A-Za-z])")
    return say.digits(match[0]) if is_code or is_dialled else None


def _date(month: int, day: int, year: str) -> str | None:
    if not (1 <= month <= 12 and 1 <= day <= 31):
        return None
    named = say.in_pairs(year) if len(year) == 4 else say.two_digits(int(year)) or "two thousand"
    return f"{say.MONTH_NAMES[month - 1]} {say.ordinal(day)}, {named}"


@RULES.rule(rf"({_YEAR})([-/.])(\d\d?)\2(\d\d?)(?!\d|\.\d)(T(?=\d))?")
def _year_first(match: Match[str]) -> str | None:
    date = _date(int(match[3]), int(match[4]), match[1])
    return date and date + " at" * bool(match[5])


@RULES.rule(rf"(\d\d?)([-/.])(\d\d?)\2({_YEAR}|(?<=/)\d\d){_END}")
def _year_last(match: Match[str]) -> str | None:
    first, second = int(match[1]), int(match[3])
    return _date(second, first, match[4]) if first > 12 or match[2] == "." else _date(first, second, match[4])


@RULES.rule(rf"{_MONTH} (?P<day>{_DAY}){_TH}?(?:{_TO}(?P<last>{_DAY}){_TH}?)?{_END}(?! ?%| people)")
def _month_and_day(match: Match[str]) -> str:
    days = " to ".join(say.ordinal(day) for day in match.group("day", "last") if day)
    return f"{say.MONTHS[match['month']]} {days}"


@RULES.rule(rf"(?P<day>{_DAY}){_TH}?(?:{_TO}(?P<last>{_DAY}){_TH}?)? (?:of )?{_MONTH}")
def _day_and_month(match: Match[str]) -> str:
    days = " to the ".join(say.ordinal(day) for day in match.group("day", "last") if day)
    return f"{'the ' * (not follows(match, r'[Tt]he '))}{days} of {say.MONTHS[match['month']]}{_stop(match)}"


@RULES.rule(rf"{_MONTH}(?:(?= {_YEAR}\b)|{_TO}(?P<last>{any_of(say.MONTHS)})\b(?!\.? {_DAY}{_TH}?\b))")
def _month(match: Match[str]) -> str:
    return " to ".join(say.MONTHS[month] for month in match.group("month", "last") if month)


@RULES.rule(rf"({any_of(say.WEEKDAYS)})\b\.?(?:(?=,? (?:\d|{_MONTH}))|{_TO}({any_of(say.WEEKDAYS)})\b)")
def _weekday(match: Match[str]) -> str:
    return " to ".join(say.WEEKDAYS[day] for day in (match[1], match[3]) if day)


@RULES.rule(rf"[-–~] ?(?={_MONTH}|{NUMBER} ?(?:{_UNIT}|{_SCALE}|{_TH})(?![A-Za-z]))")
def _range(match: Match[str]) -> str | None:
    """Reads the dash between two dates, or between two amounts that each have their unit."""
    first = rf"{_MONTH}(?: {_DAY}{_TH}?)?(?:,? {_YEAR})?" if match["month"] else rf"\d(?: ?{_UNIT}|{_SCALE}|{_TH})"
    is_sign = not match["month"] and ((follows(match, " ") and match[0] == "-") or precedes(match, r"\S+ ?\w* ?="))
    return f"{' ' * (not follows(match, ' '))}to " if follows(match, f"{first} ?") and not is_sign else None


@RULES.rule(r"(?:(\d{1,3})d ?)?(?:(\d{1,3})h(?:rs?)? ?)?(?:(\d{1,3})m(?:ins?)? ?)?(?:(\d\d?)s(?:ecs?)?)?(?<=[a-z])\b")
def _duration(match: Match[str]) -> str | None:
    return _time_taken(match.groups()) if sum(map(bool, match.groups())) > 1 else None


@RULES.rule(r"(\d\d?):([0-5]\d):([0-5]\d)(?![\d:]|\.\d)")
def _stopwatch(match: Match[str]) -> str | None:
    is_taken = follows(match, r"\b(?:in|took|lasts|lasted|ran|time of|record of|best of) ") or precedes(match, " long")
    return _time_taken((None, *(part.lstrip("0") for part in match.groups()))) or None if is_taken else None


def _time_taken(amounts: tuple[str | None, ...]) -> str:
    parts = zip(amounts, ("day", "hour", "minute", "second"), strict=True)
    return " ".join(say.counted(str(int(amount)), unit) for amount, unit in parts if amount)


def _clock(time: str, half: str | None) -> str:
    hour, minute, second = [*map(int, re.split("[:.]", time)), 0, 0][:3]
    sharp = "" if half or ":" not in time else "o'clock" if 0 < hour <= 12 else "hundred"
    words = [say.number(str(hour)), say.two_digits(minute) or sharp]
    words += [f"and {say.counted(str(second), 'second')}" * bool(second), f"{half[0].upper()} M" if half else ""]
    return "midnight" if not (hour % 24 or minute or second or half) else " ".join(filter(None, words))


@RULES.rule(rf"({_CLOCK})(?: ?({_HALF_DAY}))?(?:{_TO}({_CLOCK})(?: ?({_HALF_DAY}))?)?(?![\d:]\d|\d)")
def _time(match: Match[str]) -> str | None:
    times = [(time, half) for time, half in (match.group(1, 2), match.group(3, 4)) if time]
    if not (times[-1][1] or all(":" in time for time, _ in times)):
        return None
    return " to ".join(_clock(*time) for time in times) + _stop(match)


def _amount(amount: str, scale: str | None, currency: str, *, singular: bool) -> str:
    unit, _, part = say.CURRENCIES[currency].partition("/")
    whole, _, hundredths = amount.partition(".")
    if scale:
        return f"{say.number(amount)} {say.SCALES[scale.strip()]} {unit if singular else say.plural(unit)}"
    if not part or len(hundredths) not in (1, 2):
        return say.counted(amount, unit, singular=singular)
    cents = int(hundredths.ljust(2, "0"))
    large = [say.counted(whole or "0", unit, singular=singular)] * bool(whole.strip("0") or not cents)
    return " and ".join(large + [say.counted(str(cents), part, singular=singular)] * bool(cents))


def _describes_a_noun(match: Match[str]) -> bool:
    """Tells whether an amount is used as in "a $5 bill", where its unit is singular."""
    return follows(match, r"\b[Aa]n? ") and precedes(match, r" (?!(?:and|or|in|of|to|on|for|per|at)\b)[a-z]")


def _per(match: Match[str]) -> str:
    return f" per {say.UNITS.get(match['per'], match['per'])}" if match["per"] else ""


@RULES.rule(r"(€ ?)?(\d{1,3}(?:\.\d{3}){1,4}|\d{1,9}),(\d\d)(?![\d,]\d|\d)(?(1)| ?€)")
def _euros_with_a_comma(match: Match[str]) -> str:
    return _amount(f"{match[2].replace('.', '')}.{match[3]}", None, "€", singular=False)


@RULES.rule(
    rf"(?P<sign>{_SIGN})?(?P<currency>{_CURRENCY}) ?(?P<minus>-)?(?P<amount>{NUMBER})(?P<scale>{_SCALE})?"
    rf"(?:(?:[-–~]|{_TO}(?P=currency))(?P<high>{NUMBER})(?P<high_scale>{_SCALE})?)?{_PER}"
)
def _money(match: Match[str]) -> str:
    currency, low, singular = match["currency"], match["amount"], _describes_a_noun(match)
    words = _amount(low, match["scale"], currency, singular=singular)
    if match["high"]:
        first = words if "." in low else words.rpartition(" ")[0]
        words = f"{first} to {_amount(match['high'], match['high_scale'], currency, singular=singular)}"
    return "minus " * bool(match["sign"] or match["minus"]) + words + _per(match)


@RULES.rule(rf"({_SIGN})?({NUMBER})({_SCALE})? ?({_CURRENCY})(?![A-Za-z]| ?\d){_PER}")
def _money_after(match: Match[str]) -> str:
    return "minus " * bool(match[1]) + _amount(match[2], match[3], match[4], singular=False) + _per(match)


@RULES.rule(rf"(\d{{1,5}})([A-Z])? (?:({_COMPASS})\.? )?(?=(?:(?:[A-Z][a-z]+|\d{{1,3}}{_TH}) ){{1,3}}{_STREET}\b)")
def _house(match: Match[str]) -> str:
    house = say.in_pairs(match[1]) if len(match[1]) < 5 else say.digits(match[1])
    return " ".join(filter(None, [house, match[2], say.COMPASS.get(match[3])])) + " "


@RULES.rule(rf"({any_of(say.STREETS)})\b\.?(?: ({_COMPASS})\b)?", is_numeral=False)
def _street(match: Match[str]) -> str | None:
    has_number = follows(match, rf"\d[A-Z]? (?:[A-Z][a-z]*\.? ){{1,4}}|\d{_TH} ")
    if not has_number and (precedes(match, " [A-Z]") or not follows(match, r"\b[A-Z][a-z]+ ")):
        return None
    return " ".join(filter(None, [say.STREETS[match[1]], say.COMPASS.get(match[2])])) + _stop(match)


@RULES.rule(rf"({any_of(say.STATES)}) (\d{{5}})(?:-(\d{{4}}))?{_END}")
def _state_and_zip(match: Match[str]) -> str | None:
    code = ", ".join(say.digits(part) for part in match.group(2, 3) if part)
    return f"{say.STATES[match[1]]} {code}" if follows(match, r", |[a-z] ") and match[1] != "ID" else None


@RULES.rule(rf"({any_of(say.TITLES)})\.?(?= [A-Z])", is_numeral=False)
def _title(match: Match[str]) -> str:
    return say.TITLES[match[1]]


@RULES.rule(rf"((?i:{any_of(say.LABELS)}))\.(?= ?\d| {_ROMAN})|#(?=\d+\b)")
def _label(match: Match[str]) -> str | None:
    is_answer = match[1] == "no" and follows(match, r"\b(?:said|says?|is|was|or),? ")
    return None if is_answer or follows(match, r"\w\.?") else say.LABELS[(match[1] or "no").lower()]


@RULES.rule(rf"{any_of(say.ABBREVIATIONS)}(?![\w/])", is_numeral=False)
def _abbreviation(match: Match[str]) -> str:
    return say.ABBREVIATIONS[match[0]] + _stop(match)


@RULES.rule(_ROMAN)
def _roman(match: Match[str]) -> str | None:
    kinds = r"Chapter|Part|Act|Scene|Book|Volume|[Vv]ol\.|Section|Article|Phase|Stage|Type|Class|War|Bowl|Title|Episode"
    rulers = "Henry|Edward|George|Charles|James|William|Richard|Elizabeth|Louis|Philip|Paul|Leo|Pius|Benedict|Napoleon"
    if match[0] == "I" and precedes(match, r"['’]| (?!was\b|and\b|of\b|in\b|is\b|ended\b|began\b)[a-z]"):
        return None
    if follows(match, rf"\b(?:{kinds}) "):
        return say.number(str(say.roman(match[0])))
    is_ruler = follows(match, rf"\b(?:(?:King|Queen|Pope|Emperor|Tsar) [A-Z]\w+{f'|{rulers}' * (len(match[0]) > 1)}) ")
    return f"the {say.ordinal(say.roman(match[0]))}" if is_ruler else None


@RULES.rule(rf"({INTEGER})(?i:{_TH})\b")
def _ordinal(match: Match[str]) -> str | None:
    return say.ordinal(match[1]) if len(match[1]) < 15 else None


@RULES.rule(r"(?:(?<!\w)['’])?((?:1\d|20)?[1-9]0|(?:1\d|20)00)['’]?s\b")
def _decade(match: Match[str]) -> str | None:
    is_decade = len(match[0]) > 3 or follows(match, r"\b(?:the|his|her|their|my|your|our|early|late|mid|and|or)[ -]")
    return say.plural(say.in_pairs(match[1])) if is_decade else None


@RULES.rule(r"""(\d)['′’](?: (?=\d\d?["″”']))?(\d\d?)(?:["″”]|''|\b)""")
def _height(match: Match[str]) -> str:
    return f"{say.counted(match[1], 'foot')} {say.counted(match[2], 'inch')}"


@RULES.rule(rf"""({NUMBER})(?:(["″”])|['′])""")
def _inches_or_feet(match: Match[str]) -> str | None:
    return f"{say.number(match[1])} {'inch' if match[2] else 'foot'}" if _describes_a_noun(match) else None


@RULES.rule(r"(\d\d?\.\d\d?(?=/(?:5|10)\b)|\d\d(?=/100\b))/(\d+)(?![./]\d| ?=)")
def _rating(match: Match[str]) -> str:
    return f"{say.number(match[1])} out of {say.number(match[2])}"


@RULES.rule(r"(\d{3,4}) ?[x×] ?(\d{3,4})(?![\d.,]\d|\d| ?=)")
def _resolution(match: Match[str]) -> str:
    return f"{say.in_pairs(match[1])} by {say.in_pairs(match[2])}"


@RULES.rule(r"(?<=[A-Z])(\d{1,4})s\b")
def _plural_name(match: Match[str]) -> str:
    """Reads the end of "H100s", whose s is no unit."""
    return re.sub("xs$", "xes", say.plural(say.in_pairs(match[1])))


@RULES.rule(rf"(?:(\d{{1,3}})(?:[ -]|(?=[¼-¾⅐-⅞])))?(\d{{1,3}}/\d{{1,3}}|[¼-¾⅐-⅞])(?![\d/])(?: ?({_UNIT})\b)?")
def _fraction(match: Match[str]) -> str | None:
    above, below = map(int, re.split("[/⁄]", unicodedata.normalize("NFKC", match[2])))
    if (above, below) in ((24, 7), (50, 50), (9, 11), (20, 20)):
        words = f"{say.number(str(above))} {say.number(str(below))}"
    elif follows(match, r"\b(?:on|by|until|due) ") and not precedes(match, " of") and above <= 12 and 4 < below <= 31:
        words = f"{say.MONTH_NAMES[above - 1]} {say.ordinal(below)}"
    elif 0 < above < below and not follows(match, r"(?i:\b(?:scored?|rated?|rating|page|step)(?: it| is|:)? )"):
        words = say.fraction(above, below)
    else:
        words = f"{say.number(str(above))} {'out of' if above <= below else 'over'} {say.number(str(below))}"
    if match[1]:
        words = f"{say.number(match[1])} and {re.sub('^one (?=half|quarter|third)', 'a ', words)}"
    return f"{words} {(say.plural if match[1] else str)(say.UNITS[match[3]])}" if match[3] else words


@RULES.rule(r"(v(?=\d+\.\d))?(\d{1,4}(?:\.\d{1,4}){1,7})(?!\d)")
def _version(match: Match[str]) -> str | None:
    parts = match[2].split(".")
    if len(parts) == 4 and not match[1]:
        return " dot ".join(map(say.digits, parts))
    is_version = match[1] or len(parts) > 2 or follows(match, r"(?i:\b(?:version|python|section|ios) )")
    return "version " * bool(match[1]) + " point ".join(map(say.number, parts)) if is_version else None


@RULES.rule(
    rf"(?:(?P<low>{_SIGNED})(?:%|°[CF]?)?{_TO})?(?P<amount>{_SIGNED})(?P<gap>[ -]?)(?P<unit>{_UNIT})"
    rf"(?![A-Za-z\d'’&]|-[A-Za-z]|\.[A-Za-z]){_PER}"
)
def _measure(match: Match[str]) -> str | None:
    if (match["gap"] == "-" and len(match["unit"]) == 1) or (match["unit"] == "in." and not precedes(match, " [a-z]")):
        return None
    if match["unit"] == "m" and not match["gap"] and precedes(match, " (?:people|users|views|copies|viewers)"):
        return f"{say.number(match['amount'])} million"
    singular = match["gap"] == "-" or _describes_a_noun(match)
    words = say.counted(match["amount"], say.UNITS[match["unit"]], singular=singular) + _per(match)
    return f"{say.number(match['low'])} to {words}" if match["low"] else words


@RULES.rule(rf"({NUMBER})(k|M|bn|(?<=\.\d)[KB]|(?<=\d\d)K)\b")
def _scaled(match: Match[str]) -> str:
    return "four oh one k" if match[0] == "401k" else f"{say.number(match[1])} {say.SCALES[match[2]]}"


@RULES.rule(rf"({_YEAR})(?:{_TO}|/(?=[2-9]\d))({_YEAR}|\d\d){_END}(?!{_COUNTED})")
def _years(match: Match[str]) -> str:
    return f"{say.in_pairs(match[1])} to {say.in_pairs(match[2])}"


@RULES.rule(rf"{_YEAR}{_END}")
def _year(match: Match[str]) -> str | None:
    is_dated = follows(match, rf"{_MONTH}(?: {_DAY}{_TH}?)?,? |\b[Tt]he ") or precedes(match, r" (?:BC|AD|CE|BCE)\b")
    is_likely = follows(match, _BEFORE_A_YEAR) or 1700 < int(match[0]) < 2100
    return say.in_pairs(match[0]) if is_dated or (is_likely and not precedes(match, _COUNTED)) else None


@RULES.rule(r"(?<=\d)(?:[-–~:]| – )(?=\.?\d)")
def _between(match: Match[str]) -> str:
    is_chain = follows(match, r"\d-\d+|[A-Za-z]\d+") or precedes(match, r"\d+-\d")
    return ", " if is_chain else " minus " if precedes(match, r"[\d.]+ ?=") else " to "


@RULES.rule(r"(?:(?<=\d)|(?<=\d ))(?:[x×*](?= ?\d)|(?<=\d)[x×]\b|[-−/](?= ?[\d.]+ ?=)|\^(?=\d))|(?<=\w)[²³]")
def _operator(match: Match[str]) -> str:
    is_size = match[0] in "x×" and precedes(match, r" ?\d(?![\d.]* ?=)") and not follows(match, r"= ?[\d.,]+ ?")
    words = {"-": "minus", "−": "minus", "/": "divided by", "^": "to the power of", "²": "squared", "³": "cubed"}
    return " " * follows(match, r"\d") + ("by" if is_size else words.get(match[0], "times"))


def _is_label(match: Match[str]) -> bool:
    """Tells whether a number names a thing, as in "error 404" or "RTX 4090", and counts nothing."""
    if not 100 <= int(match[0]) < 10_000 or match[0][0] == "0":
        return False
    is_named = follows(match, _BEFORE_A_LABEL) or (len(match[0]) == 4 and follows(match, r"\b[A-Z]{2,4} "))
    return follows(match, r"[Ff]light [A-Z]{2} ") or (is_named and not precedes(match, rf"{_COUNTED}| [A-Z]{{3}}"))


@RULES.rule(_SIGNED)
def _number(match: Match[str]) -> str:
    if match[0].isdecimal() and (follows(match, r"[A-Za-z]") or _is_label(match)):  # as in H100, or a serial number
        return say.in_pairs(match[0]) if len(match[0]) < 5 else say.digits(match[0])
    is_code = match[0].isdecimal() and len(match[0]) > 6 and not match[0].endswith("000")
    return say.digits(match[0]) if is_code and not precedes(match, _COUNTED) else say.number(match[0])


@RULES.rule(any_of(say.SIGNS), is_numeral=False)
def _sign(match: Match[str]) -> str | None:
    if match[0] in ("→", "->"):
        return " " * follows(match, r"\S") + "to"
    if match[0][0] in "<>~" and (follows(match, "[-=<>]") or not precedes(match, r" ?[$£€]?\d")):
        return None
    if match[0] == "=" and (follows(match, "[=!]") or precedes(match, "[=>]")):
        return None
    return " " * follows(match, r"[\d+%]") + say.SIGNS[match[0]]
