"""Cutting clips, finding words and paths, and cutting cues: all without a model."""

import io
import itertools
import os
import tracemalloc

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnijax.audio import long_clips, reading
from omnijax.audio.long_clips import mono_blocks
from omnijax.audio.reading import decode_clip
from omnijax.audio.resampling import resample
from omnijax.errors import InputError
from omnijax.families.whisper.aligning import best_path
from omnijax.listening.loudness import Sound, may_hold_speech, pieces
from omnijax.listening.words import word_spans
from omnijax.text.cues import short_cues
from omnijax.text.subtitles import SubtitleCue
from tests.checkpoints import DATA
from tests.helpers import noise, wav_bytes
from tests.listening.support import RATE, silence


@given(st.integers(0, 100 * RATE), st.integers(21, 28), st.integers(1, 9))
def test_all_of_a_clip_is_kept_and_it_is_cut_in_a_pause(length, pause_s, blocks):
    samples = np.resize(np.float32([1, -1]), length)
    samples[pause_s * RATE : (pause_s + 1) * RATE] = 0
    cut = list(pieces(np.array_split(samples, blocks), RATE, 30 * RATE))
    assert np.array_equal(np.concatenate([[], *cut]), samples)
    assert all(0 < len(piece) <= 30 * RATE for piece in cut)
    assert len(cut) < 2 or cut[0][-1] == cut[1][0] == 0


def test_steady_sounds_hold_no_speech_but_a_faint_swelling_one_may():
    time, hiss = np.arange(30 * RATE) / RATE, noise(0, 1, 30 * RATE)[0]
    hum = sum(np.sin(2 * np.pi * hz * time) for hz in (50, 150, 440)) / 10
    for steady in (silence(30), silence(30) + 0.2, hiss, hum, hum + hiss / 100, np.cumsum(hiss) / 1000):
        assert not may_hold_speech(np.float32(steady), RATE)
    assert may_hold_speech(np.float32(hiss * np.sin(9 * time) / 100), RATE)


def test_sound_is_found_between_two_times():
    sound = Sound(np.concatenate([silence(1), noise(0, 1, RATE)[0], silence(1)]), RATE)
    assert sound.within(0, 3) == pytest.approx((1, 2)) and sound.within(1.5, 2.5) == pytest.approx((1.5, 2))
    assert sound.within(2, 3) is None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" It's 3.5 km — R&D, “now”! 🙂", "It's|3.5|km|R&D,|“now”!"),
        ("他说：“用GPU吧，好。”", "他|说：|“用|GPU|吧，|好。”"),
        ("コーヒーを 2杯。안녕 하세요", "コ|ー|ヒ|ー|を|2|杯。|안녕|하세요"),
    ],
)
def test_words_keep_their_punctuation(text, words):
    assert [text[start:end] for start, end in word_spans(text)] == words.split("|")


@given(st.integers(1, 6), st.integers(1, 9), st.integers(0, 1000))
def test_the_best_path_equals_that_of_plain_time_warping(rows, columns, seed):
    gains = np.random.default_rng(seed).normal(size=(rows, columns))
    best = {(-1, -1): (0, ())}
    for row, column in itertools.product(range(rows), range(columns)):
        sources = [(row - 1, column - 1), (row - 1, column), (row, column - 1)]
        total, firsts = max(best[source] for source in sources if source in best)
        best[row, column] = total + gains[row, column], (*firsts, column)[: row + 1]
    assert tuple(best_path(gains)) == best[rows - 1, columns - 1][1]


def test_a_long_cue_is_cut_at_punctuation_and_keeps_its_text():
    text = "When the ferry had left the harbour at last, nobody on the quay could see it for the fog any more."
    words = [(word, index / 2, index / 2 + 0.4) for index, word in enumerate(text.split())]
    first, second = short_cues(SubtitleCue(text, 0, 11), words)
    assert (first, second) == ((text[:44], 0, 4.4), (text[45:], 4.5, 11))
    assert short_cues(first, words[:9]) == [first]


def test_a_file_gives_the_samples_that_it_gives_as_a_reference(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(data := wav_bytes(noise(0, 2, 400_000), 44100))
    audio, rate = decode_clip(data)
    want = resample(audio.mean(axis=0, keepdims=True), rate, RATE)[0]
    reader, writer = os.pipe()
    os.write(writer, short := wav_bytes(noise(0, 1, 800), RATE))
    os.close(writer)
    with open(reader, "rb") as pipe:
        assert np.array_equal(np.concatenate(list(mono_blocks(pipe, RATE))), decode_clip(short)[0][0])
    for clip in (path, str(path), data, io.BytesIO(data), (audio, rate)):
        np.testing.assert_allclose(np.concatenate(list(mono_blocks(clip, RATE))), want, atol=1e-6)


def recording(container, starts_s, layout="mono", *, picture=False):
    """Returns a file with a second of noise at each start, and perhaps pictures from 0 s."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container) as output:
        sound = output.add_stream("libopus", rate=48000, layout=layout)
        if picture:
            video = output.add_stream("mpeg2video", rate=25, width=16, height=16)
            for image in [*(av.VideoFrame(16, 16, "yuv420p") for _ in range(5)), None]:
                output.mux(video.encode(image))
        frame = av.AudioFrame.from_ndarray(np.float32(noise(0, 1, 48000)), "fltp", "mono")
        frame.sample_rate, frame.pts = 48000, 0
        packets = [*sound.encode(frame), *sound.encode(None)][:50]
        for start_s, (index, packet) in itertools.product(starts_s, enumerate(packets)):
            moved = av.Packet(bytes(packet))
            moved.stream, moved.time_base, moved.duration = sound, packet.time_base, 960
            moved.pts = moved.dts = 48000 * start_s + 960 * index
            output.mux(moved)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("container", "starts_s", "picture", "heard_s"),
    [
        ("matroska", [3, 20], True, [3, 20]),
        ("mp4", [3], True, [3]),
        ("webm", [7, 9], False, [0, 2]),
        ("mpegts", [0, 3, 5000, 5002], False, [0, 3, 4, 6]),
    ],
)
def test_sound_that_begins_late_or_has_gaps_keeps_its_times(container, starts_s, picture, heard_s):
    samples = np.concatenate(list(mono_blocks(recording(container, starts_s, picture=picture), RATE)))
    assert len(samples) / RATE == pytest.approx(heard_s[-1] + 1, abs=0.1)
    middles = [samples[second * RATE :][RATE // 4 : 3 * RATE // 4] for second in range(heard_s[-1] + 1)]
    assert [second for second, middle in enumerate(middles) if middle.any()] == heard_s


def test_the_silences_that_a_phone_leaves_out_keep_their_length():
    speech = (DATA / "phone.amr").read_bytes()
    call = speech + 150 * b"\x7c" + speech.removeprefix(b"#!AMR\n")  # Each such byte marks 20 ms with no data.
    assert sum(map(len, mono_blocks(call, RATE))) / RATE == pytest.approx(4 + 3 + 4, abs=0.2)


@pytest.mark.parametrize("search_bytes", [7, 1 << 20])
def test_ogg_files_joined_end_to_end_are_all_read(search_bytes, monkeypatch):
    monkeypatch.setattr(reading, "_SEARCH_BYTES", search_bytes)
    files = [recording("ogg", [0], layout) for layout in ("mono", "stereo", "mono")]
    apart = sum(len(block) for file in files for block in mono_blocks(file, 48000))
    assert sum(map(len, mono_blocks(b"".join(files), 48000))) == apart > 2.9 * 48000


def test_memory_does_not_grow_with_a_clip(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(wav_bytes(np.tile(noise(0, 1, 8000), 1800), 8000))
    tracemalloc.start()
    length = sum(map(len, pieces(mono_blocks(path, RATE), RATE, 30 * RATE)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert length == 1800 * RATE and peak < 4 * length / 5


@pytest.mark.parametrize(
    ("clip", "message"),
    [
        (b"", "the file is empty"),
        (b"not a sound" * 99, "the clip is damaged or is not audio"),
        ("no such.mp3", "'no such.mp3': No such file"),
        ((np.float32([np.nan]), RATE), "NaN"),
        ((np.zeros((99, 2)), RATE), r"\[channels, samples\]"),
        ((np.zeros(9), 5), "sample rate is 5 Hz"),
        (np.zeros(9), "must be a path"),
        ((np.broadcast_to(0, 13 * 3600 * RATE), RATE), "over 12 hours"),
    ],
)
def test_a_bad_clip_is_named(clip, message):
    with pytest.raises(InputError, match=message) as raised:
        list(mono_blocks(clip, RATE))
    assert raised.value.param == "file"


def test_a_file_that_says_it_is_too_long_is_refused_before_it_is_decoded(monkeypatch):
    monkeypatch.setattr(long_clips, "MAX_HOURS", 50 / 3600)
    with pytest.raises(InputError, match="too long"):
        next(mono_blocks(wav_bytes(np.zeros((1, 60 * 8000)), 8000), RATE))
