"""A pretend model that converses, which compiles nothing, and a client of its calls."""

import base64
import contextlib
import threading
import types

import numpy as np

from omnijax.api import Chat
from omnijax.audio.reading import decode_clip
from omnijax.duplex.conversation import DuplexPrompts
from omnijax.duplex.messages import Answer, Interrupt, Opened, Opening, Push, Retune, Rows, Voice
from omnijax.duplex.options import DuplexOptions
from omnijax.engine.client import EngineClient, EngineInfo, Load
from omnijax.engine.request import Failed
from omnijax.media.images import open_image
from omnijax.voices.references import WrappedClip
from omnijax.voices.store import VoiceStore
from tests.helpers import noise, wav_bytes
from tests.serving.support import of_type, talking

SAMPLE = wav_bytes(noise(2, 1, 16000), 16000)
SOUND = np.tile(np.round(8000 * np.sin(np.arange(48) * np.pi / 24)), 500).astype(np.int16)  # a second at 500 Hz
LOUD, QUIET = (0.05 * np.random.default_rng(0).standard_normal(16000) * 32768).astype("<i2"), np.zeros(16000, "<i2")


class Prompts(DuplexPrompts):
    input_rate, unit_samples, sample_rate, sample_voice = 16000, 16000, 24000, SAMPLE
    defaults = served_defaults = DuplexOptions()
    tokenizer = types.SimpleNamespace(bytes_of=lambda token: bytes([token]))

    def opening(self, options, clip, engine):
        clip = clip.unwrap() if isinstance(clip, WrappedClip) else clip
        if clip is not None:
            decode_clip(clip)
        return Opening(options, Rows(np.zeros(1)), Rows(np.zeros(1)), Voice(b"", clip))

    def frames(self, images, max_slices, engine):
        """Each frame's row is its width, and the last is the number of slices."""
        return Rows(np.array([*(next(open_image(image).decode()).width for image in images), max_slices]))


class Line:
    """Says the next of `plan` at each unit that may speak. None listens, and a full stop ends the turn."""

    def __init__(self, engine, opening, sink):
        self.engine, self.options, self.clip, self.sink = engine, opening.options, opening.voice.value, sink
        self.plan, self.pushes, self.interruptions = list(engine.plan), [], 0
        self.is_closed = self.must_listen = False
        self.held = None  # a list, in which answers wait for the test

    def send(self, message):
        if isinstance(message, Push):
            self.pushes.append(message)
            (self.sink if self.held is None else self.held.append)(self.answer(message))
        elif isinstance(message, Interrupt):
            self.interruptions, self.must_listen = self.interruptions + 1, True
        elif isinstance(message, Retune):
            self.options = message.options

    def answer(self, push):
        forced, self.must_listen = self.must_listen or push.force_listen, False
        text = self.plan.pop(0) if self.plan and not forced else None
        if push.script and push.script.words:
            text = "word " * push.script.words + "." * push.script.ends_turn
        if isinstance(text, Exception):
            return Failed(text)
        tokens, audio = list((text or "").encode()), SOUND[: len(SOUND) * (text is not None and self.options.speak)]
        return Answer(text is None, bool(text and text.endswith(".")), tokens, tokens, np.zeros(25), audio, 11, 100)

    def close(self):
        self.is_closed = True


class Engine(EngineClient):
    info = EngineInfo(None, 1000)

    def __init__(self):
        self.lines, self.plan, self.room = [], [], 100
        self._admitting = threading.Lock()

    @property
    def open_lines(self):
        return [line for line in self.lines if not line.is_closed]

    def load(self):
        return Load(0, 0, 0, 1, 1, 1, 1, 1, 0, conversations=len(self.open_lines), max_conversations=self.room)

    def submit(self, request, sink):
        raise NotImplementedError

    def connect(self, opening, sink):
        with self._admitting:  # Two calls may have found room at once.
            self.load().check_room_for_conversation()
            self.lines.append(line := Line(self, opening, sink))
        sink(Opened())
        return line


def pretend_chat(folder):
    prompts = types.SimpleNamespace(voices=("default",), sample_rate=24000, duplex=Prompts())
    chat = Chat("pretend", None, prompts, Engine())
    chat.store = VoiceStore(folder / "voices")
    return chat


def text_of(data):
    return base64.b64encode(data).decode()


def kinds(events):
    return [event["type"] for event in events]


def sound_of(events):
    return b"".join(base64.b64decode(event["delta"]) for event in of_type(events, "response.output_audio.delta"))


def append(talk, samples=LOUD, **fields):
    talk.send("input_audio_buffer.append", audio=text_of(bytes(samples)), **fields)


def settled(talk):
    """Returns the events that the server had written when it read a heartbeat."""
    talk.send("session.heartbeat")
    return talk.until("session.heartbeat_ack")[:-1]


def refusal(talk, kind, **fields):
    talk.send(kind, **fields)
    return talk.until("error")[-1]["error"]["code"]


def close_code(talk):
    with contextlib.suppress(Exception):
        while True:
            talk.next()
    return talk.link.close_code


def with_key(key):
    return {"additional_headers": {"Authorization": f"Bearer {key}"}} if key else {}


@contextlib.contextmanager
def calling(client, key=None, extra=None, **session):
    """A session in full duplex, with its session.created in `talk.created`."""
    with talking(client, "/v1/realtime", **with_key(key)) as talk:
        talk.send("session.update", session={"extra_body": {"auto_response": True, **(extra or {})}, **session})
        talk.created = talk.next()
        if talk.created["type"] == "session.created":
            assert talk.next()["type"] == "session.updated"
        yield talk


@contextlib.contextmanager
def resuming(client, created, last_seen, key=None, **fields):
    """A connection that has asked for the session of `created`, with the answer in `talk.created`."""
    with talking(client, "/v1/duplex", **with_key(key)) as talk:
        proof = {"session_id": created["session"]["id"], "resume_token": created["resume_token"]}
        talk.send("session.resume", **proof | {"last_received_server_event_seq": last_seen} | fields)
        talk.created = talk.next()
        yield talk
