"""Makes the requests of the standard workload and its variants, and parses the runs that a user asks for."""

import json
import random
from typing import Any, NamedTuple

from omnijax.bench.clips import FRAME_S, Buffers, reference_url
from omnijax.bench.profiles import Profile
from omnijax.bench.texts import english
from omnijax.errors import InputError

VARIANTS = ("standard", "continuation", "uncached", "long", "voices", "voices-continuation", "neighbours")
CHAT_VARIANTS = ("chat", "chat-media")
DUPLEX_VARIANTS = ("duplex", "duplex-video")
STANDARD_REFERENCES = 666
BRIEF_FRAMES = 2  # of a request whose audio is not measured

# Local's template and a reference take 106 rows, and one fewer in a continuation: prompts have 130 to 170 rows.
TEXT_TOKENS = (24, 64)
_TRANSCRIPT_TOKENS = 12
_FRAMES = (35, 73)
_LONG_FACTOR = 10
_FEW_VOICES = dict.fromkeys(("voices", "voices-continuation", "neighbours", *DUPLEX_VARIANTS), 16)
_CALL_UNITS, _MOST_CALL_UNITS = 120, 86_400


class Run(NamedTuple):
    """Describes one closed loop: its workload, how many requests run at once, and how many it makes in all."""

    workload: str  # one of VARIANTS
    streams: int
    requests: int  # or, of calls, how many seconds each lasts


class BenchRequest(NamedTuple):
    """Holds the body of one request, and the most frames that it asks for."""

    body: Buffers
    max_frames: int | None
    is_batch: bool = False
    hang_up_s: float | None = None  # how long its client stays, if it does not wait for the whole reply
    is_chat: bool = False


def standard_references(variant: str) -> int:
    """Returns how many voices a run of the standard size clones."""
    return _FEW_VOICES.get(variant, STANDARD_REFERENCES)


def standard_requests(streams: int, variant: str = "standard") -> int:
    """Returns how many requests a run of the standard size makes."""
    if variant in DUPLEX_VARIANTS:
        return _CALL_UNITS
    if variant in CHAT_VARIANTS:
        return max(8, 4 * streams)
    if variant == "neighbours":
        return max(32, 1500 * streams // 128)
    return 32 if streams == 1 else max(1088, 8 * streams)


def parse_runs(runs: str | None, workloads: str | None, streams: str | None, requests: int | None) -> list[Run]:
    """Returns the runs in `runs`, as in "standard:1,long:128:256", or else each of `workloads` at each of `streams`."""
    if runs is None:
        names = ("standard" if workloads is None else workloads).split(",")
        counts = ("1,64" if streams is None else streams).split(",")
        return [_parse_run(requests, name, count) for name in names for count in counts]
    if workloads is not None or streams is not None:
        raise InputError("--runs takes the place of --workload and --streams; give one or the other")
    entries = [entry.split(":") for entry in runs.split(",")]
    for entry in entries:
        if len(entry) not in (2, 3):
            raise InputError(f"a run is WORKLOAD:STREAMS[:REQUESTS], such as standard:64, not {':'.join(entry)!r}")
    return [_parse_run(requests, *entry) for entry in entries]


def _parse_run(default_requests: int | None, name: str, streams: str, requests: str | None = None) -> Run:
    if name.strip() not in (known := VARIANTS + CHAT_VARIANTS + DUPLEX_VARIANTS):
        raise InputError(f"there is no workload {name!r}; choose from {', '.join(known)}")
    width = _parse_count(streams, "streams")
    usual = default_requests or standard_requests(width, name.strip())
    count = usual if requests is None else _parse_count(requests, "requests")
    if name.strip() in DUPLEX_VARIANTS:
        if count > _MOST_CALL_UNITS:
            raise InputError(f"a call may last {_MOST_CALL_UNITS} seconds, not {count}")
    elif count < width:
        raise InputError(f"a request count of {count} cannot keep {width} streams busy; ask for at least {width}")
    return Run(name.strip(), width, count)


def _parse_count(text: str, what: str) -> int:
    if not (text.strip().isdecimal() and len(text) < 10 and int(text) >= 1):
        raise InputError(f"{what} must be a whole number, 1 or more, not {text!r}")
    return int(text)


class Workload:
    """Makes the requests for one server. With no references, the model chooses the voice."""

    def __init__(self, profile: Profile, references: int, text_tokens: tuple[int, int] = TEXT_TOKENS) -> None:
        self.profile, self.references, self.text_tokens = profile, references, text_tokens
        self.transcribes = False  # whether every clip is sent with a transcript
        self._words = random.Random(0)

    def frames(self, standard_frames: int) -> int:
        """Returns how many of the model's frames last as long as that many of `FRAME_S`."""
        return round(standard_frames * FRAME_S / self.profile.frame_s)

    def jobs(self, variant: str, count: int) -> list[BenchRequest]:
        """Returns the `count` requests of one run.

        Their lengths are the same in every run, so that runs compare. Their texts never are, so that no cache helps.
        """
        lengths, factor = random.Random(1), _LONG_FACTOR if variant == "long" else 1
        return [
            self.job(
                variant, number, lengths.randint(*self.text_tokens), self.frames(factor * lengths.randint(*_FRAMES))
            )
            for number in range(count)
        ]

    def job(self, variant: str, number: int, num_tokens: int, max_frames: int) -> BenchRequest:
        """Returns request `number` of a run. A transcript counts towards `num_tokens`."""
        voice, fields = number % max(self.num_voices(variant), 1), {}
        if variant.endswith("continuation"):
            fields["ref_text"] = english(random.Random(voice), _TRANSCRIPT_TOKENS)
            num_tokens -= _TRANSCRIPT_TOKENS - 1
        clip = self.voice(None if variant == "uncached" else voice)
        return self.request(num_tokens, max_frames, clip, **fields)

    def num_voices(self, variant: str) -> int:
        """Returns how many of the references a variant takes turns with."""
        return min(self.references, _FEW_VOICES.get(variant, self.references))

    def voice(self, number: int | None) -> Buffers:
        """Returns a reference's data URL, which is empty if none are sent. Without a number, the clip is new."""
        return reference_url(number and number % self.references) if self.references else ()

    def text(self, num_tokens: int) -> str:
        """Returns a text that has not been sent before."""
        return english(self._words, num_tokens)

    def request(self, num_tokens: int, max_frames: int, clip: Buffers, **more_fields: str) -> BenchRequest:
        """Returns a request for a new text, in the voice of `clip` unless that is empty."""
        fields: dict[str, Any] = self.profile.request_fields() | more_fields | {"input": self.text(num_tokens)}
        if clip and self.transcribes:
            fields.setdefault("ref_text", english(random.Random(0), _TRANSCRIPT_TOKENS))
        if self.profile.takes_max_frames:
            fields["max_new_tokens"] = max_frames
        body = json.dumps(fields).encode()
        parts = (body[:-1] + b', "ref_audio": "', *clip, b'"}') if clip else (body,)
        return BenchRequest(parts, fields.get("max_new_tokens"))
