"""The chat page: typing, talking and attaching, and hearing the answer."""

import threading

import numpy as np
import pytest
from playwright.sync_api import expect

from omnijax.serving.settings import COMPATS
from tests.helpers import before_each_step, eventually, is_idle
from tests.media.files import image_file
from tests.serving.playground.support import MARKUP, expect_words, refusing
from tests.serving.playground.test_page import assert_fits
from tests.serving.support import serving

PHOTO = image_file(np.random.default_rng(0).integers(0, 256, (60, 400, 3), np.uint8), "JPEG")


@pytest.fixture(scope="module")
def chat_client(chat):
    with serving(chat) as client:
        yield client


def visit(page, client):
    """Opens the page, and returns the list that will hold the bodies of its requests."""
    bodies = []
    page.on("request", lambda request: request.method == "POST" and bodies.append(request.post_data_json))
    page.goto(str(client.base_url))
    expect(page.locator("#chat-voice option")).to_have_count(3)
    return bodies


def expect_answers(page, count):
    expect(page.locator(".assistant")).to_have_count(count)
    expect(page.locator("#stop")).to_be_disabled()
    expect(page.locator(".assistant .words").last).not_to_be_empty()


def attach(page, name, kind, content):
    page.set_input_files("#files", {"name": name, "mimeType": kind, "buffer": content})


@pytest.mark.parametrize("compat", ["openai", "vllm-omni"])
def test_a_typed_message_is_answered_aloud_and_the_next_in_text(page, chat, compat):
    with serving(chat, compat=COMPATS[compat]) as client:
        bodies = visit(page, client)
        page.fill("#text", MARKUP)
        page.keyboard.press("Enter")
        expect_answers(page, 1)
        expect(page.locator(".user .words")).to_have_text(MARKUP)
        answer = page.locator(".assistant .words").text_content()
        system = {"role": "system", "content": chat.prompts.speech_system}
        assert answer == chat.reply([system, {"role": "user", "content": MARKUP}], speak=False).text
        heard = page.evaluate("seen.speechSamples")
        assert heard > 12000 and heard % 480 == 0
        page.click(".assistant .replay")
        assert page.evaluate("seen.speechSamples") == 2 * heard

        page.select_option("#chat-voice", "")
        page.fill("#text", "And then?")
        page.click("#send")
        expect_answers(page, 2)
        assert page.evaluate("seen.speechSamples") == 2 * heard
        assert [each["content"][0]["text"] for each in bodies[1]["messages"]] == [MARKUP, answer, "And then?"]
        page.goto("about:blank")


def test_talking_with_a_picture_attached(page, chat_client):
    page.set_viewport_size({"width": 320, "height": 640})
    bodies = visit(page, chat_client)
    attach(page, MARKUP + "long" * 30, "image/jpeg", PHOTO)
    assert_fits(page)
    page.click("#talk")
    expect(page.locator("#recorded")).to_contain_text("1 s")
    page.click("#talk")
    expect_answers(page, 1)
    assert [part["type"] for part in bodies[0]["messages"][0]["content"]] == ["image_url", "audio_url"]
    assert page.evaluate("seen.microphones.map((track) => track.readyState)") == ["ended"]
    assert page.evaluate("document.querySelector('.user img').naturalWidth") == 400
    assert_fits(page)
    page.click("#clear")
    page.click("#agree")
    expect(page.locator(".turn")).to_have_count(0)


def test_a_message_that_is_refused_comes_back_to_be_mended(page, chat_client):
    visit(page, chat_client)
    attach(page, "notes.pdf", "application/pdf", b"%PDF")
    expect_words(page, "#message", "“notes.pdf” is no picture")
    attach(page, "broken.jpg", "image/jpeg", PHOTO[:50])
    page.fill("#text", "What is this?")
    page.click("#send")
    expect_words(page, "#message", "“broken.jpg” cannot be used. The file is damaged")
    expect(page.locator("#text")).to_have_value("What is this?")
    page.click(".remove")
    with refusing(page, "POST", "/v1/chat/completions", 429):
        page.click("#send")
        expect_words(page, "#message", "The server is busy")
    expect(page.locator(".turn")).to_have_count(0)
    page.click("#send")
    expect_answers(page, 1)


def test_sound_plays_while_it_is_made_and_stopping_frees_the_engine(page, chat, chat_client, monkeypatch):
    steps = threading.Semaphore(1)
    before_each_step(monkeypatch, chat, "vocoder", lambda spans: steps.acquire())
    try:
        visit(page, chat_client)
        page.fill("#text", "Hello.")
        page.click("#send")
        expect(page.locator(".assistant canvas")).to_be_visible()
        assert page.evaluate("seen.speechSamples") == 6720
        page.click("#stop")
        expect_words(page, ".assistant .note", "Stopped.")
    finally:
        steps.release(1000)
    eventually(lambda: is_idle(chat.engine))
