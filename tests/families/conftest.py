import pytest

from tests.families.audio8 import load_audio8, write_audio8
from tests.families.checkpoints import write_family


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """A folder with the three golden talkers and their codecs."""
    return write_family(tmp_path_factory.mktemp("family"))


@pytest.fixture(scope="session")
def audio8_folder(tmp_path_factory):
    """The golden Audio8 model. Not to be changed."""
    return write_audio8(tmp_path_factory.mktemp("audio8") / "audio8")


@pytest.fixture(scope="session")
def audio8(audio8_folder):
    return load_audio8(audio8_folder)
