"""`transcribe` in Python and in a terminal, with the real whisper-base."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import omnijax
from benchmarks.harness import SENTENCES
from omnijax.cli import app
from omnijax.evaluation.scoring import words
from tests.helpers import eventually, noise, wav_bytes
from tests.listening.support import RATE, silence, spoken


@pytest.fixture
def transcribe(ears, monkeypatch):
    monkeypatch.setattr("omnijax.api.transcriber_loading.load_transcriber", lambda model, dtype: ears)
    return lambda *arguments, **more: CliRunner().invoke(app, ["transcribe", *map(str, arguments)], **more)


def test_speech_after_a_long_silence_is_heard_where_it_is(real_mimi, ears):
    first, second = spoken(0), spoken(1)
    clip, pieces = np.concatenate([silence(5), first, silence(70 - len(first) / RATE), second]), []
    heard = ears.transcribe((clip, RATE), word_timestamps=True, progress=pieces.append)
    assert words(heard.text) == words(f"{SENTENCES[0]} {SENTENCES[1]}") and heard.language == "en"
    assert [word.word for word in heard.words] == heard.text.split()
    assert heard.duration == len(clip) / RATE and [bool(piece.text) for piece in pieces] == [True, False, True]
    for segment, start, sound in zip(heard.segments, (5, 75), (first, second), strict=True):
        assert start <= segment.start < start + 0.3 and segment.end == pytest.approx(start + len(sound) / RATE, abs=0.6)
        assert all(0.04 < word.end - word.start < 0.8 for word in segment.words)


@pytest.mark.parametrize("clip", [silence(0), silence(0.01), silence(65), noise(0, 1, 40 * RATE)[0]], ids=len)
def test_silence_and_hiss_give_no_text(ears, clip):
    heard = ears.transcribe((clip, RATE), word_timestamps=True)
    assert (heard.text, heard.segments, heard.words, heard.language) == ("", [], [], None)


@pytest.mark.parametrize(
    "options", [{"language": "Klingon"}, {"language": 5}, {"temperature": 2}, {"prompt": "x" * 10_001}], ids=min
)
def test_a_bad_option_is_named(ears, options):
    with pytest.raises(omnijax.InputError) as raised:
        ears.transcribe((silence(1), RATE), **options)
    assert raised.value.param == min(options)


def test_languages_have_names_and_codes(ears):
    names = ["pt-BR", " GERMAN", "Persian (Farsi)", "yue", "Auto", "haitian creole"]
    assert list(map(ears.listener.language_code, names)) == ["pt", "de", "fa", "zh", None, "ht"]
    codes = ["eng", "ger", "cmn-Hans", "fil", "iw", "jv"]
    assert list(map(ears.listener.language_code, codes)) == ["en", "de", "zh", "tl", "he", "jw"]


def test_an_error_in_progress_ends_the_call_and_frees_its_slots(tiny_ears):
    swelling = noise(0, 1, 40 * RATE)[0] * np.sin(np.arange(40 * RATE) / 2000)
    with pytest.raises(ZeroDivisionError):
        tiny_ears.transcribe((swelling, RATE), "en", temperature=1, progress=lambda piece: 1 / 0)
    eventually(lambda: not tiny_ears.engine.load().requests)


def test_the_command_prints_or_saves(real_mimi, transcribe, tmp_path):
    (clip := tmp_path / "a.wav").write_bytes(wav_bytes(spoken(0)[None], RATE))
    piped = transcribe("-", "--format", "SRT", input=clip.read_bytes()).stdout
    assert piped.startswith("1\n00:00:00,000 --> 00:00:02,") and words(piped.splitlines()[2]) == words(SENTENCES[0])
    assert transcribe(clip, "-o", tmp_path / "a.json", "--word-timestamps").stdout == ""
    saved = json.loads((tmp_path / "a.json").read_text())
    assert [word["word"] for word in saved["words"]] == saved["text"].split() == piped.splitlines()[2].split()


def test_the_command_refuses_before_it_loads_a_model(tmp_path, monkeypatch):
    monkeypatch.delattr("omnijax.api.transcriber_loading.load_transcriber")
    (clip := tmp_path / "a.txt").write_text("words")
    for arguments, message in (
        ([clip], "is not audio"),
        ([clip, "-o", clip], "is the clip itself"),
        ([clip, "-o", tmp_path / "a.doc"], "end it in .txt"),
        ([clip, "-o", tmp_path / "no" / "a.srt"], "cannot write"),
    ):
        assert message in str(CliRunner().invoke(app, ["transcribe", *map(str, arguments)]).exception)
