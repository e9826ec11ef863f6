import concurrent.futures
import math
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnijax import InputError
from omnijax.convert.published import open_folder
from omnijax.engine.client import run_to_end
from omnijax.engine.request import Request, TransformInput
from omnijax.families.qwen_omni.media import MediaReader, fit
from tests.helpers import noise, wav_bytes
from tests.media.files import greys, image_file, video_file
from tests.qwen_omni import CASES, CLOSE, EXPECTED


@pytest.fixture(scope="module")
def checkpoint(omni_folder):
    return open_folder(omni_folder)


@pytest.fixture(scope="module")
def reader(checkpoint):
    return MediaReader.of(checkpoint)


@pytest.fixture(scope="module")
def encode(chat):
    engine = chat.engine

    def encode(medium):
        inputs = ({medium.stage: TransformInput(items=items)} for items in medium.requests())
        chunks = [run_to_end(engine, Request(inputs=each, outputs=(medium.stage,)))[0] for each in inputs]
        return medium.rows([np.concatenate(each) for each in chunks])

    return encode


def media_of(reader, case, kind):
    arrays = [EXPECTED[name] for index in range(2) if (name := f"{case}.{kind}{index}") in EXPECTED]
    return [getattr(reader, kind)((array, 16000) if kind == "audio" else array, "part") for array in arrays]


def test_every_golden_medium_matches_among_the_others(reader, encode):
    kinds = [(case, kind) for case in CASES for kind in ("audio", "image", "video") if media_of(reader, case, kind)]
    assert len(kinds) == 8
    with concurrent.futures.ThreadPoolExecutor(len(kinds)) as pool:
        results = pool.map(lambda each: np.concatenate([encode(medium) for medium in media_of(reader, *each)]), kinds)
    for (case, kind), got in zip(kinds, results, strict=True):
        np.testing.assert_allclose(got, EXPECTED[f"{case}.{kind}_embeds"], **CLOSE, err_msg=f"{case} {kind}")


@pytest.mark.parametrize("case", ["audio", "mixed"])
def test_the_features(reader, case):
    frames = np.vstack([x.reshape(-1, 129) for medium in media_of(reader, case, "audio") for x in medium.requests()])
    np.testing.assert_allclose(frames[frames[:, -1] == 1, :-1], EXPECTED[f"{case}.input_features"], **CLOSE)


def test_a_long_clip_is_cut_into_bounded_requests(reader, encode):
    """Its chunks are all alike, so those that lie on either side of a cut must give the same vectors."""
    medium = reader.audio((np.tile(noise(0, 32000), 11), 16000), "part")
    assert [len(items) for items in medium.requests()] == [8, 3]
    vectors = encode(medium).reshape(11, 50, -1)
    np.testing.assert_allclose(vectors[8], vectors[7], **CLOSE)


def test_a_clip_of_any_rate_and_form_has_its_tokens(reader, encode):
    for source in (wav_bytes(noise(0, 2, 44100), 44100), (np.zeros(8000, np.int16), 8000)):
        assert encode(reader.audio(source, "part")).shape == (25, 64)
    assert len(encode(reader.audio((np.zeros(321), 16000), "part"))) == 1


def test_speech_goes_on_while_a_picture_is_being_encoded(chat, reader, encode, monkeypatch):
    (device,) = (loop.device for loop in chat.engine.loops if "vision" in loop.device.stages)
    run, begun, spoken = device.run, threading.Event(), threading.Event()
    monkeypatch.setattr(device, "run", lambda *given: (begun.set(), spoken.wait(), run(*given))[-1])
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        encoding = pool.submit(encode, reader.image(EXPECTED["image.image0"], "part"))
        try:
            assert begun.wait(60) and sum(event.audio.size for event in chat.stream("Hello.")) and not encoding.done()
        finally:
            spoken.set()
    np.testing.assert_allclose(encoding.result(), EXPECTED["image.image_embeds"], **CLOSE)


def test_a_videos_sound_and_size(reader):
    loud, silent = (video_file(greys(20), 1000 * np.arange(20), sound=x) for x in (noise(0, 16000), None))
    assert reader.sound_of(silent, "part") is None and 25 <= reader.sound_of(loud, "part").tokens <= 29
    assert reader.video(silent, "part").grid == (10, 10, 14)
    frames = np.zeros((5, 1080, 1920, 3), np.uint8)
    assert reader.video(frames, "part").grid == (3, 20, 36)
    assert 600 < reader.video(frames, "part", max_tokens=700).tokens <= 840
    assert len(list(reader.video(frames, "part", max_pixels=4000).requests())) == 3


def test_the_digest_tells_apart_what_has_other_vectors(reader):
    image = np.zeros((280, 280, 3), np.uint8)
    media = [reader.image(image, "a"), reader.image(image + 1, "a"), reader.image(image, "a", max_pixels=10000)]
    media += [reader.audio((np.zeros(900), rate), "a") for rate in (8000, 16000)]
    assert len({medium.digest for medium in media}) == 5 and reader.image(image, "b").digest == media[0].digest


@pytest.mark.parametrize(
    ("kind", "source", "words"),
    [
        ("audio", (np.zeros(320), 16000), "the audio must last more than 20 ms"),
        ("audio", (np.zeros(301_000), 1000), "the audio is too long: over 300 s$"),
        ("audio", b"words", "the audio is damaged"),
        ("audio", np.zeros(900), r"audio must be a path, a file's bytes, or \(samples"),
        ("image", np.zeros((1, 201, 3), np.uint8), "the picture has 201 x 1 pixels"),
        ("image", image_file(noise(0, 64, 64).view(np.uint8), "PNG")[:-900], "the file is damaged"),
        ("video", b"words", "the file is damaged"),
    ],
    ids=range(7),
)
def test_an_error_names_its_part(reader, kind, source, words):
    with pytest.raises(InputError, match=rf"^parts\[2\]: {words}") as raised:
        list(getattr(reader, kind)(source, "parts[2]").requests())
    assert raised.value.param == "parts[2]"


@given(st.integers(20, 4000), st.integers(20, 4000), st.integers(256, 16384))
def test_a_fitted_picture_keeps_to_its_limits(height, width, most):
    assert 4 <= math.prod(fit(height, width, 28, 4 * 784, most * 784)) <= most
