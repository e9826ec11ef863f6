"""Opens a checkpoint in the published layout, from a folder or the hub."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath

from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.safetensors_file import SafetensorsFile
from omnijax.convert.torch_file import TorchFile
from omnijax.errors import CheckpointError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TORCH_WEIGHTS = "pytorch_model.bin"
VARIANT_FILE, VARIANT_FILE_VERSION = "omnijax_variant.json", 1

_RELATIVE_IMPORT = re.compile(rb"^from \.(\w+) import", re.MULTILINE)


def list_files(folder: Path) -> dict[str, Path]:
    """Returns every file below `folder` by relative name, leaving out hidden folders such as .git."""
    files = {}
    for entry in sorted(folder.iterdir()):
        if entry.is_file():
            files[entry.name] = entry
        elif entry.is_dir() and not entry.is_symlink() and not entry.name.startswith("."):
            files |= {f"{entry.name}/{name}": path for name, path in list_files(entry).items()}
    return files


def open_folder(folder: Path) -> Checkpoint:
    """Opens a folder that has config.json and one safetensors file, an index and its shards, or pytorch_model.bin."""
    if not (folder / "config.json").is_file():
        raise CheckpointError(f"{folder} is not a model: it has no config.json")
    files = list_files(folder)

    def required(name: str) -> Path:
        if name not in files:
            raise CheckpointError(f"{folder} has no {name}")
        return files[name]

    return _with_noted_variant(_open(str(folder), files, required))


def open_hub(repo_id: str, needed_files: Callable[[ConfigFile], tuple[str, ...]], *, every_file: bool) -> Checkpoint:
    """Opens a model on the hub. Downloads its weights and `needed_files(config)`, or with `every_file` all of it."""
    from omnijax.convert.hub import USUAL_FILES, HubRepository

    repository = HubRepository(repo_id)
    files = {"config.json": repository.required("config.json")}
    names = needed_files(config := ConfigFile.read(files["config.json"]))
    required: tuple[str, ...] = ()
    if every_file:
        listed = repository.file_names()
        names, required = (*names, *USUAL_FILES) if listed is None else (), (*(listed or ()), *_code_files(config))
    if repository.cached(INDEX) or not repository.cached(WEIGHTS):
        names += (INDEX,)
    files |= {name: repository.required(name) for name in required if _is_inside(name)}
    # A model that has been downloaded still loads while the hub is in trouble. Its variant came before its weights.
    is_cached = not every_file and any(map(repository.cached, (INDEX, WEIGHTS, TORCH_WEIGHTS)))
    for name in filter(_is_inside, names):
        is_settled = is_cached and name == VARIANT_FILE
        if path := repository.cached(name) if is_settled else repository.optional(name, may_be_refused=is_cached):
            files[name] = path
    if every_file:
        files |= _code_beside(files, repository.required)
    return _with_noted_variant(_open(repo_id, files, repository.required))


def open_bundled(talker: Checkpoint, name: str) -> Checkpoint:
    """Opens the codec that is the `torch.save` file `name` among a talker's. One on the hub is downloaded only now."""
    if name in talker.files or Path(talker.name).is_dir() or not _is_inside(name):
        path = talker.file(name)
    else:
        from omnijax.convert.hub import HubRepository

        path = HubRepository(talker.name).required(name)
    weights, files = TorchFile(path), {"config.json": talker.file("config.json"), name: path}
    return Checkpoint(f"{talker.name}/{name}", files, {}, weights.tensors, weights.read, is_bundled=True)


def _code_files(settings: ConfigFile) -> list[str]:
    """Returns the files of this repository that `auto_map` names."""
    entries = settings.section("auto_map", optional=True).values.values()
    classes = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry]) if name]
    return [f"{str(name).rpartition('.')[0]}.py" for name in classes if "--" not in str(name)]


def _code_beside(files: Mapping[str, Path], required: Callable[[str], Path]) -> dict[str, Path]:
    """Returns the code that the processor's and the tokenizer's settings name, and all that the code imports."""
    settings = (
        ConfigFile.read(path) for name, path in files.items() if name.endswith("config.json") and "/" not in name
    )
    wanted, code = [name for each in settings for name in _code_files(each)], {}
    while wanted:
        if (name := wanted.pop()) not in code and _is_inside(name):
            code[name] = required(name)
            wanted += [f"{module.decode()}.py" for module in _RELATIVE_IMPORT.findall(code[name].read_bytes())]
    return code


def _with_noted_variant(checkpoint: Checkpoint) -> Checkpoint:
    """Returns the checkpoint with the variant that `export` has noted beside it, if it has."""
    if VARIANT_FILE not in checkpoint.files:
        return checkpoint
    note = checkpoint.optional_settings(VARIANT_FILE)
    if (version := note.integer("version")) > VARIANT_FILE_VERSION:
        raise note.error(f"format version {version} is newer than this omnijax reads; upgrade")
    files = {name: path for name, path in checkpoint.files.items() if name != VARIANT_FILE}
    return dataclasses.replace(checkpoint, files=files, variant=note.get("variant"))


def _open(name: str, files: Mapping[str, Path], required: Callable[[str], Path]) -> Checkpoint:
    if TORCH_WEIGHTS in files and not files.keys() & {WEIGHTS, INDEX}:
        weights = TorchFile(files[TORCH_WEIGHTS])
        others = {file: path for file, path in files.items() if file != TORCH_WEIGHTS}
        return Checkpoint(name, others, {}, weights.tensors, weights.read)
    promised = ConfigFile.read(files[INDEX]).section("weight_map").values if INDEX in files else {}
    for shard_name in promised.values():
        if not _is_inside(shard_name):
            raise CheckpointError(f"{files[INDEX]} names a shard outside its folder: {shard_name!r}")
    shards = {shard: SafetensorsFile(required(shard)) for shard in sorted(set(promised.values())) or [WEIGHTS]}

    holder: dict[str, SafetensorsFile] = {}
    for shard in shards.values():
        for tensor in shard.tensors:
            if holder.setdefault(tensor, shard) is not shard:
                raise CheckpointError(f"tensor {tensor} is in both {holder[tensor].path} and {shard.path}")
    for tensor, shard_name in promised.items():
        if tensor not in holder:
            raise CheckpointError(f"{name}: tensor {tensor} is missing from {shard_name}, where the index puts it")
    return Checkpoint(
        name=name,
        files={file: path for file, path in files.items() if file not in shards},
        headers={file: shard.header for file, shard in shards.items()},
        tensors={tensor: shard.tensors[tensor] for tensor, shard in holder.items()},
        read=lambda tensor: holder[tensor].read(tensor),
    )


def _is_inside(name: object) -> bool:
    return isinstance(name, str) and not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts
