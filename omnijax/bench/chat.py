"""Puts load on a server whose model chats: prompts of about 200 rows, and replies of 40 tokens and 10 s."""

import base64
import contextlib
import dataclasses
import io
import json
import random
import struct
import wave
from typing import Any

import numpy as np

from omnijax.bench import figures
from omnijax.bench.client import Reply
from omnijax.bench.load import LoadGenerator
from omnijax.bench.target import CHAT_ROUTE
from omnijax.bench.workload import CHAT_VARIANTS, BenchRequest, Run, standard_requests
from omnijax.errors import InputError, OmnijaxError

TOKENS, SPEECH_S = 40, 10
CODE_LENGTHS_S = 0.02, 0.04  # of the models that chat

_TEXT_TOKENS = 160  # The system message and the template make that about 200 rows.
_CLIP_S, _CLIP_RATE, _IMAGE_SIZE = 30, 16000, (1024, 768)
_WARM_UP_STREAMS = 4
_SPEECH_FIELDS = ("stream_format", "response_format")


class ChatLoad(LoadGenerator):
    """Sends chat requests for streamed PCM. "standard" stands for the workload "chat"."""

    _code_s = 0.0  # until the first reply has shown it

    def use_native_layout(self) -> None:
        """Does nothing, since chat's PCM has one layout."""

    def fit_to_model(self) -> None:
        """Checks that the server answers, and learns how long a code lasts."""
        self._target = self._target.at(CHAT_ROUTE)
        self.workload.profile = dataclasses.replace(self.workload.profile, sample_rate=24000, channels=1)
        if error := self._checked_loop([self._request("chat", codes=1)], 1).replies[0].error:
            raise OmnijaxError(f"a first request to {self._target.url} failed: {error}")

    def check(self, runs: list[Run]) -> None:
        if wrong := [run.workload for run in runs if run.workload not in ("standard", *CHAT_VARIANTS)]:
            raise InputError(f"a model that chats has the workloads {' and '.join(CHAT_VARIANTS)}, not {wrong[0]}")

    def as_measured(self, run: Run) -> Run:
        return run._replace(workload="chat") if run.workload == "standard" else run

    def measure(self, run: Run) -> dict[str, Any]:
        if self.workload.profile.file_format != "pcm":
            raise InputError("a model that chats is measured in pcm; leave --format out")
        name = self.as_measured(run).workload
        warm_up = self._checked_loop(
            [self._request(name) for _ in range(min(run.streams, _WARM_UP_STREAMS))], run.streams
        )
        result = self._checked_loop([self._request(name) for _ in range(run.requests)], run.streams)
        return {
            **run._replace(workload=name)._asdict(),
            "format": "pcm",
            "references": 0,
            "standard_size": run.requests >= standard_requests(run.streams, name),
            **figures.summary(result.replies, result.wall_s, result.cpu_s),
            "ended_early": sum(
                not reply.error and reply.audio_s < SPEECH_S - self._code_s / 2 for reply in result.replies
            ),
            "warm_up_failures": figures.failures(warm_up.replies),
        }

    def _fault(self, job: BenchRequest, reply: Reply) -> str | None:
        if not self._code_s:  # The first request is for one code.
            self._code_s = next(
                (each for each in CODE_LENGTHS_S if abs(reply.audio_s - each) < 1e-3), CODE_LENGTHS_S[0]
            )
        reply.frame_s = self._code_s
        if reply.events and reply.events.fault:
            return reply.events.fault
        if not reply.audio_s:
            return "the reply holds no audio"
        is_short = self._exact and round(reply.audio_s / self._code_s) != job.max_frames
        return "the reply does not hold the codes asked for" if is_short else None

    def _request(self, variant: str, codes: int = 0) -> BenchRequest:
        """Returns a request whose text and media have not been sent before."""
        media, codes = _new_media() if variant == "chat-media" else [], codes or round(SPEECH_S / self._code_s)
        fields = {
            **{name: value for name, value in self.workload.profile.fields.items() if name not in _SPEECH_FIELDS},
            "messages": [
                {"role": "user", "content": [*media, {"type": "text", "text": self.workload.text(_TEXT_TOKENS)}]}
            ],
            "modalities": ["text", "audio"],
            "audio": {"format": "pcm16"},
            "stream": True,
            "sampling_params_list": [{"max_tokens": TOKENS, "min_tokens": TOKENS}, {"max_tokens": codes}, {}],
        }
        return BenchRequest((json.dumps(fields).encode(),), codes, is_chat=True)


def _new_media() -> list[dict[str, Any]]:
    """Returns the parts of a clip of noise, and of a two-colour bitmap of noise."""
    rng, clip = np.random.default_rng(random.getrandbits(64)), io.BytesIO()
    with contextlib.closing(wave.open(clip, "wb")) as file:
        file.setparams((1, 2, _CLIP_RATE, 0, "NONE", ""))
        file.writeframes(rng.integers(-3000, 3000, _CLIP_S * _CLIP_RATE, np.int16).tobytes())
    pixels, palette = rng.bytes(_IMAGE_SIZE[0] * _IMAGE_SIZE[1] // 8), b"\0\0\0\0\xff\xff\xff\0"
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 62 + len(pixels), 62, 40, *_IMAGE_SIZE, 1, 1)
    sound, image = (base64.b64encode(data).decode() for data in (clip.getvalue(), header + palette + pixels))
    return [
        {"type": "input_audio", "input_audio": {"data": sound, "format": "wav"}},
        {"type": "image_url", "image_url": {"url": f"data:image/bmp;base64,{image}"}},
    ]
