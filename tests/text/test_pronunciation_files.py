"""Pronunciation files as people save them."""

import csv
import io
import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnijax.errors import InputError
from omnijax.text.pronunciation_files import read_pronunciations

WANTED = {"Zoë": "zo-ee", "C#": "see sharp", "New York": "noo, york"}
FORMS = {
    "commas": 'Zoë,zo-ee\nC#, see sharp\n\nNew York,"noo, york"\n',
    "semicolons": "sep=;\nZoë;zo-ee\nC#;see sharp\nNew\xa0York;noo, york",
    "tabs": unicodedata.normalize("NFD", "# Names\nZoë\tzo-ee\t\nC#\tsee sharp\nNew York\tnoo, york\n"),
    "typed": "Zoë = zo-ee\nC# => see sharp\nNew York=noo, york\nZoë = zo-ee\n",
    "a spreadsheet": "Our list;;;\n;;;\n;Say as;Word;Notes\n;zo-ee;Zoë;a name\n;see sharp;C#;\n;noo, york;New York;\n",
    "Markdown": "| Word | Respelling |\n|---|---|\n| Zoë | zo-ee |\n| C# | see sharp |\n| New York | noo, york |\n",
    "an object": json.dumps(WANTED, indent=2, ensure_ascii=False),
    "a request": json.dumps({"pronunciations": WANTED}),
    "pairs": json.dumps(list(WANTED.items())),
    "records": json.dumps([{"alias": said, "word": word} for word, said in WANTED.items()], indent=2),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pronunciations(form, tmp_path):
    for encoding, ending in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]:
        (tmp_path / "list.txt").write_text(FORMS[form], encoding, newline=ending)
        assert read_pronunciations(tmp_path / "list.txt") == WANTED


CELLS = st.text('abé,;|="', min_size=1)


@given(st.dictionaries(CELLS, CELLS, min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, entries, delimiter):
    csv.writer(table := io.StringIO(), delimiter=delimiter).writerows([("word", "respelling"), *entries.items()])
    (path := tmp_path_factory.getbasetemp() / "words.csv").write_bytes(table.getvalue().encode())
    assert read_pronunciations(path) == entries


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ("SQL,sequel\nGIF\n", "line 2: it needs a word and its respelling"),
        ("SQL,sequel\nNY,noo, york\n", "line 2: it has 3 fields, not 2"),
        ("SQL,sequel\nSQL,ess queue el\n", "line 2: 'SQL' is already respelt as 'sequel'"),
        ('{"SQL": "sequel", "SQL": "squeal"}', "entry 2: 'SQL' is already"),
        ('{"SQL": "sequel",\n"GIF" "jif"}', "line 2: not valid JSON"),
        ('{"SQL": 5}', "entry 1: it needs a word and its respelling, both as text"),
        ('[{"a": "b", "c": "d"}]', "entry 1: it must be like"),
        ("word,respelling\n", "holds no pronunciations"),
        ("PK\3\4", "Excel.*csv"),
        pytest.param("a,b\n" * 1_100_000, "larger than 4 MiB", id="large"),
    ],
)
def test_a_mistake_is_named(content, fault, tmp_path):
    (tmp_path / "list").write_text(content)
    with pytest.raises(InputError, match=fault):
        read_pronunciations(tmp_path / "list")


@pytest.mark.parametrize("saved", ['SQL\t"see\nkwel"\n', '```json\n{"SQL": "see kwel"}\n```\n'])
def test_a_cell_of_two_lines_and_fenced_json(tmp_path, saved):
    (tmp_path / "words").write_text(saved)
    assert read_pronunciations(tmp_path / "words") == {"SQL": "see kwel"}


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_the_texts_encoding_is_used_only_if_the_table_needs_one(tmp_path, saved_as):
    (tmp_path / "words").write_bytes("银行,银杭\n".encode(saved_as))
    assert read_pronunciations(tmp_path / "words", "gbk") == {"银行": "银杭"}
