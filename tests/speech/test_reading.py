"""What a model is given for a text, and how that maps back to the text. No model is run."""

import json
import random
import re

import pytest

import omnijax
from benchmarks.normalizers import HELD_OUT, SENTENCES, is_right, ours
from omnijax.errors import InputError
from omnijax.families.moss_delay import cleaning
from omnijax.families.moss_nano.cleaning import clean
from omnijax.speech.live_reading import LiveReading
from omnijax.speech.live_text import LivePiece
from omnijax.speech.prompt import LivePromptBuilder
from omnijax.speech.reading import Reader
from omnijax.text import splitting
from omnijax.text.numerals import english_words
from omnijax.text.pronunciations import Pronunciations
from omnijax.text.rewriting import Rewritten
from tests.checkpoints import DATA


class Letters:
    def literal(self, text):
        return list(text.encode())


class Prompts(LivePromptBuilder):
    tokenizer, lead, build, begin = Letters(), 12, None, None

    def cut(self, text):
        *parts, rest = re.split(r"(?<=[.,!?。] )", text)
        return parts, rest


def pieces(text, most=600, by_sentence=True, prompts=None, **options):
    reader = Reader(prompts or Prompts(), options)
    return reader.pieces(text, lambda run: splitting.pieces(run, most, by_sentence=by_sentence))


def said(text, **options):
    return [piece.pause_s if piece.is_silence else piece for piece in pieces(text, **options)]


def live(parts, **options):
    reading = LiveReading(Reader(Prompts(), options), Prompts(), 80)
    begun = [*(piece for part in parts for piece in reading.write(part)), *reading.end()]
    return [piece.finished() if isinstance(piece, LivePiece) else piece for piece in begun]


def test_numbers_are_read_as_people_read_them_and_other_languages_are_left():
    assert [ours(text) for _, text, reading in SENTENCES + HELD_OUT if not is_right(text, reading, ours(text))] == []


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("Simmer 20 mins.", "Simmer twenty minutes."),
        ("Meet at 5 for dinner.", "Meet at five for dinner."),
        ("Take 5kg-10kg or 5k-9k.", "Take five kilograms to ten kilograms or five thousand to nine thousand."),
        ("Move 5 cm -2 cm.", "Move five centimeters minus two centimeters."),
        ("Come Jan 5-Feb 10 or Oct-Dec.", "Come January fifth to February tenth or October to December."),
        ("It took 2d 4h, not 5m 30s.", "It took two days four hours, not five minutes thirty seconds."),
        ("It is Rs 1,00,000 or 9,50 €.", "It is one hundred thousand rupees or nine euros and fifty cents."),
        ("He is 5'10 with a 27\" screen.", "He is five feet ten inches with a twenty-seven inch screen."),
        ('She said "I have 27" and left.', 'She said "I have twenty-seven" and left.'),
        ("An RTX 4090 gave error 404.", "An RTX forty ninety gave error four oh four."),
        (
            "In the US 250 died, and 911 cars burnt.",
            "In the US two hundred fifty died, and nine hundred eleven cars burnt.",
        ),
        ("A 4★ inn ⭐ with 2 → 3 beds.", "A four star inn with two to three beds."),
        (r"So \( n = 3 \times \frac{1}{2} \text{ cups} \).", "So n equals three times one half cups."),
        (r"Open C:\tools\left_over now.", r"Open C:\tools\left_over now."),
        ("周一-周五9点-18点，增长-3%。", "周一到周五九点到十八点，增长负百分之三。"),
        ("5元/kg，100+人，1080P。", "五元每千克，一百多人，一零八零P。"),
    ],
)
def test_ranges_rates_and_other_shorthand(text, want):
    assert said(text, normalize=True) == [want]


def test_names_do_not_make_a_sentence_foreign():
    text = "Here is the plan for the first day. Tram 28 to Castelo de São Jorge. Tengo 25 años."
    assert said(text, normalize=True)[1:] == ["Tram twenty-eight to Castelo de São Jorge.", "Tengo 25 años."]


@pytest.mark.parametrize(
    ("text", "want"),
    [
        (
            "We sold 1234567 items.",
            "We sold one million two hundred thirty-four thousand five hundred sixty-seven items.",
        ),
        ("It left 2024-03-05T10:30.", "It left March fifth, twenty twenty-four at ten thirty."),
        ("A1 and B-52, 4K.", "A one and B-fifty-two, four K."),
        ("写2行代码，每行１，２００字。", "写两行代码，每行一千二百字。"),
    ],
)
def test_numbers_among_letters(text, want):
    assert said(text, normalize=True) == [want]


def test_the_language_can_be_named():
    assert said("12", normalize=True, language="Chinese") == ["十二"]
    assert said("12", normalize=True, language="French") == said("12", normalize=True, language="Elvish") == ["12"]
    assert said("Ich wohne in Berlin. Seit 2019.", normalize=True)[1] == "Seit 2019."


def test_a_rule_that_fails_leaves_its_text(monkeypatch, caplog):
    monkeypatch.setattr(english_words, "ordinal", None)
    assert said("The 3rd has 2 pages.", normalize=True) == ["The 3rd has two pages."]
    assert "left as it was written" in caplog.text


CHAT = """# The plan 🎉

It is **only** $12.50, see [the `docs`](https://a.io/x_(y)).[^1] Fine 👍🏽 by me.
- _first_ item
  wrapped on
- [x] ~~second~~

```py
print("Hello. World")
```
| Tea | 2 |
|---|---|

1. Go
"""


def test_markdown_loses_its_marks_and_subtitles_keep_them():
    assert [(piece, piece.written) for piece in pieces(CHAT, normalize=True)] == [
        ("The plan.", "# The plan 🎉"),
        (
            "It is only twelve dollars and fifty cents, see the docs.",
            "It is **only** $12.50, see [the `docs`](https://a.io/x_(y)).[^1]",
        ),
        ("Fine by me.", "Fine 👍🏽 by me."),
        ("first item\nwrapped on.", "- _first_ item\n  wrapped on"),
        ("second.", "- [x] ~~second~~"),
        ("Tea, two.", "| Tea | 2 |"),
        ("one, Go.", "1. Go"),
    ]


@pytest.mark.parametrize("normalize", [None, False])
def test_text_is_otherwise_given_as_it_is(normalize):
    assert said(CHAT, normalize=normalize, by_sentence=False) == [CHAT]


def test_spoken_words_know_their_written_ones():
    (piece,) = pieces("**Pay** $5 😀 for 2 kg of SQL, now.", normalize=True, pronunciations={"SQL": "S Q L"})
    assert piece.words == [
        ("**Pay**", "Pay"),
        ("$5", "five dollars"),
        ("for", "for"),
        ("2 kg", "two kilograms"),
        ("of", "of"),
        ("SQL,", "S Q L,"),
        ("now.", "now."),
    ]
    assert pieces("共12人。", normalize=True)[0].words == [("共", "共"), ("12", "十二"), ("人。", "人。")]


@pytest.mark.parametrize(
    ("table", "text", "want"),
    [
        ({"SQL": "sequel"}, "SQL's not MySQL or sql.", "sequel's not MySQL or sql."),
        ({"nginx": "engine x"}, "NGINX, Nginx", "engine x, engine x"),
        ({"New": "noo", "New York": "NYC", "NYC": "x"}, "New  York is New", "NYC is noo"),
        ({"C++": "C plus plus", "C#": "C sharp", "a.b": r"\1"}, "C++ C# a.b axb", r"C plus plus C sharp \1 axb"),
        ({"重庆": "chong2 qing4", "SQL": "色扣"}, "去重庆学SQL吧", "去chong2 qing4学色扣吧"),
        ({"café": "kaffay", "कम": "x"}, "cafe\u0301 कमी", "kaffay कमी"),
        ({"🎉": "hooray", "R2": "*R2*", "pause": "paws"}, "🎉 R2 \U000f0000", "hooray *R2* \U000f0000"),
    ],
)
def test_pronunciations_match_whole_words_once_and_are_not_normalised(table, text, want):
    assert said(text, pronunciations=table) == said(text, pronunciations=table, normalize=True) == [want]


@pytest.mark.parametrize(
    "table", [{"": "a"}, {"a": 1}, {1: "a"}, {"a" * 101: "b"}, {"a": "[pause 1s]"}, {"a": "b" * 300}]
)
def test_bad_pronunciations_are_refused(table):
    with pytest.raises(InputError) as refusal:
        pieces("a " * 1000, pronunciations=table)
    assert refusal.value.param == "pronunciations"


def test_a_requests_pronunciations_go_over_the_servers():
    table = Pronunciations({"a": "x"}).over(Pronunciations({"a": "y", "b": "z"}))
    assert (said("a b", pronunciations=table), dict(table)) == (["x z"], {"a": "x", "b": "z"})


@pytest.mark.parametrize(
    "tag",
    ["[pause 1.5s]", "[PAUSE 1500ms]", '<break time="1500ms"/>', "<break time='1.5s' />", "[pause 1s] [pause .5s]"],
)
@pytest.mark.parametrize("normalize", [None, True, False])
def test_either_tag_is_the_same_pause(tag, normalize):
    text = f"One {tag} two.{tag}"
    assert said(text, normalize=normalize) == ["One", 1.5, "two.", 1.5]
    assert [piece.written for piece in pieces(text, normalize=normalize)] == ["One", "", "two.", ""]
    assert sum(piece.pause_s for piece in live(text, normalize=normalize)) == 3


def test_the_built_in_voice_is_not_given_the_tag_to_read_aloud():
    prompts = omnijax.load_talker("demo").requests.prompts
    assert said("Hi. [pause 1.5s] Bye.", prompts=prompts) == ["Hi.", 1.5, "Bye."]


def test_a_line_in_bold_is_a_heading():
    assert said("**Step one**\n6 cups go in.") == ["**Step one**", "6 cups go in."]


def test_a_model_that_knows_pauses_is_given_its_own_tag():
    (prompts := Prompts()).knows_pauses = True
    (piece,) = pieces('Wait <break time="250ms"/> 2 days.', prompts=prompts, normalize=True)
    assert (piece, piece.written) == ("Wait [pause 0.25s] two days.", "Wait 2 days.")
    assert said("[pause 2s]", prompts=prompts) == [2]


@pytest.mark.parametrize(
    "tags",
    [
        "[pause 31s]",
        "[pause 99999999s]",
        "[pause 20s] [pause 20s]",
        '<break time="x"/>',
        "[pause -1s]",
        "[pause 30s] a" * 121,
    ],
    ids=range(6),
)
def test_a_pause_past_a_limit_is_refused(tags):
    for read in (pieces, live):
        with pytest.raises(InputError, match="pause"):
            read(f"One {tags} two.")


@pytest.mark.parametrize("text", ["* * *", "...", "—", "😀"])
def test_a_wordless_text_is_a_short_silence(text):
    assert said(text) == said(text, normalize=True) == [piece.pause_s for piece in live(text)] == [0.25]


def test_the_authors_cleaning():
    """Nano's and TTSD's results are from their authors' code, and VoiceGenerator's from mlx-audio's port of it."""
    for case in map(json.loads, (DATA / "cleaning.jsonl").read_text("utf-8").splitlines()):
        clean(nano := Rewritten(text := case.pop("text")))
        cleaned = nano.text, cleaning.dialogue(text), cleaning.designed_text(text), cleaning.description(text)
        assert cleaned == tuple(case.values()), text


FORMS = [
    *["{} "] * 12,
    *("{}. The ", "{}, ", "{}?\n\n", "**{}** ", "`{}` ", "[{}](http://a.io/b.c) ", "\n- {}\n", "\n## {}\n", "{} 😀 "),
    *("{} $12.50 ", "{} 1,250 ", "{} on March 5, 2024 ", "{} in vol. 2 ", "{}.[^2] The ", "{} at 3:30 pm ", "{} SQL "),
    *("{} [pause 0.5s] ", '{} <break time="1500ms"/> ', "{}\n```\nx = 1. Y\n```\n", "\n\n1. {}\n\n", "{}... "),
]


def random_text(rng):
    names = [f"word{a}{b}" for a in "abcdefgh" for b in "abcdefgh"][: rng.randint(1, 64)]
    return names, "".join(rng.choice(FORMS).format(f"the {name}") for name in names)


@pytest.mark.parametrize("seed", range(30))
def test_no_word_is_lost_doubled_or_reordered_however_the_text_is_cut(seed):
    names, text = random_text(rng := random.Random(seed))
    options = {"normalize": rng.choice([True, True, None]), "pronunciations": rng.choice([None, {"SQL": "sequel"}])}
    cuts = sorted(rng.sample(range(len(text)), rng.choice([1, len(text) // 4, len(text)])))
    parts = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    whole = pieces(text, rng.randint(60, 300), rng.random() < 0.5, **options)
    for result in (whole, arrived := live(parts, **options)):
        words = [word for piece in result for word in piece.words]
        for texts in (result, [p.written for p in result], [w.written for w in words], [w.spoken for w in words]):
            assert re.findall(r"word\w\w", " ".join(texts)) == names
    assert re.findall(r"\w+", " ".join(arrived)) == re.findall(r"\w+", " ".join(whole))
    assert sum(piece.pause_s for piece in arrived) == sum(piece.pause_s for piece in whole)


@pytest.mark.parametrize("seed", range(10))
def test_cleaning_keeps_every_word_in_its_place(seed):
    names, text = random_text(random.Random(seed))
    (prompts := Prompts()).clean, prompts.spells_numbers = clean, True
    result = pieces(text, 80, prompts=prompts)
    assert [name for piece in result for name in re.findall(r"word\w\w", piece.written)] == names
    assert all(re.findall(r"word\w\w", piece) == re.findall(r"word\w\w", piece.written) for piece in result)
