"""Puts load on one server: finds what its model takes, warms it up, and runs closed loops."""

import asyncio
import contextlib
import dataclasses
import logging
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from omnijax.bench import figures, neighbours
from omnijax.bench.client import Client, Reply
from omnijax.bench.profiles import Profile
from omnijax.bench.target import Target
from omnijax.bench.workload import (
    BRIEF_FRAMES,
    STANDARD_REFERENCES,
    TEXT_TOKENS,
    BenchRequest,
    Run,
    Workload,
    standard_references,
    standard_requests,
)
from omnijax.errors import InputError, OmnijaxError

try:
    from uvloop import new_event_loop
except ImportError:
    from asyncio import new_event_loop  # type: ignore[assignment]

logger = logging.getLogger(__name__)

_NOT_AUDIO = ("text/", "application/json")
_NOT_PCM = (*_NOT_AUDIO, "audio/mpeg", "audio/wav", "audio/x-wav", "audio/ogg", "audio/flac")
_REFUSALS = (400, 413, 422)
_NO_SUCH_ROUTE = (404, 405)
_SHORT_TEXT_TOKENS = (18, 24)
_CACHING_STREAMS, _WARM_UP_STREAMS = 16, 4


class LoopResult(NamedTuple):
    """Holds a closed loop's replies, in the order of its requests, and the time that it took."""

    replies: list[Reply]
    wall_s: float
    cpu_s: float
    neighbours: list[Reply]  # to the requests that were sent into the loop


class LoadGenerator:
    """Sends requests to one server and measures its replies.

    With `exact`, a reply must have all the frames that it may, as those from random weights do.
    """

    def __init__(
        self,
        target: Target,
        profile: Profile,
        references: int = STANDARD_REFERENCES,
        *,
        timeout_s: float = 120,
        exact: bool = False,
    ) -> None:
        self.workload = Workload(profile, references if profile.takes_references else 0)
        self._target, self._timeout_s, self._exact = target, timeout_s, exact
        self._num_cached = 0

    def use_native_layout(self) -> None:
        """Asks for the model's own rate and channels from now on. The headers of a WAV reply tell them."""
        profile = self.workload.profile
        as_wav = dataclasses.replace(profile.with_format("wav"), chooses_layout=False)
        job = Workload(as_wav, 0).job("standard", 0, _SHORT_TEXT_TOKENS[0], BRIEF_FRAMES)
        (reply,) = self.closed_loop([job], 1).replies
        self.workload.profile = dataclasses.replace(profile, sample_rate=reply.sample_rate, channels=reply.channels)

    def fit_to_model(self) -> None:
        """Leaves out references, and then shortens texts, if the server refuses the longest standard request.

        It also learns the length of a frame, and whether a reference must come with a transcript.
        """
        profile, references = self.workload.profile, self.workload.references
        attempts = dict.fromkeys([(references, TEXT_TOKENS), (0, TEXT_TOKENS), (0, _SHORT_TEXT_TOKENS)])
        errors: list[str] = []
        for count, tokens in attempts:
            workload = Workload(profile, count, tokens)
            reply = self._try_longest(workload)
            if count and reply.status in _REFUSALS and re.search("ref_text|transcript", reply.error or ""):
                workload.transcribes = True
                reply = self._try_longest(workload)
            if not reply.error:
                workload.profile = dataclasses.replace(profile, frame_s=reply.frame_s)
                if errors:
                    change = "no references" if tokens == TEXT_TOKENS else "short texts and no references"
                    logger.warning("Sending %s, since the server refuses a standard request (%s)", change, errors[0])
                self.workload = workload
                return
            errors.append(reply.error)
            if reply.status not in _REFUSALS:
                break
        raise OmnijaxError(f"a first request to {self._target.url} failed: {errors[0]}")

    def check(self, runs: list[Run]) -> None:
        """Refuses the runs that would not measure what their name says."""
        for run in runs:
            if run.workload not in ("standard", "long", "neighbours") and not self.workload.references:
                raise InputError(f"the workload {run.workload} needs references, and none are sent to this server")
            if run.workload.endswith("continuation") and not self.workload.profile.continues:
                raise InputError("this profile's server ignores ref_text, so it has no continuation workload")
            if run.workload in ("long", "neighbours") and not self.workload.profile.takes_max_frames:
                raise InputError(f"this profile cannot set the output's length, so it has no {run.workload} workload")

    def as_measured(self, run: Run) -> Run:
        """Returns the run under the name that its workload has on this kind of server."""
        return run

    def measure(self, run: Run) -> dict[str, Any]:
        """Warms the server up, makes one run, and returns its figures. With neighbours, they cover all its loops."""
        warm_up, voices = self._warm_up(run), self.workload.num_voices(run.workload)
        loops: list[tuple[list[BenchRequest], LoopResult]] = []

        def loop(others: Sequence[BenchRequest] = ()) -> LoopResult:
            jobs = self.workload.jobs(run.workload, run.requests)
            loops.append((jobs, result := self._checked_loop(jobs, run.streams, others)))
            return result

        if run.workload == "neighbours":
            more = figures.of_all_neighbours({kind: self._beside(kind, loop) for kind in neighbours.KINDS})
        else:
            more, _ = {}, loop()
        pairs = [pair for jobs, result in loops for pair in zip(jobs, result.replies, strict=True)]
        wall_s, cpu_s = sum(result.wall_s for _, result in loops), sum(result.cpu_s for _, result in loops)
        return {
            **run._asdict(),
            "format": self.workload.profile.file_format,
            "references": run.requests if run.workload == "uncached" else voices,
            "standard_size": run.requests >= standard_requests(run.streams, run.workload)
            and (run.workload == "uncached" or voices == standard_references(run.workload)),
            **figures.summary([reply for _, reply in pairs], wall_s, cpu_s),
            "ended_early": sum(not reply.error and _missing_frames(job, reply) > 0 for job, reply in pairs),
            "warm_up_failures": figures.failures(warm_up),
            **more,
        }

    def closed_loop(self, jobs: list[BenchRequest], streams: int, others: Sequence[BenchRequest] = ()) -> LoopResult:
        """Sends `jobs`, `streams` at a time, and meanwhile `others` all at once. What replies hold is not checked."""
        with asyncio.Runner(loop_factory=new_event_loop) as runner:
            return runner.run(self._keep_busy(jobs, min(streams, len(jobs)), others))

    def _try_longest(self, workload: Workload) -> Reply:
        return self._checked_loop([workload.job("standard", 0, workload.text_tokens[1], BRIEF_FRAMES)], 1).replies[0]

    def _beside(self, kind: str, loop: Callable[[Sequence[BenchRequest]], LoopResult]) -> dict[str, Any]:
        """Runs `loop` with one kind of neighbour and returns its figures, or says why the kind was left out."""
        if reason := neighbours.unsuited(kind, self.workload):
            return {"left_out": reason}
        others = neighbours.KINDS[kind](self.workload)
        for trial in others.trials:
            (reply,) = self.closed_loop([trial], 1).replies
            if reply.error and reply.status in (200, *_REFUSALS, *_NO_SUCH_ROUTE):
                return {"left_out": f"the server refuses them ({reply.error})"}
        logger.info("Neighbours: %d %s", len(others.requests), kind)
        result = loop(others.requests)
        listeners = figures.summary(result.replies, result.wall_s, result.cpu_s)
        return {"left_out": None, "listeners": listeners, **figures.of_neighbours(result.neighbours)}

    def _warm_up(self, run: Run) -> list[Reply]:
        """Has the server cache the references that `run` sends, and then speak a few requests of its kind."""
        workload = self.workload
        # New references may push the cached ones out.
        needed = 0 if run.workload == "uncached" else min(workload.num_voices(run.workload), run.requests)
        brief = [workload.job("standard", n, TEXT_TOKENS[0], BRIEF_FRAMES) for n in range(self._num_cached, needed)]
        self._num_cached = max(self._num_cached, needed) if needed else 0
        whole = workload.jobs(run.workload.replace("long", "standard"), min(run.streams, _WARM_UP_STREAMS))
        return self._checked_loop(brief, _CACHING_STREAMS).replies + self._checked_loop(whole, _WARM_UP_STREAMS).replies

    def _checked_loop(self, jobs: list[BenchRequest], streams: int, others: Sequence[BenchRequest] = ()) -> LoopResult:
        """Runs a closed loop, takes the encoder's padding off each reply, and marks as failed those that are wrong."""
        result = self.closed_loop(jobs, streams, others)
        for job, reply in zip([*jobs, *others], result.replies + result.neighbours, strict=True):
            if reply.playtime and job.max_frames:
                excess_s = reply.audio_s - job.max_frames * reply.frame_s
                reply.padding_s = excess_s if 0 < excess_s <= reply.playtime.max_padding_s else 0
            if not job.is_batch and job.hang_up_s is None:
                reply.error = reply.error or self._fault(job, reply)
        return result

    def _fault(self, job: BenchRequest, reply: Reply) -> str | None:
        """Returns what is wrong with a reply's audio, or None."""
        if reply.media_type.startswith(_NOT_AUDIO if reply.playtime else _NOT_PCM):
            return f"the reply is {reply.media_type}, not {'audio' if reply.playtime else 'PCM'}; is --profile right?"
        if not reply.audio_s:
            return "the reply holds no audio"
        if reply.events and reply.events.fault:
            return reply.events.fault
        missing = _missing_frames(job, reply)
        # Counting with too small a rate would overstate the throughput.
        if job.max_frames and missing <= -job.max_frames:
            return "the reply holds twice the audio asked for, or more; check --profile, --sample-rate and --channels"
        return "the reply does not hold the frames asked for" if self._exact and missing else None

    async def _keep_busy(self, jobs: list[BenchRequest], streams: int, others: Sequence[BenchRequest]) -> LoopResult:
        """Sends `jobs` from `streams` clients, each of which takes the next as soon as its reply ends."""
        clients = [Client(self._target, self.workload.profile, self._timeout_s) for _ in range(streams + len(others))]
        waiting, half_begun = enumerate(jobs), asyncio.Event()
        replies: dict[int, Reply] = {}

        async def work(client: Client) -> None:
            for number, job in waiting:
                if number == len(jobs) // 2:
                    half_begun.set()
                replies[number] = await client.speak(job)

        async def intrude() -> list[Reply]:
            if others:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(half_begun.wait(), neighbours.DELAY_S)
            return await asyncio.gather(*map(Client.speak, clients[streams:], others))

        try:
            # A client that cannot connect now tries again with its first request, and reports it then.
            await asyncio.gather(*(client.connect() for client in clients[:streams]), return_exceptions=True)
            wall, cpu, intruding = time.perf_counter(), time.process_time(), asyncio.create_task(intrude())
            await asyncio.gather(*map(work, clients[:streams]))
            wall_s, cpu_s = time.perf_counter() - wall, time.process_time() - cpu
            return LoopResult([replies[number] for number in range(len(jobs))], wall_s, cpu_s, await intruding)
        finally:
            for client in clients:
                client.close()


def _missing_frames(job: BenchRequest, reply: Reply) -> int:
    """Returns how many frames a reply is short of its request's limit, or 0 if there is no limit."""
    return job.max_frames - round(reply.audio_s / reply.frame_s) if job.max_frames else 0
