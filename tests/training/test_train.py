"""`omnijax train`. The runs share their settings, and so their compiled steps."""

import dataclasses
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from typer.testing import CliRunner

import omnijax
from omnijax.cli import app
from omnijax.families.sources import open_source
from omnijax.training.base import open_base
from omnijax.training.loop import train
from omnijax.training.run_folder import RunFolder
from omnijax.training.settings import TrainingSettings, flag
from tests.helpers import ROOT, assert_within, flip_largest_file, run_cli, run_cli_on_a_full_disk, run_python

OPTIONS = {"steps": 6, "batch_size": 4, "sequence_rows": 160, "learning_rate": 0.01, "dropout": 0.1, "hold_out": 1}
OPTIONS |= {"save_every": 5, "log_every": 1, "dtype": "float32"}
SETTINGS = TrainingSettings(**OPTIONS)
FLAGS = [word for name, value in OPTIONS.items() for word in (flag(name), str(value))]
# Devices sum in another order. That is some 1e-6 of a gradient, and each weight moves by up to 0.06 in all.
SHARDED_ATOL = 1e-4

# The command, which sends itself a signal in step 3, once the checkpoint of step 2 is whole.
SIGNALLED = """
import os, time, omnijax.cli, omnijax.training.loop
def report_step(self, step, *rest):
    if step == 3:
        while not os.path.exists({checkpoint!r}):
            time.sleep(0.01)
        os.kill(os.getpid(), {signal})
omnijax.training.loop._Reporter.report_step = report_step
omnijax.cli.main()
"""


@pytest.fixture(scope="module")
def run(tiny, records, tmp_path_factory):
    """A finished run on one device. Not to be changed."""
    train(records, folder := tmp_path_factory.mktemp("run"), str(tiny), SETTINGS)
    return folder


def tensors(model):
    talker = open_source(model)["talker"]
    return {name: talker.read(name) for name in talker.tensors}


def assert_same_model(actual, wanted, atol=0):
    actual, wanted = tensors(actual), tensors(wanted)
    assert actual.keys() == wanted.keys()
    for name in wanted:
        assert_within(actual[name], wanted[name], atol)


def scalars(folder, tag):
    events = (event for path in (folder / "tensorboard").iterdir() for event in EventFileLoader(str(path)).Load())
    values = ((event.step, value.tensor) for event in events for value in event.summary.value if value.tag == tag)
    return {step: tensor.float_val[0] for step, tensor in values}


def test_a_run_learns_and_tells_tensorboard(run, tiny):
    assert list(scalars(run, "train/loss_codebook_2")) == [1, 2, 3, 4, 5, 6]
    validation = scalars(run, "validation/loss")
    assert list(validation) == [0, 5, 6]
    assert validation[6] < validation[0] - 1
    assert RunFolder(run).saved_steps() == [5, 6]
    before, after = tensors(tiny), tensors(run)
    assert not [name for name in before if np.array_equal(before[name], after[name])]


def test_a_step_is_adamw_of_the_clipped_gradient(run):
    before, after = (ocp.PyTreeCheckpointer().restore(run / f"checkpoints/{step}/default") for step in (5, 6))
    squares = 0
    for path, weight in before["weights"].items():
        mu, nu = after["mu"][path], after["nu"][path]
        gradient = (mu - 0.9 * before["mu"][path]) / 0.1
        squares += np.square(gradient).sum()
        assert_within(nu, 0.95 * before["nu"][path] + 0.05 * gradient**2, 1e-8)
        update = mu / (1 - 0.9**6) / (np.sqrt(nu / (1 - 0.95**6)) + 1e-4) + 0.1 * weight
        assert_within(after["weights"][path], weight - 0.01 * update, 1e-6)
    assert scalars(run, "train/grad_norm")[6] > 1.1
    assert squares == pytest.approx(1, abs=1e-4)


def test_the_output_is_served_as_it_is_and_as_exported(run, tiny, tmp_path):
    assert run_cli("export", run, tmp_path / "out").returncode == 0
    exported = load_file(tmp_path / "out/model.safetensors")
    assert exported.keys() == tensors(tiny).keys()
    assert np.array_equal(exported["text_lm_head.weight"], exported["transformer.embed_tokens.weight"])
    assert np.array_equal(exported["audio_lm_heads.2.weight"], exported["audio_embeddings.2.weight"])
    assert_same_model(tmp_path / "out", run)
    assert (tmp_path / "out/config.json").read_bytes() == (tiny / "config.json").read_bytes()
    speech = omnijax.load(run, dtype="float32", max_streams=1).speak("Hello.", seed=0, max_frames=2)
    assert speech.audio.shape == (2, 2 * 3840)


@pytest.mark.parametrize(("number", "status", "saved"), [(signal.SIGKILL, -9, 2), (signal.SIGTERM, 143, 4)])
def test_a_killed_run_resumes_to_the_same_bits(run, tiny, records, tmp_path, number, status, saved):
    script = SIGNALLED.format(checkpoint=str(tmp_path / "checkpoints/2"), signal=int(number))
    result = run_python("-c", script, "train", records, tmp_path, "-m", tiny, *FLAGS, "--save-every", 2)
    assert result.returncode == status, result.stderr
    assert RunFolder(tmp_path).saved_steps()[-1] == saved
    steps = []
    assert train(records, tmp_path, str(tiny), SETTINGS, progress=lambda step, *_: steps.append(step))
    assert steps == list(range(saved + 1, 7))
    assert_same_model(tmp_path, run)


def on_cpus(count):
    return os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}


def test_four_devices_match_one(run, tiny, records, tmp_path):
    result = run_cli("train", records, tmp_path, "-m", tiny, *FLAGS, env=on_cpus(4))
    assert all(words in result.stderr for words in ("4 x cpu", "Step 6/6", "validation loss")), result.stderr
    assert_same_model(tmp_path, run, SHARDED_ATOL)


def test_two_processes_match_one_device_and_cache_no_step(run, tiny, records, tmp_path, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--num-processes", "2", "--process-id"]
    command = [sys.executable, "-m", "omnijax", "train", records, tmp_path, "-m", tiny, *FLAGS, *cluster]
    cache = tmp_path_factory.mktemp("cache")
    env = on_cpus(1) | {"JAX_COMPILATION_CACHE_DIR": str(cache), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    options = {"cwd": ROOT, "env": env, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*command, number], **options) for number in "01"]
    with ThreadPoolExecutor(2) as pool:
        try:
            logs = list(pool.map(lambda process: process.communicate(timeout=300)[1], processes))
        finally:
            for process in processes:
                process.kill()
    assert [process.returncode for process in processes] == [0, 0], logs
    assert "2 x cpu" in logs[0]
    # The next run would hang, with process 0 loading a step that process 1 compiles.
    assert [*cache.glob("*train*"), *cache.glob("*totals*")] == []
    assert_same_model(tmp_path, run, SHARDED_ATOL)
    assert scalars(tmp_path, "validation/loss") == pytest.approx(scalars(run, "validation/loss"), abs=1e-4)


def test_lora_changes_each_matrix_by_its_rank_and_nothing_else(tiny, records, tmp_path):
    train(records, tmp_path, str(tiny), dataclasses.replace(SETTINGS, lora_rank=2, hold_out=0, steps=2))
    before, after = tensors(tiny), tensors(tmp_path)
    for name, weight in before.items():
        change = after[name] - weight.astype(np.float32)
        if weight.ndim == 2 and (".layers." in name or ".h." in name):
            assert np.linalg.matrix_rank(change, tol=1e-6) == 2, name
        else:
            assert not change.any(), name


def test_a_model_from_a_config_learns_to_say_its_record(tiny, records, tmp_path):
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(tiny / name, tmp_path)
    (tmp_path / "one.jsonl").write_text(line := records.read_text().splitlines()[2])
    arguments = (tmp_path / "one.jsonl", tmp_path / "run", str(tmp_path / "config.json"))
    settings = TrainingSettings(steps=80, batch_size=1, learning_rate=0.01, dtype="bfloat16", remat=False)
    with pytest.raises(omnijax.CheckpointError, match="--from-scratch"):
        train(*arguments, settings)
    train(*arguments, dataclasses.replace(settings, from_scratch=True))
    said = omnijax.load_talker(tmp_path / "run").generate(json.loads(line)["text"], greedy=True, max_frames=9)
    assert (said.frames.tolist(), said.finish_reason) == (json.loads(line)["audio_codes"], "stop")


def test_a_run_that_diverges_saves_nothing_of_it(tiny, records, tmp_path):
    folder = shutil.copytree(tiny.parent, tmp_path / "source") / "talker"
    weights = bytearray((folder / "model.safetensors").read_bytes())
    start = 8 + int.from_bytes(weights[:8], "little")
    (folder / "model.safetensors").write_bytes(weights[:start].ljust(len(weights), b"\xff"))
    with pytest.raises(omnijax.OmnijaxError, match="not finite"):
        train(records, tmp_path / "run", str(folder), SETTINGS)
    assert RunFolder(tmp_path / "run").saved_steps() == []


def test_what_would_spoil_a_folder_is_refused(run, tiny, records, tmp_path):
    (tmp_path / "fewer.jsonl").write_text(records.read_text().split("\n", 1)[1])
    before = (run / "training.json").read_bytes()
    cases = {
        "--seed was 0": (records, run, str(tiny), dataclasses.replace(SETTINGS, seed=1)),
        "its data was different": (tmp_path / "fewer.jsonl", run, str(tiny), SETTINGS),
        "already trained for 6": (records, run, str(tiny), dataclasses.replace(SETTINGS, steps=5)),
        "both the model and the output": (records, run, str(run), SETTINGS),
        "is not a training run": (records, tmp_path, str(tiny), SETTINGS),
        "a talker is needed": (records, tmp_path / "new", str(tiny.parent / "codec"), SETTINGS),
        "--loss-weights": (records, tmp_path / "new", str(tiny), dataclasses.replace(SETTINGS, loss_weights="1,2,3")),
    }
    for message, arguments in cases.items():
        with pytest.raises(omnijax.OmnijaxError, match=message):
            train(*arguments)
    with RunFolder(run).claimed(), pytest.raises(omnijax.InputError, match="another run"):
        train(records, run, str(tiny), SETTINGS)
    assert (run / "training.json").read_bytes() == before
    assert [path.name for path in tmp_path.iterdir()] == ["fewer.jsonl"]


def test_a_finished_model_outlives_its_checkpoints(run, tiny, records, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in copy.rglob("*") if path.is_file() and path.name != ".lock"}

    copy = shutil.copytree(run, tmp_path / "run")
    (fewer := tmp_path / "fewer.jsonl").write_text(records.read_text().split("\n", 1)[1])
    shutil.rmtree(copy / "checkpoints" / "6")
    with pytest.raises(omnijax.InputError, match="already trained for 6"):
        train(records, copy, str(tiny), dataclasses.replace(SETTINGS, steps=5))

    shutil.rmtree(copy / "checkpoints")
    before = contents()
    cases = {
        "holds another run: its data": (fewer, SETTINGS),
        "holds another run: --seed": (records, dataclasses.replace(SETTINGS, seed=1)),
        "already trained for 6": (records, dataclasses.replace(SETTINGS, steps=2)),
        "no checkpoint to go on from": (records, dataclasses.replace(SETTINGS, steps=7)),
    }
    for message, (data, settings) in cases.items():
        with pytest.raises(omnijax.InputError, match=message):
            train(data, copy, str(tiny), settings)
    assert train(records, copy, str(tiny), SETTINGS)
    assert contents() == before


def test_only_a_talker_is_trained(records, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "whisper"}')
    with pytest.raises(omnijax.CheckpointError, match="a talker is needed"):
        train(records, tmp_path / "run", str(tmp_path), SETTINGS)


@pytest.mark.parametrize(
    "bad", [{"steps": 0}, {"learning_rate": 0.0}, {"epochs": float("nan")}, {"dropout": 1.0}, {"lora_alpha": 8}]
)
def test_a_bad_setting_is_named_by_its_flag(bad):
    with pytest.raises(omnijax.InputError, match=flag(*bad)):
        TrainingSettings(**bad)


def test_the_example_recipe_is_a_command_that_train_takes(monkeypatch):
    calls = []
    monkeypatch.setattr("omnijax.training.loop.train", lambda *arguments, **options: calls.append(arguments) or True)
    script = ["sh", ROOT / "examples/small_voice/train.sh", "records.jsonl", "voice", "--steps", "7"]
    words = subprocess.run(script, env=os.environ | {"PYTHON": "echo"}, capture_output=True, text=True).stdout.split()
    assert CliRunner().invoke(app, words[2:]).exit_code == 0
    [(_, _, model, settings)] = calls
    assert (model, settings.from_scratch, settings.steps) == ("demo", True, 7)
    assert len(settings.channel_weights(open_base(model).table.abstract("float32").num_codebooks)) == 9


def test_a_damaged_checkpoint_is_not_resumed(tiny, records, run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    damaged = flip_largest_file(folder / "checkpoints/6")
    with pytest.raises(omnijax.CheckpointError, match=f"{damaged} is damaged"):
        train(records, folder, str(tiny), dataclasses.replace(SETTINGS, steps=7))


def test_a_full_disk_is_one_line(tiny, records, run, tmp_path):
    result = run_cli_on_a_full_disk(30_000, "train", records, tmp_path / "run", "-m", tiny, *FLAGS)
    assert f"cannot write to {tmp_path}/run/checkpoints: File too large" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
