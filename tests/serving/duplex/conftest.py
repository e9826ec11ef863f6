import pytest

from omnijax.serving.sockets.duplex import dialogue
from omnijax.voices.store import VoiceStore
from tests.serving.duplex.support import pretend_chat
from tests.serving.support import serving


@pytest.fixture(scope="package")
def _pretend(tmp_path_factory):
    with serving(chat := pretend_chat(tmp_path_factory.mktemp("pretend")), drain_s=0) as client:
        yield chat, client


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """A busy machine must not make the server put silence in the place of a test's next append."""
    monkeypatch.setattr(dialogue, "_LATE_APPEND", 600)


@pytest.fixture
def client(_pretend, tmp_path):
    chat, client = _pretend
    chat.engine.__init__()
    chat.store = VoiceStore(tmp_path / "voices")
    return client


@pytest.fixture
def engine(client):
    return client.service.chat.engine


@pytest.fixture
def own_chat(tmp_path):
    """For a test that starts a server of its own."""
    return pretend_chat(tmp_path)


@pytest.fixture
def quick_silence(monkeypatch):
    """The server's own units come every 2 ms."""
    make = dialogue.Dialogue.__init__

    def quick(self, *arguments):
        make(self, *arguments)
        self._unit_s = 0.002

    monkeypatch.setattr(dialogue.Dialogue, "__init__", quick)
    monkeypatch.setattr(dialogue, "_LATE_APPEND", 1)
