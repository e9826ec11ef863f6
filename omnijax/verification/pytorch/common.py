"""Loads checkpoints into PyTorch models and records their layers' inputs, for every family."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.initialization import no_init_weights

from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.config_file import ConfigFile
from omnijax.errors import CheckpointError
from omnijax.verification.talkers import Case, TheirTalker

logger = logging.getLogger(__name__)

# The published configs ask for FlashAttention, and the codec's for bfloat16 products.
_PLAIN_FLOAT32 = {
    "attn_implementation": "eager",
    "local_transformer_attn_implementation": "eager",
    "attention_implementation": "sdpa",
    "compute_dtype": "fp32",
}
QWEN3 = "transformers' Qwen3"


def processor_class(folder: Path) -> Any:
    """Returns the checkpoint's own processor. `AutoProcessor` would pass it arguments that the authors' refuses."""
    for path in (folder / "processor_config.json", folder / "config.json"):
        if path.is_file() and (name := ConfigFile.read(path).section("auto_map", optional=True).get("AutoProcessor")):
            return get_class_from_dynamic_module(name, folder)
    raise CheckpointError("no auto_map names an AutoProcessor")


class TheirMoss(TheirTalker):
    """Runs what Local and Delay share: a Qwen3 backbone, and a processor that takes a message of fields."""

    stock = QWEN3

    @functools.cached_property
    def _own(self) -> Any:
        return own_model(self.folder)

    def _processor(self) -> Any:
        # It loads a codec too, and takes a relative name from the working directory.
        with contextlib.chdir(self.folder):
            other_codec = {"codec_path": str(self.codec_folder)} if self.codec_folder else {}
            return processor_class(self.folder).from_pretrained(str(self.folder), trust_remote_code=True, **other_codec)

    def prompt_rows(self, case: Case) -> np.ndarray:
        names, processor = {"instructions": "instruction", "duration_frames": "tokens"}, self._processor()
        fields: dict[str, Any] = {names.get(name, name): value for name, value in case.options.items()}
        fields |= {"reference": [*map(ids, case.references)]} if case.references else {}
        batch = processor([[processor.build_user_message(text=case.text, **fields)]], mode="generation")
        return batch["input_ids"][0][batch["attention_mask"][0].bool()].numpy()


def own_model(folder: Path, kind: Any = None) -> Any:
    """Loads a model through the checkpoint's own code or the class `kind`, in float32 and without FlashAttention."""
    options = {"attn_implementation": "eager", "dtype": torch.float32, "output_loading_info": True}
    if kind:
        model, loading = kind.from_pretrained(folder, **options)
    else:
        options |= {"config": _own_config(folder), "trust_remote_code": True}
        model, loading = transformers.AutoModel.from_pretrained(folder, **options)
    # The tied heads need not be stored.
    if missing := sorted(name for name in loading["missing_keys"] if "lm_head" not in name):
        logger.warning("The checkpoint's code makes up %d tensors that it cannot find: %s", len(missing), missing[:3])
    return model.float().eval()


def own_older_model(folder: Path, files: Checkpoint) -> Any:
    """Builds and then fills a model that was written for transformers 4. `from_pretrained` leaves its RoPE unset."""
    model = transformers.AutoModel.from_config(_own_config(folder), trust_remote_code=True, dtype=torch.float32)
    return filled(model, lambda name: tensor(files, name))


def stock_model(config: Any, read: Callable[[str], Any]) -> Any:
    """Builds one of transformers' models, which is to be given embeddings, and fills all but its own table."""
    config.vocab_size, config.pad_token_id = 1, None
    with no_init_weights():
        model = transformers.AutoModel.from_config(config, dtype=torch.float32, attn_implementation="eager")
    return filled(model, lambda name: torch.zeros(()) if name.startswith("embed_") else read(name))


def qwen3(files: Checkpoint, prefix: str, *sections: str) -> Any:
    """Loads the layers stored under `prefix` into transformers' Qwen3, with the first of the config's `sections`."""
    settings = transformers.Qwen3Config(**{**files.config.section(*sections).values, "vocab_size": 1})
    return stock_model(settings, lambda name: tensor(files, f"{prefix}.{name}"))


@torch.no_grad()
def filled(model: Any, read: Callable[[str], Any]) -> Any:
    """Sets each of a model's parameters to what `read` gives for its name."""
    for name, parameter in model.named_parameters():
        parameter.copy_(read(name))
    return model.eval()


@torch.no_grad()
def states_of(layers: Sequence[Any], norm: Any, run: Callable[[], Any]) -> list[np.ndarray]:
    """Calls `run`, and returns what went into each of the layers, and what came out of the final norm."""
    seen: list[Any] = []

    def note_input(layer: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> None:
        seen.append((arguments[0] if arguments else named["hidden_states"]).clone())

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note_input, with_kwargs=True))
        hooks.enter_context(norm.register_forward_hook(lambda _, __, output: seen.append(output.clone())))
        run()
    return [state[0].numpy() for state in seen]


def stock_states(model: Any, x: Any) -> list[np.ndarray]:
    """Returns `states_of` one of transformers' models for the embeddings x [rows, width]."""
    norm = model.norm if hasattr(model, "norm") else model.final_layer_norm
    return states_of(model.layers, norm, lambda: model(inputs_embeds=x[None], use_cache=False))


def look_up(files: Checkpoint, names: Sequence[str], indices: np.ndarray) -> Any:
    """Looks each column of indices [rows, tables] up in its own stored table. An index past the end gives zeros."""
    tables = (torch.nn.functional.pad(tensor(files, name), (0, 0, 0, 1)) for name in names)
    columns = [table[column.clamp(max=len(table) - 1)] for table, column in zip(tables, ids(indices.T), strict=True)]
    return torch.stack(columns, dim=1)


def pairs_to_halves(weight: Any, head_dim: int) -> Any:
    """Reorders the outputs of a projection from RoPE on adjacent pairs to transformers' on the two halves of a head."""
    return weight.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).reshape(weight.shape)


def inputs(rows: np.ndarray) -> dict[str, Any]:
    """Returns one stream's rows as the MOSS models take them."""
    return {"input_ids": ids(rows)[None], "attention_mask": torch.ones(1, len(rows), dtype=torch.bool)}


def tensor(files: Checkpoint, name: str) -> Any:
    """Reads a stored tensor as float32."""
    return torch.from_numpy(files.read(name).astype(np.float32))


def ids(array: np.ndarray) -> Any:
    """Returns integers as PyTorch takes them for indices."""
    return torch.from_numpy(np.array(array, np.int64, order="C"))


def _own_config(folder: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    for name, value in _PLAIN_FLOAT32.items():
        if hasattr(config, name):
            setattr(config, name, value)
    return config
