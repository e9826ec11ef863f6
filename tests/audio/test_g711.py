"""Bare G.711, checked against the standard's own formulas."""

import numpy as np
import pytest

import omnijax
from omnijax.audio.writing import Layout, Writer, output_layout
from tests.helpers import noise

TELEPHONE = Layout(8000, 1)
LAWS = pytest.mark.parametrize("law", ["mulaw", "alaw"])


def expanded(data, law):
    """Returns the 16-bit value of each byte, and the width of its step."""
    code = np.frombuffer(data, np.uint8).astype(int) ^ (0xFF if law == "mulaw" else 0xD5)
    sign, segment, level = 1 - 2 * (code >> 7), code >> 4 & 7, code & 15
    if law == "mulaw":
        return sign * (((8 * level + 132) << segment) - 132), 8 << segment
    step = 8 << np.maximum(segment, 1)
    return sign * (step * (level + 16 * (segment > 0)) + step // 2), step


@LAWS
def test_every_sample_is_within_a_step_of_its_byte(law):
    samples = np.arange(-32768, 32768).astype(np.int16)
    values, steps = expanded(Writer(law, TELEPHONE, TELEPHONE, streamed=False).write(samples[:, None], last=True), law)
    assert (np.abs(values - samples) <= steps).all() and (np.diff(values) >= 0).all()


@LAWS
def test_a_stream_holds_nothing_back_and_equals_the_whole(law):
    source, audio = Layout(48000, 2), 0.2 * noise(0, 10 * 3840, 2)
    assert output_layout(law, source, None, None) == TELEPHONE
    writer = Writer(law, source, TELEPHONE, streamed=True)
    pieces = [writer.write(piece) for piece in np.split(audio, 10)]
    assert min(map(len, pieces)) > 600
    whole = Writer(law, source, TELEPHONE, streamed=False).write(audio, last=True)
    assert b"".join(pieces) + writer.finish() == whole and len(whole) == 6400


@LAWS
def test_another_layout_can_be_asked_for(law):
    target = output_layout(law, source := Layout(24000, 1), 16000, 2)
    assert len(Writer(law, source, target, streamed=True).write(noise(0, 2400, 1), last=True)) == 2 * 1600


@pytest.mark.parametrize(("name", "silence"), [("a.mulaw", b"\xff"), ("a.ulaw", b"\xff"), ("a.alaw", b"\xd5")])
def test_a_saved_file_is_bare(name, silence, tmp_path):
    omnijax.Speech(np.zeros((2, 4800), np.float32), 48000, np.zeros((0, 1)), "stop", 0).save(tmp_path / name)
    assert (tmp_path / name).read_bytes() == 800 * silence
