"""Defines `omnijax export`, which writes a model in the published layout."""

import logging
import os
from pathlib import Path
from typing import Annotated

import typer

from omnijax.backend.process import deferred_signals
from omnijax.cli.flags import Variant
from omnijax.cli.support import progress_shown

logger = logging.getLogger(__name__)


def export(
    source: Annotated[str, typer.Argument(help="A training run, a converted folder, or any other model.")],
    dest: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    part: Annotated[str | None, typer.Option(help="talker or codec. By default the talker, if there is one.")] = None,
    step: Annotated[int | None, typer.Option(min=1, help="Of a training run: this step's checkpoint.")] = None,
    variant: Variant = None,
) -> None:
    """Write a model in the published safetensors layout, with LoRA merged."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # The GPU is left to others, such as the run itself.
    from omnijax.convert import export as exporting
    from omnijax.convert.store import check_destination
    from omnijax.errors import InputError
    from omnijax.families.registry import family_of, with_variant
    from omnijax.families.sources import open_model, open_source, part_of
    from omnijax.training.run_folder import RunFolder

    if part not in (None, "talker", "codec"):
        raise InputError(f"--part must be talker or codec, not {part!r}")
    dest, run = dest.expanduser(), RunFolder(Path(source))
    check_destination(dest)
    if step or (part != "codec" and run.model_is_behind()):
        parts = {"talker": run.talker(step)}
        logger.info("Exporting the checkpoint of step %d", step or run.saved_steps()[-1])
    else:
        parts = (open_model if part == "codec" else open_source)(source, every_file=True)
    checkpoint = part_of(parts, part or ("talker" if "talker" in parts else min(parts)), source)
    if checkpoint.is_bundled:
        raise InputError(
            f"the codec of {source} is one of its talker's files, and is exported with it; leave --part out"
        )
    if variant or family_of(checkpoint.config).guess_variant(checkpoint):  # The new folder's name may not tell it.
        checkpoint = with_variant(checkpoint, variant)

    done, total = 0, sum(info.num_bytes for info in checkpoint.tensors.values())
    signals = deferred_signals()  # There are files to clean up from here on.

    def advance(num_bytes: int) -> None:
        nonlocal done
        if signals:
            raise typer.Exit(128 + signals[0])
        done += num_bytes
        if total > 10**8:
            show(done // 10**6, total // 10**6, "MB")

    with progress_shown("Exporting") as show:
        exporting.export(checkpoint, dest, advance)
    logger.info("Wrote %s", dest)
    if part is None and len(parts) > 1:
        logger.info("That is the talker. `--part codec` writes its codec")
