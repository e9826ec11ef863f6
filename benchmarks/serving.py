"""Converts the full-size checkpoint, serves it, and runs a closed loop of voice-cloning requests over HTTP.

Each request clones one of a set of 58-frame references, whose codes are already cached, has a prompt of
about 130 to 170 rows, and streams 35 to 73 frames as native PCM.
"""

import argparse
import asyncio
import base64
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import Server, report, running_server
from omnijax.audio.writing import Layout, Writer

_REFERENCE_FRAMES, _FRAME_S = 58, 0.08
_PLAYER_DELAY_S = 0.1


class Reply(NamedTuple):
    """One request, as its client saw it."""

    first_audio_s: float
    total_s: float
    audio_s: float
    stalled: bool


def reference_url(rng: np.random.Generator) -> str:
    """Noise as a 24 kHz mono WAV."""
    layout = Layout(24000, 1)
    samples = 0.1 * rng.standard_normal((round(_REFERENCE_FRAMES * _FRAME_S * 24000), 1))
    wav = Writer("wav", layout, layout, streamed=False).write(samples, last=True)
    return "data:audio/wav;base64," + base64.b64encode(wav).decode()


async def speak(port: int, fields: dict[str, Any], reference: str) -> Reply:
    """A bare HTTP client, since a library's would take longer over each chunk than the server does."""
    body = (json.dumps(fields)[:-1] + f', "ref_audio": "{reference}"}}').encode()
    head = f"POST /v1/audio/speech HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    bytes_per_s = 2 * fields["sample_rate"] * fields["channels"]
    started = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
    writer.write(head.encode() + b"\r\n\r\n" + body)
    if b" 200 " not in (headers := await reader.readuntil(b"\r\n\r\n"))[:16]:
        raise RuntimeError(headers + await reader.read(1000))
    first, received, stalled = time.perf_counter(), 0, False
    while size := int(await reader.readline(), 16):
        await reader.readexactly(size + 2)
        stalled |= time.perf_counter() > first + _PLAYER_DELAY_S + received / bytes_per_s
        received += size
    writer.close()
    if received != round(fields["max_new_tokens"] * _FRAME_S * bytes_per_s):
        raise RuntimeError(f"{received} bytes are not {fields['max_new_tokens']} frames")
    return Reply(first - started, time.perf_counter() - started, received / bytes_per_s, stalled)


async def closed_loop(server: Server, references: list[str], streams: int, count: int, **extra: Any) -> dict[str, Any]:
    """Keeps `streams` requests open until `count` have been answered."""
    rng, numbers, replies = np.random.default_rng(streams), iter(range(count)), []

    async def client() -> None:
        for number in numbers:
            fields = {
                "input": " ".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz"), rng.integers(22, 63))),
                "max_new_tokens": int(rng.integers(35, 74)),
                "response_format": "pcm",
                "sample_rate": 48000,
                "channels": 2,
            }
            replies.append(await speak(server.port, fields | extra, references[number % len(references)]))

    started = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(streams)))
    wall_s = time.perf_counter() - started
    first, total, audio, stalled = np.array(replies).T
    return {
        "streams": streams,
        "requests": count,
        **extra,
        "audio_s_per_s": round(audio.sum() / wall_s, 1),
        "first_audio_ms": {
            name: round(1000 * value, 1)
            for name, value in (("mean", first.mean()), ("p50", np.median(first)), ("p99", np.percentile(first, 99)))
        },
        "ms_per_frame": round(1000 * _FRAME_S * total.sum() / audio.sum(), 2),
        "stalled": int(stalled.sum()),
    }


def convert(source: Path, destination: Path) -> dict[str, Any]:
    """Runs `omnijax convert`, and measures its time and peak memory."""
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "omnijax", "convert", str(source), str(destination)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError("the conversion failed")
    return {
        "seconds": round(time.monotonic() - started, 1),
        "peak_memory_gb": round(usage.ru_maxrss * 1024 / 1e9, 2),
        "output_gb": round(sum(path.stat().st_size for path in destination.rglob("*")) / 1e9, 2),
    }


def main() -> None:
    """Starts with an empty compilation cache, and at the end starts once more with that cache filled."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="made by benchmarks.full_size")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--requests", type=int, default=1088, help="for each run; one stream makes 32")
    parser.add_argument("--references", type=int, default=666)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    references = [reference_url(rng) for _ in range(args.references)]

    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        converted, env = f"{scratch}/converted", {"XDG_CACHE_HOME": scratch, "JAX_LOG_COMPILES": "1"}
        results: dict[str, Any] = {"convert": convert(args.folder / "talker", Path(converted)), "runs": []}
        report(results, args.json)
        with running_server("-m", converted, env=env) as server:
            results["cold_start_s"], ready_at = round(server.start_s, 1), len(server.log)
            results["log"] = [line.strip() for line in server.log if line.startswith(("NVIDIA", "Memory", "Loaded"))]
            asyncio.run(closed_loop(server, references, 16, len(references), max_new_tokens=2))
            runs: list[tuple[int, dict]] = [(streams, {}) for streams in args.streams] + [
                (args.streams[-1], {"ref_text": "a b c d e f"})
            ]
            for streams, extra in runs:
                count = min(32, args.requests) if streams == 1 else max(args.requests, 8 * streams)
                results["runs"].append(asyncio.run(closed_loop(server, references, streams, count, **extra)))
                report(results, args.json)
            results["compilations_after_ready"] = sum("Compiling" in line for line in server.log[ready_at:])
        report(results, args.json)
        with running_server("-m", converted, env=env) as server:
            results["warm_start_s"] = round(server.start_s, 1)
        report(results, args.json)


if __name__ == "__main__":
    main()
