import base64

import pytest
from PIL import Image

from omnijax import InputError
from omnijax.chat.messages import MAX_MEDIA, local_file, read_messages
from omnijax.chat.options import ChatOptions
from omnijax.errors import ContextError


def with_part(part):
    return [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": ["Look.", part]}]


def loaded(part):
    return read_messages(with_part(part))[1].parts[1].loaded(local_file)


@pytest.mark.parametrize(
    ("messages", "place"),
    [
        ([], "messages"),
        ([3], "messages[0]"),
        ([{"role": "tool", "content": "x"}], "messages[0].role"),
        ([{"role": ["user"], "content": "x"}], "messages[0].role"),
        ([{"role": "user"}], "messages[0].content"),
        ([{"role": "user", "content": "\ud800"}], "messages[0].content"),
        ([{"role": "assistant", "tool_calls": [{}]}], "messages[0].tool_calls"),
        *(
            (with_part(part), "messages[1].content[1]")
            for part in (
                None,
                {"type": "file", "file": {}},
                {"type": "text", "text": 3},
                {"type": "image_url", "image_url": {}},
                {"type": "image_url", "image_url": {"url": "x", "detail": "fine"}},
                {"type": "input_audio", "input_audio": "x"},
                {"type": "image", "image": [[1]]},
                {"type": "video", "video": b"x", "sound": 3},
            )
        ),
    ],
)
def test_a_fault_is_named_by_its_place(messages, place):
    with pytest.raises(InputError) as caught:
        read_messages(messages)
    assert caught.value.param == place
    assert place in str(caught.value)


@pytest.mark.parametrize(
    "encode", [base64.b64encode, base64.encodebytes, lambda x: base64.urlsafe_b64encode(x).strip(b"=")]
)
def test_base64_is_read_as_any_encoder_writes_it(encode):
    text = encode(data := bytes(range(256))).decode()
    assert loaded({"type": "input_audio", "input_audio": {"data": text, "format": "wav"}}).source == data
    assert loaded({"type": "video_url", "video_url": f"data:video/webm;codecs=vp8,opus;base64,{text}"}).source == data


def test_a_pillow_image_is_a_source():
    image = Image.new("RGB", (3, 2))
    assert loaded({"type": "image", "image": image}).source is image


@pytest.mark.parametrize(
    "url", ["data:image/png;base64,é", "data:image/png;base64,a", "data:,x", "https://example.invalid/a"]
)
def test_what_cannot_be_loaded_names_its_part(url):
    with pytest.raises(InputError, match=r"messages\[1\].content\[1\]"):
        loaded({"type": "image_url", "image_url": {"url": url}})


def test_too_many_media_are_refused_as_too_long_a_conversation():
    with pytest.raises(ContextError, match=str(MAX_MEDIA)):
        read_messages([{"role": "user", "content": [{"type": "image", "image": b""}] * (MAX_MEDIA + 1)}])


@pytest.mark.parametrize(
    "wrong",
    [{"top_p": float("nan")}, {"max_tokens": 0}, {"stop": [""]}, {"seed": 1.5}, {"noise": [1]}, {"temprature": 1}],
)
def test_a_wrong_option_is_named(wrong):
    with pytest.raises(InputError) as caught:
        ChatOptions().updated(wrong)
    assert [caught.value.param] == list(wrong)
