"""Where sentences are cut, in a whole text and in one that is arriving."""

import textwrap

import pytest

from omnijax.errors import InputError
from omnijax.text import splitting
from omnijax.text.languages import language_name

PROSE = (
    "The ferry left the harbour a little after dawn, and Mr. Brown stood along the rail with Mary Jones to watch "
    "London grow small behind them. Nobody spoke until the Eddystone Light had gone from sight, and the cook had rung "
    "his bell twice to call all 40 of them down to breakfast. Then I went below."
)
THAI = [
    "วันนี้อากาศดีมากและท้องฟ้าก็แจ่มใสตั้งแต่เช้า",
    "เด็ก ๆ จะไปเดินเล่นที่สวนสาธารณะใกล้บ้าน 2 แห่งด้วยกัน",
    "หลังจากนั้นเราจะแวะซื้อผลไม้ที่ตลาดริมแม่น้ำ",
]
SENTENCES = [
    ["See vol. 2 of it. ", "See Vol. II, ch. 4 now. ", "It weighs approx. 5 kg. ", "Done."],
    ["It is so.[^2] ", "It is not[^3]. ", "It may be.[4][5] ", "Who knows?"],
    ["Steps:\n", "1. Open it. ", "Then wait.\n", "2. Close it\n", "10. Leave"],
    ["Do this: ", "1. Open it. ", "2. Close it. ", "3. Leave."],
    ["He is 42. ", "She is 7. ", "They met at 3:30. ", "It cost $12.50 then."],
    ["**Bold.** ", "Next one. ", "*It is.* ", "The end."],
    ["# Plan\n", "We leave at dawn with:\n", "- boots\n", "- a coat"],
    ["Packing list\n", "Get these ready:\n", "Walking boots\n", "A warm coat"],
    ["駅までは２．５キロです。", "歩いて行く．", "２人で行く。"],
    [THAI[0] + " ", THAI[1] + " ", THAI[2]],
]


def arriving(text, step, **options):
    units, rest = [], ""
    for start in range(0, len(text), step):
        done, rest = splitting.finished_units(rest + text[start : start + step], 600, **options)
        units += done
    return [*units, rest] if rest else units


@pytest.mark.parametrize("want", SENTENCES, ids=range(len(SENTENCES)))
def test_sentences_are_cut_alike_however_they_arrive(want):
    assert list(splitting.sentences("".join(want))) == want
    for step in (1, 2, 5, 1000):
        assert arriving("".join(want), step) == [sentence.strip() for sentence in want]


def test_a_clause_does_not_end_within_a_number():
    assert arriving("値段は１，２００円で，１０：３０に着く。", 1, clauses=True) == [
        "値段は１，２００円で，",
        "１０：３０に着く。",
    ]


def test_a_vowel_sign_stays_with_its_letter():
    assert all(piece[0] == "ท" for piece in splitting.pieces("ที่" * 100, 50))


def test_a_line_that_was_wrapped_ends_no_sentence():
    assert len(list(splitting.sentences(textwrap.fill(PROSE, 64)))) == 3


def test_language_codes():
    codes = ["zh-yue", "zh_Yue_HK", "yue-Hant", "cmn-Hans-CN", "zh-cmn", "deu", "ger-CH", "fil", "fil-PH", "pes"]
    names = ["Cantonese"] * 3 + ["Chinese"] * 2 + ["German"] * 2 + ["Tagalog"] * 2 + ["Persian (Farsi)"]
    assert list(map(language_name, codes)) == names
    every = "ara ces dan deu ell eng spa fas fin fra heb hin hun ita jpn kor mkd msa nld pol por ron rus swe swa tha"
    assert len({language_name(f"{code}-Latn") for code in f"{every} tgl tur vie yue zho".split()}) == 31
    with pytest.raises(InputError, match="not known"):
        language_name("tlh")
