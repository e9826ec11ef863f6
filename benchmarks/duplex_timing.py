"""Times conversations in full duplex, as in a server but without sockets, and prints every figure as it comes.

Every context starts full, and the clocks are staggered. Turns are scripted, so that half of all units speak four words;
every token, code and sample is still computed. A delay runs from a unit's last sample, which its frame comes with, to
its answer. Replies in turns keep their share of the memory, but are not compiled.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import io
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.chat_timing import median_ms, shown
from benchmarks.harness import report

TURN_UNITS, WORDS = 4, 4
_DRIVER_GB = 3.8  # of a card, outside JAX's pool
_ANSWER_TIMEOUT_S = 120


def program_times(live: Any, context_rows: int) -> Iterator[tuple[str, float]]:
    """Times each shape of each program with work in it. No conversation may be open."""
    from omnijax.duplex.device import empty_batches
    from omnijax.engine.plan import pages_for

    plan, pages = live.plan, pages_for(context_rows + live.plan.rows[-1])

    def timed(name: str, batch: Any) -> float:
        return median_ms(lambda: live.device.launch(name, batch).block_until_ready(), 5)

    def fill(batch: Any, count: int, position: int, length: int, pages: int, pool: int) -> None:
        batch.segments.length[:] = 0
        for field, value in zip(batch.segments, (np.arange(count), position, length), strict=True):
            field[:count] = value
        batch.page_table[:count, :pages] = np.arange(count * pages).reshape(count, pages) % pool

    for name, batch in empty_batches(live.model, plan):
        if name == "hear":
            batch.slot[:], batch.unit[:] = np.arange(count := len(batch.slot)) % plan.slots, 14
            yield f"hear {count} units", timed(name, batch)
        elif name == "think":
            for count in sorted({1, min(8, len(batch.page_table), plan.slots)}):
                length = 1 if len(batch.ids) == plan.rows[0] else len(batch.ids) // count
                fill(batch, count, context_rows, length, pages, plan.pages)
                yield f"think {count} x {length} rows", timed(name, batch)
        elif name == "talk":
            for count in sorted({1, min(8, plan.talkers, plan.slots)}):
                fill(batch, count, 60, 1 + WORDS, 2, plan.talker_pages)
                yield f"talk {count} units", timed(name, batch)
        elif name == "shift":
            batch.sources[:] = len(batch.sources) + (targets := np.arange(len(batch.sources)))
            yield f"shift {len(targets)} rows", timed(name, batch._replace(targets=targets.astype(np.int32)))
        else:
            yield name, timed(name, batch)

    def vocode(turns: list[Any]) -> None:
        for turn in turns:
            turn.feed(np.arange(live.model.facts.unit_codes))
        live.vocoders.launch(turns).result()

    for count in (count for count in live.vocoders.sizes.buckets if count < plan.vocoders):
        turns = [live.vocoders.begin(live.model.any_voice().value, 0) for _ in range(count)]
        yield f"vocode {count} units", median_ms(functools.partial(vocode, turns), 5)
        for turn in turns:
            live.vocoders.end(turn)


def camera_frame() -> bytes:
    """Returns a JPEG of 640 by 480 that is about as large as a camera's."""
    coarse = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((640, 480)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def run_load(chat: Any, count: int, seconds: int, options: dict[str, Any], *, frames: bool = False) -> dict[str, Any]:
    """Keeps up to `count` conversations going in real time, and returns their delays."""
    from omnijax.duplex.messages import Script
    from omnijax.errors import OverloadedError

    maker, rng, frame, before = chat.conversations, np.random.default_rng(0), camera_frame(), chat.engine.load()
    samples, conversations = rng.uniform(-0.1, 0.1, maker.prompts.unit_samples).astype(np.float32), list[Any]()
    answers, answered = list[tuple[int, Any, float]](), threading.Semaphore(0)

    def take(number: int, unit: Any) -> None:
        answers.append((number, unit, time.perf_counter()))
        answered.release()

    def push(number: int, index: int) -> None:
        conversation, phase = conversations[number], (index + number) % (2 * TURN_UNITS)
        script = Script(WORDS * (phase < TURN_UNITS), ends_turn=phase == TURN_UNITS - 1)
        conversation.push(samples, conversation.see([frame]) if frames else None, script=script)

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OverloadedError):
            for number in range(count):
                sink = functools.partial(take, number)
                conversations.append(maker.open(maker.options(options, served=True), maker.prompts.sample_voice, sink))
                stack.callback(conversations[-1].close)
        lanes = [stack.enter_context(concurrent.futures.ThreadPoolExecutor(1)) for _ in conversations]
        starts, pushes = time.perf_counter() + 0.2 + rng.random(len(conversations)), []
        for index in range(seconds):
            for number in np.argsort(starts).tolist():
                time.sleep(max(starts[number] + index - time.perf_counter(), 0))
                pushes.append(lanes[number].submit(push, number, index))
        for each in pushes:
            each.result()
            if not answered.acquire(timeout=_ANSWER_TIMEOUT_S):
                raise next((unit for _, unit, _ in answers if isinstance(unit, Exception)), TimeoutError())
    delays = {(number, unit.index): at - starts[number] - unit.index for number, unit, at in answers}
    spoken = {(number, unit.index) for number, unit, _ in answers if unit.audio.size}
    return {
        "admitted": len(conversations),
        "units": len(delays),
        "spoken": len(spoken),
        "deferred_turns": chat.engine.load().deferred_turns - before.deferred_turns,
        "mean_context_rows": round(np.mean([unit.context_tokens for _, unit, _ in answers])),
        "sound_ms": _percentiles([delays[key] for key in spoken]),
        "listening_ms": _percentiles([delay for key, delay in delays.items() if key not in spoken]),
        "buffer_for_no_gap_ms": round(1000 * _needed_buffer(delays, spoken)),
    }


def _percentiles(delays: list[float]) -> dict[str, float]:
    shares = {"p50": 50, "p99": 99, "max": 100} if delays else {}
    return {name: round(1000 * float(np.percentile(delays, share)), 1) for name, share in shares.items()}


def _needed_buffer(delays: dict[tuple[int, int], float], spoken: set[tuple[int, int]]) -> float:
    """Returns how long a player must hold back each turn's first sound, so that no later one comes too late."""
    needed = first = 0.0
    for number, index in sorted(spoken):
        first = first if (number, index - 1) in spoken else delays[number, index]
        needed = max(needed, delays[number, index] - first)
    return needed


def figures(args: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    """Loads and compiles the model, and yields each figure under its name."""
    import jax

    import omnijax
    from omnijax.backend import runtime
    from omnijax.chat.model import TALKER, THINKER, VOCODER
    from omnijax.serving.launch import freeze_gc

    started, most = time.perf_counter(), args.max_conversations
    settings: Any = {"for_server": True, "random_weights": not os.path.isdir(args.model), "max_conversations": most}
    chat: Any = omnijax.load_chat(args.model, args.dtype, args.quantize, **settings)
    engine, live = chat.engine, chat.engine.live
    yield "device", jax.local_devices()[0].device_kind
    yield "plan", vars(live.plan) | {"reply_streams": engine.load().slots, "reply_rows": engine.info.context_rows}
    yield "loaded_s", round(time.perf_counter() - started)
    in_turns = [loop for loop in engine.loops if loop.device.stages.keys() & {THINKER, TALKER, VOCODER}]
    engine.loops = [loop for loop in engine.loops if loop not in in_turns]
    chat.warm_up()
    freeze_gc()
    sys.setswitchinterval(0.0001)
    yield "ready_s", round(time.perf_counter() - started)
    yield "admitted_by_time", live.scheduler.paced
    live.scheduler.paced = None  # A load that is too slow is to be measured, and not refused.
    encoders = [name for loop in engine.loops for name in loop.device.graphs]
    yield "graphs", [*live.device.graphs, *["vocoder"] * live.vocoders.has_graphs, *encoders]
    yield from ((f"{name} ms", ms) for name, ms in program_times(live, args.context_rows))

    options = {"context_rows": args.context_rows, "sliding_window_mode": args.window}
    with contextlib.closing(chat.conversations.open(chat.conversations.options({}), None, print)) as conversation:
        yield "see a frame ms", median_ms(functools.partial(conversation.see, [camera_frame()]), 5)
    yield "1 conversation", run_load(chat, 1, min(args.seconds, 2 * TURN_UNITS + 4), options)
    for count in args.conversations:
        yield f"{count} conversations", run_load(chat, count, args.seconds, options)
    for count in args.with_frames:
        yield f"{count} conversations with frames", run_load(chat, count, args.seconds, options, frames=True)
    yield "peak_device_gb", round((runtime.peak_bytes() or 0) / 1e9, 1)


def main() -> None:
    """Prints the figures, and keeps the JSON file up to date with them."""
    from omnijax.backend import runtime
    from omnijax.backend.cuda import driver

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="minicpm-o", help="an alias for random weights, or a checkpoint's folder")
    parser.add_argument("--dtype")
    parser.add_argument("--quantize")
    parser.add_argument("--card-gb", type=float, default=80, help="a larger card is held to this much")
    parser.add_argument("--max-conversations", type=int, help="as for a server")
    parser.add_argument("--conversations", type=int, nargs="*", default=[40, 56])
    parser.add_argument("--with-frames", type=int, nargs="*", default=[20, 40])
    parser.add_argument("--window", default="basic", choices=["basic", "context"])
    parser.add_argument("--context-rows", type=int, default=4000)
    parser.add_argument("--seconds", type=int, default=16, help="of each load")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("omnijax").setLevel(logging.INFO)
    if runtime.visible_cards():
        total_gb = driver.card_memory(0)[1] / 1e9
        os.environ["XLA_CLIENT_MEM_FRACTION"] = f"{(min(args.card_gb, total_gb) - _DRIVER_GB) / total_gb:.4f}"
    results = {name: value for name, value in vars(args).items() if name != "json"}
    try:
        for name, value in figures(args):
            results |= shown(name, value)
            if args.json:
                args.json.write_text(json.dumps(results, indent=2) + "\n")
    finally:
        report(results, args.json)


if __name__ == "__main__":
    main()
