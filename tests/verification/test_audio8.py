"""`omnijax verify` on Audio8, with the PyTorch code in own_code beside the golden weights."""

import shutil
from pathlib import Path

import pytest

from tests.families.audio8 import write_audio8
from tests.verification.test_verify import CODEC, LAYERS, plant, verify

LOGITS = ["first code and stop logits", "depth block and logits"]


@pytest.fixture
def model(torch, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {f"Auto{name}": f"audio8.{name}" for name in ("Config", "Model", "Processor")}
    folder = write_audio8(tmp_path / "audio8", auto_map=classes)
    shutil.copy(Path(__file__).parent / "own_code/audio8.py", folder)
    return folder


def test_sound_code_passes_every_check(model, monkeypatch):
    monkeypatch.setattr("omnijax.engine.codec._DECODE_BUCKETS", (16,))  # Each takes some ten seconds to compile.
    checks = ["prompt rows", *LAYERS, *LOGITS, "greedy frames", *CODEC, "streamed against whole"]
    assert verify(model, "--trust-remote-code") == ({"ok": checks}, None)


@pytest.fixture
def talker_alone(monkeypatch):
    monkeypatch.setattr("omnijax.verification.comparison.codec_checks", lambda *arguments: ())


def test_without_trust_both_stacks_are_compared_with_qwen2(model, talker_alone):
    (model / "audio8.py").write_text("raise SystemExit('ran')")
    assert verify(model) == ({"ok": [*LAYERS, *LOGITS], "left out": ["prompt rows", "greedy frames"]}, None)


def test_faults_in_the_prompt_and_the_depth_model_are_named(model, talker_alone):
    plant(model / "audio8.py", "<|speaker:0|>", "")
    plant(model / "audio8.py", "torch.cat([hidden, ", "torch.cat([-hidden, ")
    assert verify(model, "--trust-remote-code")[0]["FAILED"] == ["prompt rows", "greedy frames"]
