"""Training the golden Nano, Delay, Realtime and Audio8 talkers, against their authors' fine-tuning code.

tests/data/fine-tuning has records in the authors' formats. Their data sets and losses were run on those in float32,
from MOSS-TTS at 58b20a0, MOSS-TTS-Nano at 42b4645 and Audio8_TTS at 14468db. expected.json has their losses, the
`summary` of each tensor's gradient, and some of their batches.
"""

import json

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from typer.testing import CliRunner

import omnijax
from benchmarks.train_steps import Job
from omnijax.cli import app
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.unloading import tensor_reader
from omnijax.families.registry import RANDOM_MODELS
from omnijax.families.sources import open_model
from omnijax.training import data
from omnijax.training.base import open_base
from omnijax.training.loop import train
from omnijax.training.loss import IGNORED, entropies
from omnijax.training.run_folder import RunFolder
from omnijax.training.settings import TrainingSettings
from omnijax.training.weights import load_on_host, merged, weight_shapes
from tests.checkpoints import DATA
from tests.families.audio8 import ARRAYS, CASES
from tests.helpers import noise
from tests.training.test_train import scalars

RECORDS = DATA / "fine-tuning"
AUTHORS = json.loads((RECORDS / "expected.json").read_text())
RTOL = 1e-4  # of a loss, or of a gradient's norm; float32 rounding leaves about 1e-6
ONE_STEP = {"steps": 1, "batch_size": 1, "hold_out": 0, "max_grad_norm": 0, "remat": False, "dtype": "float32"}


def summary(gradient):
    """Its norm, and three sums with random signs. An error anywhere in it shows in those at about its own norm."""
    flat = np.asarray(gradient, np.float64).reshape(-1)
    signs = np.random.RandomState(0).choice([-1, 1], (3, len(flat)))
    return [np.linalg.norm(flat), *(signs @ flat)]


def examples_of(batch):
    """The examples of one of the authors' batches, which are padded on the right."""
    for rows, labels, mask in zip(
        *(np.array(batch[x]) for x in ("input_ids", "labels", "attention_mask")), strict=True
    ):
        length = np.flatnonzero(mask & (labels[:, 0] != IGNORED))[-1] + 1
        yield data.Example(
            np.vstack([rows[:length], labels[length - 1]]), np.pad(labels[:length] != IGNORED, ((1, 0), (0, 0)))
        )


@pytest.mark.parametrize(
    ("name", "variant", "rows"),
    [("nano", None, 512), ("delay", "tts", 384), ("realtime", None, 576), ("audio8", None, 256)],
)
def test_a_step_has_the_authors_loss_and_gradients_and_its_model_is_whole(
    talkers, tmp_path, monkeypatch, name, variant, rows
):
    wanted, model = AUTHORS[variant or name], str(talkers / name)
    if name == "nano":  # Its authors train on prompts that it is not served with.
        monkeypatch.setattr(data, "read_examples", lambda *_: list(examples_of(wanted)))
    train(
        RECORDS / f"{variant or name}.jsonl",
        tmp_path,
        model,
        TrainingSettings(sequence_rows=rows, **ONE_STEP),
        variant=variant,
    )
    assert scalars(tmp_path, "train/loss")[1] == pytest.approx(wanted["loss"], rel=RTOL)

    base, mu = (
        open_base(model, variant=variant),
        ocp.PyTreeCheckpointer().restore(tmp_path / "checkpoints/1/default")["mu"],
    )
    read = tensor_reader(base.table, mu, lambda tensor: np.zeros(base.table.required[tensor]))
    assert wanted["gradients"].keys() == base.table.required.keys()
    for tensor, want in wanted["gradients"].items():
        np.testing.assert_allclose(summary(read(tensor) / 0.1), want, rtol=0, atol=RTOL * want[0], err_msg=tensor)

    trained = open_model(tmp_path)["talker"]
    assert (trained.variant, RunFolder(tmp_path).description().variant) == (variant, variant)
    assert trained.tensors.keys() >= base.talker.tensors.keys()
    for tensor in base.talker.tensors:
        change = np.abs(trained.read(tensor) - base.talker.read(tensor).astype(np.float32)).max()
        is_used = tensor in base.table.required or tensor in base.table.copies
        # Adam's first step is the rate, which is 1e-5, and the decay adds a tenth of that for each unit of a weight.
        assert 0 < change < 1e-4 if is_used else change == 0, tensor
    for copy, table in base.table.copies.items():
        assert np.array_equal(trained.read(copy), trained.read(table))


@pytest.mark.parametrize(("name", "variant"), [("nano", None), ("delay", "tts"), ("realtime", None), ("audio8", None)])
def test_merged_adapters_change_each_matrix_of_the_layers_by_their_rank_and_nothing_else(talkers, name, variant):
    base = open_base(str(talkers / name), variant=variant)
    shapes = weight_shapes(base.table, TrainingSettings(lora_rank=2))[0]
    adapters = {path: noise(seed, *like.shape) for seed, (path, like) in enumerate(shapes.items())}
    read = tensor_reader(
        base.table, merged(load_on_host(base.table, base.talker, "float32"), adapters, 1), base.talker.read
    )
    for tensor in base.table.required:
        change = np.atleast_2d(read(tensor) - base.talker.read(tensor).astype(np.float32))
        is_adapted = len(change) > 1 and ("layers." in tensor or ".h." in tensor)
        assert np.linalg.matrix_rank(change, tol=1e-4) == 2 * is_adapted, tensor


@pytest.mark.parametrize("variant", ["sound_effect", "voice_generator"])
def test_a_delay_variant_has_the_authors_batch(talkers, variant):
    [example] = data.read_examples(
        RECORDS / f"{variant}.jsonl", open_base(str(talkers / "delay"), variant=variant), None
    )
    batch = data.batch_of([[example]], (1, example.length))
    assert (batch.rows.tolist(), batch.labels.tolist()) == (AUTHORS[variant]["input_ids"], AUTHORS[variant]["labels"])


def test_nano_has_the_authors_labels_after_the_prompt_that_it_is_served_with(talkers):
    examples = data.read_examples(RECORDS / "nano.jsonl", base := open_base(str(talkers / "nano")), None)
    for ours, theirs in zip(examples, examples_of(AUTHORS["nano"]), strict=True):
        assert np.array_equal(ours.rows[ours.learnt], theirs.rows[theirs.learnt])
    prompt = base.prompts().build("Turn left at the second light.", [], {}).rows
    assert np.array_equal(examples[0].rows[: len(prompt)], prompt)


def test_audio8s_entropies_are_those_of_the_golden_logits(talkers):
    base, frames = open_base(str(talkers / "audio8")), ARRAYS["plain.frames"]
    prompt = base.prompts().build(CASES["plain"]["text"], [], {})
    rows, learnt, _ = base.prompts().lay_out(prompt, frames)
    batch, start = data.batch_of([[data.Example(rows, learnt)]], (1, len(rows) - 1)), len(prompt.rows)
    ours = np.asarray(jax.jit(entropies)(base.table.load(base.talker, "float32"), batch))[0, start - 1 :]

    entropy = jax.jit(optax.softmax_cross_entropy_with_integer_labels)
    np.testing.assert_allclose(ours[: len(frames), 2:], entropy(ARRAYS["plain.fast_logits"], frames[:, 1:]), atol=1e-4)
    logits = ARRAYS["plain.hidden"][start - 1 :] @ base.talker.read("embeddings.weight").astype(np.float32).T
    logits[:, [*range(435, 499), 402]] = ARRAYS["plain.slow_logits"]  # The loss scores the other ids too.
    np.testing.assert_allclose(ours[:-1, 0], entropy(logits, rows[start:-1, 0]), atol=1e-4)


def test_a_variant_that_cannot_be_told_is_asked_for(talkers, tmp_path):
    with pytest.raises(omnijax.CheckpointError, match="say which with --variant"):
        train(RECORDS / "tts.jsonl", tmp_path, str(talkers / "delay"), TrainingSettings())


@pytest.mark.parametrize(("flags", "weights"), [([], None), (["--loss-weights", "1,32"], "1,32")])
def test_the_command_leaves_the_loss_weights_to_the_talker_unless_they_are_given(monkeypatch, flags, weights):
    calls = []
    monkeypatch.setattr("omnijax.training.loop.train", lambda *given, **named: calls.append((given, named)) or True)
    assert CliRunner().invoke(app, ["train", "a.jsonl", "run", "-m", "tts", "--variant", "ttsd", *flags]).exit_code == 0
    [(given, named)] = calls
    assert (given[3].loss_weights, named["variant"]) == (weights, "ttsd")


def test_a_lora_step_of_the_largest_talker_lowers_for_cuda_with_no_kernel():
    settings = TrainingSettings(lora_rank=16, steps=2, sequence_rows=1024, dtype="bfloat16")
    job = Job(ConfigFile(RANDOM_MODELS["tts"].talker, "tts"), settings, jax.devices()[:1])
    assert "mosaic_gpu" not in job.traced().lower(lowering_platforms=("cuda",)).as_text()
