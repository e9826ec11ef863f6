"""Measures one model's throughput, first audio and memory at its published size, with random weights.

For Realtime, it also times the first audio over the WebSocket, from sending the text that holds the 12th token.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from websockets.sync.client import connect

from benchmarks.harness import report, running_server
from omnijax.bench.clips import reference_url

# The random models' tokenizer has a token for each word and mark: eleven, and then the part with the twelfth.
_EARLY, _TWELFTH = "one two three four five six seven eight nine ten, ", "twelfth. "
_TRIES = 20
# These take a description, and no reference.
_DESCRIPTION_FIELDS = {
    "sound-effect": "ambient_sound=Rain on a tin roof.",
    "voice-generator": "instructions=A calm, low voice.",
}


def live_first_audio_ms(port: int, settle_s: float = 0.1) -> list[float]:
    """Returns the times from the twelfth token to the first audio. Each try is a new conversation in a known voice."""
    config = {"type": "session.config", "stream_audio": True, "max_new_tokens": 5}
    config["ref_audio"] = b"".join(reference_url(0)).decode()
    times = []
    for _ in range(_TRIES + 1):
        with connect(f"ws://127.0.0.1:{port}/v1/audio/speech/stream", proxy=None) as socket:
            socket.send(json.dumps(config))
            socket.send(json.dumps({"type": "input.text", "text": _EARLY}))
            socket.recv()  # audio.start
            time.sleep(settle_s)
            started = time.monotonic()
            socket.send(json.dumps({"type": "input.text", "text": _TWELFTH}))
            if not isinstance(message := socket.recv(60), bytes):
                raise RuntimeError(message)
            times.append(1000 * (time.monotonic() - started))
    return times[1:]


def peak_resident_gb(pid: int) -> float:
    """Returns the most memory that a process has held. It works only on Linux."""
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return round(int(peak[1]) * 1024 / 1e9, 2) if peak else float("nan")


def main() -> None:
    """Starts a server, and runs `omnijax bench` against it."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "model", choices=("tts", "ttsd", "sound-effect", "voice-generator", "realtime", "nano", "audio8")
    )
    parser.add_argument("--runs", default="standard:1,standard:64:512")
    parser.add_argument("--references", default="64")
    parser.add_argument("--max-streams")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    flags = ["--random-weights", args.model, *(["--max-streams", args.max_streams] if args.max_streams else [])]
    with running_server(*flags) as server, tempfile.TemporaryDirectory() as scratch:
        results: dict[str, Any] = {"model": args.model, "start_s": round(server.start_s, 1), "log": list(server.log)}
        rate, channels = server.layout()
        command = f"-m omnijax bench --url http://127.0.0.1:{server.port} --sample-rate {rate} --channels {channels}"
        options = ["--runs", args.runs, "--json", f"{scratch}/bench.json"]
        if field := _DESCRIPTION_FIELDS.get(args.model):
            options += ["--references", "0", "--field", field]
        else:
            options += ["--references", args.references]
        if args.model == "audio8":  # A request ends within its first piece, whose prompt would be the shorter.
            options += ["--field", "split=none"]
        subprocess.run([sys.executable, *command.split(), *options], check=True)
        results["runs"] = json.loads(Path(scratch, "bench.json").read_text())["runs"]
        if args.model == "realtime":
            times = live_first_audio_ms(server.port)
            results["live_first_audio_ms"] = {"median": round(statistics.median(times), 1), "max": round(max(times), 1)}
        results["peak_host_memory_gb"] = peak_resident_gb(server.pid)
    report(results | {"peak_device_memory_gb": server.peak_memory_gb}, args.json)


if __name__ == "__main__":
    main()
