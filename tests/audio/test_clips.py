"""Clips as people make them: joined end to end, cut from films, miswired, and recorded by phones."""

import io

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnijax.audio.long_clips import mono_blocks
from omnijax.audio.mixing import remix
from omnijax.audio.reading import decode_clip, prepare_reference
from omnijax.errors import InputError
from tests.audio.test_audio import pitch, tone
from tests.checkpoints import DATA
from tests.helpers import noise


def encoded(container, codec, rate, layout, seconds=1, **settings):
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container, options={"write_xing": "0"} if container == "mp3" else {}) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout, **settings)
        frame = av.AudioFrame.from_ndarray(tone(rate, seconds=seconds), "fltp", "mono")
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("other", [(44100, "stereo"), (22050, "mono"), (32000, "stereo")])
@pytest.mark.parametrize("kind", [("mp3", "mp3"), ("adts", "aac")])
def test_parts_of_other_rates_and_channels_keep_their_length_and_pitch(kind, other, order):
    audio, rate = decode_clip(data := b"".join([encoded(*kind, 44100, "mono"), encoded(*kind, *other)][::order]))
    assert sum(map(len, mono_blocks(data, rate))) == pytest.approx(audio.shape[1], abs=2)
    assert (rate, len(audio)) == (44100, 1 + (other[1] == "stereo"))
    assert audio.shape[1] / rate == pytest.approx(2.1, abs=0.1)  # Each part has its encoder's padding.
    assert [pitch(half, rate) for half in np.array_split(audio, 2, axis=1)] == pytest.approx([440, 440], abs=3)


@pytest.mark.parametrize("layouts", [("mono", "stereo"), ("stereo", "mono"), ("mono", "mono")])
def test_ogg_files_may_be_joined_too(layouts):
    audio, rate = decode_clip(b"".join(encoded("ogg", "libopus", 48000, layout) for layout in layouts))
    assert audio.shape == (1 + ("stereo" in layouts), 2 * rate)
    assert [pitch(half, rate) for half in np.array_split(audio, 2, axis=1)] == pytest.approx([440, 440], abs=3)


def test_the_limit_counts_every_part_at_its_own_rate(monkeypatch):
    monkeypatch.setattr("omnijax.audio.reading.MAX_CLIP_SECONDS", 3)
    low, high = encoded("mp3", "mp3", 8000, "mono", 2), encoded("mp3", "mp3", 48000, "mono")
    for data in (low + high, high + low):
        with pytest.raises(InputError, match="too long"):
            decode_clip(data)


@pytest.mark.parametrize(
    ("container", "codec", "rate", "layout"),
    [
        ("asf", "wmav2", 22050, "mono"),
        ("au", "pcm_mulaw", 8000, "mono"),
        ("wv", "wavpack", 16000, "mono"),
        ("ac3", "ac3", 48000, "5.1"),
        ("avi", "mp3", 44100, "stereo"),
        ("flv", "aac", 44100, "mono"),
        ("mpegts", "aac", 48000, "stereo"),
        ("mpegts", "ac3", 48000, "5.1"),
        ("vob", "mp2", 48000, "stereo"),
    ],
)
def test_recorders_and_films_formats_are_read(container, codec, rate, layout):
    audio, found_rate = decode_clip(encoded(container, codec, rate, layout, bit_rate=128_000))
    assert (found_rate, audio.shape[1] / rate) == (rate, pytest.approx(1, abs=0.1))
    assert pitch(remix(audio, 2), rate) == pytest.approx(440, abs=3)


def test_a_phones_recording_is_read_past_its_marks_of_silence():
    data = (DATA / "phone.amr").read_bytes()
    for clip in (data, data + 5 * b"\x7c" + b"\x44" + bytes(5)):
        audio, rate = decode_clip(clip)
        assert audio.shape[1] / rate == pytest.approx(4, abs=0.15)


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(("count", "voiced"), [(3, 2), (4, 3), (6, 2), (6, 0), (8, 7)])
def test_a_voice_in_any_channel_of_surround_reaches_the_codec(count, voiced, channels):
    audio = np.zeros((count, 4000), np.float32)
    audio[voiced] = tone(8000)
    prepared = prepare_reference(audio, 8000, 8000, channels, level=False)
    assert len(prepared) == channels and np.corrcoef(prepared[0], audio[voiced])[0, 1] > 0.999
    assert 0.24 < prepared.max() <= 0.5


@pytest.mark.parametrize("gain", [-1, -0.9, -0.5])
def test_of_channels_that_cancel_the_loudest_is_used(gain):
    voice = tone(8000)
    assert (
        prepare_reference(np.vstack([gain * voice, voice]) * [[0.99], [1]], 8000, 8000, 1, level=False) == voice
    ).all()


@given(st.integers(0, 99), st.floats(0, 2), st.floats(0, 1))
def test_ordinary_stereo_is_mixed_to_its_mean_and_surround_never_gets_louder(seed, shared, apart):
    audio = noise(seed, 6, 2000)
    stereo = np.stack([audio[0], shared * audio[0] + apart * audio[1]])
    assert (remix(stereo, 1) == stereo.mean(axis=0)).all() and remix(stereo, 2) is stereo
    assert np.abs(remix(audio, 2)).max() <= np.abs(audio).max() * (1 + 1e-6)
