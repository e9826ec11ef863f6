"""Times a model that chats, with random weights, beside transformers on the same device. It needs no network.

A prompt has 200 rows, and its reply 40 tokens and 10 s of speech. Each side runs in a process of its own, one after
the other, and prints every figure as it comes. omnijax runs as in a server, but without HTTP.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import queue
import random
import statistics
import string
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import report
from omnijax.bench import figures
from omnijax.bench.client import Reply

PROMPT_ROWS, TOKENS, CODES = 200, 40, 500
_LENGTHS = {"max_tokens": TOKENS, "min_tokens": TOKENS, "max_codes": CODES}
_SHOWN = ("audio_s_per_s", "first_audio_ms", "stalled")


def shown(name: str, value: Any) -> dict[str, Any]:
    """Prints a figure, and returns it under its name."""
    print(json.dumps({name: value}), flush=True)
    return {name: value}


def median_ms(run: Callable[[], object], times: int) -> float:
    """Returns the median time of some calls, after one that is not counted."""
    taken = []
    for _ in range(1 + times):
        started = time.perf_counter()
        run()
        taken.append(time.perf_counter() - started)
    return round(1000 * statistics.median(taken[1:]), 2)


def closed_loop(chat: Any, make_messages: Callable[[], Any], streams: int, requests: int) -> dict[str, Any]:
    """Keeps `streams` replies going until `requests` have ended, each with a player that may run dry."""
    from omnijax.chat.model import VOCODER
    from omnijax.engine.request import Chunk, Failed

    events, replies, started = queue.SimpleQueue[Any](), list[Reply](), time.perf_counter()

    def begin() -> None:
        messages = make_messages()
        replies.append(reply := Reply(chat.sample_rate, 1, time.perf_counter()))
        turn = chat.turns.turn(messages, chat.turns.options(_LENGTHS), streamed=True)
        chat.engine.submit(turn.request, lambda event: events.put((reply, event, time.perf_counter())))

    for _ in range(streams):
        begin()
    for _ in range(requests):
        while isinstance((arrival := events.get())[1], Chunk):
            if arrival[1].stage == VOCODER:
                arrival[0].record_audio(2 * arrival[1].items.size, arrival[2])
        reply, event, now = arrival
        if isinstance(event, Failed):
            raise event.error
        if [len(each.frames) for each in event.results.values()] != [TOKENS, CODES]:
            raise RuntimeError("a reply does not have all of its tokens and codes")
        reply.total_s = now - reply.started
        if len(replies) < requests:
            begin()
    return figures.summary(replies, time.perf_counter() - started, 0)


def ours(args: argparse.Namespace) -> dict[str, Any]:
    """Times each step with no rows in it, one stream, many streams, a whole reply, and a prompt with media."""
    import omnijax
    from omnijax.backend import runtime
    from omnijax.serving.launch import freeze_gc

    started, rng = time.perf_counter(), np.random.default_rng(0)
    runtime.claim_free_gpu_memory()
    chat: Any = omnijax.load_chat(
        args.model, args.dtype, args.quantize, max_streams=max(args.streams), for_server=True, random_weights=True
    )
    results = shown("loaded_s", round(time.perf_counter() - started))
    chat.warm_up()
    freeze_gc()
    devices = {name: loop.device for loop in chat.engine.loops for name in loop.device.plan}
    results |= shown("ready_s", round(time.perf_counter() - started))
    results |= shown("graphs", [name for name, device in devices.items() if name in device.graphs])

    def messages(words: int, *media: dict[str, Any]) -> list[dict[str, Any]]:
        text = " ".join(random.choices(string.ascii_letters, k=words))  # so that no cache helps
        return [{"role": "system", "content": text}, {"role": "user", "content": [*media, "a"]}]

    words = PROMPT_ROWS - chat.turns.turn(messages(0), chat.turns.options({}), streamed=True).prompt_tokens
    closed_loop(chat, lambda: messages(words), 1, 1)
    for streams in args.streams:
        summary = closed_loop(chat, lambda: messages(words), streams, max(3 * streams, 5))
        results |= shown(f"{streams} streams", {name: summary[name] for name in _SHOWN})
    for name, device in devices.items():
        steps = {
            str(shape): median_ms(lambda: device.run(name, [], *shape).block_until_ready(), 3)  # noqa: B023
            for shape in device.plan[name].shapes
        }
        results |= shown(f"empty {name} step ms", steps)
    results |= shown("whole_reply_ms", median_ms(lambda: chat.reply(messages(words), **_LENGTHS), 3))

    def with_media() -> list[dict[str, Any]]:
        clip = rng.uniform(-0.1, 0.1, 30 * 16000).astype(np.float32), 16000
        image = rng.integers(256, size=(768, 1024, 3), dtype=np.uint8)
        return messages(words, {"type": "audio", "audio": clip}, {"type": "image", "image": image})

    closed_loop(chat, with_media, 1, 1)
    first = closed_loop(chat, with_media, 1, 3)["first_audio_ms"]["p50"]
    results |= shown("first_audio_ms with 30 s of audio and a 1024x768 image", first)
    return results | shown("peak_device_gb", round((runtime.peak_bytes() or 0) / 1e9, 1))


def theirs(args: argparse.Namespace, config: dict[str, Any]) -> dict[str, Any]:
    """Times `generate` with PyTorch's fused attention. It keeps token2wav in float32, as it always does."""
    import torch
    import transformers

    from omnijax.verification.pytorch.qwen_omni import keep_talkers_mask

    transformers.logging.set_verbosity_error()
    device, dit = "cuda" if torch.cuda.is_available() else "cpu", config["token2wav_config"]["dit_config"]
    dit |= {"hidden_size": dit["dim"], "num_hidden_layers": dit["depth"], "num_attention_heads": dit["heads"]}
    config["talker_config"]["embedding_size"] = config["thinker_config"]["text_config"]["hidden_size"]
    config["thinker_config"]["vision_start_token_id"] = 151652  # Some releases of transformers have no default.
    with torch.device(device):
        model = transformers.Qwen2_5OmniForConditionalGeneration._from_config(
            transformers.Qwen2_5OmniConfig(**config), dtype=getattr(torch, args.dtype), attn_implementation="sdpa"
        ).eval()
        speaker = {"bos_token": 1, "cond": torch.randn(1, dit["enc_emb_dim"]), "ref_mel": torch.randn(1, 400, 80)}
        model.speaker_map["Chelsie"], ids = speaker, torch.randint(50, (1, PROMPT_ROWS))
    keep_talkers_mask(model)
    # Random weights may draw an id that is no code.
    model.token2wav.register_forward_pre_hook(lambda _, given: (given[0] % dit["num_embeds"],))

    def run(tokens: int = TOKENS, codes: int = CODES) -> None:
        text, audio = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            thinker_max_new_tokens=tokens,
            talker_max_new_tokens=codes,
            talker_min_new_tokens=codes,
        )
        if (text.shape[1], len(audio.cpu())) != (PROMPT_ROWS + tokens, 480 * codes):
            raise RuntimeError("the reply does not have all of its tokens and codes")

    print(f"transformers {transformers.__version__} runs on {device}", flush=True)
    run(4, 24)
    times = []
    for _ in range(2):  # The first meets new shapes, so the quicker counts.
        started = time.perf_counter()
        run()
        times.append(round(1000 * (time.perf_counter() - started)))
        shown("transformers' whole_reply_ms", times[-1])
    return {"whole_reply_ms": min(times)}


def in_a_process(function: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    """Calls a function in a new process, whose end frees the device."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    """Times both sides, and reports how many times as fast omnijax makes a whole reply."""
    from omnijax.families.registry import RANDOM_CHATS

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="qwen-omni-7b", choices=list(RANDOM_CHATS))
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--quantize")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--alone", action="store_true", help="leaves transformers out")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    results = {"model": args.model, "dtype": args.dtype, "quantize": args.quantize, "omnijax": in_a_process(ours, args)}
    try:
        if not args.alone:
            results["transformers"] = in_a_process(theirs, args, RANDOM_CHATS[args.model].config)
            times = (results[side]["whole_reply_ms"] for side in ("transformers", "omnijax"))
            results["speed_up"] = round(next(times) / next(times), 2)
    finally:
        report(results, args.json)


if __name__ == "__main__":
    main()
