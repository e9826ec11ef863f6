"""Preparing a voice for MiniCPM-o, and reading the files of its vocoder."""

import concurrent.futures
import json
import math
import re
import shutil

import jax
import numpy as np
import onnx
import pytest

from omnijax.audio.resampling import REFERENCE_FILTER, resample
from omnijax.backend.program import Program
from omnijax.convert.onnx_file import OnnxFile
from omnijax.convert.table import parameters_of
from omnijax.engine.local import LocalEngine
from omnijax.engine.pipeline import Pipeline
from omnijax.engine.plan import WholePlan
from omnijax.errors import CheckpointError, InputError
from omnijax.families.minicpm_o.side_parts import side_parts
from omnijax.families.minicpm_o.vocoder import weights as vocoder_weights
from omnijax.families.minicpm_o.vocoder.model import Calls
from omnijax.families.minicpm_o.voice import features as voice_features
from omnijax.families.minicpm_o.voice.encoder import VoiceEncoder
from omnijax.families.minicpm_o.voice.preparing import VOICE, VoiceCache, VoiceClip
from omnijax.families.minicpm_o.voice.weights import PUBLISHED_VOICE_ENCODER
from omnijax.families.registry import checked_table, with_side_parts
from omnijax.families.sources import open_part
from omnijax.models.layers import Init
from omnijax.pallas_kernels import use_implementation
from omnijax.pallas_kernels.dispatch import JAX_HAS_KERNELS
from omnijax.voices.store import Voice, VoiceStore
from tests.checkpoints import SHARED
from tests.minicpm_o import CLOSE, EXPECTED, sound, write_checkpoint

PUBLISHED = SHARED / "published" / "MiniCPM-o-4_5" / "token2wav"
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published tensor lists are not here")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("minicpm"))


def load_encoder(folder):
    files, table = side_parts(open_part(folder, "chat"))["voice_encoder"]
    return table.load(files, "bfloat16")


@pytest.fixture(scope="module")
def engine(folder):
    return LocalEngine(
        Pipeline({VOICE: load_encoder(folder)}), {VOICE: WholePlan(slots=2, buckets=(192,), max_chunk=1)}
    )


def test_features_are_the_authors():
    np.testing.assert_allclose(
        voice_features.tokenizer_features(sound("voice")), EXPECTED["voice.tokenizer_mel"], **CLOSE
    )
    np.testing.assert_allclose(voice_features.speaker_features(sound("voice")), EXPECTED["voice.fbank"], atol=2e-3)
    resampled = resample(sound("voice")[None], 16000, 24000, REFERENCE_FILTER)
    np.testing.assert_allclose(resampled[0, :2400], EXPECTED["voice.resampled_head"], **CLOSE)


def test_a_voice_is_the_authors_and_is_prepared_once_however_it_comes(engine, folder, tmp_path):
    cache, path, store = VoiceCache(engine), folder / "assets" / "HT_ref_audio.wav", VoiceStore(tmp_path)
    store.add(Voice(name="kept"), path.read_bytes())
    clips = [(sound("voice"), 16000), (EXPECTED["input.voice"], 16000), path, store.read("kept")[1]]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        voice, *others = threads.map(cache.voice, clips)
    assert cache.num_prepared == 1 and all(each is voice for each in others)
    np.testing.assert_array_equal(voice.codes, EXPECTED["voice.codes"])
    np.testing.assert_allclose(voice.speaker, EXPECTED["voice.speaker"], **CLOSE)
    np.testing.assert_allclose(voice.mel, EXPECTED["voice.mel"], **CLOSE)


def test_codes_and_speaker_come_from_the_first_channel_and_the_mel_from_both(engine):
    voice = VoiceCache(engine).voice((np.stack([sound("voice"), 0 * sound("voice")]), 16000))
    np.testing.assert_array_equal(voice.codes, EXPECTED["voice.codes"])
    assert np.median(voice.mel - EXPECTED["voice.mel"]) == pytest.approx(math.log(0.5), abs=1e-3)


@pytest.mark.parametrize(("rate", "seconds", "codes"), [(8000, 0.2, 5), (44100, 1.01, 26), (48000, 60, 425)])
def test_any_clip_gives_two_frames_for_each_code_up_to_the_limit(rate, seconds, codes):
    clip = VoiceClip(np.random.default_rng(0).normal(0, 0.1, round(rate * seconds)), rate)
    (items,) = clip.requests()
    voice = clip.voice(clip.rows([np.zeros((len(items), 193))]))
    assert (voice.codes.shape, voice.mel.shape, voice.speaker.shape) == ((codes,), (2 * codes, 80), (192,))


@pytest.mark.parametrize(("samples", "cause"), [(np.zeros(100), "too short"), (np.full(8000, np.nan), "NaN")])
def test_a_bad_clip_is_refused(engine, samples, cause):
    with pytest.raises(InputError, match=cause):
        VoiceCache(engine).voice((samples, 16000))


def _changed(folder, tmp_path, name, change):
    copy = shutil.copytree(folder, tmp_path / "copy")
    path = copy / "assets" / "token2wav" / name
    path.unlink() if change is None else path.write_bytes(change(path.read_bytes()))
    return copy


def _without_a_norm(data):
    model = onnx.load_model_from_string(data)
    model.graph.node.remove(next(node for node in model.graph.node if "transit2/nonlinear/batchnorm" in node.name))
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("hift.pt", None, "has no assets/token2wav/hift.pt"),
        ("campplus.onnx", lambda data: data[:5000], "campplus.onnx is truncated"),
        ("campplus.onnx", lambda data: b"version https://git-lfs", "Git LFS pointer"),
        ("campplus.onnx", _without_a_norm, "transit2/nonlinear/batchnorm/BatchNormalization is missing"),
        (
            "flow.yaml",
            lambda data: data.replace(b"depth: 2", b"depth: 1"),
            "unexpected tensors: decoder.estimator.blocks.1",
        ),
        ("flow.yaml", lambda data: data.replace(b"up_stride: 2", b"up_stride: 4"), "up_stride = 4 is not supported"),
        ("flow.yaml", lambda data: b"flow: !!python/object/apply:builtins.dict []", "flow.yaml as YAML"),
    ],
)
def test_a_bad_file_is_named(folder, tmp_path, name, change, cause):
    files = open_part(_changed(folder, tmp_path, name, change), "chat")
    with pytest.raises(CheckpointError, match=re.escape(cause)):
        with_side_parts(files, checked_table(files))


def test_weights_that_an_exporter_stored_once_are_found_through_its_copies(folder, tmp_path):
    def shared(data):
        graph = (model := onnx.load_model_from_string(data)).graph
        query, value = (f"blocks.0.attn.{name}.bias" for name in ("query", "value"))
        graph.initializer.remove(next(each for each in graph.initializer if each.name == value))
        graph.node.insert(0, onnx.helper.make_node("Identity", [query], [value]))
        return model.SerializeToString()

    encoder = load_encoder(_changed(folder, tmp_path, "speech_tokenizer_v2_25hz.onnx", shared))
    query, _, value = np.split(np.asarray(encoder.tokenizer.blocks.qkv.bias[...])[0], 3)
    assert query.any() and np.array_equal(query, value)


def test_every_stored_weight_of_the_onnx_files_is_used(folder):
    required = side_parts(open_part(folder, "chat"))["voice_encoder"].table.required
    for prefix, name in (("tokenizer.", "speech_tokenizer_v2_25hz.onnx"), ("campplus.", "campplus.onnx")):
        path = folder / "assets" / "token2wav" / name
        stored = {prefix + each.name for each in onnx.load(path).graph.initializer}
        assert stored <= required.keys() and stored <= {prefix + each for each in OnnxFile(path).tensors}


def test_hifts_names_may_be_spelt_either_way():
    names = "ups.0.parametrizations.weight.original0", "generator.ups.0.weight_g"
    assert len(set(map(vocoder_weights.hift_name, names))) == 1


@needs_published
def test_the_published_tensor_lists_are_accounted_for():
    flow, hift, tokenizer = (
        json.loads((PUBLISHED / f"{x}.tensors.json").read_text()) for x in ("flow", "hift", "speech_tokenizer")
    )
    shapes = {name: tuple(shape) for name, shape in flow.items()}
    shapes |= {vocoder_weights.hift_name(name): tuple(shape) for name, shape in hift.items()}
    config = vocoder_weights.vocoder_config(vocoder_weights.read_flow_settings(PUBLISHED / "flow.yaml"), shapes, "")
    assert config == vocoder_weights.PUBLISHED_VOCODER and vocoder_weights.vocoder_table(config).required == shapes

    sizes, own = PUBLISHED_VOICE_ENCODER.tokenizer, VoiceEncoder(PUBLISHED_VOICE_ENCODER, Init("float32")).tokenizer
    zero_biases = sizes.layers * sizes.width  # of the keys
    assert sum(math.prod(x.shape) for x in parameters_of(own).values()) - zero_biases == sum(
        map(math.prod, tokenizer.values())
    )


@needs_published
@pytest.mark.skipif(not JAX_HAS_KERNELS, reason="this jax is too old for the kernels")
def test_the_published_step_lowers_for_cuda_with_one_attention_kernel_and_no_branch():
    vocoder = vocoder_weights.vocoder_table(vocoder_weights.PUBLISHED_VOCODER).abstract("bfloat16")
    state = jax.eval_shape(lambda: vocoder.empty_state(8, 328))
    calls = Calls(np.zeros((2, 28), np.int32), *np.zeros((7, 2), np.int32))
    with use_implementation("mosaic"):
        text = Program("step", type(vocoder).step, vocoder).lower(state, calls, "cuda").as_text()
    assert "listed_attention" in text and "stablehlo.case" not in text and "stablehlo.convolution" not in text
