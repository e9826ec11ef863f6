"""Defines `omnijax bench`, which measures a server under load."""

from pathlib import Path
from typing import Annotated

import typer

from omnijax.cli.flags import Codec, Dtype, Model, Quantize, RandomWeights, Variant
from omnijax.errors import OmnijaxError


def bench(
    model: Model = None,
    streams: Annotated[str | None, typer.Option(help="Requests at once, such as 1,64,128. By default 1,64.")] = None,
    workload: Annotated[
        str | None,
        typer.Option(
            help="One or more of standard (the default), continuation, uncached, long, voices, voices-continuation "
            "and neighbours; for a model that chats, chat and chat-media; in full duplex, duplex and duplex-video."
        ),
    ] = None,
    runs: Annotated[
        str | None,
        typer.Option(help="In place of those two: workload, streams and perhaps requests, as in standard:1,long:8:16."),
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="In each run. By default 8 a stream and at least 1088; 32 for one stream. "
            "For calls, the seconds of each: 120.",
        ),
    ] = None,
    references: Annotated[int, typer.Option(min=0, help="Different voices to clone; 0 sends none.")] = 666,
    field: Annotated[
        list[str] | None, typer.Option(help="NAME=TEXT to send with every request, such as instructions=Calm.")
    ] = None,
    formats: Annotated[
        str | None,
        typer.Option("--format", help="One or more of pcm (the default), mp3, opus, aac and flac, for every run."),
    ] = None,
    json_path: Annotated[Path | None, typer.Option("--json", help="A file for the results.")] = None,
    url: Annotated[str | None, typer.Option(help="A running server. Without it, the benchmark starts one.")] = None,
    profile: Annotated[
        str, typer.Option(help="What is at --url: omnijax, vllm-omni, sglang-omni or openai.")
    ] = "omnijax",
    api_key: Annotated[str | None, typer.Option(help="Sent to --url as a bearer token.")] = None,
    sample_rate: Annotated[int | None, typer.Option(min=1, help="Of the PCM, in place of the profile's.")] = None,
    channels: Annotated[int | None, typer.Option(min=1, help="Of the PCM, in place of the profile's.")] = None,
    frame_ms: Annotated[
        float | None,
        typer.Option(min=1, max=1000, help="The model's frame, if the server does not say. 80 by default."),
    ] = None,
    timeout: Annotated[float, typer.Option(help="A request fails when nothing comes for this many seconds.")] = 120,
    max_streams: Annotated[int | None, typer.Option(min=1, help="As for serve.")] = None,
    codec: Codec = None,
    variant: Variant = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    random_weights: RandomWeights = None,
    workers: Annotated[int | None, typer.Option(min=0, help="As for serve.")] = None,
    encoders: Annotated[int | None, typer.Option(min=0, help="As for serve.")] = None,
    word_timestamps: Annotated[
        bool, typer.Option("--word-timestamps", help="Asks for word times in every request, and so for events.")
    ] = False,
    transcriber: Annotated[str | None, typer.Option(help="As for serve. Word times imply whisper-base.")] = None,
    max_conversations: Annotated[int | None, typer.Option(min=0, help="As for serve.")] = None,
) -> None:
    """Measure a server's throughput and latency under load."""
    from omnijax.bench import command
    from omnijax.bench.workload import parse_runs

    flags = {"--model": model, "--codec": codec, "--dtype": dtype, "--quantize": quantize, "--variant": variant}
    flags |= {"--max-streams": str(max_streams) if max_streams else None, "--random-weights": random_weights}
    flags["--workers"] = None if workers is None else str(workers)
    flags["--encoders"] = None if encoders is None else str(encoders)
    flags["--max-conversations"] = None if max_conversations is None else str(max_conversations)
    flags["--transcriber"] = transcriber or ("whisper-base" if word_timestamps and url is None else None)
    settings = command.BenchSettings(
        parse_runs(runs, workload, streams, requests),
        serve={flag: value for flag, value in flags.items() if value is not None},
        url=url,
        profile=profile,
        api_key=api_key,
        sample_rate=sample_rate,
        channels=channels,
        references=references,
        timeout_s=timeout,
        frame_s=frame_ms and frame_ms / 1000,
        json_path=json_path,
        fields=command.parse_fields(field or []),
        formats=() if formats is None else tuple(name.strip() for name in formats.split(",")),
        word_timestamps=word_timestamps,
    )
    if not command.benchmark(settings):
        raise OmnijaxError("some requests failed")
