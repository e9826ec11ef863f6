"""Text files as people save them."""

import gzip
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnijax.errors import InputError
from omnijax.text.files import decode_text, read_text

# A statistical guess gets most of these wrong in one encoding or another.
WESTERN = ["naïve", "café", "résumé\r\n", "£5", "½ cup", "“Yes!”", "Añadió él", "20°C ± 2", "$5 — or €4?\n" * 400]
OTHERS = ["", "No.\n", "Hi.\n", "# coding: cp1252\né", "你好", "こんにちは", "Привет", "😀"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_files_as_people_save_them(encoding, newline):
    saved = "“Café au lait,” she\nsaid — twice.\n\n\nNext one.\n".replace("\n", newline).encode(encoding)
    assert read_text(saved, "a.txt") == "“Café au lait,” she said — twice.\n\nNext one."


def test_wrapped_chinese_is_joined_without_a_space():
    assert read_text("今天的天气\n真的很好。".encode(), "a.txt") == "今天的天气真的很好。"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_settles_the_encoding(encoding, caplog):
    for text in WESTERN + OTHERS:
        assert decode_text(f"\ufeff{text}".encode(encoding), "a.txt") == text
    assert not caplog.records


@given(st.text(st.characters(codec="utf-8", exclude_categories=["Cc"], exclude_characters="\ufeff")))
def test_text_in_utf8_is_always_read_as_utf8(drawn):
    for text in [drawn, f"{drawn} A text that was copied from a PDF has a stray con\2trol byte.", *WESTERN, *OTHERS]:
        assert decode_text(text.encode(), "a.txt") == text


@pytest.mark.parametrize("text", WESTERN, ids=range(len(WESTERN)))
def test_windows_1252_is_read_with_a_warning(text, caplog):
    assert decode_text(text.encode("cp1252"), "a.txt") == text
    (warning,) = caplog.messages
    assert all(word in warning for word in ("a.txt", "Windows-1252", "--encoding"))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *[("今天的天气很好。", "gbk"), ("好", "gbk"), ("今日はいい天気ですね。", "shift_jis")],
        *[("Привет, как дела?", "cp1251"), ("Да", "cp1251"), ("Dzień dobry", "cp1250")],
        ("Yarın sabah dışarı çıkıp dağa gideceğiz.", "cp1254"),
    ],
)
def test_another_code_page_is_never_misread_in_silence(text, encoding, caplog):
    assert decode_text(text.encode(encoding), "a.txt", encoding) == text
    assert not caplog.records
    try:
        decode_text(text.encode(encoding), "a.txt")
        said = caplog.text
    except InputError as error:
        said = str(error)
    assert "--encoding" in said


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("今天的天气\n真的很好，我们去公园吧。", "gbk"), ("Привет, как дела? Сегодня хорошая погода.", "cp1251")],
)
def test_sentences_in_another_script_are_refused_until_their_encoding_is_named(text, encoding):
    with pytest.raises(InputError, match="--encoding"):
        decode_text(text.encode(encoding), "a.txt")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_unicode_needs_no_mark(encoding):
    for text in [*WESTERN, "A", "No.\n", "Привет, как дела?", "a.wav|今天天气很好。\n"]:
        assert decode_text(text.encode(encoding), "a.txt") == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_no_mark_and_no_ascii_is_read_or_refused(encoding):
    for text in ["今天天气很好。我们去公园吧。", "今日はいい天気ですね。公園に行きましょう。", "วันนี้อากาศดีมาก"]:
        assert decode_text(text.encode(encoding), "a.txt") == text
    for text in ["你好。", "はい、そうです。", "Ελλάδα"]:  # These make sense to the library in either byte order.
        with pytest.raises(InputError, match="--encoding"):
            decode_text(text.encode(encoding), "a.txt")


def test_what_an_editor_does_not_show_makes_no_difference():
    saved = "\ufeff\x1b[32mThe\xa0cafe\u0301\x1b[0m is \ufeffopen.\x1a"
    assert read_text(saved.encode(), "a.txt") == "The café is open."


@pytest.mark.parametrize("encoding", [None, "latin-1"])
@pytest.mark.parametrize(
    ("start", "kind"),
    [
        (b"%PDF-1.7\n%\xe2\xe3", "PDF"),
        (b"PK\3\4\n\0", "EPUB, Word"),
        (b"\xd0\xcf\x11\xe0", "Word"),
        (b"{\\rtf1", "RTF"),
    ],
)
def test_a_document_is_told_to_be_plain_text(start, kind, encoding):
    with pytest.raises(InputError, match=f"book is an? {kind}.*give plain text"):
        read_text(start + b" Hello.", "book", encoding)


def test_binary_files_are_refused(caplog):
    noise = [random.Random(seed).randbytes(size) for seed in range(10) for size in (64, 5000)]
    for data in (b"\x7fELF\2\1\1\0 and so on and so forth", gzip.compress(b"Hello.", mtime=0), bytes(100), *noise):
        with pytest.raises(InputError, match=r"not plain text.*--encoding"):
            read_text(data, "a.txt")
    assert not caplog.records


def test_a_wrong_encoding_is_named():
    with pytest.raises(InputError, match=r"a\.txt, line 2: not utf-8"):
        decode_text("One\nCafé.".encode("cp1252"), "a.txt", "utf-8")
    with pytest.raises(InputError, match="no text encoding called 'klingon'"):
        decode_text(b"One", "a.txt", "klingon")


def test_stray_zero_bytes_do_not_make_a_file_utf16():
    for saved in ["Hello, café.\0\nTwo.", "Hello, café.\nTwo.\0", "Hello, café.\nTwo." + 100 * "\0"]:
        for padded in (saved, saved + "\0"):
            assert decode_text(padded.encode(), "a.txt") == "Hello, café.\nTwo."
    for text in ["नमस्ते दुनिया, आज मौसम अच्छा है", "வணக்கம் உலகம்", "你好\n"]:  # As bytes these are sound UTF-8 too.
        assert decode_text(text.encode("utf-16-le"), "a.txt") == text
