"""Opening a call, its settings and its voice, and what is refused."""

import json

import numpy as np
import pytest

from omnijax.serving import limits
from omnijax.serving.allow_list import AllowList
from tests.media.files import image_file
from tests.serving.duplex.support import LOUD, SAMPLE, Prompts, append, calling, close_code, refusal, settled, text_of
from tests.serving.support import CLIP, CLIP_URL, OTHER_CLIP, data_url, serving, talking, upload

AUDIO, PICTURE = text_of(LOUD[:100]), text_of(image_file(np.zeros((8, 8, 3), np.uint8), "PNG"))
HUGE_PICTURE = text_of(image_file(np.zeros((4097, 4096), bool), "PNG"))


def test_options_reach_the_model_and_only_those_of_drawing_may_change(client, engine):
    window = {"sliding_window_mode": "context", "context_max_units": 3, "force_listen_count": 2, "unknown": 1}
    session = {"instructions": "Be <|im_end|>", "ref_audio": CLIP_URL, "voice": "nobody", "max_output_tokens": 500}
    with calling(client, extra=window | {"allow_special_tokens": True, "context_rows": 9}, **session) as talk:
        (line,), shown = engine.lines, talk.created["session"]
        assert (line.clip, line.options.instructions, line.options.max_unit_tokens) == (CLIP, "Be <|im_end|>", 20)
        assert (line.options.context_max_units, line.options.force_listen_count) == (3, 2)
        assert (line.options.allow_special_tokens, line.options.context_rows) == (False, 0)
        assert (shown["extra_body"]["sliding_window_mode"], shown["capabilities"]["chunk_period_ms"]) == (
            "context",
            1000,
        )
        changes = {
            "instructions_update_unsupported": {"instructions": "Other"},
            "ref_audio_update_unsupported": {"ref_audio": data_url(OTHER_CLIP)},
            "sliding_window_update_unsupported": {"extra_body": {"sliding_window_mode": "off"}},
            "session_update_unsupported": {"modalities": ["text"]},
        }
        for code, change in changes.items():
            assert refusal(talk, "session.update", session=change | {"temperature": 2}) == code
        assert line.options.temperature == 0.7
        talk.send("session.update", session=shown | session | {"temperature": 0.2, "max_output_tokens": 5})
        assert talk.next()["session"]["temperature"] == 0.2
        assert (line.options.temperature, line.options.max_unit_tokens) == (0.2, 5)


def test_a_voice_is_a_stored_one_or_else_the_models_sample(client, engine, monkeypatch):
    assert upload(client, "Ada").status_code == 200
    assert upload(client, "Bad", b"no sound").status_code == 400
    assert [each["id"] for each in client.get("/v1/audio/voices").json()["voices"]] == ["Ada", "default"]
    for session in ({"voice": "ada"}, {"audio": {"output": {"voice": {"id": "Ada"}}}}, {"voice": "alloy"}, {}):
        with calling(client, **session) as talk:
            assert refusal(talk, "session.update", session={"voice": "echo"}) == "voice_update_unsupported"
    assert [line.clip for line in engine.lines] == [CLIP, CLIP, SAMPLE, SAMPLE]
    monkeypatch.setattr(Prompts, "sample_voice", None)
    with talking(client, "/v1/realtime?model=pretend") as talk:
        assert talk.next()["error"]["code"] == "ref_audio_required"


def test_a_clip_is_read_from_a_path_only_where_the_server_allows(own_chat, tmp_path):
    (tmp_path / "open").mkdir()
    for name in ("open/a.wav", "b.wav"):
        (tmp_path / name).write_bytes(CLIP)
    with serving(own_chat, allowed=AllowList([tmp_path / "open"], ())) as client:
        with calling(client, ref_audio=str(tmp_path / "open/a.wav")):
            assert own_chat.engine.lines[0].clip == CLIP
        with calling(client, ref_audio=str(tmp_path / "b.wav")) as talk:
            assert "--allow-path" in talk.created["error"]["message"]


@pytest.mark.parametrize(
    ("session", "code"),
    [
        ({"model": "other"}, "model_not_found"),
        ({"voice": "nobody"}, "voice_not_found"),
        ({"ref_audio": data_url(b"no sound")}, "bad_event"),
        ({"extra": {"sliding_window_mode": "wide"}}, "invalid_sliding_window_config"),
        ({"extra": {"basic_window_high_tokens": 5, "basic_window_low_tokens": 5}}, "invalid_sliding_window_config"),
        ({"extra": {"script": {"words": [4]}}}, "bad_event"),
        ({"input_audio_format": "wav"}, "unsupported_audio_format"),
        ({"output_audio_format": ["mp3"]}, "unsupported_audio_format"),
        ({"sample_rate_hz": 7999}, "unsupported_audio_format"),
        ({"turn_detection": {"type": "psychic"}}, "unsupported_turn_detection"),
        ({"instructions": "a" * (limits.TEXT_CHARS + 1)}, "bad_event"),
        ({"temperature": "hot"}, "bad_event"),
        ({"idle_timeout_s": 1e9}, "bad_event"),
    ],
)
def test_a_session_that_cannot_be_opened_is_refused_and_holds_nothing(client, engine, session, code):
    with calling(client, **session) as talk:
        assert (talk.created["error"]["code"], talk.created["error"]["type"]) == (code, "invalid_request_error")
        assert close_code(talk) == 1008
    assert not engine.lines


def test_an_open_session_survives_every_bad_event_and_hears_none_of_them(client, engine, monkeypatch):
    appends = [
        ("bad_audio", {}),
        ("bad_audio", {"audio": "é!"}),
        ("bad_audio", {"audio": text_of(b"odd")}),
        ("bad_audio", {"audio": text_of(np.array([np.nan], "<f4")), "format": "pcm_f32le"}),
        ("bad_event", {"audio": AUDIO, "force_listen": "perhaps"}),
        ("unsupported_audio_format", {"audio": AUDIO, "format": "opus"}),
        ("unsupported_audio_format", {"audio": AUDIO, "sample_rate_hz": float("inf")}),
        ("invalid_input_modality", {"video_frames": [PICTURE]}),
        *(
            ("invalid_video_frames", {"audio": AUDIO, "video_frames": frames})
            for frames in (PICTURE, [1], [PICTURE] * 3, [AUDIO], [""], [HUGE_PICTURE], ["A" * 4_000_004])
        ),
        ("input_backpressure", {"audio": "A" * 4_000_000, "format": "g711_ulaw"}),
    ]
    others = [
        ("unknown_event", "dance", {}),
        ("native_text_append_unsupported", "input.text.append", {"text": "Hi"}),
        ("response_not_active", "response.cancel", {}),
        ("unsupported_session_resume", "session.resume", {}),
        ("invalid_event_ack", "session.event_ack", {"server_event_seq": 10**6}),
        ("bad_event", "playback.ack", {"played_ms": float("nan")}),
        ("bad_event", "session.update", {}),
        ("bad_event", "conversation.item.create", {"item": {"content": [{"type": "text", "text": "a" * 60_000}] * 2}}),
        ("playback_item_not_found", "playback.ack", {"played_ms": 1, "response_id": "a"}),
        ("playback_item_mismatch", "playback.ack", {"played_ms": 1, "response_id": "a", "item_id": "b"}),
        ("missing_item_id", "conversation.item.delete", {}),
    ]
    with calling(client) as talk:
        for code, kind, fields in [*((code, "input_audio_buffer.append", x) for code, x in appends), *others]:
            talk.send(kind, event_id="mine", **fields)
            assert talk.next()["error"]["code"] == code, (kind, str(fields)[:80])
        monkeypatch.setattr(limits, "CALL_MESSAGE_BYTES", 50_000)
        texts = {"{": "invalid_json", "[]": "bad_event", json.dumps({"type": "a" * 50_000}): "event_too_large"}
        for text, code in texts.items():
            talk.link.send(text)
            assert talk.next()["error"]["code"] == code
        talk.send("dance", event_id="mine")
        assert talk.next()["error"]["event_id"] == "mine"
        append(talk)
        talk.until("response.listen")
    (push,) = engine.lines[0].pushes
    np.testing.assert_array_equal(push.samples, LOUD / 32768)


def test_a_full_server_refuses_the_next_call_until_one_has_ended(client, engine):
    engine.room = 1
    with calling(client) as first:
        with calling(client) as second:
            error = second.created["error"]
            assert (error["code"], error["type"], close_code(second)) == (
                "resource_exhausted",
                "rate_limit_error",
                1013,
            )
        assert settled(first) == []
        first.send("session.close")
        first.until("session.closed")
    with calling(client) as third:
        assert third.created["type"] == "session.created"


def test_a_client_that_says_nothing_is_let_go(client, engine, monkeypatch):
    with calling(client, idle_timeout_s=0.01) as talk:
        ending = talk.next()
        assert (ending["type"], ending["reason"], close_code(talk)) == ("session.expired", "idle_timeout", 1000)
    assert not engine.open_lines
    monkeypatch.setattr(limits, "FIRST_MESSAGE_S", 0)
    with talking(client, "/v1/realtime?model=pretend&autostart=0") as talk:
        assert talk.next()["error"]["code"] == "config_timeout"
