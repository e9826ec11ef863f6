"""Whisper's rules over several requests, with answers that are written here in place of a model's."""

import numpy as np
import pytest

from omnijax.engine.request import Finished, GeneratorResult
from omnijax.families.sources import open_source
from omnijax.families.whisper.listener import WhisperListener
from omnijax.families.whisper.stages import DECODER, ENCODER
from omnijax.families.whisper.tokens import Vocabulary
from omnijax.families.whisper.weights import whisper_table
from omnijax.listening.listener import Asked
from omnijax.listening.steps import Answer, start
from omnijax.listening.words import word_spans
from tests.helpers import noise
from tests.listening.support import RATE, silence

SWELLING = np.float32(noise(0, 1, 2 * RATE)[0] * np.sin(np.arange(2 * RATE) / 2000))


@pytest.fixture(scope="module")
def files(tiny_whisper):
    return open_source(tiny_whisper)["transcriber"]


@pytest.fixture(scope="module")
def listener(files):
    return WhisperListener(whisper_table(files.config, ()).abstract("float32"), files)


@pytest.fixture
def hear(listener, files):
    """Hears a clip, given (texts and times, log-probability of each, no-speech probability) for each request."""
    c, encode = listener.controls, Vocabulary(files).encode

    def run(answers, samples=SWELLING, **asked):
        steps, requests, answer = listener.hear(samples, Asked(**asked)), [], None
        try:
            for parts, logprob, no_speech in answers:
                requests.append(steps.send(answer))
                drawn = [encode(x) if isinstance(x, str) else [c.first_time + round(50 * x)] for x in parts]
                tokens = [dict(c.languages)["de"], c.transcribe, *np.concatenate(drawn), c.end]
                scores = np.float32([[logprob * (index > 1), no_speech] for index in range(len(tokens))]).view(np.int32)
                frames = np.column_stack([np.int32(tokens), scores])
                answer = Answer([], Finished({DECODER: GeneratorResult(frames, "stop", frames, False)}, 0))
            steps.send(answer)
        except StopIteration as end:
            assert len(requests) == len(answers)
            return end.value, requests
        pytest.fail("there was a further request")

    return run


def test_a_loop_and_an_unsure_text_are_tried_again_warmer(hear):
    answers = [([0, " ha" * 40], -0.1, 0), ([0, " Hm", 1], -2, 0), ([0, " Ja.", 1], -0.3, 0)]
    heard, requests = hear(answers)
    assert [request.inputs[DECODER].temperature for request in requests] == [0, 0.2, 0.4]
    assert (heard.text, heard.language, heard.segments[0].temperature) == ("Ja.", "de", 0.4)
    assert heard.segments[0].avg_logprob == pytest.approx(-0.3)


def test_if_every_try_is_bad_the_surest_without_a_loop_is_kept_and_else_the_loop_is_cut(hear):
    loop = ([0, " So" + " ha" * 200], -0.1, 0)
    assert hear([loop, ([0, " A", 1], -3, 0), ([0, " B", 1], -2, 0), loop], temperature=0.5)[0].text == "B"
    assert 5 < len(text := hear([loop] * 6)[0].text) < 60 and text.startswith("So ha")


def test_an_unfinished_segment_is_heard_again_from_its_start(hear):
    heard, (_, second) = hear([([0, " One.", 0.6, 0.6, " Tw"], -0.2, 0), ([0.1, " Two.", 1.9], -0.2, 0)])
    assert [(each.text, each.start, each.end) for each in heard.segments] == [(" One.", 0, 0.6), (" Two.", 0.7, 2)]
    assert np.array_equal(second.inputs[ENCODER].items[0], np.pad(SWELLING[9600:], (0, 9600)))


def test_nothing_is_invented_where_nobody_speaks(hear):
    assert hear([], silence(2))[0].text == ""
    for answer in (([0, " Thank you.", 2], -1.2, 0.9), ([0, " Oh", 2], -0.8, 0.9), ([0, " ...", 2], -0.1, 0)):
        assert hear([answer])[0].segments == []
    assert hear([([0, " Thank you.", 2], -0.8, 0.9)])[0].text == "Thank you."
    fading = np.concatenate([SWELLING[:8000], silence(1.5)])
    assert hear([([0, " Hi.", 0.5, 1.2, " Thanks!", 2], -0.2, 0)], fading)[0].text == "Hi."


def test_a_prompt_stays_text_and_only_its_end_is_used(hear, listener):
    _, [request] = hear([([0, " Ja.", 1], -0.3, 0)], prompt="x" * 99 + "<|endoftext|>")
    first, *text, last = request.inputs[DECODER].rows[:, 0]
    assert (first, last, len(text)) == (listener.controls.previous, listener.controls.start, 23)
    assert listener.text_of(text).endswith("x<|endoftext|>")


@pytest.mark.parametrize(("seconds", "words"), [(0, 3), (0.01, 3), (1.5, 2), (1.5, 70), (9, 1), (9, 50)])
def test_a_text_of_any_length_is_aligned_in_order_within_its_sound(tiny_ears, seconds, words):
    text, samples = "你 ab, " * words, noise(1, 1, round(seconds * RATE))[0]
    times = start(tiny_ears.engine, tiny_ears.listener.align(samples, text, word_spans(text), None)).result(60)
    flat = np.ravel([0, *np.ravel(times), seconds])
    assert len(times) == 2 * words and (np.diff(flat) > -1e-9).all()
