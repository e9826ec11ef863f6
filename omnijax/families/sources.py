"""Turns what a user calls a model (an alias, a folder or a hub id) into checkpoints."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.published import open_bundled, open_folder, open_hub
from omnijax.convert.store import is_store, open_store
from omnijax.errors import CheckpointError
from omnijax.families.pairing import codec_name
from omnijax.families.registry import HUB_ALIASES, family_of

Source = str | os.PathLike[str]

Check = Callable[[ConfigFile], None]
"""Raises if a model with this config.json is of no use to the caller."""

ALIASES = {"demo": str(Path(__file__).absolute().parent.parent / "demo"), **HUB_ALIASES}

_USES = {
    "talker": "it speaks, with `omnijax say` or omnijax.load",
    "transcriber": "it listens, with `omnijax transcribe` or omnijax.load_transcriber",
    "chat": "it answers messages, with `omnijax chat` or omnijax.load_chat",
}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def open_source(source: Source, *, every_file: bool = False, check: Check | None = None) -> dict[str, Checkpoint]:
    """Opens the checkpoints in `source` itself, by role. Only a converted folder has two: "talker" and "codec".

    On the hub, a config.json that cannot be used, or that `check` refuses, raises before any weights are downloaded.
    """

    def needed_files(config: ConfigFile) -> tuple[str, ...]:
        family_of(config).table(config, ())
        if check:
            check(config)
        bundled = family_of(config).bundled_codec
        return (*family_of(config).files, *([bundled.file(config)] if bundled and every_file else ()))

    name = ALIASES.get(source, source) if isinstance(source, str) else os.fspath(source)
    folder = Path(os.path.expanduser(name))
    if is_store(folder):
        return open_store(folder)
    if name and folder.is_dir():
        checkpoint = open_folder(folder)
    elif folder.is_file():
        raise CheckpointError(f"{name} is a file; pass the folder that holds config.json and the weights")
    elif isinstance(source, str) and _HUB_ID.fullmatch(name):
        checkpoint = open_hub(name, needed_files, every_file=every_file)
    else:
        raise CheckpointError(f"{name!r} is not a folder, a hub id (owner/name) or an alias ({', '.join(ALIASES)})")
    return {family_of(checkpoint.config).role: checkpoint}


def open_part(source: Source, role: str, *, every_file: bool = False) -> Checkpoint:
    """Opens the checkpoint of one role in `source`. A hub's model of another role is not downloaded."""

    def check(config: ConfigFile) -> None:
        family = family_of(config)
        check_role([family.role, *["codec"] * bool(family.bundled_codec)], role, source)

    parts = open_source(source, every_file=every_file, check=check)
    return part_of(_with_bundled_codec(parts) if role == "codec" else parts, role, source)


def roles_of(source: Source) -> list[str]:
    """Returns the roles of the checkpoints in `source`. Of a model on the hub, only config.json is downloaded."""

    class FoundError(Exception):
        pass

    def stop_at(config: ConfigFile) -> None:
        raise FoundError(family_of(config).role)

    try:
        return list(open_source(source, check=stop_at))
    except FoundError as found:
        return list(found.args)


def open_model(source: Source, codec: Source | None = None, *, every_file: bool = False) -> dict[str, Checkpoint]:
    """Opens the checkpoints in `source` by role. A talker comes with `codec` if given, else with its own codec."""
    return with_codec(open_source(source, every_file=every_file), source, codec, every_file=every_file)


def with_codec(
    parts: dict[str, Checkpoint], source: Source, codec: Source | None = None, *, every_file: bool = False
) -> dict[str, Checkpoint]:
    """Returns `parts` with a talker's codec: `codec` if given, else the one already there, else the one it names."""
    parts = dict(parts if codec is not None else _with_bundled_codec(parts))
    if "talker" in parts and (codec is not None or "codec" not in parts):
        codec = named_codec(parts["talker"]) if codec is None else codec
        try:
            parts["codec"] = open_part(codec, "codec", every_file=every_file)
        except CheckpointError as error:
            raise CheckpointError(f"the codec of {os.fspath(source)} (--codec sets it): {error}") from None
    return parts


def _with_bundled_codec(parts: dict[str, Checkpoint]) -> dict[str, Checkpoint]:
    """Returns `parts` with the codec that lies among the talker's files, if it has one there and no other."""
    if "codec" in parts or "talker" not in parts or not (bundled := family_of(parts["talker"].config).bundled_codec):
        return parts
    return {**parts, "codec": open_bundled(parts["talker"], bundled.file(parts["talker"].config))}


def part_of(parts: dict[str, Checkpoint], role: str, source: Source) -> Checkpoint:
    """Returns the checkpoint of `role`: "talker", "codec", "transcriber" or "chat". Raises if `source` has none."""
    check_role(list(parts), role, source)
    return parts[role]


def check_role(roles: list[str], role: str, source: Source) -> None:
    """Raises unless `role` is among the `roles` that `source` has, and says what it is good for."""
    if role not in roles:
        use = next((f"; {_USES[own]}" for own in roles if own in _USES and role in _USES), "")
        own, needed = (" and ".join(each).replace("chat", "chat model") for each in (roles, [role]))
        raise CheckpointError(f"{os.fspath(source)} is a {own}, and a {needed} is needed here{use}")


def named_codec(talker: Checkpoint) -> Source:
    """Returns the folder or hub id of the codec that a talker's files name, or else its family's default."""
    beside = talker.file("config.json").parent / (name := codec_name(talker))
    if beside.is_dir():
        return beside
    if not _HUB_ID.fullmatch(name):
        raise CheckpointError(f"{talker.name} names {name!r} as its codec, and there is no such folder; pass --codec")
    return name
