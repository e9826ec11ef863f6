"""A long text that was stopped goes on where it stopped, and ends as if it never had."""

import shutil

import numpy as np
import pytest

import omnijax
from omnijax.engine.request import GeneratorInput, GeneratorResult, Request, TransformInput
from omnijax.speech.journal import Journal, Outcome, journal_path, journals_beside, opened_journal
from omnijax.speech.replay import request_digest
from tests.checkpoints import DATA, write_tiny
from tests.helpers import flip_largest_file, noise, watch_requests

TEXT = "One fish. Two fish. [pause 0.5s] Red fish. Blue fish. Old fish. New fish."
OPTIONS = {"split": "sentence", "seed": 3}


class StopError(Exception):
    pass


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A talker that stops by itself, so that each piece continues the one before."""
    return write_tiny(tmp_path_factory.mktemp("stopping"), stop_lean=-2.0)


@pytest.fixture(scope="module")
def tts(talker):
    return omnijax.load(talker, dtype="float32", max_streams=1)


def stop_after(tts, pieces, path, text=TEXT, **options):
    spoken = []

    def progress(piece):
        spoken.append(piece)
        if len(spoken) == pieces:
            raise StopError

    with pytest.raises(StopError):
        tts.speak_to_file(text, path, progress=progress, resume=True, **OPTIONS | options)


def unbroken(tts, path, text=TEXT, **options):
    stats = tts.speak_to_file(text, path, resume=True, **OPTIONS | options)
    return path.read_bytes(), stats


@pytest.mark.parametrize(
    ("name", "speed"), [("a.wav", None), ("a.mp3", 1.3), ("a.mulaw", None), ("ü" * 120 + ".opus", 1)]
)
def test_a_run_that_was_stopped_twice_ends_like_one_that_was_not(tts, tmp_path, monkeypatch, caplog, name, speed):
    stop_after(tts, 2, path := tmp_path / name, seed=None)
    stop_after(tts, 5, path, seed=None)  # The pause is a piece too.
    (kept,) = tmp_path.iterdir()
    assert f"kept in {kept}" in caplog.text
    asked = watch_requests(monkeypatch, tts)
    resumed, stats = unbroken(tts, path, seed=None, speed=speed)
    assert list(tmp_path.iterdir()) == [path]
    asked_again = len(asked)
    assert (resumed, stats) == unbroken(tts, path, seed=stats.seed, speed=speed)
    assert len(asked) - asked_again >= asked_again + 4


def test_keeping_the_work_does_not_change_the_speech(tts, tmp_path):
    stats = tts.speak_to_file(TEXT, plain := tmp_path / "plain.wav", **OPTIONS)
    assert unbroken(tts, tmp_path / "kept.wav") == (plain.read_bytes(), stats)
    assert stats.finish_reason == "stop" and len(stats.segments) == 6


@pytest.mark.parametrize(
    "change",
    [
        {"text": TEXT.replace("New", "Odd")},
        {"temperature": 0.5},
        {"seed": 4},
        {"pronunciations": {"New": "Gnu"}},
        {"ref_audio": (noise(0, 1, 9000), 8000)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_changed_work_starts_anew_and_spares_the_old_until_it_ends(tts, tmp_path, monkeypatch, caplog, change):
    stop_after(tts, 3, path := tmp_path / "a.wav")
    stop_after(tts, 1, path, **change)
    assert len(journals_beside(path)) == 2 and "Starting from the beginning" in caplog.text
    assert unbroken(tts, path, **change) == unbroken(tts, path, **change)
    assert list(tmp_path.iterdir()) == [path]


def test_another_talker_codec_or_precision_is_other_work(tts, talker, tiny, tmp_path):
    shutil.copytree(talker.parent, moved := tmp_path / "moved")
    shutil.copytree(talker.parent / "codec", codec := tmp_path / "codec")
    for shard in codec.glob("*.safetensors"):
        shard.write_bytes(shard.read_bytes()[:-4000] + np.full(1000, 0.1, np.float32).tobytes())
    others = [{"model": tiny}, {"codec": codec}, {"dtype": "bfloat16"}, {"quantize": "int8"}]
    paths = []
    for change in [{}, {"model": moved / "talker"}, *others]:
        loaded = omnijax.load(**{"model": talker, "dtype": "float32", "max_streams": 1} | change)
        with loaded.recording(TEXT, None, None, {}, kept_beside=tmp_path / "a.wav"):
            paths += journals_beside(tmp_path / "a.wav")
    assert paths[0] == paths[1] and len(set(paths)) == 1 + len(others)


@pytest.mark.parametrize("left", [0, 0.0001, 0.5, 0.999, "flipped", "zeros"])
def test_a_spoilt_journal_costs_only_time(tts, tmp_path, left):
    stop_after(tts, 4, path := tmp_path / "a.wav")
    data = (kept := journals_beside(path)[0]).read_bytes()
    if left == "flipped":
        flip_largest_file(tmp_path)
    else:
        kept.write_bytes(data + bytes(5000) if left == "zeros" else data[: int(left * len(data))])
    stop_after(tts, 5, path)
    assert Journal(kept, 0).pieces == 5
    assert unbroken(tts, path) == unbroken(tts, path)


def test_a_prompt_that_differs_from_the_kept_one_is_spoken_again(tts, tmp_path, monkeypatch):
    """The tokenizer or the model's defaults may have changed, which the journal's name does not show."""
    stop_after(tts, 4, path := tmp_path / "a.wav")
    monkeypatch.setitem(tts.requests.defaults, "temperature", 0.3)
    assert unbroken(tts, path) == unbroken(tts, path)


def test_two_runs_never_share_a_journal(tts, tmp_path):
    with tts.recording(TEXT, None, None, OPTIONS, kept_beside=(path := tmp_path / "a.wav")):
        with pytest.raises(omnijax.InputError, match="another run"):
            unbroken(tts, path)
        unbroken(tts, path, "Other work.")
        assert len(journals_beside(path)) == 1


def test_a_text_of_one_piece_leaves_nothing(tts, tmp_path):
    stop_after(tts, 1, tmp_path / "a.wav", "Hello.")
    assert not list(tmp_path.iterdir())


def sample_outcome(seed):
    """Returns an outcome that data/journal-v1 holds."""
    frames = np.arange(12, dtype=np.int32).reshape(3, 4) + seed
    sampling = {"temperature": 0.7, "top_k": 25, "top_p": 0.8, "repetition_penalty": 1, "stop_temperature": 1}
    talker = GeneratorInput(rows=frames + 1, max_frames=50, seed=seed, **sampling)
    digest = request_digest(Request(inputs={"talker": talker, "codec": TransformInput(items=frames[:1], skipped=1)}))
    audio = (np.arange(40).reshape(20, 2) * seed - 99).astype(np.int16)
    return Outcome(digest, GeneratorResult(frames, ("stop", "length")[seed % 2], frames[::-1], bool(seed % 2)), audio)


SAMPLE_WORK = (("talker", "codec", {"b": 1, "a": 2}), "Héllo.", [np.ones((2, 2), np.int32), None], {"top_p": 0.5})


def test_a_journal_of_version_1_is_found_and_read(tmp_path):
    shutil.copytree(DATA / "journal-v1", tmp_path, dirs_exist_ok=True)
    with opened_journal(journal_path(tmp_path / "book.mp3", SAMPLE_WORK), seed=0) as journal:
        assert (journal.seed, journal.pieces) == (2**64 - 5, 2)
        for want in map(sample_outcome, (1, 2)):
            np.testing.assert_equal(journal.take(want.request), want)


def test_a_journal_of_a_later_version_is_refused_and_kept(tmp_path, monkeypatch):
    with monkeypatch.context() as later, opened_journal(path := tmp_path / "a", 0) as journal:
        later.setattr("omnijax.speech.journal.VERSION", 2)
        journal.add(sample_outcome(1), 1)
    before = path.read_bytes()
    with pytest.raises(omnijax.InputError, match="newer omnijax"), opened_journal(path, 0):
        pass
    assert path.read_bytes() == before
