"""Each family's steps in bfloat16, as a server runs them."""

import numpy as np
import pytest

import omnijax
from tests.family.checkpoints import CONFIGS


@pytest.mark.gpu
@pytest.mark.parametrize("name", CONFIGS)
def test_graphs_give_what_plain_launches_do(family, name):
    variant = "tts" if name == "delay" else None
    tts = omnijax.load(family / name, dtype="bfloat16", max_streams=2, for_server=True, variant=variant)
    texts = [f"Sentence {'number ' * n}." for n in range(5)]

    def streamed():
        return [[chunk.tolist() for chunk in tts.stream(text, seed=0, max_frames=40)] for text in texts]

    want = streamed()
    tts.warm_up()
    assert tts.engine.device.overlaps
    assert any(want) and streamed() == want
    for speech in tts.speak_many(texts, seed=0, max_frames=90):
        decoded = tts.codec.decode(speech.frames).clip(-1, 1)
        assert np.linalg.norm(speech.audio - decoded) <= 0.02 * np.linalg.norm(decoded)
