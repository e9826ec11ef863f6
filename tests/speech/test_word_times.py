"""Word times of the built-in voice, found by the real whisper-base."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import omnijax
from benchmarks.harness import SENTENCES
from omnijax.cli import app
from omnijax.listening.steps import start
from omnijax.listening.words import word_spans
from omnijax.speech.word_times import _shared_out
from omnijax.voices.store import VoiceStore
from tests.helpers import wav_bytes
from tests.listening.support import RATE, evenly, silence, spoken

TEXT = "The ticket costs $25 today. [pause 2s] Thank you for calling."


@pytest.fixture(scope="module")
def demo(real_mimi, ears):
    tts = omnijax.load("demo", max_streams=1)
    tts.load_transcriber = {"whisper-base": ears}.__getitem__
    return tts


def test_times_belong_to_the_written_words_on_both_sides_of_a_pause(demo):
    speech = demo.speak(TEXT, seed=1, normalize=True, word_timestamps=True)
    assert [word.word for word in speech.words] == TEXT.replace("[pause 2s]", "").split()
    seconds = {word.word: word.end - word.start for word in speech.words}
    assert max(seconds, key=seconds.get) == "$25" and min(seconds.values()) > 0.03
    for cue, words in zip(speech.segments, (speech.words[:5], speech.words[5:]), strict=True):
        times = [cue.start_s, *(time for word in words for time in word[1:]), cue.end_s]
        assert np.diff(times).min() > -0.002 and times[1] - times[0] < 0.4


def test_a_text_that_outgrows_a_window_keeps_its_place(real_mimi, ears):
    order, gap = [0, 1, 2] * 3, silence(1.2)
    clips, text = [np.concatenate([spoken(index), gap]) for index in order], " ".join(SENTENCES[x] for x in order)
    assert sum(map(len, clips)) > 31 * RATE
    times = start(ears.engine, ears.listener.align(np.concatenate(clips), text, word_spans(text), None)).result(300)
    starts = np.cumsum([0, *map(len, clips[:-1])]) / RATE
    owners = np.repeat(np.arange(len(order)), [len(SENTENCES[index].split()) for index in order])
    assert np.array_equal(np.searchsorted(starts, np.mean(times, axis=1)) - 1, owners)


def test_words_that_are_read_as_one_share_their_time():
    assert _shared_out("≈ 5 kg,", 1, 2) == [("≈ 5", 1, 1.5), ("kg,", 1.5, 2)]


def test_a_stream_a_file_and_the_command_agree(demo, ears, tmp_path, monkeypatch):
    monkeypatch.setattr(ears.listener, "align", evenly)
    monkeypatch.setattr("omnijax.api.loading.load", lambda *arguments, **options: demo)
    monkeypatch.setattr("omnijax.cli.say.unwind_on_signals", lambda: None)
    text, options = "Hello there. [pause 1s] Goodbye.", {"seed": 1, "word_timestamps": True}
    stream = demo.stream(text, **options)
    assert stream.words == [] and sum(chunk.shape[1] for chunk in stream) / demo.sample_rate == stream.words[-1].end
    halved = [word.shifted(0, 2) for word in stream.words]
    assert demo.speak_to_file(text, tmp_path / "a.wav", speed=2, **options).words == halved
    flags = ["-o", str(tmp_path / "b.wav"), "--seed", "1", "--speed", "2", "--word-timestamps"]
    assert CliRunner().invoke(app, ["say", text, *flags]).exit_code == 0
    assert json.loads((tmp_path / "b.words.json").read_text()) == [word._asdict() for word in halved]


def test_the_command_stores_and_shows_a_voices_transcript(real_mimi, ears, tmp_path, monkeypatch):
    monkeypatch.setattr("omnijax.api.transcriber_loading.load_transcriber", lambda model, max_streams: ears)
    (clip := tmp_path / "a.wav").write_bytes(wav_bytes(spoken(0)[None], RATE))
    result = CliRunner().invoke(
        app, ["voices", "add", "anna", str(clip), "--transcribe", "--voices-dir", str(tmp_path)]
    )
    assert result.stdout == f"{VoiceStore(tmp_path).get('anna').ref_text}\n" and "welcome" in result.stdout
