"""Line breaks that a margin made are dropped, and those that the writer meant are kept."""

import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnijax.text.unwrapping import unwrapped

PROSE = (
    "The ferry left Port Ellen a little after dawn, and Mrs. Grant stood at the rail with Captain Ross to watch the "
    "town grow small behind them. Nobody spoke. By 7 the lighthouse had gone from sight - it was built in 1832 - and "
    "I heard the cook ring twice. “Breakfast!” he called, as he had on every crossing since May 12. We all went down."
)
GERMAN = (
    "Am Morgen verließ die Fähre den Hafen, und die Reisenden standen an der Reling. Niemand sprach ein Wort, bis der "
    "Leuchtturm im Nebel verschwunden war und der Koch zum Frühstück geläutet hatte."
)
CHINESE = "渡船在天亮后不久离开了港口，乘客们站在栏杆旁看着小镇渐渐变小。直到灯塔从视线中消失，才有人开口说话。" * 3
LISTS = [
    ["Packing for the hills", "We leave before sunrise, so get these ready tonight:", "Walking boots", "A warm coat"],
    ["Buy these:", "milk", "eggs", "brown bread", "Then come home."],
    ["Shopping list", "Buy milk."],
    ["**Step 1: Find the monthly rate of the loan**", "6.5% over 12 is 0.54%."],
    ["Walking boots and thick wool socks", "A warm coat and a woollen hat too", "Two bottles of water and a flask"],
    ["# Plan", "- walk to the station", "- take the train.", "1. Pay", "2) Go", "• rest", "---", "The end."],
    ["周末安排", "我们明天早上七点在车站见面。", "登山鞋", "一件外套", "两瓶水"],
    ["Список вещей", "Тёплая куртка", "Две бутылки воды"],
]


@pytest.mark.parametrize("text", [PROSE, GERMAN, PROSE.upper(), CHINESE], ids=["english", "german", "caps", "chinese"])
def test_a_wrapped_paragraph_is_the_same_at_any_margin(text):
    for margin in range(35, 200):
        lines = textwrap.wrap(text, margin)
        if margin > 50 and all(line[-1] in ".。”" for line in lines):
            continue  # These could as well be paragraphs.
        assert unwrapped("\n".join(lines)) == text, margin


def test_titles_and_initials_stay_with_their_names_at_any_margin():
    text = (
        "It was late when Mr. Brown came home from the office in St. Louis. He had met Dr. Lee and Mrs. Gray at the "
        "station, and J. R. Smith was there too. They talked until Monday about New York and Paris."
    )
    assert [margin for margin in range(16, 140) if unwrapped(textwrap.fill(text, margin)) != text] == []
    assert unwrapped("We met Mr.\nBrown.") == "We met Mr. Brown."


@pytest.mark.parametrize("lines", LISTS, ids=lambda lines: lines[0])
def test_headings_and_items_stand_alone(lines):
    assert unwrapped("\n".join(lines)).split("\n\n") == lines


@pytest.mark.parametrize("margin", [72, 80, 120, 1000])
def test_a_list_and_wrapped_sentences_in_one_block(margin):
    lines = [LISTS[0][0], PROSE, *LISTS[0][2:], f"- {GERMAN}", f"- {GERMAN}"]
    assert unwrapped("\n".join(textwrap.fill(line, margin) for line in lines)).split("\n\n") == lines


def test_long_lines_are_paragraphs():
    assert unwrapped(f"{PROSE}\n{PROSE}\n{GERMAN}\n").split("\n\n") == [PROSE, PROSE, GERMAN]


def test_tables_and_code_keep_their_lines():
    table, code = "| a | b |\n|---|---|\n| one | two |", "```python\nx = 1\n\ny = 2\n```"
    assert unwrapped(f"See\n{table}\nand\n{code}\nthat.").split("\n\n", 3) == ["See", table, "and", f"{code}\n\nthat."]


def test_a_wrapped_quotation_keeps_one_mark():
    assert unwrapped(textwrap.indent(textwrap.fill(PROSE, 60), "> ")) == f"> {PROSE}"


@given(st.lists(st.sampled_from([*PROSE.split(), *"\n" * 20, "\n\n", "```", "|", "---", "#", "1.", "好", "。"])))
def test_only_white_space_changes(words):
    assert "".join(unwrapped(" ".join(words)).split()) == "".join("".join(words).split())
