"""The Local talker against results of the authors' PyTorch code."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import omnijax
from omnijax.audio.reading import prepare_reference
from omnijax.audio.resampling import REFERENCE_FILTER, resample
from omnijax.models.layers import Init
from omnijax.models.transformer import PagedTransformer
from tests.checkpoints import DATA, expected
from tests.helpers import AUDIO_ATOL, HIDDEN_ATOL, LOGITS_ATOL, assert_within, few_buckets, run_backbone

ARRAYS, ABOUT = expected("talker")


@pytest.fixture(scope="module", autouse=True)
def _few_buckets():
    with few_buckets(rows=(1, 64), items=(1, 16)):
        yield


@pytest.fixture(scope="module")
def talker(golden):
    return omnijax.load_talker(golden / "talker")


@pytest.fixture(scope="module")
def tts(golden):
    return omnijax.load(golden / "talker", dtype="float32", max_streams=1)


def arguments(case):
    """A golden request as (text, names of its references, options)."""
    request = dict(ABOUT["cases"][case]["request"])
    text, references = request.pop("text"), request.pop("reference", [])
    if "prompt_audio" in request:
        references = [request.pop("prompt_audio")]
        transcript, text = text.split(". ", 1)
        request["ref_text"] = f" {transcript}.\n"
    names = {"instruction": "instructions", "tokens": "duration_frames"}
    options = {names.get(name, name): value for name, value in request.items()}
    return text, references, options | {"greedy": True, "max_frames": 16, "allow_special_tokens": True}


def codes_of(references):
    return [ARRAYS[f"reference.{name}.codes"] for name in references]


def all_hidden(model, rows, frames):
    """Hidden states of a prompt and of the rows of its frames."""
    rows = np.vstack([rows, np.insert(frames, 0, model.config.tokens.assistant_slot, axis=1)])
    padded = np.pad(rows, ((0, -len(rows) % 128), (0, 0)))
    return np.asarray(run_backbone(model.backbone, model.embed(padded)))[: len(rows)]


@jax.jit
def forced_depth(model, hidden, frames):
    return model.run_depth(hidden, lambda k, logits: frames[:, k])


@pytest.mark.parametrize("case", ABOUT["cases"])
def test_prompt_rows_and_greedy_frames(talker, case):
    text, references, options = arguments(case)
    assert np.array_equal(talker.requests.make(text, codes_of(references), options).rows, ARRAYS[f"case.{case}.rows"])
    result = talker.generate(text, codes_of(references), **options)
    assert np.array_equal(result.frames, ARRAYS[f"case.{case}.frames"])
    assert result.finish_reason == ("stop" if ABOUT["cases"][case]["stopped"] else "length")


@pytest.mark.parametrize("case", ABOUT["cases"])
def test_hidden_states_and_logits(talker, case):
    want = {name.split(".")[2]: array for name, array in ARRAYS.items() if name.startswith(f"case.{case}.")}
    hidden, count = all_hidden(talker.model, want["rows"], want["frames"]), len(want["frames"])
    starts = hidden[len(want["rows"]) - 1 :]
    depth = forced_depth(talker.model, np.resize(starts, (17, starts.shape[1])), np.resize(want["frames"], (17, 12)))
    best = np.sort(depth.logits[:count], axis=-1)
    assert_within(starts, want["frame_hidden"], HIDDEN_ATOL)
    assert_within(depth.stop_logits[: count + 1], want["stop_logits"], LOGITS_ATOL)
    assert_within(best[..., -1] - best[..., -2], want["margin"], LOGITS_ATOL)
    if "hidden" in want:
        assert_within(hidden, want["hidden"], HIDDEN_ATOL)
        assert_within(depth.logits[:count], want["audio_logits"], LOGITS_ATOL)
    if case == "plain":
        assert_within(depth.outputs[0], want["depth_hidden_frame0"], LOGITS_ATOL)


def test_the_input_of_each_layer(talker):
    backbone, x = talker.model.backbone, talker.model.embed(ARRAYS["case.plain.rows"])
    single = PagedTransformer(dataclasses.replace(backbone.config, layers=1, final_norm=False), Init(jnp.float32))
    for index, want in enumerate(ARRAYS["case.plain.layer_inputs_last_row"]):
        assert_within(x[-1], want, HIDDEN_ATOL)
        single.layers = jax.tree.map(lambda stack, index=index: stack[index : index + 1], backbone.layers)
        x = run_backbone(single, x)


def test_repetition_penalty(talker):
    text, references, options = arguments(ABOUT["penalty"]["case"])
    penalty = ABOUT["penalty"]["audio_repetition_penalty"]
    for _ in range(2):  # The second run finds the first one's codes in its slot.
        result = talker.generate(text, codes_of(references)[0], repetition_penalty=penalty, **options)
        assert np.array_equal(result.frames, ARRAYS["penalty.frames"])


def test_tokenizer(talker):
    for sample in ABOUT["tokenizer"]:
        assert talker.requests.prompts.tokenizer.template(sample["text"]) == sample["ids"]


@pytest.mark.parametrize(("source", "target"), ABOUT["resample"])
def test_resampler(source, target):
    result = resample(ARRAYS["resample.input"][None], source, target, REFERENCE_FILTER)
    assert_within(result[0], ARRAYS[f"resample.{source}_{target}"], AUDIO_ATOL)


@pytest.mark.parametrize("name", ABOUT["references"])
def test_references(tts, name):
    clip = ARRAYS[f"reference.{name}.input"], ABOUT["references"][name]["sampling_rate"]
    assert_within(prepare_reference(*clip, 8000, 2, level=True), ARRAYS[f"reference.{name}.prepared"], AUDIO_ATOL)
    assert np.array_equal(tts.references.codes(clip), ARRAYS[f"reference.{name}.codes"])


@pytest.mark.parametrize("case", ["plain", "continuation"])
def test_text_to_waveform(tts, case):
    text, references, options = arguments(case)
    clips = [(ARRAYS[f"reference.{name}.input"], ABOUT["references"][name]["sampling_rate"]) for name in references]
    assert_within(tts.speak(text, clips, **options).audio, ARRAYS[f"case.{case}.audio"], AUDIO_ATOL)
    assert_within(np.hstack(list(tts.stream(text, clips, **options))), ARRAYS[f"case.{case}.audio"], AUDIO_ATOL)


def test_the_built_in_voice():
    talker, want = omnijax.load_talker("demo"), load_file(DATA / "demo/expected.safetensors")
    for index, text in enumerate((DATA / "demo/sentences.txt").read_text().splitlines()[:3]):
        rows, frames = want[f"{index}.rows"], want[f"{index}.frames"]
        assert np.array_equal(talker.requests.make(text, [], {}).rows, rows)
        assert np.array_equal(talker.generate(text, greedy=True).frames, frames)
        hidden = all_hidden(talker.model, rows, frames)[len(rows) - 1 :]
        assert_within(hidden, want[f"{index}.frame_hidden"], HIDDEN_ATOL)
