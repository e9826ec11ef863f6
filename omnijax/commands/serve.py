"""`omnijax serve`."""

from typing import Annotated

import typer

from omnijax.commands.flags import Codec, Dtype, Model, Quantize, RandomWeights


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
