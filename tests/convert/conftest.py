import shutil

import pytest


@pytest.fixture
def source(tiny, tmp_path):
    """A copy of the tiny talker and its codec, which a test may damage."""
    return shutil.copytree(tiny.parent, tmp_path / "source") / "talker"
