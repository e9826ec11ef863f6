"""A seed gives the frames that it gave in the first release, in every family, whether or not its voice is shared."""

import numpy as np
import pytest

import omnijax
from tests.checkpoints import DATA
from tests.helpers import few_buckets, noise, wav_bytes

TEXT, CLIP = "One sentence here. And then another, which is longer.", wav_bytes(noise(0, 1, 30000), 16000)


@pytest.fixture(scope="module", params=["local", "delay", "realtime", "nano"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def tts(name, tiny, family):
    """Each model is planned as in its other tests, and so has their programs."""
    if name == "local":
        return omnijax.load(tiny, dtype="float32", max_streams=4)
    with few_buckets():
        return omnijax.load(family / name, dtype="float32", max_streams=3, variant="tts" if name == "delay" else None)


def test_seeded_frames_never_change(name, tts):
    frozen = np.load(DATA / "seeded_frames.npz")
    for seed, clip in ((1, None), (2, CLIP), (2, CLIP)):
        frames = tts.speak(TEXT, clip, seed=seed, split="sentence", max_frames=60).frames
        assert np.array_equal(frames, frozen[f"{name}.{seed}"])


@pytest.mark.parametrize("transcript", [None, "Before."])
def test_a_shared_voice_sounds_as_it_did_the_first_time(tts, transcript):
    if transcript and "ref_text" not in tts.requests.prompts.takes:
        pytest.skip("this model cannot continue a clip")
    clips, caches = [wav_bytes(noise(seed, 1, 70000), 16000) for seed in (1, 2)], tts.engine.loops[0].scheduler.prefixes
    cache = caches["codec" if transcript else "talker"]

    def say(text, clip):
        before, audio = cache.num_skipped, tts.speak(text, clip, ref_text=transcript, seed=3, max_frames=24).audio
        return audio, cache.num_skipped - before

    miss, none = say("Hello.", clips[0])
    say("Other words, which fill the voice's last page differently.", clips[0])
    other, none_either = say("Hello.", clips[1])
    hit, skipped = say("Hello.", clips[0])
    assert none == none_either == 0 and skipped > 0.8 * len(tts.references.codes(clips[0]))
    assert hit.size and np.array_equal(hit, miss) and not np.array_equal(hit, other)
