"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[
    str | None,
    typer.Option("--model", "-m", help="An alias (demo, the default, or local), a hub id, or a folder."),
]
Codec = Annotated[str | None, typer.Option(help="A hub id or folder, in place of the codec that the model names.")]
Dtype = Annotated[str | None, typer.Option(help="float32 or bfloat16. By default bfloat16 on a GPU, else float32.")]
Quantize = Annotated[
    str | None, typer.Option(help="fp8: 8-bit products in the backbone. Less exact; faster on Hopper.")
]
VoicesDir = Annotated[
    Path | None, typer.Option(help="The folder of named voices. By default ~/.local/share/omnijax/voices.")
]
RandomWeights = Annotated[
    str | None, typer.Option(help="In place of --model: random weights at this model's published sizes (local).")
]
