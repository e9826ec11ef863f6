"""Opens the talker that training starts from: a checkpoint, or only its config and tokenizer."""

import dataclasses
import functools
import hashlib
import json
import os
from pathlib import Path

import numpy as np

from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.store import is_store
from omnijax.convert.table import NameTable
from omnijax.errors import CheckpointError
from omnijax.families.registry import checked_table, family_of, prompts_of, with_variant
from omnijax.families.sources import ALIASES, check_role, named_codec, open_source, part_of, with_codec
from omnijax.models.interfaces import TalkerModel
from omnijax.speech.prompt import PromptBuilder


@dataclasses.dataclass(frozen=True)
class Base:
    """Holds the talker that training starts from, and says where its codec is."""

    talker: Checkpoint  # with no tensors, if there is only a config
    table: NameTable[TalkerModel]
    codec: Checkpoint | str | None  # given or converted with it; None means the one that it names

    def prompts(self) -> PromptBuilder:
        """Returns the prompt builder that serving uses for this talker."""
        return prompts_of(self.talker, self.table.abstract("float32"))

    def open_codec(self) -> Checkpoint:
        """Opens the talker's codec, and downloads it if need be."""
        if isinstance(self.codec, Checkpoint):
            return self.codec
        return with_codec({"talker": self.talker}, self.talker.name, self.codec)["codec"]

    def codec_to_keep(self) -> Checkpoint | None:
        """Returns the codec that a trained model must carry because it could not find it by name, or None."""
        try:
            if self.codec is None and not isinstance(named_codec(self.talker), Path):
                return None
        except CheckpointError:  # Training itself needs no codec.
            return None
        return self.open_codec()


def open_base(model: str, codec: str | None = None, variant: str | None = None) -> Base:
    """Opens the talker to train. `model` is what `-m` takes, or a config.json or its folder with no weights."""
    path = Path(os.path.expanduser(ALIASES.get(model, model)))
    folder = path.parent if path.is_file() else path
    has_weights = is_store(path) or any(path.glob("*.safetensors*")) or any(path.glob("*.bin"))
    if (path.is_file() and path.suffix == ".json") or ((path / "config.json").is_file() and not has_weights):
        # Its folder may hold anything, such as the clips, so only the files that belong to a model are taken.
        files = {file.name: file for file in sorted(folder.iterdir()) if file.is_file() and _is_model_file(file.name)}
        files["config.json"] = path if path.is_file() else path / "config.json"
        config = ConfigFile.read(files["config.json"])
        if (bundled := family_of(config).bundled_codec) and (folder / bundled.file(config)).is_file():
            files[bundled.file(config)] = folder / bundled.file(config)
        parts = {"talker": Checkpoint(str(folder), files, {}, {}, dict[str, np.ndarray]().__getitem__)}
    else:
        parts = open_source(model, every_file=True, check=functools.partial(_check_is_talker, model))
    _check_is_talker(model, (talker := part_of(parts, "talker", model)).config)
    table = checked_table(talker) if talker.tensors else family_of(talker.config).table(talker.config, ())
    return Base(with_variant(talker, variant), table, codec or parts.get("codec"))


def fingerprint(checkpoint: Checkpoint, *, weights: bool = True) -> str:
    """Returns a digest of a model's config and a sample of its tensors. Moving or converting it changes nothing."""
    digest = hashlib.sha256(json.dumps(checkpoint.config.values, sort_keys=True).encode())
    names = sorted(checkpoint.tensors) if weights else []
    for name in names[:: max(1, len(names) // 7) | 1]:
        digest.update(checkpoint.read(name).tobytes())
    return digest.hexdigest()[:16]


def _check_is_talker(model: str, config: ConfigFile) -> None:
    check_role([family_of(config).role], "talker", model)


def _is_model_file(name: str) -> bool:
    tokens = name.startswith(("token", "added_tokens", "special_tokens", "chat_template", "vocab.", "merges."))
    return tokens or name.endswith("_config.json") or (name.endswith(".py") and ("moss" in name or "_decoder" in name))
