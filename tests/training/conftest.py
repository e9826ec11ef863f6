import json

import numpy as np
import pytest

from tests.families.audio8 import write_audio8
from tests.families.checkpoints import write_family


@pytest.fixture(scope="session")
def records(tmp_path_factory):
    """Ten prepared records for the tiny talker. Each speaks the same codes, which a few steps can begin to learn."""
    codes = np.random.default_rng(0).integers(64, size=(12, 3))
    lines = [{"text": "Hello there."[: 3 + n], "audio_codes": codes[: 3 + n].tolist()} for n in range(10)]
    lines[4]["ref_audio_codes"] = codes[5:].tolist()
    path = tmp_path_factory.mktemp("records") / "records.jsonl"
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@pytest.fixture(scope="session")
def talkers(tmp_path_factory):
    """A folder with the golden Nano, Delay, Realtime and Audio8 talkers. Not to be changed."""
    folder = write_family(tmp_path_factory.mktemp("talkers"))
    write_audio8(folder / "audio8")
    return folder
