"""Whisper from its files to its tokens, against transformers."""

import hashlib
import json
import shutil

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import omnijax
from omnijax.backend.program import Program
from omnijax.cli import app
from omnijax.engine.batches import batch_of
from omnijax.engine.steps import empty_state, step_of
from omnijax.families.random_models import random_transcriber
from omnijax.families.registry import RANDOM_TRANSCRIBERS
from omnijax.families.sources import ALIASES, open_source
from omnijax.families.whisper.listener import WhisperListener
from omnijax.families.whisper.stages import DECODER, ENCODER
from omnijax.listening.steps import start
from omnijax.pallas_kernels import use_implementation
from omnijax.pallas_kernels.dispatch import JAX_HAS_KERNELS
from omnijax.verification.checks import peak_error, worst_row_error
from omnijax.verification.whisper import greedy_tokens, results_of
from tests.checkpoints import DATA
from tests.helpers import noise
from tests.listening.support import spoken, write_tiny_whisper


def their_whisper(folder):
    from omnijax.verification.pytorch.whisper import TheirWhisper

    return TheirWhisper(folder)


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, (result.exception, result.stdout)
    return result.stdout


def test_a_checkpoint_of_large_v3s_shape_is_converted_exported_and_verified(torch, tiny_whisper, tmp_path):
    command("convert", tiny_whisper, tmp_path / "converted")
    command("export", tmp_path / "converted", tmp_path / "exported")
    for path in tiny_whisper.iterdir():
        assert (tmp_path / "exported" / path.name).read_bytes() == path.read_bytes()
    assert command("verify", tmp_path / "converted").endswith("6 checks passed.\n")


def test_a_transcriber_stored_in_version_2_still_opens_whole(tmp_path):
    """The sample is frozen, and the digest is that of the weights from which it was converted."""
    shutil.unpack_archive(DATA / "store-v2-transcriber.tar.xz", tmp_path, filter="data")
    command("export", tmp_path / "store-v2-transcriber", tmp_path / "exported")
    digest = hashlib.sha256((tmp_path / "exported/model.safetensors").read_bytes()).hexdigest()
    assert digest == "4997e74a7040a4c1908dacf43cec8837077e3343894c2bdb88fc18ab1c09ea52"
    assert omnijax.load_transcriber(tmp_path / "store-v2-transcriber", max_streams=1).listener.window_samples == 32000


def test_clips_in_one_batch_draw_what_transformers_draws_for_each(torch, tiny_whisper, tiny_ears):
    """There are more clips than slots, so slots are used again."""
    theirs = their_whisper(tiny_whisper)
    cases = [(noise(seed, 1, 6000 * seed)[0], [None, "de", "yue"][seed % 3], seed % 2 == 0) for seed in range(1, 6)]
    steps = [tiny_ears.listener.greedy_tokens(clip, language, timed=timed, most=30) for clip, language, timed in cases]
    running = [start(tiny_ears.engine, each) for each in steps]
    for future, (clip, language, timed) in zip(running, cases, strict=True):
        assert future.result(60) == theirs.greedy_tokens(clip, language, timed=timed, most=30)


def test_a_model_for_english_alone_with_a_head_of_its_own(torch, tmp_path):
    folder = write_tiny_whisper(tmp_path, "tiny.en", tie_word_embeddings=False, decoder_layers=1)
    ears, clip = omnijax.load_transcriber(folder, "float32", max_streams=1), noise(0, 1, 9000)[0]
    for timed in (False, True):
        assert greedy_tokens(ears, clip, timed, 9) == their_whisper(folder).greedy_tokens(
            clip, None, timed=timed, most=9
        )
    with pytest.raises(omnijax.InputError, match="does not know the language 'French'; it knows en"):
        ears.transcribe((clip, 16000), "French")


def test_the_real_model(torch, real_mimi, ears):
    theirs, clip = their_whisper(ALIASES["whisper-base"]), spoken(0)
    drawn = theirs.greedy_tokens(clip, None, timed=True, most=40)
    assert greedy_tokens(ears, clip, True, 40) == drawn
    tokens = [ears.listener.controls.start, *drawn]
    ours = results_of(ears.model, clip, tokens)
    assert peak_error(ours.features, theirs.features(clip)) < 1e-4
    assert worst_row_error(ours.logits, theirs.encoded_and_logits(clip, tokens)[1]) < 1e-4


@pytest.mark.usefixtures("torch", "ears")
def test_the_real_model_is_verified():
    assert command("verify", "whisper-base").endswith("6 checks passed.\n")


def test_the_sizes_for_random_weights_are_the_real_ones(ears, tmp_path):
    files, table = random_transcriber("whisper-base", tmp_path)
    model = table.abstract("float32")
    assert model.config == ears.model.config
    assert WhisperListener(model, files).controls.untimed == ears.listener.controls.untimed
    assert {f"whisper-{name}" for name in ("tiny.en", "large-v3", "large-v3-turbo")} < RANDOM_TRANSCRIBERS.keys()


def test_an_older_checkpoint_names_its_control_tokens_only_in_its_tokenizer(ears, tmp_path):
    files = open_source("whisper-base")["transcriber"].files
    for name in ("config.json", "vocab.json", "merges.txt", "added_tokens.json"):
        shutil.copy(files[name], tmp_path)
    (tmp_path / "model.safetensors").symlink_to(files["config.json"].with_name("model.safetensors"))
    assert WhisperListener(ears.model, open_source(tmp_path)["transcriber"]).controls == ears.listener.controls


def test_a_model_that_is_asked_for_the_other_job_names_the_right_call(tiny, tiny_whisper):
    with pytest.raises(omnijax.CheckpointError, match=r"is a transcriber.*omnijax transcribe"):
        omnijax.load(tiny_whisper)
    with pytest.raises(omnijax.CheckpointError, match=r"is a talker.*omnijax say"):
        omnijax.load_transcriber(tiny)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale_embedding": True}, "scale_embedding = true is not supported"),
        ({"decoder_layers": 3}, "missing tensors: model.decoder.layers.2"),
        ({"decoder_start_token_id": 5}, "not in Whisper's order"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tiny_whisper, tmp_path, change, message):
    config = shutil.copytree(tiny_whisper, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(omnijax.CheckpointError, match=message):
        omnijax.load_transcriber(config.parent)


def test_a_small_device_gets_fewer_slots_or_a_refusal(tmp_path):
    files, table = random_transcriber("whisper-large-v3", tmp_path)
    listener = WhisperListener(table.abstract("bfloat16"), files)
    assert 1 < listener.plan(16 * 10**9, max_streams=128, gpu=True)[DECODER].slots < 32
    with pytest.raises(omnijax.DeviceMemoryError, match=r"3\.1 GB of it weights"):
        listener.plan(4 * 10**9, max_streams=128, gpu=True)


@pytest.mark.skipif(not JAX_HAS_KERNELS, reason="this jax is too old for the kernels")
def test_the_decoder_lowers_for_cuda_at_the_published_size(tmp_path, monkeypatch):
    files, table = random_transcriber("whisper-large-v3", tmp_path)
    listener = WhisperListener(model := table.abstract("bfloat16"), files)
    monkeypatch.setattr("omnijax.backend.runtime.on_gpu", lambda: True)
    pipeline, plan = listener.pipeline(model), listener.plan(70 * 10**9, max_streams=16, gpu=True)
    encoder, state = (jax.eval_shape(lambda x=x: empty_state(pipeline, x, plan[x])) for x in (ENCODER, DECODER))
    stage = pipeline.stages[DECODER]
    with use_implementation("mosaic"):
        program = Program("step", step_of(stage), stage)
        text = program.lower(state._replace(memory=encoder.own), batch_of(stage, plan[DECODER], []), "cuda").as_text()
    assert sum("custom_call @mosaic_gpu" in line and "paged_attention" in line for line in text.splitlines()) == 2


@pytest.mark.gpu
def test_the_kernels_and_graphs_agree_with_float32(tmp_path):
    folder = write_tiny_whisper(tmp_path, max_source_positions=1500)
    exact = omnijax.load_transcriber(folder, "float32", max_streams=1)
    fast = omnijax.load_transcriber(folder, "bfloat16", max_streams=4, for_server=True)
    fast.warm_up()
    assert all(loop.device.graphs for loop in fast.engine.loops)
    clip = noise(0, 1, 64000)[0]
    controls = fast.listener.controls
    running = [start(fast.engine, fast.listener.greedy_tokens(clip, "en", most=12)) for _ in range(6)]
    for drawn in (future.result(60) for future in running):
        tokens = [controls.start, dict(controls.languages)["en"], controls.transcribe, controls.untimed, *drawn]
        want = results_of(exact.model, clip, tokens).logits[3:-1]
        assert (want.max(axis=1) - want[np.arange(12), drawn]).max() < 0.2  # The logits' spread is about 1.
    for ours, theirs in zip(*(results_of(ears.model, clip, tokens) for ears in (fast, exact)), strict=True):
        assert worst_row_error(ours, theirs) < 0.03
    times = start(fast.engine, fast.listener.align(clip, "a b", [(0, 1), (2, 3)], None)).result(60)
    assert 0 <= times[0][0] <= times[1][0] <= times[1][1] <= 4
