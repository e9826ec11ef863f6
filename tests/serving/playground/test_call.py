"""The call page, with Chromium's fake microphone and camera, against the pretend model."""

import numpy as np
import pytest
from playwright.sync_api import expect

from omnijax.voices.store import Voice
from tests.helpers import eventually
from tests.serving.duplex.support import pretend_chat
from tests.serving.playground.support import MARKUP, expect_words
from tests.serving.playground.test_page import assert_fits
from tests.serving.support import CLIP, serving

KEY = "sésame (ouvre/toi)"


@pytest.fixture
def pretend(tmp_path):
    return pretend_chat(tmp_path)


def test_a_call_is_heard_seen_written_interrupted_resumed_and_ended(page, pretend):
    pretend.engine.plan = [MARKUP] + [" and on"] * 600
    page.set_viewport_size({"width": 360, "height": 800})
    with serving(pretend, api_key=KEY, drain_s=0) as client:
        pretend.store.add(Voice(name="Ada"), CLIP)
        page.goto(str(client.base_url))
        page.fill("#key", KEY)
        page.keyboard.press("Enter")
        page.select_option("#call-voice", "Ada")
        page.fill("#text", "Be brief.")
        page.click("#call")
        page.click("#camera")
        expect_words(page, ".words", f"{MARKUP} and on")
        (line,) = pretend.engine.lines
        assert (line.clip, line.options.instructions) == (CLIP, "Be brief.")
        assert page.evaluate("seen.microphones[0].getSettings().echoCancellation")
        assert page.evaluate("seen.speechSamples") >= 48000
        assert_fits(page)

        page.click("#interrupt")
        expect_words(page, ".turn:first-child .note", "Interrupted.")
        eventually(lambda: line.interruptions and any(push.frames for push in line.pushes))
        assert max(np.abs(push.samples).max() for push in line.pushes) > 0.01
        assert next(push.frames for push in line.pushes if push.frames).ids.tolist() == [640, 1]

        for connection in list(client.server.server_state.connections):
            connection.loop.call_soon_threadsafe(connection.transport.abort)
        expect_words(page, "#message", "Reconnecting")
        expect_words(page, "#message", "Connected.")
        expect(page.locator(".turn")).to_have_count(2)

        page.click("#call")
        eventually(lambda: line.is_closed)
        assert len(pretend.engine.lines) == 1
        assert page.evaluate("seen.microphones.map((track) => track.readyState)") == ["ended"] * 2

        pretend.engine.room = 0
        page.click("#call")
        expect_words(page, "#message", "as many calls as it can keep up with")
        expect(page.locator("#call")).to_have_text("Call")
        page.click("text=Chat")
        expect(page.locator("#chat-voice option")).to_have_count(3)
