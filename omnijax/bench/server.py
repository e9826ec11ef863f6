"""Runs `omnijax serve` in a process of its own."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from omnijax.errors import OmnijaxError

ERROR_PREFIX = "omnijax: "

_STOP_TIMEOUT_S = 20


class ServerProcess(NamedTuple):
    """Describes a server process that has become ready."""

    port: int
    start_s: float  # from launching the process until it listens
    log: list[str]  # grows while the server runs, and is complete once it has been stopped
    pid: int = 0

    def layout(self) -> tuple[int, int]:
        """Asks the server for its model's own sample rate and channels."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as link:
            link.request("GET", "/v1/models")
            model = json.load(link.getresponse())["data"][0]
        if "sample_rate" not in model:
            raise OmnijaxError(f"{model['id']} does not speak, and this measures speech; see docs/transcribing.md")
        return model["sample_rate"], model["channels"]

    @property
    def peak_memory_gb(self) -> float | None:
        """Returns the most GPU memory that JAX held, which the server logs as it stops. None if it has not."""
        peaks = (re.search(r"Peak device memory: ([\d.]+) GB", line) for line in reversed(self.log))
        return next((float(peak[1]) for peak in peaks if peak), None)


@contextlib.contextmanager
def running_server(
    *arguments: str, env: dict[str, str] | None = None, on_line: Callable[[str], None] = lambda line: None
) -> Iterator[ServerProcess]:
    """Starts a server on a free loopback port, and stops it afterwards. `on_line` is given each line of its log."""
    log: list[str] = []
    command = [sys.executable, "-m", "omnijax", "serve", "--port", "0", *arguments]
    inherited = {name: value for name, value in os.environ.items() if name != "OMNIJAX_API_KEY"}
    started = time.monotonic()
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, errors="replace", env=inherited | (env or {})
    )

    def lines() -> Iterator[str]:
        for line in process.stderr or ():
            log.append(line)
            on_line(line)
            yield line

    unread = lines()
    # A server whose log is not read would block on it.
    reader = threading.Thread(target=list, args=(unread,), daemon=True)
    try:
        for line in unread:
            if ready := re.search(r"Ready in [\d.]+ s on http://\S*:(\d+)", line):
                break
        else:
            raise _start_failure(process.wait(), log)
        reader.start()
        yield ServerProcess(int(ready[1]), time.monotonic() - started, log, process.pid)
    finally:
        try:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_TIMEOUT_S)
        finally:
            process.kill()
            process.wait()
        if reader.is_alive():
            reader.join(_STOP_TIMEOUT_S)


def _start_failure(status: int, log: list[str]) -> OmnijaxError:
    """Returns the error for a server that exited before it was ready, with the end of its log as a note."""
    reasons = [line.removeprefix(ERROR_PREFIX).strip() for line in log if line.startswith(ERROR_PREFIX)]
    error = OmnijaxError(f"the server did not start: {reasons[-1] if reasons else f'it ended with status {status}'}")
    error.add_note("".join(log[-40:]))
    return error
