"""Checks a model and copies it into the converted format, for `omnijax convert`."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.store import check_destination, write_store
from omnijax.convert.table import NameTable
from omnijax.errors import CheckpointError
from omnijax.families.pairing import checked_pair
from omnijax.families.registry import checked_table, family_of, with_side_parts, with_variant
from omnijax.families.sources import Source, open_source, with_codec


def convert(
    source: Source,
    destination: Source,
    codec: Source | None = None,
    progress: Callable[[int, int], None] | None = None,
    variant: str | None = None,
) -> None:
    """Converts a talker with its codec, or another model alone. `progress` is told the bytes done and the total."""
    folder = Path(os.path.expanduser(destination))
    check_destination(folder)
    parts = open_source(source, every_file=True)
    if "talker" in parts:
        parts["talker"] = with_variant(parts["talker"], variant)
        parts["talker"].tokenizer_file()
        parts = with_codec(parts, source, codec, every_file=True)
        tables = dict(zip(("talker", "codec"), checked_pair(parts["talker"], parts["codec"]), strict=True))
        if parts["codec"].is_bundled:
            parts = {"talker": with_codec_file(parts["talker"], parts["codec"])}
    elif codec is not None or variant is not None:
        raise CheckpointError(f"{os.fspath(source)} is itself a {min(parts)}, so it takes no --codec or --variant")
    else:
        tables = {role: checked_table(part) for role, part in parts.items()}
        for role, part in parts.items():
            with_side_parts(part, tables[role])
    parts = {role: _in_loading_order(part, tables[role]) for role, part in parts.items()}

    total = sum(info.num_bytes for part in parts.values() for info in part.tensors.values())
    done = 0

    def advance(num_bytes: int) -> None:
        nonlocal done
        done += num_bytes
        if progress:
            progress(done, total)

    advance(0)
    write_store(folder, parts, advance)


def with_codec_file(talker: Checkpoint, codec: Checkpoint) -> Checkpoint:
    """Returns a talker with a bundled codec among its files. Kept as it is, that file can be exported bit for bit."""
    bundled = family_of(codec.config).bundled_codec
    assert bundled
    path = codec.file(bundled.file(codec.config))
    return dataclasses.replace(talker, files={**talker.files, bundled.file(talker.config): path})


def _in_loading_order(checkpoint: Checkpoint, table: NameTable) -> Checkpoint:
    """Returns the checkpoint with its tensors in the order in which the table reads them, and unused ones last."""
    names = [*table.required, *checkpoint.tensors]
    return dataclasses.replace(checkpoint, tensors={name: checkpoint.tensors[name] for name in names})
