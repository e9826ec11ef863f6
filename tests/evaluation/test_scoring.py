"""The parts of `omnijax eval` that need no model."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnijax.errors import InputError
from omnijax.evaluation.scoring import score, word_error, words
from omnijax.evaluation.sentences import Sentence, read_sentences
from omnijax.evaluation.speaking import Clip

SECOND = Clip(np.zeros((1, 8000), np.float32), 8000)


def test_words_ignore_case_and_punctuation():
    assert words("“Don’t,” she said -- 'well-known' ÉTÉ!") == ["don't", "she", "said", "well", "known", "été"]
    assert words("今天，OK。") == ["今", "天", "ok"]


def test_word_error_is_all_errors_over_all_words():
    pairs = [("One two three four.", "one too three"), ("Five.", "Five five five"), ("Six seven.", "")]
    scores = [score(Sentence("", text), SECOND, heard) for text, heard in pairs]
    assert [(s.substitutions, s.deletions, s.insertions) for s in scores] == [(1, 1, 0), (0, 0, 2), (0, 2, 0)]
    assert word_error(scores) == 6 / 7


@given(st.integers(0, 100 * 16000), st.integers(21, 28))
def test_whisper_is_given_all_of_a_clip_and_it_is_cut_in_a_pause(torch, length, pause_s):
    from omnijax.evaluation.whisper import RATE, windows

    samples = np.ones(length, np.float32)
    samples[pause_s * RATE : (pause_s + 1) * RATE] = 0
    pieces = windows(samples)
    assert np.array_equal(np.concatenate([[], *pieces]), samples)
    assert all(0 < len(piece) <= 30 * RATE for piece in pieces)
    assert len(pieces) < 2 or pieces[0][-1] == pieces[1][0] == 0


def test_a_seed_tts_meta_file(tmp_path, caplog):
    (clip := tmp_path / "a.wav").touch()
    (path := tmp_path / "meta.lst").write_bytes(
        b"\xef\xbb\xbfx|Said.|a.wav|Say.\r\n\r\ny|Said.|a.wav|So.|y.wav\r\nz|No."
    )
    assert read_sentences(path) == [("x", "Say.", clip, "Said."), ("y", "So.", clip, "Said."), ("z", "No.", None, None)]
    path.write_text("x|Said.|a.wav|Say.\ny|Said.|b.wav|So.\nz|...")
    with pytest.raises(InputError, match="2 of the lines"):
        read_sentences(path)
    assert "line 2: there is no clip 'b.wav'" in caplog.text
    assert "line 3: it has no words" in caplog.text
