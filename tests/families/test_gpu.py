"""Each family's steps in bfloat16, as a server runs them. The goldens' heads are too small for the kernels."""

import concurrent.futures

import jax
import numpy as np
import pytest
from flax import nnx

from omnijax.api.loading import load_random
from omnijax.families.random_models import RANDOM_MODELS
from tests.families.support import run
from tests.helpers import compilations, noise

_SMALLER = {"num_hidden_layers": 2, "n_layer": 2, "num_layers": 1, "intermediate_size": 256, "hidden_size": 1024}


def shrunk(config):
    if isinstance(config, list):
        return [shrunk(item) for item in config]
    if isinstance(config, dict):
        return {name: _SMALLER.get(name) or shrunk(value) for name, value in config.items()}
    return config


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tts", "realtime", "nano"])
def test_graphs_give_what_plain_launches_do(name, monkeypatch):
    model = RANDOM_MODELS[name]
    monkeypatch.setitem(RANDOM_MODELS, name, model._replace(talker=shrunk(model.talker), codec=shrunk(model.codec)))
    tts = load_random(name, "bfloat16", max_streams=2, for_server=True)
    texts = [f"Sentence {'number ' * n}." for n in range(5)]

    clip = noise(0, 1, 70000), 16000
    voices = [{}, {"ref_audio": clip}, {"ref_audio": clip, "ref_text": None if name == "realtime" else "Before."}]

    def streamed():
        """The first request in each voice is a miss, and the others are hits."""
        streams = (tts.stream(text, seed=0, max_frames=40, **voice) for voice in voices for text in texts)
        return [np.hstack(list(stream)).tobytes() for stream in streams]

    want = streamed()
    tts.warm_up()
    assert set(tts.engine.loops[0].device.graphs) == {"talker", "codec"}
    assert all(want) and streamed() == want
    for speech in tts.speak_many(texts, seed=0, max_frames=90):
        decoded = tts.codec.decode(speech.frames).clip(-1, 1)
        assert np.linalg.norm(speech.audio - decoded) <= 0.02 * np.linalg.norm(decoded)


@pytest.mark.gpu
def test_a_clips_codes_do_not_depend_on_its_place_in_a_call(monkeypatch):
    model = RANDOM_MODELS["local"]
    monkeypatch.delitem(_SMALLER, "hidden_size")  # The depth model must be as wide as the backbone.
    monkeypatch.setitem(RANDOM_MODELS, "local", model._replace(talker=shrunk(model.talker)))
    tts, rng = load_random("local", "bfloat16", max_streams=64, for_server=True), np.random.default_rng(0)
    clips = [noise(seed, 2, frames * tts.codec.hop) for seed, frames in enumerate((9, 58, 64, 100, 128, 190, 300))]
    alone = [tts.codec.encode(clip, tts.model.num_codebooks) for clip in clips]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        order = rng.integers(len(clips), size=100)
        for index, codes in zip(order, pool.map(tts.references.encode, [clips[i] for i in order]), strict=True):
            assert np.array_equal(codes, alone[index])


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_new_weights_take_effect_under_graphs(quantize, monkeypatch):
    model = RANDOM_MODELS["nano"]
    monkeypatch.setitem(RANDOM_MODELS, "nano", model._replace(talker=shrunk(model.talker), codec=shrunk(model.codec)))
    tts, clip = load_random("nano", "bfloat16", max_streams=2, for_server=True, quantize=quantize), noise(0, 1, 70000)

    def spoken():
        speech = tts.speak("Hello there.", (clip, 16000), seed=0, max_frames=20)
        return speech.frames.tobytes(), speech.audio.tobytes()

    old, before = nnx.state(tts.model), spoken()
    new = jax.tree.map_with_path(lambda path, x: -x if "down" in jax.tree_util.keystr(path) else x, old)
    new = jax.tree.map_with_path(lambda path, x: abs(x) if "scale" in jax.tree_util.keystr(path) else x, new)
    tts.set_weights(new)
    after = spoken()
    tts.warm_up()
    with compilations() as compiled:
        for state, want in ((old, before), (new, after), (old, before)):
            tts.set_weights(state)
            assert set(tts.engine.loops[0].device.graphs) == {"talker", "codec"}
            assert spoken() == want
    assert compiled == [] and before[0] != after[0]


@pytest.mark.gpu
def test_logits_are_what_the_steps_draw_from(monkeypatch):
    model = RANDOM_MODELS["nano"]
    monkeypatch.setitem(RANDOM_MODELS, "nano", model._replace(talker=shrunk(model.talker), codec=shrunk(model.codec)))
    tts = load_random("nano", "bfloat16", max_streams=2)
    [(_, _, result)] = run(tts.engine, [tts.prepare("Hello.", greedy=True, repetition_penalty=1, max_frames=20)])
    frames = result.frames
    logits = tts.logits("Hello.", frames)
    drawn = np.take_along_axis(logits, frames[..., None], axis=2)[..., 0]
    assert len(frames) == 20
    assert (logits.max(axis=2) - drawn <= 0.1 * np.abs(logits).max()).all()  # the bound of `verify` in bfloat16
