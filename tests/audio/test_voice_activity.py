import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnijax.audio.formats import Layout
from omnijax.audio.raw import RawReader
from omnijax.audio.reading import decode_clip
from omnijax.audio.voice_activity import WINDOW, Boundary, SpeechDetector, TurnDetector
from omnijax.audio.writing import Writer
from tests.checkpoints import DATA
from tests.helpers import noise

# The built-in voice asks a question. The probabilities are those of the makers' TorchScript model.
QUESTION = np.pad(decode_clip((DATA / "question.flac").read_bytes())[0][0], 8000)
PROBABILITIES = json.loads((DATA / "question-speech.json").read_text())
CUTS = st.lists(st.integers(0, len(QUESTION)), max_size=6).map(sorted)


@given(CUTS)
def test_the_makers_probabilities_however_the_stream_is_cut(cuts):
    detector = SpeechDetector()
    got = np.concatenate([detector.push(piece) for piece in np.split(QUESTION, cuts)])
    np.testing.assert_allclose(got, PROBABILITIES, atol=2e-5)


def boundaries(samples, silence=8000, longest=10**9):
    return TurnDetector(0, longest).push(samples, 0.5, silence)


def test_a_turn_runs_from_the_first_speech_until_the_silence_has_lasted():
    speech = np.flatnonzero(np.array(PROBABILITIES) >= 0.5)
    expected = [Boundary(True, speech[0] * WINDOW), Boundary(False, (speech[-1] + 2 + 16) * WINDOW)]
    assert boundaries(np.pad(QUESTION, (0, 8000))) == expected


def test_a_short_pause_does_not_end_a_turn_and_a_long_one_does():
    twice = np.pad(np.tile(QUESTION, 2), (0, 32000))
    assert [each.begins for each in boundaries(twice, silence=32000)] == [True, False]
    assert [each.begins for each in boundaries(twice)] == [True, False, True, False]


def test_speech_without_end_is_cut_into_turns():
    found = boundaries(np.pad(QUESTION, (0, 8000)), longest=16000)
    assert len(found) == 6 and max(np.diff([each.position for each in found])) <= 16000


def test_noise_and_clicks_begin_no_turn():
    clicks = np.zeros(48000, np.float32)
    clicks[::7000] = 1
    assert boundaries(clicks) == boundaries(noise(0, 48000)) == []


@pytest.mark.parametrize(("file_format", "rate"), [("pcm", 24000), ("pcm", 16000), ("mulaw", 8000), ("alaw", 8000)])
@given(cuts=CUTS)
def test_raw_sound_is_read_back_in_any_pieces(file_format, rate, cuts):
    tone = 0.5 * np.sin(np.arange(16000) / 5) * np.hanning(16000)
    data = Writer(file_format, Layout(16000, 1), Layout(rate, 1), streamed=False).write(tone[:, None], last=True)
    reader = RawReader(file_format, rate, 16000)
    pieces = [reader.read(data[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    got = np.concatenate([*pieces, reader.read(b"", flush=True)]) / 32768
    np.testing.assert_allclose(got, tone, atol=0.02 if rate == 8000 else 1e-4)  # G.711's steps reach 1/32.
