"""Computes a run's figures from its replies, and formats them as text."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from omnijax.bench.caller import Caller
from omnijax.bench.client import Reply

_MAX_MESSAGES = 5
_BUSY_CLIENT_SHARE = 0.8
_LINE = (
    "{audio s/s} audio s/s, first audio {first ms} ms (p99 {p99}), {ms/frame} ms a frame, "
    "{count} stalled, {failures[count]} failed"
)
_CALL_LINE = "a unit's sound after {sound p50} ms (p99 {p99}), {gaps} gaps in {units} units, {failures[count]} failed"


def summary(replies: Sequence[Reply], wall_s: float, cpu_s: float) -> dict[str, Any]:
    """Returns a run's throughput, latency, stalls and failures.

    Failed requests add to the wall time, but not to the audio or latencies. A figure with no request behind it is None.
    """
    good = [reply for reply in replies if not reply.error]
    audio_s, stalled = sum(reply.audio_s for reply in good), sum(reply.shortfall_s > 0 for reply in good)
    return {
        "sample_rate": good[0].sample_rate if good else None,
        "channels": good[0].channels if good else None,
        "wall_s": round(wall_s, 3),
        "audio_s": round(audio_s, 2),
        "audio_s_per_s": round(audio_s / wall_s, 2),
        "kbit_per_s": round(8e-3 * sum(reply.num_bytes for reply in good) / audio_s, 1) if good else None,
        "requests_per_s": round(len(good) / wall_s, 2),
        "first_audio_ms": _mean_and_percentiles([1000 * reply.first_audio_s for reply in good], 1),
        "real_time_factor": _mean_and_percentiles([reply.total_s / reply.audio_s for reply in good], 4),
        "ms_per_frame": round(1000 * sum(reply.frame_s * reply.total_s for reply in good) / audio_s, 2)
        if good
        else None,
        "stalled": {
            "count": stalled,
            "share": round(stalled / len(good), 4) if good else None,
            "worst_ms": round(1000 * max((reply.shortfall_s for reply in good), default=0), 1),
        },
        "failures": failures(replies),
        "resent": sum(reply.resent for reply in replies),
        "client_cpu_share": round(cpu_s / wall_s, 3),
    }


def of_calls(callers: Sequence[Caller], wall_s: float, cpu_s: float) -> dict[str, Any]:
    """Returns a run's latencies, gaps and failures. The units that a call had before it failed count too."""
    sound_ms = [1000 * each for caller in callers for each in caller.sound_s]
    listen_ms = [1000 * each for caller in callers for each in caller.listen_s]
    players = [player for caller in callers for player in caller.players]
    gaps_s = [gap_s for player in players for gap_s in player.gaps_s]
    return {
        "sample_rate": next((caller.sample_rate for caller in callers if caller.sample_rate), None),
        "wall_s": round(wall_s, 3),
        "audio_s": round(sum(player.audio_s for player in players), 2),
        "units": len(sound_ms) + len(listen_ms),
        "speaking_units": len(sound_ms),
        "unit_to_sound_ms": _mean_and_percentiles(sound_ms, 1) | {"max": round(max(sound_ms, default=0), 1)},
        "unit_to_listen_ms": _mean_and_percentiles(listen_ms, 1),
        "gaps": {
            "count": len(gaps_s),
            "calls": sum(any(player.gaps_s for player in caller.players) for caller in callers),
            "worst_ms": round(1000 * max(gaps_s, default=0), 1),
            "needed_delay_ms": round(1000 * max((player.needed_delay_s for player in players), default=0), 1),
        },
        "failures": failures(callers),
        "warm_up_failures": failures([]),
        "client_cpu_share": round(cpu_s / wall_s, 3),
    }


def of_neighbours(replies: Sequence[Reply]) -> dict[str, Any]:
    """Returns how the neighbours of one kind fared."""
    times_s = [reply.total_s for reply in replies if not reply.error]
    return {"requests": len(replies), "total_s": _mean_and_percentiles(times_s, 3), "failures": failures(replies)}


def of_all_neighbours(kinds: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Returns the fields that neighbours add to a run: each kind's figures, and the worst p99 of their listeners."""
    p99s = [kind["listeners"]["first_audio_ms"]["p99"] for kind in kinds.values() if not kind["left_out"]]
    return {"worst_p99_first_audio_ms": max(filter(None, p99s), default=None), "neighbours": kinds}


def has_failures(run: dict[str, Any]) -> bool:
    """Tells whether any request of a run failed, in its warm-up and among its neighbours too."""
    parts = [run, *(kind for kind in run.get("neighbours", {}).values() if not kind["left_out"])]
    return bool(run["warm_up_failures"]["count"] or any(part["failures"]["count"] for part in parts))


def failures(replies: Sequence[Reply | Caller]) -> dict[str, Any]:
    """Returns how many requests failed, and how often each of the first few messages came."""
    counts = collections.Counter(reply.error for reply in replies if reply.error)
    return {"count": counts.total(), "messages": dict(list(counts.items())[:_MAX_MESSAGES])}


def describe(run: dict[str, Any]) -> str:
    """Formats one run as a line, with its failures and warnings on the lines below."""
    cells = {title: cell(run) for title, cell in _columns_of(run).items()}
    line = (_CALL_LINE if "gaps" in run else _LINE).format_map(run | cells | run.get("stalled", {}))
    lines = [f"{run['workload']}:{run['streams']}:{run['requests']}{_format(run)}  {line}"]
    for key, when in (("warm_up_failures", " in the warm-up"), ("failures", "")):
        lines += [f"  {count} failed{when}: {message}" for message, count in run[key]["messages"].items()]
    for name, kind in run.get("neighbours", {}).items():
        lines += _describe_neighbours(name, kind)
    if run.get("ended_early"):
        lines.append(f"  {run['ended_early']} ended before their last frame")
    if run["client_cpu_share"] > _BUSY_CLIENT_SHARE and not run["failures"]["count"]:
        lines.append(f"  the client used {cells['client']} of a core, so it may be the limit here")
    return "\n".join(lines)


def table(runs: Sequence[dict[str, Any]]) -> str:
    """Formats the runs as a table with a row for each."""
    columns = _columns_of(runs[0]) if runs else _COLUMNS
    rows = [list(columns), *([cell(run) for cell in columns.values()] for run in runs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    return "\n".join(lines if all(run["standard_size"] for run in runs) else [*lines, "* not the standard size"])


def _describe_neighbours(name: str, kind: dict[str, Any]) -> list[str]:
    if kind["left_out"]:
        return [f"  {name}: left out, since {kind['left_out']}"]
    stalled, p99 = kind["listeners"]["stalled"], _shown(kind["listeners"]["first_audio_ms"]["p99"])
    return [
        f"  {kind['requests']} {name}: {stalled['count']} listeners stalled (worst {stalled['worst_ms']:.0f} ms), "
        f"p99 first audio {p99} ms; the neighbours took {_shown(kind['total_s']['mean'], '.2f')} s on average",
        *(f"    {count} failed: {message}" for message, count in kind["failures"]["messages"].items()),
    ]


def _columns_of(run: dict[str, Any]) -> dict[str, Callable[[dict[str, Any]], str]]:
    return _CALL_COLUMNS if "gaps" in run else _COLUMNS


def _format(run: dict[str, Any]) -> str:
    return "" if run["format"] == "pcm" else f" {run['format']}"


def _num_sent(run: dict[str, Any]) -> int:
    """Returns how many requests a run's figures cover. Listeners are sent again for each kind of neighbour."""
    return run["requests"] * (sum(not kind["left_out"] for kind in run.get("neighbours", {}).values()) or 1)


def _mean_and_percentiles(values: list[float], digits: int) -> dict[str, float | None]:
    """Returns the mean, median and 99th percentile, each None if there are no values."""
    if not values:
        return dict.fromkeys(("mean", "p50", "p99"))
    found = {"mean": np.mean(values), "p50": np.median(values), "p99": np.percentile(values, 99)}
    return {name: round(float(value), digits) for name, value in found.items()}


def _shown(value: float | None, spec: str = ".1f") -> str:
    return "-" if value is None else format(value, spec)


_COLUMNS: dict[str, Callable[[dict[str, Any]], str]] = {
    "workload": lambda run: run["workload"] + _format(run) + ("" if run["standard_size"] else "*"),
    "streams": lambda run: str(run["streams"]),
    "audio s/s": lambda run: _shown(run["audio_s_per_s"]),
    "first ms": lambda run: _shown(run["first_audio_ms"]["mean"]),
    "p50": lambda run: _shown(run["first_audio_ms"]["p50"]),
    "p99": lambda run: _shown(run["first_audio_ms"]["p99"]),
    "RTF": lambda run: _shown(run["real_time_factor"]["mean"], ".3f"),
    "ms/frame": lambda run: _shown(run["ms_per_frame"], ".2f"),
    "stalled": lambda run: f"{run['stalled']['count']} ({_shown(run['stalled']['share'], '.1%')})",
    "worst ms": lambda run: _shown(run["stalled"]["worst_ms"], ".0f"),
    "failed": lambda run: f"{run['failures']['count']}/{_num_sent(run)}",
    "client": lambda run: _shown(run["client_cpu_share"], ".0%"),
}
_CALL_COLUMNS: dict[str, Callable[[dict[str, Any]], str]] = {
    "workload": _COLUMNS["workload"],
    "calls": _COLUMNS["streams"],
    "units": lambda run: str(run["units"]),
    "sound p50": lambda run: _shown(run["unit_to_sound_ms"]["p50"]),
    "p99": lambda run: _shown(run["unit_to_sound_ms"]["p99"]),
    "listen p99": lambda run: _shown(run["unit_to_listen_ms"]["p99"]),
    "gaps": lambda run: str(run["gaps"]["count"]),
    "worst ms": lambda run: _shown(run["gaps"]["worst_ms"], ".0f"),
    "delay needed": lambda run: _shown(run["gaps"]["needed_delay_ms"], ".0f"),
    "failed": lambda run: f"{run['failures']['count']}/{run['streams']}",
    "client": _COLUMNS["client"],
}
