"""The parts of `omnijax eval` that need no model."""

import numpy as np
import pytest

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
