"""Manages the folder of a training run: its description, its checkpoints, and the model that they give.

docs/training.md describes the layout. Whatever version a release wrote, every later release must open.
"""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from omnijax.convert.checkpoint import Checkpoint, TensorInfo
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.published import INDEX
from omnijax.convert.store import MANIFEST, is_store, write_store
from omnijax.convert.unloading import tensor_reader
from omnijax.errors import CheckpointError, InputError
from omnijax.families.conversion import with_codec_file
from omnijax.files import replacing
from omnijax.training import checkpoints
from omnijax.training.base import Base, fingerprint, open_base
from omnijax.training.settings import MAY_CHANGE, TrainingSettings, flag
from omnijax.training.weights import load_on_host, merged, weight_shapes

DESCRIPTION, FORMAT_VERSION = "training.json", 1


@dataclasses.dataclass(frozen=True)
class Description:
    """Records what a run trains, on what data, and with which settings."""

    model: str
    model_digest: str
    data_digest: str
    settings: TrainingSettings
    model_step: int | None = None  # of the model in the folder, which a longer run replaces only at its end
    variant: str | None = None  # of a model whose family has several


class RunFolder:
    """Reads and writes a training run's folder. After `write_model` it is also a converted folder, for `-m`."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.abspath(path.expanduser()))

    def description(self) -> Description | None:
        """Returns the run's stored description, or None if no run has begun here."""
        if not (self.path / DESCRIPTION).is_file():
            return None
        stored = ConfigFile.read(self.path / DESCRIPTION)
        if (version := stored.integer("version")) > FORMAT_VERSION:
            raise stored.error(f"format version {version} is newer than this omnijax reads ({FORMAT_VERSION}); upgrade")
        try:
            written: dict[str, Any] = {"variant": None, **stored.values}
            values = {field.name: written[field.name] for field in dataclasses.fields(Description)}
            values["settings"] = TrainingSettings(**values["settings"])
            return Description(**values)
        except (KeyError, TypeError) as error:
            raise stored.error(f"it is damaged ({error})") from None

    def check_free(self) -> None:
        """Refuses a folder that holds anything but a run."""
        if self.path.exists() and not self.description():
            own = (".lock", f".{DESCRIPTION}")
            if not self.path.is_dir() or any(not path.name.startswith(own) for path in self.path.iterdir()):
                raise InputError(f"{self.path} exists and is not a training run; choose a new or empty folder")

    def check_resumable(self, wanted: Description) -> None:
        """Raises if training `wanted` here would overwrite a different run, or a model that has trained for longer."""
        found, saved, has_model = self.description(), self.saved_steps(), is_store(self.path)
        if not (found and (saved or has_model)):
            return
        changes = [
            f"{flag(name)} was {value}"
            for name, value in vars(found.settings).items()
            if name not in MAY_CHANGE and value != getattr(wanted.settings, name)
        ]
        changes += [f"its model was {found.model}, as it was then"] * (found.model_digest != wanted.model_digest)
        changes += [f"--variant was {found.variant}"] * (found.variant != wanted.variant)
        changes += ["its data was different"] * (found.data_digest != wanted.data_digest)
        if changes:
            raise InputError(f"{self.path} holds another run: {'; '.join(changes)}. To start anew, use a new folder")
        if (trained := max([*saved, found.model_step or 0])) > (wanted.settings.steps or 0):
            raise InputError(f"{self.path} has already trained for {trained} steps; ask for at least as many")
        if not saved and trained != wanted.settings.steps:
            raise InputError(
                f"{self.path} holds a finished model, and no checkpoint to go on from. "
                "To train it further, pass it as the model and use a new folder"
            )

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Creates the folder and locks it, to keep a second run out."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another run is training in {self.path}") from None
        with lock:
            yield

    def describe(self, description: Description) -> None:
        """Writes the run's description, in place of any earlier one."""
        text = json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(description)}, indent=1)
        with replacing(self.path / DESCRIPTION) as file:
            file.write(f"{text}\n".encode())

    def saved_steps(self) -> list[int]:
        """Returns the steps that have a complete checkpoint, in order."""
        folder = self.path / "checkpoints"
        return sorted(ocp.utils.checkpoint_steps(folder)) if folder.is_dir() else []

    def model_is_behind(self) -> bool:
        """Returns whether this is a run whose last checkpoint has not been written as its model."""
        if not (description := self.description()):
            return False
        return not is_store(self.path) or self.saved_steps()[-1:] not in ([], [description.model_step])

    def saving(self, keep: int) -> contextlib.AbstractContextManager[Callable[[int, Any], None]]:
        """Returns a context with `save(step, state)`, which keeps the last `keep` checkpoints."""
        return checkpoints.saving(self.path / "checkpoints", keep)

    def restore(self, step: int, shapes: Any) -> Any:
        """Reads the arrays that `shapes` names from the checkpoint of `step`, with the shardings of `shapes`."""
        return checkpoints.restore(self.path / "checkpoints" / str(step), shapes)

    def talker(self, step: int | None = None, base: Base | None = None) -> Checkpoint:
        """Returns the talker after `step` steps, by default the last saved, in the published names with LoRA merged."""
        description, steps = self.description(), self.saved_steps()
        if not description or not steps:
            raise CheckpointError(f"{self.path} is not a training run with a checkpoint")
        if step is not None and step not in steps:
            raise CheckpointError(f"{self.path} has checkpoints of steps {', '.join(map(str, steps))}, not of {step}")
        try:
            base, settings = base or open_base(description.model, variant=description.variant), description.settings
        except CheckpointError as error:
            advice = f'if it has moved, correct "model" in {self.path / DESCRIPTION}'
            raise CheckpointError(f"the model that this run began from is needed ({error}); {advice}") from None
        if fingerprint(base.talker, weights=not settings.from_scratch) != description.model_digest:
            raise CheckpointError(f"{description.model} has changed since {self.path} was trained from it")

        dtype, host = settings.dtype or "float32", jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])
        shapes = jax.tree.map(lambda like: like.update(sharding=host), weight_shapes(base.table, settings)[0])
        weights = jax.tree.map(np.asarray, self.restore(step or steps[-1], {"weights": shapes})["weights"])
        if settings.lora_rank:
            weights = merged(load_on_host(base.table, base.talker, dtype), weights, settings.lora_scale)
        table, first = base.table, base.talker
        tensors = table.required | dict(table.unused)  # Tied copies too, since vllm-omni reads them.

        def untrained(name: str) -> np.ndarray:
            return first.read(name) if name in first.tensors else np.zeros(tensors[name], np.float32)

        read = tensor_reader(table, weights, untrained)
        # The run may lie inside the folder of the model that it began from.
        files = {name: path for name, path in base.talker.files.items() if self.path not in path.absolute().parents}
        return Checkpoint(
            name=str(self.path),
            files={name: path for name, path in files.items() if not _describes_old_weights(name)},
            headers={},
            tensors={name: TensorInfo(jnp.dtype(dtype), shape) for name, shape in tensors.items()},
            read=lambda name: read(table.copies.get(name, name)).astype(dtype),
            variant=first.variant,
        )

    def write_model(self, model: str, codec: str | None, variant: str | None) -> None:
        """Writes the last checkpoint's talker here in the converted format, in place of any earlier one."""
        base, staging = open_base(model, codec, variant), self.path / ".model"
        parts = {"talker": self.talker(base=base)}
        if kept := base.codec_to_keep():
            parts = {"talker": with_codec_file(parts["talker"], kept)} if kept.is_bundled else parts | {"codec": kept}
        shutil.rmtree(staging, ignore_errors=True)
        write_store(staging, parts, lambda num_bytes: None)
        (self.path / MANIFEST).unlink(missing_ok=True)
        for name in ("talker", "codec"):
            shutil.rmtree(self.path / name, ignore_errors=True)
        for name in (*parts, MANIFEST):
            os.replace(staging / name, self.path / name)
        staging.rmdir()


def _describes_old_weights(name: str) -> bool:
    return name == INDEX or name.endswith(".safetensors") or name.startswith("pytorch_model")
