"""Runs PyTorch's side of a comparison: a checkpoint's own code, or the parts of it that transformers has.

All of it runs on the CPU in float32. Each function loads a model, returns NumPy arrays, and lets the model go.
"""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.config_file import ConfigFile
from omnijax.errors import CheckpointError
from omnijax.families.moss_local.model import LocalConfig

logger = logging.getLogger(__name__)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# The published configs ask for FlashAttention, and the codec's for bfloat16 products.
_PLAIN_FLOAT32 = {
    "attn_implementation": "eager",
    "local_transformer_attn_implementation": "eager",
    "attention_implementation": "sdpa",
    "compute_dtype": "fp32",
}


class TalkerResults(NamedTuple):
    """Holds PyTorch's results for a prompt followed by frames. The last three need the checkpoint's own code."""

    states: list[np.ndarray]  # each [rows, width]: the input of every layer, then the output of the final norm
    logits: np.ndarray | None = None  # [frames, Q, codebook size]
    stop_logits: np.ndarray | None = None  # [frames, 2]
    greedy: list[np.ndarray] | None = None  # [frames, Q] for each prompt


def prompt_rows(folder: Path, codec: Path | None, messages: Sequence[Mapping[str, Any]]) -> list[np.ndarray]:
    """Returns the rows that the checkpoint's processor makes of each `build_user_message(**message)`."""
    # It loads a codec too, and takes a relative name from the working directory.
    with contextlib.chdir(folder):
        other_codec = {"codec_path": str(codec)} if codec else {}
        processor = processor_class(folder).from_pretrained(str(folder), trust_remote_code=True, **other_codec)
    rows = []
    for message in messages:
        references = {"reference": [_ids(codes) for codes in message["reference"]]} if "reference" in message else {}
        batch = processor([[processor.build_user_message(**{**message, **references})]], mode="generation")
        rows.append(batch["input_ids"][0][batch["attention_mask"][0].bool()].numpy())
    return rows


@torch.no_grad()
def own_talker(
    folder: Path, files: Checkpoint, config: LocalConfig, rows: np.ndarray, frames: int, prompts: list[np.ndarray]
) -> TalkerResults:
    """Runs the checkpoint's code on `rows`, which end with `frames` frames.

    It also generates up to `frames` frames greedily from each of `prompts`.
    """
    model = _own_model(folder)

    def inputs(rows: np.ndarray) -> dict[str, Any]:
        return {"input_ids": _ids(rows)[None], "attention_mask": torch.ones(1, len(rows), dtype=torch.bool)}

    states = _states(model(**inputs(rows), output_hidden_states=True), config.backbone.layers)
    tables = [_tensor(files, f"audio_embeddings.{k}.weight") for k in range(config.num_codebooks - 1)]
    earlier = [table[_ids(rows[-frames:, 1 + k])] for k, table in enumerate(tables)]
    depth_inputs = torch.stack([torch.from_numpy(states[-1][-frames - 1 : -1]), *earlier], dim=1)
    outputs = model.local_transformer(inputs_embeds=depth_inputs).last_hidden_state
    logits = torch.stack([model.audio_lm_heads[k](outputs[:, k]) for k in range(config.num_codebooks)], dim=1)
    if getattr(model, "local_text_lm_head", None) is not None:
        stop_logits = model.local_text_lm_head(outputs[:, 0])
    else:
        stop_logits = model.text_lm_head(outputs[:, 0])[:, [config.tokens.assistant_slot, config.tokens.audio_end]]

    greedy = []
    for prompt in prompts:
        given, tail = model.generate(**inputs(prompt), do_sample=False, max_new_frames=frames)[0]
        new = np.asarray(tail)[1 + int(given) :]
        greedy.append(new[new[:, 0] == config.tokens.assistant_slot, 1:])
    return TalkerResults(states, logits.numpy(), stop_logits.numpy(), greedy)


@torch.no_grad()
def qwen3_backbone(files: Checkpoint, config: LocalConfig, rows: np.ndarray) -> TalkerResults:
    """Runs `rows` through transformers' Qwen3."""
    settings = transformers.Qwen3Config(**files.config.section("qwen3_config", "language_config").values)
    model = transformers.AutoModel.from_config(settings, dtype=torch.float32, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        parameter.copy_(_tensor(files, f"transformer.{name}"))
    x = model.embed_tokens(_ids(rows[:, 0]))
    for k, codes in enumerate(_ids(rows[:, 1:].T)):
        spoken = codes != config.tokens.audio_pad
        x[spoken] += _tensor(files, f"audio_embeddings.{k}.weight")[codes[spoken]]
    output = model(inputs_embeds=x[None], use_cache=False, output_hidden_states=True)
    return TalkerResults(_states(output, config.backbone.layers))


@torch.no_grad()
def own_codec(folder: Path, audio: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Encodes `audio` [channels, samples] and decodes `codes` [frames, n] with the checkpoint's own code."""
    model, depth = _own_model(folder), codes.shape[1]
    encoded = model.batch_encode([torch.from_numpy(audio)], num_quantizers=depth)
    decoded = model.batch_decode([_ids(codes.T)], num_quantizers=depth)
    return (
        encoded.audio_codes[:, 0, : int(encoded.audio_codes_lengths[0])].T.numpy(),
        decoded.audio[0, :, : int(decoded.audio_lengths[0])].float().numpy(),
    )


@torch.no_grad()
def mimi(folder: Path, audio: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Encodes `audio` [channels, samples] and decodes `codes` [frames, n] with transformers' Mimi."""
    model = transformers.MimiModel.from_pretrained(folder, dtype=torch.float32)
    encoded = model.encode(torch.from_numpy(audio)[None]).audio_codes[0, : codes.shape[1]]
    return encoded.T.numpy(), model.decode(_ids(codes.T)[None]).audio_values[0].numpy()


def processor_class(folder: Path) -> Any:
    """Returns the checkpoint's own processor. `AutoProcessor` would pass it arguments that the authors' refuses."""
    for path in (folder / "processor_config.json", folder / "config.json"):
        if path.is_file() and (name := ConfigFile.read(path).section("auto_map", optional=True).get("AutoProcessor")):
            return get_class_from_dynamic_module(name, folder)
    raise CheckpointError("no auto_map names an AutoProcessor")


def _own_model(folder: Path) -> Any:
    """Loads a model through the checkpoint's own code, in float32 and without FlashAttention."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    for name, value in _PLAIN_FLOAT32.items():
        if hasattr(config, name):
            setattr(config, name, value)
    options = {"trust_remote_code": True, "attn_implementation": "eager", "dtype": torch.float32}
    model, loading = transformers.AutoModel.from_pretrained(folder, config=config, output_loading_info=True, **options)
    # The tied heads need not be stored.
    if missing := sorted(name for name in loading["missing_keys"] if "lm_head" not in name):
        logger.warning("The checkpoint's code makes up %d tensors that it cannot find: %s", len(missing), missing[:3])
    return model.float().eval()


def _states(output: Any, layers: int) -> list[np.ndarray]:
    """Returns the input of every layer, and then the output of the final norm."""
    return [state[0].numpy() for state in (*output.hidden_states[:layers], output.last_hidden_state)]


def _tensor(files: Checkpoint, name: str) -> Any:
    return torch.from_numpy(files.read(name).astype(np.float32))


def _ids(array: np.ndarray) -> Any:
    return torch.from_numpy(np.ascontiguousarray(array, np.int64))
