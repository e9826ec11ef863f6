"""Manifests as people save them."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnijax.errors import InputError
from omnijax.training.clip_paths import find_clip
from omnijax.training.manifest import read_manifest

RECORDS = [{"audio": "a.wav", "text": 'Ça va, "Zoë"; oui?'}, {"audio": "b.wav", "text": "No."}]
JSONL = "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS) + "\n"
FORMS = {
    "jsonl": JSONL,
    "other key names": JSONL.replace('"audio"', '"audio_filepath"').replace('"text"', '"transcript"'),
    "commas": 'audio,text\na.wav,"Ça va, ""Zoë""; oui?"\n\nb.wav,No.\n',
    "a spreadsheet": 'My clips;;\n;;\nText;File Name;\n"Ça va, ""Zoë""; oui?";a.wav;\nNo.; b.wav ;\n;;\n',
    "bars": 'a.wav|Ça va, "Zoë"; oui?\nb.wav|No.',
    "tabs": 'path\tsentence\na.wav\tÇa va, "Zoë"; oui?\nb.wav\tNo.\n',
    "a speaker column": 'a.wav|7|Ça va, "Zoë"; oui?\nb.wav|7|No.\n',
    "a JSON list": json.dumps(RECORDS, indent=2),
    "keys in capitals": JSONL.replace('"audio"', '"Wav Path"').replace('"text"', '"Text"'),
    "a clip column of another name": 'Take,text\na.wav,"Ça va, ""Zoë""; oui?"\nb.wav,No.\n',
    "Markdown": '| audio | text |\n|---|---|\n| a.wav | Ça va, "Zoë"; oui? |\n| b.wav | No. |\n',
    "Excel's hint and a comment": 'sep=;\n# Read on Monday\na.wav;"Ça va, ""Zoë""; oui?"\nb.wav;No.\n',
    "the text first": 'Ça va, "Zoë"; oui?|a.wav\nNo.|b.wav\n',
    "two forms of the text": 'a.wav|Ca va, "Zoe"; oui?|Ça va, "Zoë"; oui?\nb.wav|No.|No.\n',
}


def read(path, *arguments):
    return [entry.fields() for entry in read_manifest(path, *arguments)]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_records(form, tmp_path):
    for encoding, ending in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]:
        (tmp_path / "list.txt").write_text(FORMS[form], encoding, newline=ending)
        assert read(tmp_path / "list.txt") == RECORDS


@pytest.mark.parametrize("title", ["My clips\n", "Clips, March 2024\n\n", "My clips\nRead by Ann.\n"])
@pytest.mark.parametrize("form", ["jsonl", "a JSON list", "commas", "bars", "a speaker column"])
def test_a_title_is_skipped(title, form, tmp_path):
    (tmp_path / "list.txt").write_text(title + FORMS[form], "utf-8")
    assert read(tmp_path / "list.txt") == RECORDS


def test_a_first_record_whose_clip_is_missing_is_no_title(tmp_path):
    (tmp_path / "list.txt").write_text("lost|Is it there?\n\n" + FORMS["bars"], "utf-8")
    assert read(tmp_path / "list.txt") == [{"audio": "lost", "text": "Is it there?"}, *RECORDS]


@given(st.lists(st.text('ab é,;|"\n\t', min_size=1).map(str.strip).filter(bool), max_size=4), st.sampled_from(",;"))
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, texts, delimiter):
    texts = ["\n".join(line.strip() for line in text.split("\n")) for text in texts]
    csv.writer(table := io.StringIO(), delimiter=delimiter).writerows([("audio", "text"), *(("a", t) for t in texts)])
    (path := tmp_path_factory.getbasetemp() / "written.csv").write_bytes(table.getvalue().encode())
    assert [record["text"] for record in read(path)] == texts


def test_windows_1252_is_read_with_a_warning_unless_it_is_named(tmp_path, caplog):
    (tmp_path / "a.csv").write_text(FORMS["commas"], "cp1252")
    assert read(tmp_path / "a.csv", "cp1252") == RECORDS
    assert not caplog.records
    assert read(tmp_path / "a.csv") == RECORDS
    assert "a.csv is not UTF-8" in caplog.text and "--encoding" in caplog.text


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ('{"audio": "a", "text": "b"}\n\n{"audio": \n', "one JSON object"),
        ('{"audio": "a", "text": "b"}\n\n[1]\n', "one JSON object"),
        ("audio,text\na,b\nc,Well, no.\n", "3 fields, not 2"),
    ],
)
def test_a_bad_line_is_named_and_spares_the_others(content, fault, tmp_path):
    (tmp_path / "list").write_text(content)
    good, bad = read_manifest(tmp_path / "list")
    assert good.fields() == {"audio": "a", "text": "b"}
    assert bad.where.endswith("list, line 3")
    with pytest.raises(InputError, match=fault):
        bad.fields()


@pytest.mark.parametrize(
    ("rows", "column"),
    [
        (["studio_narrator|ZH|火车八点出发。", "studio_narrator|ZH|请带好车票。"], 2),
        (["播音员小明同学|zh|你好。", "播音员小明同学|zh|请带好车票"], 2),
        (["Mary Ann van der Berg|Go on.", "Mary Ann van der Berg|No."], 1),
        (["Go home.|ɡˈoʊ hˈoʊm.", "Thank you.|θˈæŋk juː."], 0),
        (["p225|Go home.|G OW1 HH OW1 M .|1.5", "p226|Thanks.|TH AE1 NG K S .|0.8"], 1),
        (["火车出发。|huo3 che1 chu1 fa1 .", "你好。|ni3 hao3 ."], 0),
        (["yes|12.50|English", "no|3.25|English"], 0),
        (["It cost $5 in all.|It cost five dollars in all.", "So it is.|So it is."], 1),
        (["Good morning.|Guten Morgen.", "Go home now.|Geh jetzt heim."], None),
        (["anna|yes", "ben|no"], None),
        (["Anna Smith|yes", "Ben Jones|no"], None),
    ],
)
def test_with_no_header_the_sentences_are_found_or_a_header_is_asked_for(rows, column, tmp_path):
    (path := tmp_path / "list").write_text("".join(f"{i}.wav|{row}\n" for i, row in enumerate(rows)), "utf-8")
    if column is None:
        with pytest.raises(InputError, match="cannot be told; add a header"):
            read(path)
    else:
        assert read(path) == [{"audio": f"{i}.wav", "text": row.split("|")[column]} for i, row in enumerate(rows)]


@pytest.mark.parametrize("clip", ["wav_path", "utt_id", "录音"])
def test_the_clips_column_may_have_any_name(clip, tmp_path):
    (tmp_path / "001.wav").touch()
    (tmp_path / "a.csv").write_text(f"ref_audio,{clip},speaker_id,text\nme.wav,001,7,Hello.\n", "utf-8")
    assert read(tmp_path / "a.csv") == [{"ref_audio": "me.wav", "audio": "001", "speaker_id": "7", "text": "Hello."}]


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ("Datei;Satz\na.wav;Hallo.", "'Datei', 'Satz'; call the text's column `text`"),
        ("noisy,clean,text\na.wav,b.wav,Hi.", "'noisy', 'clean', 'text'; call the clip's column `audio`"),
        ("id,text\ngone,Hi.", "'id', 'text'; call the clip's column `audio`"),
    ],
)
def test_a_header_that_is_not_understood_is_quoted(content, advice, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=advice):
        read(tmp_path / "a.csv")


def test_a_folder_of_clips(tmp_path):
    (tmp_path / "more").mkdir()
    files = {"a.WAV": "", "a.txt": "\ufeffOne\r\ntwo.\r\n", "more/b.mp3": "", "more/b.lab": "Three.", "z.flac": ""}
    for name, content in (files | {"._a.wav": "", "notes.md": ""}).items():
        (tmp_path / name).write_bytes(content.encode())
    *good, bad = read_manifest(tmp_path)
    assert [tuple(entry.fields().values()) for entry in good] == [("a.WAV", "One two."), ("more/b.mp3", "Three.")]
    with pytest.raises(InputError, match=r"no transcript, z\.txt"):
        bad.fields()
    (tmp_path / "metadata.csv").write_text(FORMS["bars"], "utf-8")
    assert read(tmp_path) == RECORDS


@pytest.mark.parametrize("name", ["wavs/a.wav", "wavs\\a.wav", "a.wav", "a"])
def test_clips_are_found_from_the_manifest(name, tmp_path):
    (tmp_path / "wavs").mkdir()
    (tmp_path / "wavs/a.wav").touch()
    assert find_clip(name, tmp_path) == tmp_path / "wavs/a.wav"
