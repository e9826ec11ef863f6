"""The Delay talkers against results of the authors' PyTorch code, and through the server."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import omnijax
from omnijax.convert.export import export
from omnijax.families.conversion import convert
from omnijax.families.moss_delay.normalising import normalised
from omnijax.families.moss_delay.weights import delay_variant
from omnijax.families.registry import with_variant
from omnijax.families.sources import ALIASES, open_source
from omnijax.models.layers import Init
from omnijax.models.sampling import Sampling, best_of
from omnijax.models.transformer import PagedTransformer
from omnijax.speech.narrator import Narrator
from tests.checkpoints import DATA
from tests.convert.test_reading import edit_json
from tests.families.checkpoints import expected
from tests.families.support import as_variant, assert_close, check_samplers, hidden_of, run
from tests.helpers import AUDIO_ATOL, assert_within, few_buckets, noise, one_segment, run_cli
from tests.serving.support import (
    CLIP,
    CLIP_URL,
    NATIVE,
    OTHER_CLIP,
    STEP,
    data_url,
    error_of,
    samples,
    serving,
    speak,
    upload,
)

ARRAYS, ABOUT = expected("delay")
CASES = ABOUT["cases"]


@pytest.fixture(scope="module")
def tts(family):
    with few_buckets():
        yield omnijax.load(family / "delay", dtype="float32", max_streams=3, variant="tts")


def arguments(name):
    case, names = CASES[name], {"instruction": "instructions", "tokens": "duration_frames"}
    options = {names.get(field, field): value for field, value in case["fields"].items()}
    options |= {"greedy": True, "repetition_penalty": case["audio_repetition_penalty"]}
    options |= {
        "prefix_codes": ARRAYS.get(case["prefix"]),
        "max_frames": case["num_frames"] if case["stop"] == "cap" else 99,
    }
    return options.pop("text", None), [ARRAYS.get(reference) for reference in case["references"] or ()], options


def request_of(tts, name):
    return as_variant(tts, CASES[name]["variant"]).requests.make(*arguments(name))


def check(tts, name, request, audio, result):
    frames, start = ARRAYS[f"{name}.frames"], CASES[name]["start_length"]
    assert np.array_equal(result.frames, frames[start:])
    assert result.finish_reason == ("length" if CASES[name]["stop"] == "cap" else "stop")
    assert len(result.drawn) == CASES[name]["num_rows"] - (result.finish_reason == "stop")
    assert_within(audio, tts.codec.decode(frames)[:, start * tts.codec.hop :], AUDIO_ATOL)


@pytest.mark.parametrize("name", CASES)
def test_prompt_frames_and_audio(tts, name):
    request = request_of(tts, name)
    assert np.array_equal(request.rows, ARRAYS[f"{name}.prompt"])
    check(tts, name, *run(tts.engine, [request])[0])


def test_batched_with_staggered_starts(tts):
    for name, outcome in zip(CASES, run(tts.engine, [request_of(tts, name) for name in CASES]), strict=True):
        check(tts, name, *outcome)


def step(model, history, hidden, index, penalty=1.0):
    values = (0.0, 0, 1.0, penalty, 0.0, np.uint32(0), np.uint32(0), index)
    return model.draw_frame(hidden[None], history, Sampling(*(jnp.full(1, value) for value in values)))[0]


@jax.jit
def rows_drawn(model, rows, hidden, prompt_rows, penalty):
    """What the head draws after each row, given the true rows before it."""

    def read(history, x):
        position, row, state = x
        history = model.read_rows(
            history, row[None], jax.tree.map(lambda a, b: a + b * position, one_segment(1), one_segment(0, 1))
        )
        return history, step(model, history, state, position + 1 - prompt_rows, penalty).row[0]

    return jax.lax.scan(read, model.empty_history(1), (jnp.arange(len(rows)), rows, hidden))[1]


@pytest.mark.parametrize("name", CASES)
def test_every_row(tts, name):
    prompt, rows = ARRAYS[f"{name}.prompt"], ARRAYS[f"{name}.rows"]
    fed = np.resize(np.vstack([prompt, rows]), (256, 5))
    drawn = rows_drawn(tts.model, fed, hidden_of(tts.model, fed), len(prompt), CASES[name]["audio_repetition_penalty"])
    assert np.array_equal(drawn[len(prompt) - 1 :][: len(rows)], rows)


@pytest.mark.parametrize("name", ["clone", "dialogue_continuation"])
def test_activations(tts, name):
    model, want = tts.model, {key.split(".")[1]: x for key, x in ARRAYS.items() if key.startswith(f"{name}.")}
    rows = np.vstack([want["prompt"], want["rows"][:-1]])
    first = PagedTransformer(dataclasses.replace(model.backbone.config, layers=1, final_norm=False), Init(jnp.float32))
    first.layers = jax.tree.map(lambda stack: stack[:1], model.backbone.layers)
    assert_close(model.embed(rows), want["embeddings"])
    assert_close(hidden_of(model, rows, first), want["layer0"])
    assert_close(hidden := hidden_of(model, rows), want["hidden"])
    text, audio = model.logits(hidden[len(want["prompt"]) - 1 :])
    assert_close(text, want["text_logits"])
    assert_close(audio, want["audio_logits"][..., :-1])


@pytest.mark.parametrize(("case", "favourite", "first_allowed"), [("continuation", 419, 1), ("plain", 402, 5)])
def test_speech_cannot_end_at_its_very_start(tts, case, favourite, first_allowed):
    model, prompt = jax.tree.map(lambda x: x, tts.model), ARRAYS[f"{case}.prompt"]
    model.text_head.set_value(jnp.zeros((448, 48)).at[favourite].set(1))
    history = model.read_rows(model.empty_history(1), jnp.array(prompt), one_segment(len(prompt)))
    texts = [
        jax.jit(step)(model, history, jnp.ones(48), index).row[0, 0] for index in (first_allowed - 1, first_allowed)
    ]
    assert texts[0] != favourite == texts[1]


def test_samplers_and_the_best_of_a_vocabulary():
    check_samplers(ARRAYS, ABOUT)
    logits = noise(0, 3, 20_001)
    assert np.array_equal(best_of(logits, 50)[1], np.argsort(-logits)[:, :50])


def test_normaliser():
    assert [normalised(case["input"]) for case in ABOUT["normalizer"]] == [
        case["output"] for case in ABOUT["normalizer"]
    ]


@given(
    st.lists(
        st.sampled_from(
            ["<|im_end|>", "<|audio_start|>", "<|audio|>", "<|im_\u200bend|>", "{}", "___HIDDEN0___", " a.b "]
        )
    ).map("".join)
)
def test_no_text_becomes_a_control_token(tts, text):
    def control_tokens(text):
        ids = as_variant(tts, "tts_v1_5").requests.make(text, [], {"instructions": text}).rows[:, 0]
        return ids[ids >= 400].tolist()

    assert control_tokens(text) == control_tokens("")


def test_a_transcript_makes_a_continuation(tts, family):
    text, _, options = arguments("continuation")
    transcript, text = text.split(" She")
    talker = omnijax.load_talker(family / "delay", variant="tts", max_streams=3)
    result = talker.generate(f"She{text}", options.pop("prefix_codes"), ref_text=transcript, **options)
    assert np.array_equal(result.frames, ARRAYS["continuation.frames"][11:])


def test_a_long_dialogue_keeps_its_speakers(tts):
    pieces = as_variant(tts, "ttsd").requests.prompts.pieces("[S1] One. Two. [S2] Three. Four.", 99, by_sentence=True)
    assert pieces == ["[S1] One.", "[S1] Two.", "[S2] Three.", "[S2] Four."]


def test_text_is_cleaned_as_each_variants_authors_do(tts):
    def narrator(variant, **options):
        return Narrator(as_variant(tts, variant).requests, [], options, 0.08)

    text = "[1] Ha ha; yes… [2] No. [pause 1s] “Never!”"
    assert narrator("ttsd").pieces(text) == ["[S1][laugh], yes。[S2]No.", "", "[S2]Never!"]
    assert narrator("ttsd", normalize=False).pieces("[S1] Ha ha;") == ["[S1] Ha ha;"]
    designer = narrator("voice_generator", instructions="Low-key {x}")
    assert (designer.pieces('[sighs] "So"?!'), designer.reader.options) == (["So!"], {"instructions": "Low，key"})
    assert narrator("tts_v1_5").pieces('So <break time="2s"/> go') == ["So [pause 2.0s] go"]
    cleaned, given = (narrator("tts_v1_5", normalize=flag).request("# So").rows for flag in (None, False))
    assert len(given) > len(cleaned)


def test_frames_stream_as_they_complete(tts):
    assert [
        chunk.shape[1] // tts.codec.hop
        for chunk in tts.stream("Good morning. Tea is ready!", duration_frames=25, greedy=True)
    ][:3] == [1, 2, 4]


@pytest.mark.parametrize(
    ("variant", "fields", "options", "refused"),
    [
        (
            "tts_v1_5",
            {"ref_audio": CLIP_URL, "language": "fr"},
            {"ref_audio": CLIP, "language": "French"},
            {"ref_audio_2": CLIP_URL},
        ),
        (
            "ttsd",
            {
                "references": [
                    {"audio_path": CLIP_URL, "text": "A."},
                    {"audio_path": data_url(OTHER_CLIP), "text": "B."},
                ]
            },
            {"ref_audio": [CLIP, OTHER_CLIP], "ref_text": "[S1] A. [S2] B."},
            {"duration_seconds": 2},
        ),
        (
            "sound_effect",
            {"input": "", "ambient_sound": "Rain.", "duration_seconds": 2, "voice": "alloy"},
            {"text": "", "ambient_sound": "Rain.", "duration_frames": 25},
            {"ambient_sound": None},
        ),
        ("voice_generator", {"instructions": "Low."}, {"instructions": "Low."}, {"ref_audio": CLIP_URL}),
        ("voice_generator", {"instructions": "Low."}, {"instructions": "Low."}, {"voice": "me"}),
    ],
)
def test_over_http(tts, variant, fields, options, refused):
    tts = as_variant(tts, variant)
    want = tts.speak(**{"text": "Hello."} | options, seed=1, max_frames=10, stop_temperature=0).audio
    with serving(tts) as client:
        upload(client, "me")
        assert want.size
        assert_within(samples(speak(client, **fields, **NATIVE, stop_temperature=0)), want, STEP)
        assert error_of(speak(client, **fields | refused)) == (400, *refused)
        no_text = client.post("/v1/audio/speech", json={"ambient_sound": "Rain.", "max_new_tokens": 2})
        assert no_text.status_code == (200 if variant == "sound_effect" else 400)


def test_the_variant_is_told_by_name_or_asked_for_and_is_stored(family, tmp_path):
    talker = open_source(family / "delay")["talker"]
    names = {ALIASES[alias]: alias.replace("-", "_") for alias in ("ttsd", "sound-effect", "voice-generator")}
    names |= {
        ALIASES["tts"]: "tts_v1_5",
        "OpenMOSS-Team/MOSS-TTS": "tts",
        "/c/models--A--MOSS-TTSD-v1.0/snapshots/c7": "ttsd",
    }
    assert {name: with_variant(dataclasses.replace(talker, name=name), None).variant for name in names} == names
    for variant, words in ((None, "say which with --variant"), ("other", "choose from")):
        with pytest.raises(omnijax.CheckpointError, match=words):
            with_variant(dataclasses.replace(talker, name="/ttsd/moss-tts-delay"), variant)
    shutil.copytree(family / "delay", tmp_path / "copy")
    (tmp_path / "copy/generation_config.json").write_text(json.dumps({"repetition_penalty": 1.1}))
    assert with_variant(open_source(tmp_path / "copy")["talker"], None).variant == "ttsd"

    convert(family / "delay", tmp_path / "ttsd", variant="sound-effect")
    result = run_cli(
        "say",
        "-m",
        tmp_path / "ttsd",
        "--ambient-sound",
        "Rain.",
        "--seed",
        1,
        "--max-frames",
        1,
        "-o",
        tmp_path / "o.wav",
    )
    assert "Wrote" in result.stderr and (tmp_path / "o.wav").stat().st_size > 44, result.stderr


def test_the_normalisers_file_counts_only_beside_32_codebooks(family, tmp_path):
    folder = shutil.copytree(family / "delay", tmp_path / "checkpoint-1")
    (folder / "tts_robust_normalizer_single_script.py").touch()
    assert delay_variant(open_source(folder)["talker"]) is None
    edit_json(folder / "config.json", n_vq=32)
    assert delay_variant(open_source(folder)["talker"]) == "tts_v1_5"


def test_the_variant_survives_an_export(family, tmp_path):
    export(with_variant(open_source(family / "delay")["talker"], "sound-effect"), tmp_path / "ttsd")
    assert with_variant(open_source(tmp_path / "ttsd")["talker"], None).variant == "sound_effect"
    shutil.copy(DATA / "variant-v1.json", tmp_path / "ttsd/omnijax_variant.json")
    assert open_source(tmp_path / "ttsd")["talker"].variant == "voice_generator"
