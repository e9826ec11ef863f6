"""Speaking on the playground, and what it says when that goes wrong."""

import contextlib

from playwright.sync_api import expect

from omnijax.audio.reading import decode_clip
from tests.helpers import assert_within, eventually
from tests.listening.support import evenly, hearing
from tests.serving.playground.support import MARKUP, expect_words, fill_voice, refusing, visit
from tests.serving.support import OTHER_CLIP, body, raw_request, samples, serving, speak, upload

SPEECH = "/v1/audio/speech"


def expect_only_a_part_offered(page):
    expect_words(page, "#download", "incomplete")
    expect(page.locator("#download")).to_have_attribute("download", "speech-incomplete.wav")


def test_type_hear_see_replay_and_save(page, client, stop_at, streams):
    stop_at(12)
    visit(page, client)
    page.fill("#text", "Hello.")
    page.click("#speak")
    expect(page.locator("#download")).to_have_text("Download WAV")
    expect_words(page, "#first-audio", " ms")
    expect(page.locator("#length")).to_have_text("1.0 s")
    expect(page.locator("#message")).to_be_empty()
    expect(page.locator("#stop")).to_be_disabled()  # It has played to the end.
    inked = "c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.filter(Boolean).length"
    assert page.eval_on_selector("#waveform", inked) > 10_000
    heard = page.evaluate("seen.speechSamples")
    page.click("#replay")
    assert (page.evaluate("seen.speechSamples"), len(streams)) == (2 * heard, 1)
    with page.expect_download() as saved:
        page.click("#download")
    want = samples(speak(client, seed=int(page.inner_text("#seed")), max_new_tokens=None, response_format="pcm"))
    assert heard == want.shape[1]
    assert_within(decode_clip(saved.value.path().read_bytes())[0], want, 0)


def test_words_are_marked_as_they_are_played_and_a_transcript_is_offered(page, tts, tiny_ears, stop_at, monkeypatch):
    stop_at(25)
    monkeypatch.setattr(tts, "transcriber", tiny_ears)
    monkeypatch.setattr(tiny_ears.listener, "align", evenly)
    monkeypatch.setattr(tiny_ears, "transcribe", lambda clip, progress, **_: hearing(MARKUP, progress))
    with serving(tts) as client:
        visit(page, client)
        page.evaluate("""() => new MutationObserver((changes) => changes.forEach(({ target }) =>
            target.className && (seen.words ??= new Set()).add(target.textContent)
        )).observe(document.getElementById("words"), { attributes: true, subtree: true })""")
        page.fill("#text", "One <i>two</i>.")
        page.click("#speak")
        expect(page.locator("#download")).to_have_text("Download WAV")
        expect(page.locator("#words")).to_have_text("One <i>two</i>.")
        page.evaluate("seen.words = new Set()")
        page.click("#replay")
        expect(page.locator("#stop")).to_be_disabled()
        assert sorted(page.evaluate("[...seen.words]")) == ["<i>two</i>.", "One"]
        expect(page.locator(".spoken")).to_have_count(0)

        fill_voice(page, "anna")
        page.click("#transcribe")
        expect(page.locator("#transcript")).to_have_value(MARKUP)
        fill_voice(page, "anna", OTHER_CLIP)
        expect(page.locator("#transcript")).to_have_value("")


def test_a_long_wait_is_explained_and_stop_hangs_up(page, client, gate, streams):
    page.clock.install()
    visit(page, client)
    page.click("#speak")
    page.clock.fast_forward(5000)
    expect_words(page, "#message", "Other requests may be ahead of yours")
    gate.release(5)
    expect_words(page, "#first-audio", " ms")
    page.clock.fast_forward(5000)
    expect_words(page, "#message", "has sent nothing for a while")
    page.click("#stop")
    expect(page.locator("#message")).to_have_text("Stopped.")
    expect(page.locator("#stop")).to_be_disabled()
    expect_only_a_part_offered(page)
    eventually(lambda: streams[0].cancelled)


def test_a_cut_connection_does_not_pass_for_whole_speech(page, client, gate):
    visit(page, client)
    gate.release(5)
    page.click("#speak")
    expect_words(page, "#first-audio", " ms")
    for connection in list(client.server.server_state.connections):
        connection.loop.call_soon_threadsafe(connection.transport.abort)
    expect_words(page, "#message", "The connection was lost in mid-speech")
    expect_only_a_part_offered(page)


def test_other_speech_that_ends_early_is_not_offered_as_whole(page, client):
    visit(page, client)
    page.fill("#text", "Hi.")
    page.click("#speak")  # The tiny model never stops by itself.
    expect_words(page, "#message", "was cut off")
    expect_only_a_part_offered(page)

    whole = speak(client, response_format="pcm", stream_format="sse")
    deltas = whole.text.partition("event: speech.audio.done")[0]
    headers = {name: whole.headers[name] for name in ("X-Sample-Rate", "X-Channels", "X-Seed")}
    # A proxy may end the reply in good order, although the server's connection was cut.
    for ending, words in (("", "connection was lost"), ('data: {"type": "speech.audio.error"}\n\n', "server failed")):
        page.route(f"**{SPEECH}", lambda route, _, text=deltas + ending: route.fulfill(body=text, headers=headers))
        page.click("#speak")
        expect_words(page, "#message", words)
        expect_only_a_part_offered(page)


def test_a_full_queue_is_explained(page, client, tts, gate):
    visit(page, client)
    with contextlib.ExitStack() as others:
        for _ in range(8):
            others.enter_context(raw_request(client, body(stream=False)))
        eventually(lambda: tts.engine.load().requests == 8)
        page.click("#speak")
        expect_words(page, "#message", "its queue is full")
    expect(page.locator("#stop")).to_be_disabled()
    expect(page.locator("#result")).to_be_hidden()


def test_refusals_are_put_in_plain_words(page, client):
    upload(client, "anna")
    visit(page, client)
    for status, retry_after, words in (
        (429, "1", "your key has as much speech under way as it may. Try again in a moment"),
        (503, "30", "still starting, or is stopping. Try again in 30 seconds"),
        (500, "", "the server's log says why"),
        (502, "", "cannot be reached"),
    ):
        with refusing(page, "POST", SPEECH, status, retry_after=retry_after):
            page.click("#speak")
            expect_words(page, "#message", words)

    page.select_option("#voice", "anna")
    client.delete("/v1/audio/voices/anna")
    page.click("#speak")
    expect_words(page, "#message", "no longer on the server")
    expect(page.locator("#voice")).to_have_value("default")
    page.fill("#text", " ")
    page.click("#speak")
    expect_words(page, "#message", "Type some text")
    page.context.set_offline(True)
    page.click("#speak")
    expect_words(page, "#message", "cannot be reached. Check that it is running")
