"""Runs one benchmark from start to end: the server, the runs, the printed report and the results file."""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omnijax._moved import old_names
from omnijax.backend import process
from omnijax.bench import figures, machine
from omnijax.bench.chat import ChatLoad
from omnijax.bench.duplex import DuplexLoad
from omnijax.bench.load import LoadGenerator
from omnijax.bench.playtime import PLAYTIMES
from omnijax.bench.profiles import Profile, profile_named
from omnijax.bench.server import ERROR_PREFIX, running_server
from omnijax.bench.target import Target
from omnijax.bench.workload import CHAT_VARIANTS, DUPLEX_VARIANTS, STANDARD_REFERENCES, Run
from omnijax.errors import InputError
from omnijax.files import replacing

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

_MAX_LOG_LINES = 40
_REQUEST_LINE = re.compile("[0-9a-f]{32}: (stop, |length, |has the session )|: client_close after ")


@dataclasses.dataclass(frozen=True)
class BenchSettings:
    """Holds the options of `omnijax bench`. `serve` has those that go to `omnijax serve`, by flag."""

    runs: list[Run]
    serve: dict[str, str] = dataclasses.field(default_factory=dict)
    url: str | None = None
    profile: str = "omnijax"
    api_key: str | None = None
    sample_rate: int | None = None
    channels: int | None = None
    references: int = STANDARD_REFERENCES
    timeout_s: float = 120
    json_path: Path | None = None
    fields: dict[str, str] = dataclasses.field(default_factory=dict)
    formats: tuple[str, ...] = ()  # Each run is made in each of these; with none, in the profile's.
    frame_s: float | None = None
    word_timestamps: bool = False


def parse_fields(pairs: list[str]) -> dict[str, str]:
    """Parses the NAME=TEXT values of `--field` into a dictionary."""
    if bad := [pair for pair in pairs if "=" not in pair]:
        raise InputError(f"--field must be NAME=TEXT, not {bad[0]!r}")
    return {name: text for name, _, text in (pair.partition("=") for pair in pairs)}


def benchmark(settings: BenchSettings) -> bool:
    """Runs the benchmark, reports its results, and returns whether every request succeeded."""
    _check(settings)
    # Without --url the port is not known yet. The runs are checked now, before the wait for a server.
    target = Target("http://127.0.0.1" if settings.url is None else settings.url, settings.api_key)
    _load_generator(settings, target).check(settings.runs)
    process.allow_open_files(8192)
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        **machine.describe_machine(with_card=target.is_local),
        "profile": settings.profile,
        "word_timestamps": settings.word_timestamps,
        "url": settings.url and target.url,
        "options": {flag.removeprefix("--").replace("-", "_"): value for flag, value in settings.serve.items()},
        **dict.fromkeys(("start_s", "server_log", "peak_device_memory_gb", "peak_card_memory_gb")),
        "complete": False,
        "runs": [],
    }
    server, memory_samples = None, []
    try:
        with _exit_on_signals(), contextlib.ExitStack() as stack:
            if results["card"]:
                memory_samples = stack.enter_context(machine.card_memory_samples())
            if settings.url is None:
                arguments = (f"{flag}={value}" for flag, value in settings.serve.items())
                server = stack.enter_context(running_server(*arguments, on_line=_relay_server_line))
                results["start_s"] = round(server.start_s, 1)
                results["server_log"] = [line.rstrip() for line in server.log[:_MAX_LOG_LINES]]
                target, (rate, channels) = Target(f"http://127.0.0.1:{server.port}"), server.layout()
                settings = dataclasses.replace(
                    settings, sample_rate=settings.sample_rate or rate, channels=settings.channels or channels
                )
            chats = settings.profile == "omnijax" and target.chats(settings.timeout_s)
            _measure(settings, _load_generator(settings, target, chats=chats), results, memory_samples)
    finally:
        # A benchmark that measured nothing leaves an earlier file as it was.
        if server or results["runs"]:
            results["peak_device_memory_gb"] = server and server.peak_memory_gb
            results["peak_card_memory_gb"] = max(memory_samples, default=None)
            _save(results, settings.json_path)
        if results["runs"]:
            _print_summary(results)
    return not any(map(figures.has_failures, results["runs"]))


def _check(settings: BenchSettings) -> None:
    """Refuses options that contradict each other or are out of range, and a results file that cannot be written."""
    if settings.url is None and (settings.profile != "omnijax" or settings.api_key):
        profile_named(settings.profile)
        raise InputError("--profile and --api-key describe a server that is running already; give its --url")
    if settings.url is not None and (flags := [flag for flag in settings.serve if flag != "--model"]):
        raise InputError(f"{flags[0]} sets up the server that the benchmark starts, so it cannot go with --url")
    if settings.word_timestamps and settings.profile != "omnijax":
        raise InputError("--word-timestamps asks for events that only omnijax sends; leave --profile out")
    if unknown := [name for name in settings.formats if name not in ("pcm", *PLAYTIMES)]:
        raise InputError(f"--format takes pcm, {', '.join(PLAYTIMES)}, not {unknown[0]!r}")
    if not 0 < settings.timeout_s <= 86400:
        raise InputError(f"--timeout must be more than 0 and at most 86400 seconds, not {settings.timeout_s:g}")
    if path := settings.json_path:
        folder = path.resolve().parent
        if (path.exists() and not path.is_file()) or not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"cannot write {path}: it must be a file in a folder that exists and is writable")


def _load_generator(settings: BenchSettings, target: Target, *, chats: bool = False) -> LoadGenerator:
    exact = "--random-weights" in settings.serve
    kind = ChatLoad if chats or any(run.workload in CHAT_VARIANTS for run in settings.runs) else LoadGenerator
    if any(run.workload in DUPLEX_VARIANTS for run in settings.runs):
        if settings.profile != "omnijax" or not (exact or settings.url):
            raise InputError("calls are scripted, which only omnijax takes, and only with --random-weights")
        kind = DuplexLoad
    return kind(target, _profile(settings), settings.references, timeout_s=settings.timeout_s, exact=exact)


def _profile(settings: BenchSettings) -> Profile:
    """Returns the named profile, with the fields, rate, channels and frame that the options override."""
    profile = profile_named(settings.profile)
    model = {"model": settings.serve["--model"]} if settings.url and "--model" in settings.serve else {}
    timed = {"word_timestamps": True, "stream_format": "sse"} if settings.word_timestamps else {}
    return dataclasses.replace(
        profile,
        fields={**profile.fields, **model, **timed, **settings.fields},
        sample_rate=settings.sample_rate or profile.sample_rate,
        channels=settings.channels or profile.channels,
        frame_s=settings.frame_s or profile.frame_s,
    )


def _measure(
    settings: BenchSettings, load: LoadGenerator, results: dict[str, Any], memory_samples: list[float]
) -> None:
    """Measures each run, adds it to `results`, and saves and prints it. `memory_samples` grows meanwhile."""
    if load.workload.profile.chooses_layout and not (settings.sample_rate or settings.channels):
        load.use_native_layout()
    load.fit_to_model()
    load.check(settings.runs)
    runs = [load.as_measured(run) for run in settings.runs]
    for run, file_format in itertools.product(runs, settings.formats or [load.workload.profile.file_format]):
        load.workload.profile = load.workload.profile.with_format(file_format)
        logger.info("Running %s:%d:%d in %s", *run, file_format)
        first_sample = max(len(memory_samples) - 1, 0)
        measured = load.measure(run) | {"peak_card_memory_gb": max(memory_samples[first_sample:], default=None)}
        results["runs"].append(measured)
        results["peak_card_memory_gb"] = max(memory_samples, default=None)
        _save(results, settings.json_path)
        print(figures.describe(measured), flush=True)
    results["complete"] = True


def _relay_server_line(line: str) -> None:
    """Logs a line of the server's log, unless it is a fatal error or only reports a finished request."""
    # The line with which a server gives up becomes the benchmark's own error.
    if not (line.startswith(ERROR_PREFIX) or _REQUEST_LINE.search(line)):
        logger.info("server: %s", line.rstrip())


def _save(results: dict[str, Any], path: Path | None) -> None:
    """Replaces the file in one step, so that it is whole whenever the benchmark is killed."""
    if path:
        with replacing(path) as file:
            file.write(json.dumps(results, indent=1).encode() + b"\n")


def _print_summary(results: dict[str, Any]) -> None:
    print(f"\n{figures.table(results['runs'])}")
    facts = {
        "start_s": "Start-up: {} s",
        "peak_device_memory_gb": "Peak device memory: {} GB",
        "peak_card_memory_gb": "Peak memory in use on the card: {} GB",
    }
    for key, line in facts.items():
        if results[key] is not None:
            print(line.format(results[key]))


@contextlib.contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Turns a signal to end into SystemExit, so that the server is stopped on the way out."""
    received: list[int] = []

    def leave(number: int, frame: object) -> None:
        received.append(number)
        try:
            # Raised here, inside one of the parser's or the loop's callbacks, the exception could be swallowed.
            asyncio.get_running_loop().call_soon_threadsafe(sys.exit, 128 + number)
        except RuntimeError:
            sys.exit(128 + number)

    numbers = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    before = {n: signal.signal(n, leave) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:  # An exit that interrupts uvloop as it starts is replaced by an error from closing the loop.
            sys.exit(128 + received[0])


__getattr__ = old_names("bench.command")
