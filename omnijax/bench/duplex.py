"""Puts load on a server whose model listens while it speaks: calls in real time, in half of whose units it speaks."""

import asyncio
import contextlib
import json
import time
from typing import Any

from omnijax.bench import caller, figures
from omnijax.bench.caller import Caller
from omnijax.bench.clips import FRAME_S, reference_url
from omnijax.bench.load import LoadGenerator, new_event_loop
from omnijax.bench.workload import DUPLEX_VARIANTS, Run, standard_references, standard_requests
from omnijax.errors import InputError, OmnijaxError

CONTEXT_ROWS = 4000

_CYCLE = (0, 0, 0, 0, 0, 4, 4, 4, 4, 4)  # the words of each unit
_VOICE_FRAMES = round(6 / FRAME_S)
_OPENING_AT_ONCE = 4
_NOT_OPTIONS = ("model", "stream", "stream_format", "response_format")


class DuplexLoad(LoadGenerator):
    """Holds a run's `streams` calls side by side, each for `requests` units. Their seconds end evenly spread."""

    def use_native_layout(self) -> None:
        """Does nothing, since a call's sound comes at the model's own rate."""

    def fit_to_model(self) -> None:
        """Checks that the server opens a scripted call."""
        self._target = self._target.at("/v1/realtime")
        if error := self._run(Run("duplex", 1, 0))[0][0].error:
            raise OmnijaxError(f"a first call to {self._target.url} failed: {error}")

    def check(self, runs: list[Run]) -> None:
        if wrong := [run.workload for run in runs if run.workload not in DUPLEX_VARIANTS]:
            raise InputError(f"the workloads {' and '.join(DUPLEX_VARIANTS)} cannot share a command with {wrong[0]}")

    def measure(self, run: Run) -> dict[str, Any]:
        if self.workload.profile.file_format != "pcm":
            raise InputError("calls are measured in pcm; leave --format out")
        (callers, wall_s, cpu_s), voices = self._run(run), self.workload.num_voices(run.workload)
        return {
            **run._asdict(),
            "format": "pcm",
            "references": min(voices, run.streams),
            "session": self._extras(),
            "standard_size": run.requests >= standard_requests(run.streams, run.workload)
            and voices == standard_references(run.workload)
            and self._extras()["context_rows"] == CONTEXT_ROWS,
            **figures.of_calls(callers, wall_s, cpu_s),
        }

    def _run(self, run: Run) -> tuple[list[Caller], float, float]:
        with asyncio.Runner(loop_factory=new_event_loop) as runner:
            return runner.run(self._hold_calls(run))

    async def _hold_calls(self, run: Run) -> tuple[list[Caller], float, float]:
        """Opens every call, and then holds them. Returns them, with the time and the client's CPU time of that."""
        has_camera, turn = run.workload == "duplex-video", asyncio.Semaphore(_OPENING_AT_ONCE)
        cycles = [_CYCLE[n % len(_CYCLE) :] + _CYCLE[: n % len(_CYCLE)] for n in range(run.streams)]
        scripts = ([cycle[unit % len(cycle)] for unit in range(run.requests)] for cycle in cycles)
        callers = [Caller(self._target, words, has_camera, self._timeout_s) for words in scripts]

        async def open_call(number: int) -> None:
            async with turn:
                await callers[number].open(self._session(run.workload, number, cycles[number]))

        try:
            await asyncio.gather(*map(open_call, range(run.streams)))
            wall, cpu = time.perf_counter(), time.process_time()
            await asyncio.gather(*(x.talk(wall + n * caller.UNIT_S / run.streams) for n, x in enumerate(callers)))
            return callers, time.perf_counter() - wall, time.process_time() - cpu
        finally:
            await asyncio.gather(*(each.close() for each in callers))

    def _session(self, variant: str, number: int, words: tuple[int, ...]) -> dict[str, Any]:
        extras, voices = self._extras(), self.workload.num_voices(variant)
        script = {"words": words, "context_rows": extras.pop("context_rows")}
        return {
            "model": self.workload.profile.fields.get("model"),
            "ref_audio": b"".join(reference_url(number % voices, _VOICE_FRAMES)).decode() if voices else None,
            "instructions": extras.pop("instructions", None),
            "extra_body": extras | {"auto_response": True, "script": script},
        }

    def _extras(self) -> dict[str, Any]:
        """Returns the rows that a call starts with, and the options of `--field`."""
        given = {name: value for name, value in self.workload.profile.fields.items() if name not in _NOT_OPTIONS}
        return {"context_rows": CONTEXT_ROWS} | {name: _value_of(text) for name, text in given.items()}


def _value_of(text: Any) -> Any:
    """Reads a field as JSON where it is that, since most of a call's options are numbers."""
    with contextlib.suppress(ValueError, TypeError):
        return json.loads(text)
    return text
