"""`omnijax verify` on the golden Nano, Delay and Realtime talkers, against the layers that transformers has."""

import pytest

from omnijax.api.loading import load_talker
from tests.families.checkpoints import write_family
from tests.verification.test_verify import LAYERS, verify

NEED_CODE = ["prompt rows", "greedy frames"]


@pytest.fixture(scope="module")
def family(torch, tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("family"))


@pytest.fixture(autouse=True)
def _talker_alone(monkeypatch):
    monkeypatch.setattr("omnijax.verification.comparison.codec_checks", lambda *arguments: ())


@pytest.mark.parametrize(
    ("name", "flags", "heads"),
    [
        ("nano", [], ["depth block and logits", "text logits"]),
        ("realtime", [], ["depth block and logits"]),
        ("delay", ["--variant", "ttsd"], ["code logits", "text logits"]),
        ("delay", ["--variant", "sound_effect"], ["code logits", "text logits"]),
        ("delay", ["--variant", "voice_generator"], ["code logits", "text logits"]),
    ],
)
def test_the_backbone_and_the_heads_pass(family, name, flags, heads):
    assert verify(family / name, *flags) == ({"ok": [*LAYERS, *heads], "left out": NEED_CODE}, None)


def test_faults_in_a_layer_and_in_the_depth_model_are_named(family, monkeypatch):
    def load_with_faults(*arguments, **options):
        talker = load_talker(*arguments, **options)
        for weight, index in ((talker.model.backbone.layers.down.weight, 1), (talker.model.depth_tables, 7)):
            weight.set_value(weight[...].at[index].multiply(1.01))
        return talker

    monkeypatch.setattr("omnijax.verification.comparison.load_talker", load_with_faults)
    assert verify(family / "realtime")[0]["FAILED"] == [*LAYERS[2:], "depth block and logits"]


@pytest.mark.parametrize(("name", "advice"), [("nano", "no PyTorch code of its own"), ("realtime", "on PYTHONPATH")])
def test_code_that_is_trusted_and_absent_fails_the_command(family, name, advice):
    results, error = verify(family / name, "--trust-remote-code")
    assert results["left out"] == NEED_CODE and advice in error


def test_a_delay_talker_that_could_be_any_variant_is_asked_about(family):
    assert "say which with --variant" in verify(family / "delay")[1]
