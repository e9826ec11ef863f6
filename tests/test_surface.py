"""Programs written against an earlier release keep working. Lines may be added to data/surface.json, never removed."""

import json

import pytest

import omnijax
from omnijax.pallas_kernels.dispatch import JAX_HAS_KERNELS
from tests import surface
from tests.checkpoints import DATA

FROZEN = json.loads((DATA / "surface.json").read_text())


@pytest.fixture(scope="module")
def tts(tiny, tmp_path_factory):
    return omnijax.load(tiny, dtype="float32", max_streams=4, for_server=True, voices_dir=tmp_path_factory.mktemp("v"))


def missing(kind, lines):
    assert FROZEN[kind]
    return sorted(set(FROZEN[kind]) - set(lines))


@pytest.mark.skipif(not JAX_HAS_KERNELS, reason="this jax is too old to import the kernels' helpers")
def test_python_names_keep_their_parameters():
    assert missing("python", surface.python_names()) == []


def test_commands_keep_their_flags():
    assert missing("flags", surface.flags()) == []


def test_the_server_keeps_its_routes_fields_and_metrics(tts):
    assert missing("wire", surface.wire(tts)) == []


def test_replies_keep_their_headers_and_fields(tts):
    assert missing("replies", surface.replies(tts)) == []


def test_a_model_that_chats_keeps_its_options_routes_and_replies(chat):
    assert missing("chat", surface.chatting(chat)) == []


def test_a_call_keeps_its_options_routes_and_events(tmp_path):
    assert missing("duplex", surface.calling(tmp_path)) == []
