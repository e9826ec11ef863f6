"""Defines the flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        "-m",
        help="A hub id, a folder, or an alias: demo (the default), local, nano, audio8, realtime, tts, ttsd, "
        "sound-effect, voice-generator. A server also takes whisper-base, qwen-omni-3b, qwen-omni-7b and minicpm-o.",
    ),
]
Codec = Annotated[str | None, typer.Option(help="A hub id or folder, in place of the codec that the model names.")]
Variant = Annotated[
    str | None, typer.Option(help="For a Delay model: tts, tts_v1_5, ttsd, sound_effect or voice_generator.")
]
Dtype = Annotated[str | None, typer.Option(help="float32 or bfloat16. By default bfloat16 on a GPU, else float32.")]
Quantize = Annotated[
    str | None,
    typer.Option(
        help="int8: 8-bit weights, which need less memory on any device. "
        "fp8: 8-bit products in the backbone; less exact, and faster on Hopper."
    ),
]
VoicesDir = Annotated[
    Path | None, typer.Option(help="The folder of named voices. By default ~/.local/share/omnijax/voices.")
]
RandomWeights = Annotated[
    str | None, typer.Option(help="In place of --model: random weights at this alias's published sizes.")
]
Normalize = Annotated[
    bool | None,
    typer.Option(
        "--normalize/--no-normalize",
        help="Speaks numbers, dates, money and units as words, and drops Markdown and emoji. "
        "By default the text is cleaned as the model's authors clean it.",
    ),
]
Pronunciations = Annotated[
    Path | None, typer.Option(help="A file of words and their respellings: a table of two columns, or JSON.")
]
Transcriber = Annotated[
    str | None, typer.Option(help="The model that finds word times and transcripts, such as whisper-small.")
]
