import contextlib
import io
import wave

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import omnijax
from omnijax.audio.mixing import remix
from omnijax.audio.reading import decode_clip
from omnijax.audio.resampling import Resampler, resample
from omnijax.audio.writing import Layout, Writer, writing_file
from tests.helpers import assert_within, noise, wav_bytes

rates = st.sampled_from([8000, 11025, 16001, 24000, 44100, 48000])


def tone(rate, hertz=440, seconds=0.5):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)).astype(np.float32)[None]


def pitch(audio, rate):
    return np.abs(np.fft.rfft(audio[0])).argmax() * rate / audio.shape[1]


def encoded(container, codec, rate, layout):
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container) as output:
        output.metadata["title"] = "Café"
        stream = output.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(tone(rate), "fltp", "mono")
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


@given(rates, rates, st.lists(st.integers(0, 700), max_size=6), st.integers(0, 700))
def test_resampling_in_pieces_equals_resampling_whole(source, target, cuts, length):
    audio, pieces = noise(0, 2, length), Resampler(source, target, 2)
    chunks = [pieces.push(piece) for piece in np.split(audio, sorted(cuts), axis=1)]
    whole = Resampler(source, target, 2).push(audio, last=True)
    assert whole.shape == (2, -(-length * target // source))
    assert_within(np.hstack([*chunks, pieces.push(audio[:, :0], last=True)]), whole, 1e-6)


@pytest.mark.parametrize(("source", "target"), [(48000, 4000), (48000, 16001), (24000, 44100), (24000, 192000)])
def test_resampling_keeps_the_length_and_has_no_delay(source, target):
    for length in (0, 1, 10, 101, 1003):
        assert resample(noise(0, 2, length), source, target).shape == (2, -(-length * target // source))
    click = np.zeros((1, source + 1), np.float32)
    click[0, -1] = 1
    assert resample(click, source, target).argmax() == target


def test_output_lags_its_input_by_under_two_milliseconds():
    assert Resampler(48000, 24000, 1).push(noise(0, 1, 3840)).shape[1] > 1920 - 48


def test_resampling_keeps_a_tone_and_drops_what_would_alias():
    assert_within(resample(tone(48000), 48000, 8000)[:, 99:-99], tone(8000)[:, 99:-99], 1e-3)
    assert np.abs(resample(tone(48000, 5000), 48000, 8000)[:, 99:-99]).max() < 1e-3
    assert np.abs(resample(tone(48000, 4200), 48000, 8000)[:, 99:-99]).max() < 1e-3


@pytest.mark.parametrize(
    ("container", "codec", "rate", "layout"),
    [
        ("wav", "pcm_u8", 8000, "mono"),
        ("wav", "pcm_s16le", 16000, "stereo"),
        ("wav", "pcm_s24le", 44100, "stereo"),
        ("wav", "pcm_s32le", 48000, "mono"),
        ("wav", "pcm_f64le", 22050, "mono"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("flac", "flac", 32000, "stereo"),
        ("mp3", "mp3", 44100, "mono"),
        ("ipod", "aac", 44100, "stereo"),
        ("ogg", "libopus", 48000, "mono"),
        ("webm", "libopus", 48000, "stereo"),
    ],
)
def test_clips_are_read_by_content(container, codec, rate, layout):
    # The title is turned into Windows-1252, as older programs write it.
    data = encoded(container, codec, rate, layout)
    audio, found_rate = decode_clip(data if container in ("ogg", "webm") else data.replace("é".encode(), b"\xe9 ", 1))
    assert (found_rate, len(audio), audio.dtype) == (rate, 1 + (layout == "stereo"), np.float32)
    assert pitch(audio, rate) == pytest.approx(440, abs=3)
    assert 0.3 < np.abs(audio).max() < 0.6


def test_mp3_files_joined_end_to_end():
    audio, rate = decode_clip(2 * encoded("mp3", "mp3", 44100, "mono"))
    assert audio.shape[1] / rate == pytest.approx(1, abs=0.1)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    (tmp_path / "other.wav").write_bytes(wav_bytes(tone(8000), 8000))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(omnijax.InputError, match="not audio"):
        decode_clip(b"ffconcat version 1.0\nfile other.wav\n")


@given(st.integers(0, 60), st.binary(max_size=8))
def test_a_damaged_wav_is_read_or_refused(position, junk):
    data = wav_bytes(tone(8000), 8000)
    for damaged in (data[:position], data[:position] + junk + data[position + len(junk) :]):
        try:
            assert decode_clip(damaged)[0].ndim == 2
        except omnijax.InputError as error:
            assert error.param == "ref_audio"


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("file_format", ["wav", "mp3"])
def test_a_file_written_in_pieces_is_one_file(file_format, streamed):
    writer = Writer(file_format, Layout(48000, 2), Layout(24000, 1), streamed=streamed)
    pieces = [writer.write(piece) for piece in np.array_split(np.tile(tone(48000).T, 2), 7)]
    assert any(pieces) == streamed
    audio, rate = decode_clip(b"".join(pieces) + writer.finish())
    padding = 0 if file_format == "wav" else 576 * (1 + 2 * streamed)  # a last block; in a stream, the delay too
    assert (rate, len(audio)) == (24000, 1)
    assert 12000 <= audio.shape[1] <= 12000 + padding
    assert pitch(audio, rate) == pytest.approx(440, abs=3)


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.5, 4])
def test_speed_keeps_the_pitch(speed):
    writer = Writer("wav", Layout(48000, 1), Layout(24000, 1), streamed=True, speed=speed)
    pieces = [writer.write(piece) for piece in np.array_split(tone(48000, seconds=2).T, 25)]
    audio, rate = decode_clip(b"".join(pieces) + writer.finish())
    assert audio.shape[1] == round(48000 / speed) and sum(map(bool, pieces)) > 10
    assert pitch(audio, rate) == pytest.approx(440, abs=3)


def test_a_failed_save_keeps_the_old_file(tmp_path):
    (path := tmp_path / "a.mp3").write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), writing_file(path, Layout(8000, 1)) as writer:
        writer.write(tone(8000).T)
        raise ZeroDivisionError
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_saving_clips_loud_samples_and_checks_the_name(tmp_path):
    speech = omnijax.Speech(np.array([[2, -2, 0.5]], np.float32), 8000, np.zeros((0, 1)), "stop", 0)
    speech.save(tmp_path / "a.WAV")
    with wave.open(str(tmp_path / "a.WAV")) as file:
        assert np.frombuffer(file.readframes(9), "<i2").tolist() == [32767, -32768, 16384]
    with pytest.raises(omnijax.InputError, match=r"\.wav, \.mp3"):
        speech.save(tmp_path / "a.txt")


@pytest.mark.parametrize("as_int16", [False, True])
@pytest.mark.parametrize("target", [Layout(24000, 1), Layout(44100, 2), Layout(48000, 1), Layout(48000, 2)])
@pytest.mark.parametrize("channels", [1, 2])
def test_a_change_of_layout_takes_the_mean_or_copies_and_then_resamples(channels, target, as_int16):
    pcm = np.rint(noise(0, channels, 5000).clip(-0.5, 0.5) * 32768).astype(np.int16)
    audio, writer = pcm / np.float32(32768), Writer("pcm", Layout(48000, channels), target, streamed=True)
    pieces = [writer.write(piece) for piece in np.split((pcm if as_int16 else audio).T, [3, 3, 3840])]
    got = np.frombuffer(b"".join(pieces) + writer.finish(), "<i2").reshape(-1, target.channels).T
    assert_within(got / 32768, resample(remix(audio, target.channels), 48000, target.sample_rate), 2**-15)


@pytest.mark.parametrize(("layout", "bit_rate"), [(Layout(48000, 2), 192_000), (Layout(24000, 1), 96_000)])
def test_streamed_mp3_keeps_its_layout_and_bit_rate(layout, bit_rate):
    samples = np.tile(tone(layout.sample_rate).T, layout.channels)
    with av.open(io.BytesIO(Writer("mp3", layout, layout, streamed=True).write(samples, last=True))) as file:
        stream = file.streams.audio[0].codec_context
        assert (Layout(stream.sample_rate, stream.channels), stream.bit_rate) == (layout, bit_rate)


@pytest.mark.parametrize("file_format", ["mp3", "opus", "aac", "flac", "wav", "mulaw"])
def test_a_full_disk_raises_and_prints_nothing(file_format, capfd):
    class Full(io.BytesIO):
        def write(self, data):
            if self.tell() + len(data) > 3000:
                raise OSError(28, "No space left on device")
            return super().write(data)

    writer = Writer(file_format, layout := Layout(48000, 2), layout, streamed=False, into=Full())
    with pytest.raises(OSError, match="No space"), contextlib.closing(writer):
        writer.write(noise(0, 96000, 2), last=True)
    assert capfd.readouterr().err == ""
