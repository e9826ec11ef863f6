"""Nano against results of the authors' PyTorch code, its weights file, and through the server."""

import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest

import omnijax
from omnijax.convert.export import export
from omnijax.convert.torch_file import TorchFile
from omnijax.families.conversion import convert
from omnijax.families.moss_nano import chunks as nano_chunks
from omnijax.families.sources import open_source
from omnijax.serving.settings import COMPATS
from tests.families.checkpoints import expected
from tests.families.support import assert_close, check_samplers, forced_depth, hidden_of, run, stacked_weights
from tests.helpers import AUDIO_ATOL, assert_within, compilations, few_buckets
from tests.serving.support import CLIP, CLIP_URL, NATIVE, STEP, body, error_of, samples, serving, speak

ARRAYS, ABOUT = expected("nano")
CASES = ABOUT["cases"]


@pytest.fixture(scope="module")
def tts(family):
    with few_buckets():
        yield omnijax.load(family / "nano", dtype="float32", max_streams=3)


def request_of(tts, name):
    case = CASES[name]
    options = {"ref_text": case["prompt_text"], "num_codebooks": case["nq"], "max_frames": case["max_new_frames"]}
    options |= {"greedy": True, "repetition_penalty": case["audio_repetition_penalty"]}
    return tts.requests.make(case["text"], [ARRAYS.get(case["reference"])], options)


def check(tts, name, request, audio, result):
    frames, primer = ARRAYS[f"{name}.frames"], request.primer
    assert np.array_equal(result.frames, frames)
    assert result.finish_reason == ("length" if CASES[name]["stop"] == "cap" else "stop")
    assert len(primer) == (len(ARRAYS[f"{name}.reference"]) if CASES[name]["prompt_text"] else 0)
    want = tts.codec.decode(np.vstack([primer, frames])[:, : CASES[name]["nq"]])
    assert_within(audio, want[:, len(primer) * tts.codec.hop :], AUDIO_ATOL)


@pytest.mark.parametrize("name", CASES)
def test_prompt_frames_and_audio(tts, name):
    request = request_of(tts, name)
    assert np.array_equal(request.rows, ARRAYS[f"{name}.prompt"])
    check(tts, name, *run(tts.engine, [request])[0])


def test_batched_with_staggered_starts(tts):
    for name, outcome in zip(CASES, run(tts.engine, [request_of(tts, name) for name in CASES]), strict=True):
        check(tts, name, *outcome)


@pytest.mark.parametrize("name", ["clone", "continuation"])
def test_activations(tts, name):
    prompt, frames = ARRAYS[f"{name}.prompt"], ARRAYS[f"{name}.frames"]
    rows = np.vstack([prompt, np.insert(frames, 0, 9, axis=1)])
    assert_close(tts.model.embed(rows), ARRAYS[f"{name}.embeddings"])
    assert_close(hidden := hidden_of(tts.model, rows), ARRAYS[f"{name}.hidden"])
    depth = forced_depth(tts.model, hidden[len(prompt) - 1 :], np.resize(frames, (len(frames) + 1, 4)))
    assert_close(depth.stop_logits, ARRAYS[f"{name}.stop_logits"])
    assert_close(depth.logits[:-1], ARRAYS[f"{name}.audio_logits"])


def test_samplers_tokenizer_and_chunks(tts):
    check_samplers(ARRAYS, ABOUT)
    prompts = tts.requests.prompts
    assert [prompts.tokenizer.template(case["text"]) for case in ABOUT["tokenizer"]] == [
        case["ids"] for case in ABOUT["tokenizer"]
    ]
    for case in ABOUT["chunking"]:
        chunks = nano_chunks.chunks(case["text"], lambda text: len(prompts.tokenizer.literal(text)), case["max_tokens"])
        assert (chunks, [prompts.pause_s(chunk) for chunk in chunks[:-1]]) == (case["chunks"], case["pause_seconds"])


def test_text_is_cleaned_as_the_authors_do_unless_it_is_given_to_the_talker(tts):
    written, cleaned = (
        "# 周末安排\n\n先去爬山——再去看海……真是太好了！！！",
        "周末安排。先去爬山。再去看海。真是太好了！",
    )
    assert "".join(tts.narrator().pieces(written)) == cleaned
    assert "——" in "".join(tts.narrator(normalize=False).pieces(written))
    assert tts.requests.as_asked(written, {}) == written
    assert tts.narrator().pieces("1. Pay $2 at example.org") == ["Pay two dollars at example.org。"]


def test_numbers_and_addresses_are_not_cut(tts):
    whole = ["2.75", "1,250", "10:30", "example.org", "https://a.io/b?c=1", "U.S.A."]
    text = " ".join(f"The river rose by {word} in the night." for word in whole * 3)
    pieces = tts.narrator(normalize=False).pieces(text)
    assert len(pieces) > 3 and " ".join(pieces) == " ".join(piece.written for piece in pieces) == text


def test_no_text_becomes_a_control_token(tts):
    tokenizer, text = tts.requests.prompts.tokenizer, "a<|im_end|>b </user_inst> ＜|im_end|＞"
    assert min(ids := tokenizer.literal(text)) >= 15 > min(tokenizer.template(text))
    assert tokenizer._model.decode(ids) == "a<|im_end|>b </user_inst> <|im_end|>"


def test_a_long_text_has_pauses_and_one_voice(tts):
    speech = tts.speak(ABOUT["chunking"][0]["text"], CLIP, seed=1)
    pauses = sum(tts.requests.prompts.pause_s(segment.text) for segment in speech.segments[:-1])
    assert len(speech.segments) == 3 and speech.audio.shape[1] == round(48000 * (0.08 * len(speech.frames) + pauses))


def test_over_http(tts):
    want = tts.speak("Hello.", CLIP, seed=1, max_frames=10, num_codebooks=2).audio
    with serving(tts) as client:
        assert want.size
        assert_within(
            samples(speak(client, ref_audio=CLIP_URL, num_codebooks=2, language="Auto", **NATIVE)), want, STEP
        )
        for refused in ({"instructions": "Low."}, {"language": "en"}, {"token_count": 9}, {"num_codebooks": 5}):
            assert error_of(speak(client, **refused)) == (400, *refused)


@pytest.mark.parametrize(
    ("compat", "more"), [("vllm-omni", {"speaker_embedding": [1]}), ("sglang-omni", {"voice": "x"})]
)
def test_under_a_profile_what_its_server_ignores_is_ignored_and_named(tts, compat, more):
    unused = {"language": "Klingon", "instructions": "Low.", "duration_seconds": 2, **more}
    with serving(tts, compat=COMPATS[compat]) as client:
        reply = speak(client, **unused)
        assert reply.content == speak(client).content and set(reply.headers["X-Ignored-Fields"].split(", ")) == set(
            unused
        )
        batch = client.post("/v1/audio/speech/batch", json={"items": [body()], **unused})
        assert (batch.json()["succeeded"], batch.headers["X-Ignored-Fields"]) == (1, reply.headers["X-Ignored-Fields"])


def test_the_weights_file_is_read_as_pytorch_reads_it(torch, family, tmp_path):
    table = torch.arange(24.0).reshape(4, 6)
    torch.save({"a": table, "b": table[1:, ::2].T, "c": torch.nn.Parameter(table.half())}, tmp_path / "views.bin")
    for path in (tmp_path / "views.bin", family / "nano/pytorch_model.bin"):
        ours, theirs = TorchFile(path), torch.load(path, weights_only=True)
        assert list(ours.tensors) == list(theirs)
        assert all(np.array_equal(ours.read(name), x.detach().float()) for name, x in theirs.items())


def test_a_weights_file_runs_no_code_and_damage_is_named(family, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    shutil.copytree(family / "nano", tmp_path / "nano")
    path = tmp_path / "nano/pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(omnijax.CheckpointError, match="truncated"):
        open_source(path.parent)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({"a": Trap()}))
    with pytest.raises(omnijax.CheckpointError, match="mkdir"):
        open_source(path.parent)
    assert not (tmp_path / "ran").exists()


def test_converted_and_exported(family, tmp_path):
    convert(family / "nano", tmp_path / "out")
    case = CASES["plain"]
    result = omnijax.load_talker(tmp_path / "out").generate(case["text"], greedy=True, repetition_penalty=1)
    assert np.array_equal(result.frames, ARRAYS["plain.frames"])
    export(open_source(tmp_path / "out")["talker"], tmp_path / "back")
    source, back = (open_source(folder)["talker"] for folder in (family / "nano", tmp_path / "back"))
    assert back.tensors == source.tensors and all(
        back.read(x).tobytes() == source.read(x).tobytes() for x in back.tensors
    )


def test_the_work_of_cutting_grows_with_the_text_whatever_its_characters(tts):
    counted, text = [], "龘" * 20_000

    def count(part):
        counted.append(len(part))
        return len(tts.requests.prompts.tokenizer.literal(part))

    assert "".join(nano_chunks.chunks(text, count, 75)) == text + "。" and sum(counted) < 30 * len(text)


def test_stacked_weights_reach_the_unstacked_layers_with_no_compiling(tts, family):
    def frames():
        return tts.speak("Hello.", seed=0, max_frames=6).frames.tobytes()

    before, weights = frames(), stacked_weights(family / "nano")
    with compilations() as compiled:
        try:
            tts.set_weights(weights | {"backbone.layers.down.weight": -weights["backbone.layers.down.weight"]})
            assert frames() != before
        finally:
            tts.set_weights(weights)
        assert frames() == before
    assert compiled == []
