"""Holds the rules for Chinese, from the most particular to the most general."""

import re
from re import Match

from omnijax.text.numerals.rules import (
    ADDRESS,
    LONGEST_NAMED_DIGITS,
    NUMBER,
    Rules,
    any_of,
    follows,
    number_name,
    precedes,
    table,
)

RULES = Rules()

_CURRENCIES = table("¥ ￥ RMB CNY=元; $ ＄ US$ USD=美元; HK$ HKD=港元; € EUR=欧元; £ GBP=英镑; JPY=日元; ₩=韩元")
_UNITS = table(
    "°C ℃=摄氏度; °F ℉=华氏度; °=度; km=公里; m=米; cm=厘米; mm=毫米; nm=纳米; kg=千克; g=克; mg=毫克; t=吨; L=升;"
    "ml mL=毫升; m² m2 ㎡=平方米; km²=平方公里; cm²=平方厘米; m³=立方米; h=小时; min=分钟; s=秒; ms=毫秒; Hz=赫兹;"
    "kHz=千赫; MHz=兆赫; GHz=吉赫; W=瓦; kW=千瓦; kWh=千瓦时; V=伏; mAh=毫安时; dB=分贝; kcal=千卡; ★ ⭐=星"
)
_SIGNS = table("+ ＋=加; - −=减; × * x=乘; ÷ /=除以; = ＝=等于; >=大于; <=小于; ≥=大于等于; ≤=小于等于; ≈=约等于")
_ADDRESS_MARKS = table(".=点; @=艾特; /=斜杠; -=杠; _=下划线; :=冒号")
_MEASURE_WORDS = (
    r"[个個位名只隻条條件本张張次遍天周週岁歲种種台辆輛家杯瓶碗份块塊元角毛斤米克吨升人点點倍场場首部套双雙间間支根片颗座项項"
    r"把头匹行页段句趟道声步批类样届栋棵朵封篇节顿口艘架款门粒箱包秒万萬亿億千百]|年(?![级級])|分[钟鐘]|小[时時]|公[里斤]|千克|厘米|[美欧日港]元|英镑"
)
_SIGNED = rf"(?:(?<![\dA-Za-z)%℃-])[-−])?{NUMBER}"
_TO = r" ?[-–—~～] ?"
_OF_A_YEAR = r"年(?:\d|出生|生[的人]|[毕畢][业業]|入[学學职職]|的(?!\w))"
_CLOCK = r"(?:2[0-4]|[01]?\d):[0-5]\d(?::[0-5]\d)?"


def _digits(text: str, one: str = "一") -> str:
    return "".join(f"零{one}二三四五六七八九"[int(digit)] for digit in text if digit.isdecimal())


def _number(text: str, before: str = "") -> str:
    """Reads a number that may have a sign, commas and a decimal point. `before` is the word that it counts."""
    if text[0] in "-−":
        return f"{'零下' if re.match('[摄华]氏|度', before) else '负'}{_number(text[1:])}"
    whole, _, fraction = text.replace(",", "").partition(".")
    if text == "2" and re.match(_MEASURE_WORDS, before):
        return "两"
    if len(whole) > LONGEST_NAMED_DIGITS or (len(whole) > 1 and not int(whole[0])):
        words = _digits(whole)
    else:
        words = re.sub("^二(?=[千万亿])|(?<=[万亿])二(?=千)", "两", number_name(int(whole or 0), "zh", "cardinal"))
    return f"{words}点{_digits(fraction)}" if fraction else words


def _range(low: str | None, high: str, unit: str) -> str:
    return "到".join(_number(amount, unit) for amount in (low, high) if amount)


def _plain(text: str) -> str:
    """Reads a month, a day or an hour, whose leading zero is not said."""
    return _number(str(int(text)))


def _after(match: Match[str]) -> str:
    return match.string[match.end() : match.end() + 4].lstrip()


@RULES.rule(
    r"\[S\d{1,2}\]|\[\d{1,3}\]|<\|\w{1,40}\|>|(?!mp[34])[a-zü]{1,5}[aeiouüvngr][1-5](?![\dA-Za-z])", is_numeral=False
)
def _control(match: Match[str]) -> str:
    """Leaves a speaker's tag, a special token and Pinyin with its tone alone."""
    return match[0]


@RULES.rule(ADDRESS, is_numeral=False)
def _address(match: Match[str]) -> str:
    parts = re.findall(r"[A-Za-z]+|\d+|.", re.sub(r"^https?://|/$", "", match[0]))
    return "".join(_digits(part) or _ADDRESS_MARKS.get(part, part) for part in parts)


@RULES.rule(r"(\d{1,3})[.)](?!\d) ?", is_numeral=False)
def _item(match: Match[str]) -> str | None:
    return f"{_number(match[1])}、" if match.start() == 0 or follows(match, r"\n[ \t]*") else None


@RULES.rule(r"[-–—~～](?= ?[\d周星])")
def _between_units(match: Match[str]) -> str | None:
    """Reads the dash of "1日-7日", which the same unit on both sides tells from a minus."""
    unit = re.search(r"\d ?([^\W\d]{1,3}) ?\Z", match.string[max(match.start() - 6, 0) : match.start()])
    is_range = unit and precedes(match, rf" ?(?:\d+[年月]){{0,2}}[\d.,]+ ?{unit[1]}")
    return "到" if is_range or (follows(match, r"(?:周|星期)\w") and precedes(match, "周|星期")) else None


@RULES.rule(r"((?:1\d|20)\d\d)([-/.])(1[0-2]|0?[1-9])\2(3[01]|[12]\d|0?[1-9])(?!\d)[日号]?")
def _date(match: Match[str]) -> str:
    return f"{_digits(match[1])}年{_plain(match[3])}月{_plain(match[4])}日"


@RULES.rule(rf"(?:(\d{{4}}){_TO})?(\d{{4}}|0\d|[6-9]\d(?={_OF_A_YEAR}))(?= ?(?:年|[届屆级]|赛季|学年|财年))")
def _year(match: Match[str]) -> str | None:
    is_duration = int(match[2]) > 2200 or (match[2].endswith("00") and precedes(match, "年(?:的?[历歷]史|前|之久|多)"))
    return None if is_duration else "到".join(_digits(year) for year in match.groups() if year)


@RULES.rule(r"0\d(?=[月日号號点點时時])|[5-9]0(?=[后後])|00(?=[后後])")
def _padded(match: Match[str]) -> str:
    return _digits(match[0]) if precedes(match, "[后後]") else _plain(match[0])


@RULES.rule(
    r"(?:\+\d{1,3}[ -]?)?(?:1[3-9]\d[ -]?\d{4}[ -]?\d{4}|\(?0\d{2,3}\)?[ -]?\d{3,4}[ -]?\d{4}"
    r"|[48]00-?\d{3}-?\d{4})(?!\d)"
)
def _telephone(match: Match[str]) -> str | None:
    if re.match(_MEASURE_WORDS, _after(match)):
        return None
    return "加" * match[0].startswith("+") + "，".join(_digits(group, "幺") for group in re.findall(r"\d+", match[0]))


@RULES.rule(r"\d{3,40}(?![\d.,]\d|\d)")
def _code(match: Match[str]) -> str | None:
    is_room = precedes(match, "室|房[间間]|号房|次(?:列车|航班)")
    is_code = follows(
        match, r"(?:[电電]话|電話|热线|[拨撥]打?|致电|[号號][码碼]?|[编編]|[码碼]|房间|航班|\b[A-Z]{1,2})[是为:： ]*"
    )
    is_code = is_code or (match[0] in ("110", "119", "120") and follows(match, "打"))
    if is_room or (is_code and not re.match(_MEASURE_WORDS, _after(match))):
        return _digits(match[0], "幺")
    is_name = follows(match, "[A-Za-z]") or precedes(match, "[Pp](?![A-Za-z])")
    return _digits(match[0]) if is_name or (len(match[0]) > 9 and match[0][-3:] != "000") else None


def _clock(time: str) -> str:
    hour, minute, second = [*map(int, time.split(":")), 0][:3]
    words = f"{_number(str(hour), '点')}点"
    if minute or second:
        words += f"{'零' * (0 < minute < 10)}{_number(str(minute))}分"
    return words + f"{_number(str(second))}秒" * bool(second)


@RULES.rule(rf"({_CLOCK})(?:{_TO}({_CLOCK}))?(?![\d:])(?:分(?![钟鐘]))?")
def _time(match: Match[str]) -> str | None:
    if follows(match, "比[分例][是为]?") or precedes(match, "[战击获领落险]"):
        return None
    return "到".join(_clock(time) for time in match.groups() if time)


@RULES.rule(rf"({any_of(_CURRENCIES)}) ?(?:({NUMBER}){_TO}\1?)?({NUMBER})([万萬亿億千]{{0,2}})(?:[美欧港日]?元)?")
def _money(match: Match[str]) -> str:
    unit, amount = _CURRENCIES[match[1]], re.sub(r"\.0+$|(\.\d*[1-9])0+$", r"\1", match[3])
    return f"{_range(match[2], amount, match[4] or unit)}{match[4]}{unit}"


@RULES.rule(rf"(?:({_SIGNED})[%％]?{_TO})?([-−](?<![\d%％][-−]))?({NUMBER}) ?([%％‰])")
def _percent(match: Match[str]) -> str:
    share = "千分之" if match[4] == "‰" else "百分之"
    return "负" * bool(match[2]) + "到".join(share + _number(amount) for amount in match.group(1, 3) if amount)


@RULES.rule(rf"(?:({_SIGNED})(?:℃|°C)?{_TO})?({_SIGNED}) ?({any_of(_UNITS)})(?:/({any_of(_UNITS)}))?(?![A-Za-z\d])")
def _measure(match: Match[str]) -> str:
    unit = _UNITS[match[3]]
    if unit.endswith("度") and match[1] and match[1][0] in "-−" and match[2][0] not in "-−":
        return f"{_number(match[1], unit)}{unit}到{_number(match[2], unit)}{unit}"  # Or both would be below zero.
    return f"{f'每{_UNITS[match[4]]}' if match[4] else ''}{_range(match[1], match[2], unit)}{unit}"


@RULES.rule(rf"({NUMBER})w(?![A-Za-z\d])")
def _ten_thousands(match: Match[str]) -> str:
    is_power = follows(match, "功率[是为]?") or precedes(match, "的?(?:快充|充电|功率|灯)")
    return f"{_number(match[1], '万')}{'瓦' if is_power else '万'}"


@RULES.rule(r"(\d{1,4})/(\d{1,4})(?![\d/]| ?=)")
def _fraction(match: Match[str]) -> str:
    return f"{_number(match[2])}分之{_number(match[1])}"


@RULES.rule(r"\d{1,4}(?:\.\d{1,4}){2,7}")
def _version(match: Match[str]) -> str:
    return "点".join(map(_digits if match[0].count(".") == 3 else _number, match[0].split(".")))


@RULES.rule(rf"(?:(?<=\d)|(?<=\d )){any_of([*_SIGNS, *':~～–—'])}(?= ?-?\d)")
def _between(match: Match[str]) -> str:
    if match[0] in "~～–—" or (match[0] == "-" and not precedes(match, r"[\d. +×*-]+[=＝]")):
        return "杠" if follows(match, r"\d-\d+") or precedes(match, r"\d+-\d") else "到"
    return _SIGNS.get(match[0], "比")


@RULES.rule(rf"/(?:(?=[\u4e00-\u9fff])|({any_of(_UNITS)})(?![A-Za-z]))")
def _per(match: Match[str]) -> str | None:
    is_rate = follows(match, rf"[元块克斤米里]|{any_of(_CURRENCIES)} ?[\d.,]+")
    return f"每{_UNITS.get(match[1], '')}" if is_rate else None


@RULES.rule(r"(?<=[\dA-Za-z万])\+")
def _plus(match: Match[str]) -> str | None:
    return "加" if precedes(match, r"[\dA-Za-z]") else "多" if follows(match, r"(?:0|\d[万kw])") else None


@RULES.rule(_SIGNED)
def _any_number(match: Match[str]) -> str:
    counted = re.sub(rf"^(?:{_TO}|到|至)\d+", "", match.string[match.end() : match.end() + 12]).lstrip()
    return _number(match[0], "" if follows(match, r"第 ?|[A-Za-z]|星期|周") else counted)
