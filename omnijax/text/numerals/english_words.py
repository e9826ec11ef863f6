"""Names numbers, units and currencies in English, as Americans say them."""

import re

from omnijax.text.numerals.rules import LONGEST_NAMED_DIGITS, number_name, table

MONTH_NAMES = re.findall(
    r"\w+", "January February March April May June July August September October November December"
)
MONTHS = {spelling: name for name in MONTH_NAMES for spelling in (name, name[:3])} | {"Sept": "September"}
WEEKDAYS = table("Mon=Monday; Tue Tues=Tuesday; Wed=Wednesday; Thu Thur Thurs=Thursday; Fri=Friday; Sat=Saturday")
WEEKDAYS["Sun"] = "Sunday"
SCALES = table(
    "k K thousand=thousand; m M MM mn million=million; b B bn billion=billion; T tn trillion=trillion; lakh=lakh;"
    "crore=crore"
)
# A currency's unit, and then its hundredth part.
CURRENCIES = table(
    "$=dollar/cent; US$ USD=US dollar/cent; C$ CA$ CAD=Canadian dollar/cent; A$ AU$ AUD=Australian dollar/cent;"
    "HK$ HKD=Hong Kong dollar/cent; NZ$ NZD=New Zealand dollar/cent; £ GBP=pound/penny; € EUR=euro/cent; ¥ JPY=yen/;"
    "CNY RMB=yuan/; ₹ INR Rs Rs.=rupee/paisa; ₩ KRW=won/; ₽ RUB=ruble/kopek; CHF=Swiss franc/; R$ BRL=real/;"
    "₿ BTC=bitcoin/"
)
UNITS = table(
    "%=percent; ‰=per mille; ¢=cent; °C ℃ ºC=degree Celsius; °F ℉ ºF=degree Fahrenheit; °=degree;"
    "km=kilometer; m=meter; cm=centimeter; mm=millimeter; µm μm=micrometer; nm=nanometer; mi=mile; yd yds=yard;"
    "ft=foot; kg=kilogram; g=gram; mg=milligram; µg μg mcg=microgram; lb lbs=pound; oz=ounce; L l=liter;"
    "ml mL=milliliter; dL dl=deciliter; gal=gallon; tsp=teaspoon; tbsp Tbsp=tablespoon; ha=hectare;"
    "m² m2=square meter; km² km2=square kilometer; cm²=square centimeter; ft² sqft=square foot; m³ m3=cubic meter;"
    "cm³ cc=cubic centimeter; h hr hrs=hour; min mins=minute; s sec secs=second; ms=millisecond; µs μs=microsecond;"
    "ns=nanosecond; yr yrs=year; mo=month; wk wks=week; mph=mile per hour; kph kmh=kilometer per hour;"
    "mpg=mile per gallon; rpm=revolution per minute; bpm=beat per minute; fps=frame per second; Hz=hertz;"
    "kHz=kilohertz; MHz=megahertz; GHz=gigahertz; kB KB=kilobyte; MB=megabyte; GB=gigabyte; TB=terabyte;"
    "MiB=mebibyte; GiB=gibibyte; kbps=kilobit per second; Mbps=megabit per second; Gbps=gigabit per second;"
    "W=watt; kW=kilowatt; MW=megawatt; GW=gigawatt; kWh=kilowatt hour; V=volt; kV=kilovolt; mA=milliamp;"
    "mAh=milliamp hour; Ω=ohm; dB=decibel; kcal=kilocalorie; cal=calorie; kJ=kilojoule; hp=horsepower; px=pixel;"
    "kPa=kilopascal; hPa=hectopascal; psi=pound per square inch; ppm=part per million; MP=megapixel;"
    "★ ⭐=star"
) | {"sq ft": "square foot", "sq. ft": "square foot", "sq mi": "square mile", "fl oz": "fluid ounce", "in.": "inch"}
STREETS = table(
    "St=Street; Ave=Avenue; Rd=Road; Blvd=Boulevard; Dr=Drive; Ln=Lane; Ct=Court; Pl=Place; Sq=Square; Hwy=Highway;"
    "Pkwy=Parkway; Way=Way; Terr=Terrace"
)
COMPASS = table("N=North; S=South; E=East; W=West; NE=Northeast; NW=Northwest; SE=Southeast; SW=Southwest")
STATES = table(
    "AL=Alabama; AK=Alaska; AZ=Arizona; AR=Arkansas; CA=California; CO=Colorado; CT=Connecticut; DE=Delaware; DC=D C;"
    "FL=Florida; GA=Georgia; HI=Hawaii; ID=Idaho; IL=Illinois; IN=Indiana; IA=Iowa; KS=Kansas; KY=Kentucky;"
    "LA=Louisiana; ME=Maine; MD=Maryland; MA=Massachusetts; MI=Michigan; MN=Minnesota; MS=Mississippi; MO=Missouri;"
    "MT=Montana; NE=Nebraska; NV=Nevada; NH=New Hampshire; NJ=New Jersey; NM=New Mexico; NY=New York;"
    "NC=North Carolina; ND=North Dakota; OH=Ohio; OK=Oklahoma; OR=Oregon; PA=Pennsylvania; RI=Rhode Island;"
    "SC=South Carolina; SD=South Dakota; TN=Tennessee; TX=Texas; UT=Utah; VT=Vermont; VA=Virginia; WA=Washington;"
    "WV=West Virginia; WI=Wisconsin; WY=Wyoming"
)
TITLES = table("Mr=Mister; Mrs=Missus; Dr=Doctor; Prof=Professor; St=Saint; Mt=Mount; Capt=Captain; Sgt=Sergeant")
LABELS = table(
    "no=number; nos=numbers; vol=volume; vols=volumes; ch chap=chapter; p=page; pp=pages; fig=figure; sec=section;"
    "eq=equation; apt=apartment; ste=suite; rm=room; ext=extension; tel=telephone; ca=circa"
)
ABBREVIATIONS = table(
    "e.g.=for example; i.e.=that is; etc.=et cetera; vs. vs=versus; approx.=approximately; Jr.=Junior; Sr.=Senior;"
    "dept.=department; Dept.=Department; Inc.=Incorporated; Ltd.=Limited; w/=with; w/o=without"
)
SIGNS = table(
    "&=and; +=plus; ==equals; ×=times; ÷=divided by; ±=plus or minus; ≈=approximately; ≠=is not; ≤ <==at most;"
    "≥ >==at least; <=less than; >=more than; @=at; ~=about; %=percent; §=section; ©=copyright; → ->=to"
)
ADDRESS_MARKS = table(
    ".=dot; @=at; /=slash; -=dash; _=underscore; :=colon; ?=question mark; ==equals; &=and; #=hash; %=percent;"
    "+=plus; ~=tilde; www=w w w"
)

_PLURALS = table("foot=feet; inch=inches; penny=pence; paisa=paise; real=reais; half=halves")
_NO_PLURAL = re.compile(r"percent|per mille|.*hertz|horsepower|yen|yuan|won")
_HEAD_WORD = re.compile(r"\w+(?= per | Celsius| Fahrenheit|$)")
_ROMAN = {"I": 1, "V": 5, "X": 10, "L": 50}


def digits(text: str) -> str:
    """Reads a text's digits one by one."""
    return " ".join(number_name(int(digit), "en", "cardinal") for digit in text if digit.isdecimal())


def number(text: str) -> str:
    """Reads a number that may have a sign, commas and a decimal point."""
    if text[0] in "-−":
        return f"minus {number(text[1:])}"
    whole, _, fraction = text.replace(",", "").partition(".")
    if len(whole) > LONGEST_NAMED_DIGITS or (len(whole) > 1 and not int(whole[0])):
        words = digits(whole)
    else:
        words = number_name(int(whole), "en", "cardinal") if whole else ""
    return f"{words} point {digits(fraction)}".lstrip() if fraction else words


def ordinal(text: str | int) -> str:
    """Reads 21 as twenty-first."""
    return number_name(int(str(text).replace(",", "")), "en", "ordinal")


def in_pairs(text: str) -> str:
    """Reads a year, a house or a room: 1905 is nineteen oh five, and 221 is two twenty-one."""
    high, low = divmod(int(text), 100)
    if not 0 < high < 100 or (high % 10 == 0 and low < 10 and high > 9):
        return number(text)
    return f"{number(str(high))} {two_digits(low) or 'hundred'}"


def two_digits(value: int) -> str:
    """Reads the minutes of a time, or the end of a year: 5 is oh five, and 0 is nothing."""
    return "" if not value else f"{'oh ' * (value < 10)}{number(str(value))}"


def plural(unit: str) -> str:
    """Returns the plural of a unit such as "mile per hour", or of a number's name."""
    if _NO_PLURAL.fullmatch(unit):
        return unit
    return _HEAD_WORD.sub(lambda word: _PLURALS.get(word[0]) or re.sub("(?<!a)y$", "ie", word[0]) + "s", unit, count=1)


def counted(amount: str, unit: str, *, singular: bool = False) -> str:
    """Reads an amount with its unit."""
    return f"{number(amount)} {unit if singular or amount.lstrip('-−') == '1' else plural(unit)}"


def fraction(above: int, below: int) -> str:
    """Reads 3/4 as three quarters."""
    return counted(str(above), {2: "half", 4: "quarter"}.get(below) or ordinal(below).removeprefix("one "))


def roman(text: str) -> int:
    """Returns the value of a Roman numeral below 90."""
    values = [_ROMAN[letter] for letter in text]
    return sum(-value if value < after else value for value, after in zip(values, [*values[1:], 0], strict=True))
