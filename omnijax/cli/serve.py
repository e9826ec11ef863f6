"""The command `omnijax serve`."""

import dataclasses
import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from omnijax.cli.flags import (
    Codec,
    Dtype,
    Model,
    Normalize,
    Pronunciations,
    Quantize,
    RandomWeights,
    Variant,
    VoicesDir,
)
from omnijax.cli.support import require_extra
from omnijax.errors import InputError
from omnijax.logs import Level, LogSettings, log_to_stderr


def serve(
    model: Model = None,
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    max_streams: Annotated[
        int | None, typer.Option(min=1, help="Requests at once. By default what fits, up to 256 on a GPU.")
    ] = None,
    max_queue: Annotated[int, typer.Option(min=0, help="Requests that may wait; more are answered 429.")] = 1024,
    max_wait: Annotated[float, typer.Option(min=0, help="Seconds that a request may wait before its 429.")] = 120,
    voices_dir: VoicesDir = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="OMNIJAX_API_KEY", help="Requests under /v1 must send it as a bearer token.")
    ] = None,
    api_keys_file: Annotated[
        Path | None,
        typer.Option(envvar="OMNIJAX_API_KEYS_FILE", help="A TOML file of named keys, read again when it changes."),
    ] = None,
    listen_early: Annotated[
        bool, typer.Option("--listen-early", help="Opens the port before the model loads. It answers 503 until ready.")
    ] = False,
    drain_timeout: Annotated[
        float, typer.Option(min=0, max=86400, help="Seconds that open requests may go on after SIGTERM.")
    ] = 60,
    log_level: Annotated[Level, typer.Option(case_sensitive=False)] = "info",
    log_format: Annotated[Literal["text", "json"], typer.Option(help="json writes an object on each line.")] = "text",
    compat: Annotated[str, typer.Option(help="Whose defaults to use: openai, vllm-omni or sglang-omni.")] = "openai",
    served_model_name: Annotated[list[str] | None, typer.Option(help="A further name for the model.")] = None,
    allow_path: Annotated[
        list[Path] | None,
        typer.Option("--allow-path", "--allowed-local-media-path", help="A folder whose files a request may name."),
    ] = None,
    allow_url: Annotated[
        list[str] | None,
        typer.Option(
            "--allow-url", "--allowed-media-domains", help="A host, or a URL prefix, that a request may name."
        ),
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="A web site, such as https://example.com, whose pages may call the server.")
    ] = None,
    replicas: Annotated[
        int | None, typer.Option(min=1, help="Engines on Ray Serve, one for each GPU. Needs the ray extra.")
    ] = None,
    ray_address: Annotated[str | None, typer.Option(help="A Ray cluster to join, in place of a local one.")] = None,
    codec: Codec = None,
    variant: Variant = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    random_weights: RandomWeights = None,
    workers: Annotated[
        int | None,
        typer.Option(min=0, max=64, help="Processes that answer HTTP. By default up to 4 a GPU, and 0 on a CPU."),
    ] = None,
    encoders: Annotated[
        int | None,
        typer.Option(
            min=0, max=64, help="Processes that encode audio, for each worker. By default they fill a GPU host's cores."
        ),
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, max=64, help="Cards of this machine to use, with an engine on each.")
    ] = None,
    transcriber: Annotated[
        str | None, typer.Option(help="A model such as whisper-base, which adds transcriptions and word times.")
    ] = None,
    normalize: Normalize = None,
    pronunciations: Pronunciations = None,
    word_timestamps: Annotated[
        bool, typer.Option("--word-timestamps", help="Finds word times unless a request turns them off.")
    ] = False,
    max_conversations: Annotated[
        int | None,
        typer.Option(min=0, help="Calls in full duplex at once. By default as many as can be kept in real time."),
    ] = None,
) -> None:
    """Serve OpenAI's speech, transcription or chat API. Flags that name one thing of a list may be repeated."""
    from omnijax.serving.allow_list import AllowList
    from omnijax.serving.settings import Launch, ServerSettings, compat_named
    from omnijax.text.pronunciation_files import read_pronunciations

    log_to_stderr(log := LogSettings(log_level, log_format))
    if os.environ.get("OMNIJAX_API_KEYS_FILE") == "" and not api_keys_file:
        raise InputError("OMNIJAX_API_KEYS_FILE is empty; name a file, or unset it to serve without those keys")
    if api_key is None:  # Typer takes an empty variable for a missing one, which would open the server.
        api_key = os.environ.get("OMNIJAX_API_KEY")
    allowed = AllowList(allow_path or (), allow_url or ())
    keys_file = api_keys_file and api_keys_file.expanduser().absolute()
    sites = tuple(allow_origin or ())
    settings = ServerSettings(compat_named(compat), api_key, allowed, sites, keys_file, drain_timeout, listen_early)
    respellings = read_pronunciations(pronunciations) if pronunciations else None
    settings = dataclasses.replace(
        settings, normalize=normalize, pronunciations=respellings, word_timestamps=word_timestamps
    )
    launch = Launch(
        model=model,
        codec=codec,
        dtype=dtype,
        variant=variant,
        quantize=quantize,
        random_weights=random_weights,
        max_streams=max_streams,
        max_queue=max_queue,
        max_wait_s=max_wait,
        voices_dir=voices_dir,
        other_names=tuple(served_model_name or ()),
        settings=settings,
        encoders=encoders,
        log=log,
        transcriber=transcriber,
        max_conversations=max_conversations,
    )
    if replicas or ray_address:
        if workers or gpus:
            raise InputError(
                f"--{'gpus' if gpus else 'workers'} cannot go with --replicas, which runs on Ray behind its proxy; "
                "for several cards of one machine, use --gpus alone"
            )
        if listen_early:
            raise InputError("--listen-early cannot go with --replicas, whose port belongs to Ray")
        require_extra("ray")
        from omnijax.serving.cluster import serve_replicas

        serve_replicas(launch, replicas or 1, host, port, ray_address)
    elif gpus:
        from omnijax.serving.server import serve_gpus

        serve_gpus(launch, host, port, gpus, workers)
    else:
        from omnijax.serving.server import serve_one

        serve_one(launch, host, port, workers)
