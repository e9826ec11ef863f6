"""The pages, in headless Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from omnijax.audio.reading import decode_clip
from tests.helpers import assert_within, eventually
from tests.serving.support import CLIP, samples, serving, speak

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    microphone = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=microphone)


@pytest.fixture
def page(browser):
    """It must raise no error, and ask nothing of any other host."""
    problems = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        page.on("request", lambda request: "//127.0.0.1:" in request.url or problems.append(request.url))
        yield page
    assert problems == []


def test_type_hear_see_and_save(page, client, stop_at):
    stop_at(12)
    page.goto(str(client.base_url))
    expect(page.locator("#voice option")).to_have_count(14)
    page.fill("#text", "Hello.")
    page.click("#speak")
    expect(page.locator("#download")).to_be_visible()
    expect(page.locator("#first-audio")).to_contain_text(" ms")
    expect(page.locator("#length")).to_have_text("1.0 s")
    expect(page.locator("#stop")).to_be_disabled()  # It has played to the end.
    inked = "c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.filter(Boolean).length"
    assert page.eval_on_selector("#waveform", inked) > 10_000
    with page.expect_download() as saved:
        page.click("#download")
    want = speak(client, seed=int(page.inner_text("#seed")), max_new_tokens=None, response_format="pcm")
    assert_within(decode_clip(saved.value.path().read_bytes())[0], samples(want), 0)


def test_stop_hangs_up(page, client, gate, streams):
    page.goto(str(client.base_url))
    gate.release(5)
    page.click("#speak")
    expect(page.locator("#first-audio")).to_contain_text(" ms")
    page.click("#stop")
    expect(page.locator("#stop")).to_be_disabled()
    eventually(lambda: streams[0].cancelled)
    assert page.inner_text("#message") == ""


def test_record_or_choose_a_voice_behind_a_key(page, tts):
    name = "<img src=x onerror=boom()>"
    with serving(tts, api_key="sesame") as client:
        page.goto(str(client.base_url))
        page.fill("#key", "sesame")
        page.press("#key", "Enter")
        expect(page.locator("#model")).to_have_text("talker")
        page.fill("#name", name)
        page.click("#record")
        expect(page.locator("#record")).to_have_text("Stop recording")
        page.wait_for_timeout(2500)
        page.click("#record")
        expect(page.locator("#preview")).to_be_visible()
        page.click("#save")
        expect(page.locator("#voice-message")).to_contain_text(f"Saved {name}")
        expect(page.locator("#voice")).to_have_value(name)
        assert tts.speakers.store.get(name).mime_type.startswith("audio/webm")
        for clip, words in ((b"junk", "not audio"), (CLIP, "Saved")):
            page.set_input_files("#clip", {"name": "a.mp3", "mimeType": "audio/mpeg", "buffer": clip})
            page.click("#save")
            expect(page.locator("#voice-message")).to_contain_text(words)
        assert page.locator("img").count() == 0
        page.goto("about:blank")


def test_the_api_page(page, client):
    page.goto(f"{client.base_url}/docs")
    expect(page.locator("section").first).to_contain_text("POST /v1/audio/speech")
    expect(page.locator("tr").first).to_contain_text("input")
