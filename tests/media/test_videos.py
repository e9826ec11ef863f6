import numpy as np
import pytest

from omnijax import InputError
from omnijax.media import sources
from omnijax.media.videos import has_sound, open_video
from tests.helpers import noise, wav_bytes
from tests.media.files import greys, video_file


def frames_of(video):
    return np.stack(list(video.resized(video.height, video.width)))


def numbers_taken(data, fps=2):
    return (frames_of(open_video(data, fps)).mean(axis=(1, 2, 3)) / 4).round().astype(int).tolist()


@pytest.mark.parametrize(("kind", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("mpegts", "libx264")])
def test_a_steady_video_gives_the_authors_frames(kind, codec):
    data = video_file(greys(60), 50 * np.arange(60), kind=kind, codec=codec)
    assert numbers_taken(data) == [0, 12, 24, 35, 47, 59]
    assert numbers_taken(data, fps=0.1) == [0, 20, 39, 59]
    assert numbers_taken(data, fps=99) == list(range(60))


def test_a_varying_frame_rate_is_sampled_by_time():
    """A burst of 40 frames in 0.4 s, the last of which stays until 3 s."""
    data = video_file(greys(41), [*range(0, 400, 10), 3000], kind="matroska")
    assert numbers_taken(data) == [0, 39, 39, 39, 39, 40]


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_a_phone_video_is_upright(rotation):
    frame = np.zeros((32, 48, 3), np.uint8)
    frame[:16, :16] = 255
    got = frames_of(open_video(video_file([frame] * 2, [0, 500], rotation=rotation), 2))
    np.testing.assert_array_equal(got[0] > 128, np.rot90(frame, rotation // 90) > 128)


def test_wide_pixels_are_stretched():
    video = open_video(video_file(greys(2), [0, 500], stretch=2), 2)
    assert (video.height, video.width) == (32, 96)


def test_a_sound_track_is_noticed():
    assert has_sound(video_file(greys(2), [0, 500], sound=np.zeros(16000, np.float32)))
    assert not has_sound(video_file(greys(2), [0, 500]))


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [
        ("MAX_VIDEO_SECONDS", 3, "lasts 5 s, and may last 3 s"),
        ("MAX_VIDEO_FRAMES", 9, "may have 9 frames"),
        ("MAX_VIDEO_PIXELS", 8 * 32 * 48, "48 x 32 pixels may have 8 frames"),
        ("MAX_FRAME_PIXELS", 1000, "1,000"),
        ("MAX_FILE_BYTES", 100, "larger than the limit"),
    ],
)
def test_limits_hold_when_it_is_opened(monkeypatch, limit, value, words):
    data = video_file(greys(10), 500 * np.arange(10))
    monkeypatch.setattr(sources, limit, value)
    with pytest.raises(InputError, match=words):
        open_video(data, 2)


def test_what_is_no_video_is_refused(tmp_path):
    (tmp_path / "a.mp4").write_bytes(whole := video_file(greys(4), 500 * np.arange(4)))
    for source, words in [
        (f"ffconcat version 1.0\nfile {tmp_path}/a.mp4\n".encode(), "is no video"),
        (wav_bytes(noise(0, 1, 800), 8000), "is no video"),
        (whole[: len(whole) // 2], "damaged"),
        (video_file(greys(1), [0]), "at least 2 frames"),
        (greys(1)[0], r"must be uint8 \[frames, height, width, 3\], not uint8 \[32, 48, 3\]"),
        (np.zeros((769, 1, 1, 3), np.uint8), "769 frames"),
    ]:
        with pytest.raises(InputError, match=words):
            open_video(source, 2)
