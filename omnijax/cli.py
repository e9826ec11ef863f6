"""The command line. Each command imports what it needs when it runs, so that --help answers at once."""

import importlib.metadata
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from omnijax.errors import InputError, OmnijaxError

logger = logging.getLogger(__name__)
app = typer.Typer(
    help="MOSS-TTS speech models in JAX.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)

Model = Annotated[
    str | None,
    typer.Option("--model", "-m", help="An alias (demo, the default, or local), a hub id, or a folder."),
]
Codec = Annotated[str | None, typer.Option(help="A hub id or folder, in place of the codec that the model names.")]
Dtype = Annotated[str | None, typer.Option(help="float32 or bfloat16. By default bfloat16 on a GPU, else float32.")]
Quantize = Annotated[
    str | None, typer.Option(help="fp8: 8-bit products in the backbone. Less exact; faster on Hopper.")
]
RandomWeights = Annotated[
    str | None, typer.Option(help="In place of --model: random weights at this model's published sizes (local).")
]


def _show_version(asked: bool) -> None:
    if asked:
        print(importlib.metadata.version("omnijax"))
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def say(
    text: Annotated[str | None, typer.Argument(help="What to say. Read from standard input if left out.")] = None,
    model: Model = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .wav, .mp3 or .pcm file.")] = Path("speech.wav"),
    ref_audio: Annotated[Path | None, typer.Option(help="A clip of the voice to use.")] = None,
    ref_text: Annotated[str | None, typer.Option(help="The clip's transcript, to continue from it.")] = None,
    language: Annotated[str | None, typer.Option(help="A name or an ISO code, such as French or fr.")] = None,
    instructions: Annotated[str | None, typer.Option(help="How to speak.")] = None,
    duration: Annotated[float | None, typer.Option(min=0, max=86400, help="Wanted seconds: a hint.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the speech repeatable.")] = None,
    max_frames: Annotated[int | None, typer.Option(min=1, help="Cuts the speech off; a frame is 80 ms.")] = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    codec: Codec = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
) -> None:
    """Speak a text into an audio file."""
    from omnijax.audio.writing import file_format_of
    from omnijax.options import Options, checked_options
    from omnijax.text.languages import language_name

    language = language_name(language)
    text = _standard_input() if text is None else text
    options = Options(ref_text=ref_text, language=language, instructions=instructions, seed=seed, max_frames=max_frames)
    options.update(Options(temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty))
    # What can be checked without the model is checked before the wait for it.
    checked_options(options)
    file_format_of(output)
    if not text.strip():
        raise InputError('there is no text to speak; try: omnijax say "Hello."')
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise InputError(f"cannot write {output}: it must be a file in a folder that exists and is writable")
    if ref_audio and not ref_audio.exists():
        raise InputError(f"the reference {ref_audio} does not exist")
    if ref_audio and output.exists() and output.samefile(ref_audio):
        raise InputError(f"{output} is the reference, and would be overwritten; choose another --output")

    from omnijax.loading import load

    tts = load(model, codec, dtype, max_streams=1, quantize=quantize)
    if duration and duration > 0:
        options["duration_frames"] = max(1, int(duration * tts.sample_rate / tts.codec.hop))
    logger.info("Speaking. The first run compiles, and later ones are quicker")
    speech = tts.speak(text, ref_audio, **options)
    speech.save(output)
    if speech.finish_reason == "length":
        logger.warning("The speech was cut off after %d frames", len(speech.frames))
    logger.info("Wrote %s: %.1f s, seed %d", output, speech.audio.shape[1] / speech.sample_rate, speech.seed)


@app.command()
def serve(
    model: Model = None,
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    max_streams: Annotated[
        int | None, typer.Option(min=1, help="Requests at once. By default what fits, up to 256 (GPU) or 8 (CPU).")
    ] = None,
    max_queue: Annotated[int, typer.Option(min=0, help="Requests that may wait; more are answered 429.")] = 1024,
    codec: Codec = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    random_weights: RandomWeights = None,
) -> None:
    """Serve OpenAI's speech API."""
    from omnijax.serving import server

    server.serve(
        model,
        codec,
        dtype,
        host=host,
        port=port,
        max_streams=max_streams,
        max_queue=max_queue,
        random_weights=random_weights,
        quantize=quantize,
    )


@app.command()
def convert(
    source: Annotated[str, typer.Argument(help="An alias, a hub id, or a folder in the published layout.")],
    dest: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    codec: Codec = None,
) -> None:
    """Copy a model and its codec into one self-contained Orbax checkpoint."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # Nothing is computed, so the GPU is left to others.
    from rich import console, progress

    from omnijax.convert import conversion

    signals: list[int] = []
    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    bar = progress.Progress("Converting", *columns, console=console.Console(stderr=True))
    task = bar.add_task("")

    def show(done: int, total: int) -> None:
        # From here on there are files to clean up, which is safe only between shards.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: signals.append(number))
        if signals:
            raise typer.Exit(128 + signals[0])
        if not bar.console.is_terminal and 10 * done // total > 10 * bar.tasks[task].completed // total:
            logger.info("Converted %d%% of %.1f MB", 100 * done // total, total / 1e6)
        bar.update(task, completed=done, total=total)
        if bar.console.is_terminal:
            bar.start()

    try:
        conversion.convert(source, dest, codec, show)
    finally:
        if bar.live.is_started:
            bar.stop()
    logger.info("Wrote %s", dest)


@app.command()
def bench(
    model: Model = None,
    streams: Annotated[str | None, typer.Option(help="Requests at once, such as 1,64,128. By default 1,64.")] = None,
    workload: Annotated[
        str | None, typer.Option(help="One or more of standard (the default), continuation, uncached and long.")
    ] = None,
    runs: Annotated[
        str | None,
        typer.Option(help="In place of those two: workload, streams and perhaps requests, as in standard:1,long:8:16."),
    ] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, help="In each run. By default 8 a stream and at least 1088; 32 for one stream.")
    ] = None,
    references: Annotated[int, typer.Option(min=0, help="Different voices to clone; 0 sends none.")] = 666,
    json_path: Annotated[Path | None, typer.Option("--json", help="A file for the results.")] = None,
    url: Annotated[str | None, typer.Option(help="A running server. Without it, the benchmark starts one.")] = None,
    profile: Annotated[
        str, typer.Option(help="What is at --url: omnijax, vllm-omni, sglang-omni or openai.")
    ] = "omnijax",
    api_key: Annotated[str | None, typer.Option(help="Sent to --url as a bearer token.")] = None,
    sample_rate: Annotated[int | None, typer.Option(min=1, help="Of the PCM, in place of the profile's.")] = None,
    channels: Annotated[int | None, typer.Option(min=1, help="Of the PCM, in place of the profile's.")] = None,
    timeout: Annotated[float, typer.Option(help="A request fails when nothing comes for this many seconds.")] = 120,
    max_streams: Annotated[int | None, typer.Option(min=1, help="As for serve.")] = None,
    codec: Codec = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    random_weights: RandomWeights = None,
) -> None:
    """Measure a server's throughput and latency under load."""
    from omnijax.bench import command
    from omnijax.bench.workload import parse_runs

    flags = {"--model": model, "--codec": codec, "--dtype": dtype, "--quantize": quantize}
    flags |= {"--max-streams": str(max_streams) if max_streams else None, "--random-weights": random_weights}
    settings = command.Settings(
        parse_runs(runs, workload, streams, requests),
        serve={flag: value for flag, value in flags.items() if value is not None},
        url=url,
        profile=profile,
        api_key=api_key,
        sample_rate=sample_rate,
        channels=channels,
        references=references,
        timeout_s=timeout,
        json_path=json_path,
    )
    if not command.benchmark(settings):
        raise OmnijaxError("some requests failed")


def main() -> None:
    """Runs a command. A failure that is no bug is one line, with no traceback."""
    # A KeyboardInterrupt can be swallowed by JAX's callbacks, or abort inside its imports. This ends the process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    package_logger = logging.getLogger("omnijax")
    package_logger.addHandler(logging.StreamHandler())
    package_logger.setLevel(logging.INFO)
    package_logger.propagate = False
    try:
        app(prog_name="omnijax")
    except (OmnijaxError, OSError) as error:
        sys.exit(f"omnijax: {error}")


def _standard_input() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    data = sys.stdin.buffer.read()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not UTF-8 (byte {error.start}); save the text as UTF-8") from None
    return text.replace("\r\n", "\n").strip()
