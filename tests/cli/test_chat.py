"""`omnijax chat`, in this process and on the shared model."""

import io
import sys

import numpy as np
import pytest
import typer
from PIL import Image

from omnijax import InputError
from omnijax.audio.reading import decode_clip
from omnijax.cli import app
from tests.helpers import wav_bytes
from tests.qwen_omni import CASES, EXPECTED


@pytest.fixture
def run(chat, monkeypatch, capsys):
    monkeypatch.setattr("omnijax.api.chat_loading.load_chat", lambda *arguments, **options: chat)
    monkeypatch.setattr("omnijax.cli.chat.unwind_on_signals", lambda: None)

    def run(*arguments, typed="", is_terminal=False):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        monkeypatch.setattr(sys.stdin, "isatty", lambda: is_terminal)
        typer.main.get_command(app)(["chat", "-m", "any", *map(str, arguments)], standalone_mode=False)
        return capsys.readouterr().out

    return run


def test_a_clip_and_a_piped_question_get_the_golden_reply_in_a_file(run, tmp_path):
    (clip := tmp_path / "clip.wav").write_bytes(wav_bytes(EXPECTED["audio.audio0"][None] / 32768, 16000))
    flags = "--audio", clip, "--voice", "ethan", "--greedy", "-o", tmp_path / "o.flac"
    assert run(*flags, typed="\ufeffWhat do you hear?\r\n") == CASES["audio"]["text"] + "\n"
    assert decode_clip((tmp_path / "o.flac").read_bytes())[0].shape == (1, CASES["audio"]["num_samples"])


def test_a_conversation_keeps_its_turns_and_goes_on_after_a_bad_file(run, chat, tmp_path):
    Image.fromarray(EXPECTED["image.image0"]).save(picture := tmp_path / "a b.png")
    (tmp_path / "bad.png").write_text("no picture")
    lines = [f"/image {tmp_path}/bad.png", "This?", "/image missing", f"/image '{picture}'", "Describe this picture."]
    lines += ["More.", "/reset", "More."]
    first, second, afresh = run(typed="\n".join(lines), is_terminal=True).splitlines()
    turns = [[{"type": "image", "image": np.asarray(Image.open(picture))}, lines[4]], first, "More."]
    messages = [
        {"role": role, "content": each} for role, each in zip(("user", "assistant", "user"), turns, strict=True)
    ]
    assert first == CASES["image"]["text"]
    assert (second, afresh) == (chat.reply(messages, speak=False).text, chat.reply("More.", speak=False).text)


def test_a_file_that_cannot_be_used_is_named(run, tmp_path):
    (tmp_path / "notes.pdf").write_text("no picture")
    with pytest.raises(InputError, match=r"^\S*notes\.pdf: "):
        run("This?", "--image", tmp_path / "notes.pdf")


@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("Hi.", "--image", "missing.png"),
        ("Hi.", "-o", "a.txt"),
        ("Hi.", "--temperature", -1),
        ("Hi.", "--voice", "a"),
    ],
)
def test_mistakes_are_refused_before_the_model_loads(run, monkeypatch, flags):
    monkeypatch.setattr("omnijax.api.chat_loading.load_chat", None)
    with pytest.raises(InputError):
        run(*flags)
