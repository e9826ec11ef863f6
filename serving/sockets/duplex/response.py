"""Sends one spoken turn as a response, and records what was said of it and how much has been played."""

import time
from typing import Any

import numpy as np
import pybase64

from omnijax.duplex.conversation import Unit
from omnijax.serving import limits
from omnijax.serving.metrics import Playback, Summary
from omnijax.serving.sockets.duplex.journal import SOUND, Journal
from omnijax.serving.sockets.duplex.sound import Encoder, SoundFormat
from omnijax.serving.sockets.voice_chat.conversation import Content, Item, new_id, whole_words

_MARK_BYTES = 128  # about what a pair of numbers takes in a list


class SpokenItem(Item):
    """Records a turn of the model's. One that was cancelled shows only the words that the client says were played."""

    def __init__(self, item_id: str, speaks: bool) -> None:
        part = Content("output_audio" if speaks else "output_text", "")
        super().__init__("assistant", [part], item_id, "in_progress", 0 if speaks else None)
        self.said, self.played_ms, self.committed_ms = "", 0, 0
        self._marks = [(0, 0)]  # how much sound and how many characters there were, after each unit

    @property
    def num_bytes(self) -> int:
        return super().num_bytes + len(self.said) + _MARK_BYTES * (len(self._marks) - 1)

    @property
    def playback(self) -> dict[str, int]:
        """Returns how much of its sound has been made, and how much has been played."""
        made = dict.fromkeys(("generated_ms", "sent_ms"), self.audio_ms or 0)
        return made | {"played_ms": self.played_ms, "committed_ms": self.committed_ms}

    def extend(self, text: str, audio_ms: int) -> None:
        """Adds a unit, after which there is `audio_ms` of sound. A turn that never ends stops being written down."""
        self.audio_ms = None if self.audio_ms is None else audio_ms
        if len(self.said) < limits.TEXT_CHARS and len(self._marks) <= limits.RECORDED_TURN_UNITS:
            self.content[0].text = self.said = self.said + text
            self._marks.append((audio_ms, len(self.said)))

    def acknowledge(self, played_ms: int, committed_ms: int) -> None:
        """Notes how far the client has played, which never goes back or passes the end."""
        self.played_ms = min(max(self.played_ms, played_ms), self.audio_ms or 0)
        self.committed_ms = min(max(self.committed_ms, committed_ms), self.audio_ms or 0)
        if self.status == "incomplete" and self.audio_ms is not None:
            self.content[0].text = self._heard_by(self.committed_ms)

    def truncate(self, end_ms: int) -> None:
        self.content[0].text = self.said = self._heard_by(end_ms)
        self._marks = [*(mark for mark in self._marks if mark[0] < end_ms), (end_ms, len(self.said))]
        self.audio_ms = self.played_ms = self.committed_ms = end_ms

    def forget(self) -> None:
        super().forget()
        self.said, self._marks = "", [(0, 0)]

    def _heard_by(self, end_ms: int) -> str:
        """Returns the words of that much sound. Those of one unit are taken to be evenly spread over it."""
        if not end_ms or end_ms >= self._marks[-1][0]:
            return self.said if end_ms else ""
        return whole_words(self.said, float(np.interp(end_ms, *np.transpose(self._marks))))


class Response:
    """Writes one turn's events. It is made when the model begins to speak, or earlier if the client asks for it."""

    def __init__(self, journal: Journal, sent_as: SoundFormat | None, rate: int) -> None:
        self._journal, self._rate, self._encoder = journal, rate, sent_as and Encoder(sent_as, rate)
        self.id, self._began = new_id("resp"), time.monotonic()
        self.item = SpokenItem(f"item_{self.id}", bool(sent_as))
        self._part, self.has_spoken = self.item.content[0], False
        self._where = {"response_id": self.id, "item_id": self.item.id, "output_index": 0, "content_index": 0}
        self._text_event = "response.output_audio_transcript" if sent_as else "response.output_text"
        self._input_tokens = self._output_tokens = self._num_codes = self._num_samples = 0
        self._playback = Playback()

    def announce(self, previous_item_id: str | None) -> None:
        """Writes the events that open it."""
        write = self._journal.write
        item: dict[str, Any] = self.item.described() | {"content": []}
        write("response.created", response_id=self.id, response=self._described("in_progress") | {"output": []})
        for step in ("added", "created"):
            write(f"conversation.item.{step}", previous_item_id=previous_item_id, item=item)
        write("response.output_item.added", **self._where, item=item)
        self._write_part("added")

    def speak(self, unit: Unit, arrived: float, metadata: dict[str, Any]) -> None:
        """Writes the sound and the words of a unit, whose last sample came at the time `arrived`."""
        if not self.has_spoken:
            self.has_spoken, self._began = True, arrived
            self._journal.write("response.speak", **self._where, metadata=metadata)
        self._count(unit)
        self.item.extend(unit.text, 1000 * self._num_samples // self._rate)
        if self._encoder and (data := self._encoder.write(unit.audio, unit.end_of_turn)):
            name, rate = self._encoder.sent_as
            more = {"end_of_turn": unit.end_of_turn, "audio_duration_ms": self.item.audio_ms}
            sound = {"delta": pybase64.b64encode_as_string(data), "format": name, "sample_rate_hz": rate}
            self._journal.write(
                SOUND, **self._where, **sound, metadata=metadata | more | {"playback": self.item.playback}
            )
        self._journal.write(f"{self._text_event}.delta", **self._where, delta=unit.text)

    def finish(self, status: str, details: dict[str, Any], previous_item_id: str | None) -> None:
        """Writes the events that close it."""
        write, item = self._journal.write, self.item
        item.status = "completed" if status == "completed" else "incomplete"
        item.acknowledge(0, 0)
        if self._encoder:
            write("response.output_audio.done", **self._where)
        write(f"{self._text_event}.done", **self._where, **{"transcript" if self._encoder else "text": item.said})
        self._write_part("done")
        write("response.output_item.done", **self._where, item=item.described())
        write("conversation.item.done", previous_item_id=previous_item_id, item=item.described())
        ending = {"status_details": {"type": status, **details} if details else None, "usage": self._usage()}
        write("response.done", response_id=self.id, response=self._described(status) | ending)
        write("rate_limits.updated", rate_limits=[])

    def summary(self, key_name: str | None) -> Summary:
        """Describes it for the metrics."""
        sizes = self._input_tokens, self._output_tokens, self._num_samples, self._num_samples / self._rate
        playing = bool(self._encoder), self._playback.first_audio_s, self._playback.underrun_s
        return Summary("stop", *sizes, time.monotonic() - self._began, 0, *playing, key_name)

    def _count(self, unit: Unit) -> None:
        self._input_tokens += unit.input_tokens
        self._output_tokens += len(unit.token_ids)
        self._num_codes += len(unit.codes)
        if samples := unit.audio.shape[1]:
            # A player waits for what a turn's first sound lacks of a second.
            least_s = 0 if self._num_samples else 1
            self._playback.add(time.monotonic() - self._began, max(samples / self._rate, least_s))
            self._num_samples += samples

    def _write_part(self, step: str) -> None:
        part = self._part.described() | {"type": self._part.type.removeprefix("output_")}
        self._journal.write(f"response.content_part.{step}", **self._where, part=part)

    def _described(self, status: str) -> dict[str, Any]:
        fixed = {"id": self.id, "object": "realtime.response", "status_details": None, "usage": None}
        modalities = ["audio" if self._encoder else "text"]
        return fixed | {"status": status, "output": [self.item.described()], "output_modalities": modalities}

    def _usage(self) -> dict[str, Any]:
        return {
            "input_tokens": self._input_tokens,
            "output_tokens": self._output_tokens,
            "total_tokens": self._input_tokens + self._output_tokens,
            "output_token_details": {"text_tokens": self._output_tokens, "audio_tokens": self._num_codes},
        }
