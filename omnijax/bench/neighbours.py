"""Makes the heavy requests that the workload `neighbours` sends into a run of listeners."""

import json
from collections.abc import Callable
from typing import NamedTuple

from omnijax.bench.clips import FRAME_S, reference_url
from omnijax.bench.workload import BRIEF_FRAMES, BenchRequest, Workload

DELAY_S = 2.0
"""The neighbours are sent this far into a run, or once half its requests have begun if that is sooner."""

_TOKENS, _FRAMES = 44, 54  # the means of a standard request
_LONG_CLIP_FRAMES, _LONG_TRANSCRIPT_TOKENS = round(290 / FRAME_S), 750
_LONG_TEXT_TOKENS = 4894  # With Local's template and a reference, 5,000 rows.
_BATCH_ITEMS, _BATCH_FRAMES = 32, round(20 / FRAME_S)
_LATEST_HANG_UP_S = 0.1


class Neighbours(NamedTuple):
    """Holds requests of one kind, which are all sent at once, and those that go one by one before the run."""

    requests: list[BenchRequest]
    trials: list[BenchRequest]  # If the server refuses one of these, the kind is left out.


def unsuited(kind: str, workload: Workload) -> str | None:
    """Returns why a kind of neighbour cannot be sent to the workload's server, if that is known without asking it."""
    if kind in ("references", "continuations") and not workload.references:
        return "no references are sent to this server"
    if kind == "continuations" and not workload.profile.continues:
        return "this profile's server ignores ref_text"
    return None


def _references(workload: Workload) -> Neighbours:
    def request(frames: int) -> BenchRequest:
        return workload.request(_TOKENS, frames, reference_url(None, _LONG_CLIP_FRAMES))

    return Neighbours([request(workload.frames(_FRAMES)) for _ in range(8)], [request(BRIEF_FRAMES)])


def _continuations(workload: Workload) -> Neighbours:
    """The trials clone each clip, so that the server has its codes but has never continued it."""
    trial, *clips = (reference_url(None, _LONG_CLIP_FRAMES) for _ in range(9))
    transcript = workload.text(_LONG_TRANSCRIPT_TOKENS)
    trials = [workload.request(_TOKENS, BRIEF_FRAMES, trial, ref_text=transcript)]
    trials += [workload.request(_TOKENS, BRIEF_FRAMES, clip) for clip in clips]
    return Neighbours(
        [workload.request(_TOKENS, workload.frames(_FRAMES), clip, ref_text=transcript) for clip in clips], trials
    )


def _prompts(workload: Workload) -> Neighbours:
    def request(number: int, frames: int) -> BenchRequest:
        return workload.request(_LONG_TEXT_TOKENS, frames, workload.voice(number), split="none")

    return Neighbours([request(number, workload.frames(_FRAMES)) for number in range(16)], [request(0, BRIEF_FRAMES)])


def _batches(workload: Workload) -> Neighbours:
    def batch(number: int, items: int, frames: int) -> BenchRequest:
        fields = json.loads(b"".join(workload.request(_TOKENS, frames, workload.voice(number)).body))
        fields = {name: value for name, value in fields.items() if name not in ("input", "stream", "stream_format")}
        fields["items"] = [{"input": workload.text(_TOKENS)} for _ in range(items)]
        return BenchRequest((json.dumps(fields).encode(),), None, is_batch=True)

    return Neighbours(
        [batch(number, _BATCH_ITEMS, workload.frames(_BATCH_FRAMES)) for number in range(8)],
        [batch(0, 1, BRIEF_FRAMES)],
    )


def _hang_ups(workload: Workload) -> Neighbours:
    jobs = workload.jobs("voices", 400)
    waits_s = (_LATEST_HANG_UP_S * (number + 1) / len(jobs) for number in range(len(jobs)))
    return Neighbours([job._replace(hang_up_s=wait_s) for job, wait_s in zip(jobs, waits_s, strict=True)], [])


KINDS: dict[str, Callable[[Workload], Neighbours]] = {
    "references": _references,
    "continuations": _continuations,
    "prompts": _prompts,
    "batches": _batches,
    "hang-ups": _hang_ups,
}
