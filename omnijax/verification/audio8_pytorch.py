"""Runs PyTorch's side of a comparison with Audio8, on the CPU in float32: its own code, or transformers' Qwen2."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.published import open_folder
from omnijax.families.audio8.model import Audio8Config
from omnijax.models.transformer import TransformerConfig
from omnijax.verification.pytorch import processor_class

_QWEN2_NAMES = {
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


def prompt_rows(
    folder: Path, config: Audio8Config, text: str, codes: np.ndarray | None, said: str | None
) -> np.ndarray:
    """Returns the rows of the ids that the checkpoint's processor puts before and after a reference's frames."""
    processor = processor_class(folder).from_pretrained(str(folder), trust_remote_code=True)
    batch = processor(
        text=text, **({} if codes is None else {"reference_text": said, "reference_codes": _ids(codes.T)})
    )
    before, after = (
        np.pad(batch[f"{part}_input_ids"][0].numpy()[:, None], ((0, 0), (0, config.num_codebooks)))
        for part in ("prefix", "suffix")
    )
    frames = [] if codes is None else [np.column_stack([codes[:, 0] + config.first_code_id, codes])]
    return np.vstack([before, *frames, after])


@torch.no_grad()
def own_talker(
    folder: Path, files: Checkpoint, rows: np.ndarray, prompts: list[np.ndarray], frames: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Returns the checkpoint's own states for `rows`, and up to `frames` greedy frames for each of `prompts`."""
    model = _own_model(folder, files)
    states = _states(model, lambda: model(input_ids=_ids(rows.T)[None]))
    drawn = (model.generate(input_ids=_ids(x.T)[None], do_sample=False, max_new_tokens=frames) for x in prompts)
    return states, [codes[0].T.numpy() for codes in drawn]


@torch.no_grad()
def own_codec(folder: Path, audio: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Encodes `audio` [1, samples] and decodes `codes` [frames, Q] with the checkpoint's own code."""
    model = _own_model(folder, open_folder(folder))
    encoded, _ = model.encode_audio(torch.from_numpy(audio)[None])
    return encoded[0].T.numpy(), model.decode_audio(_ids(codes.T)[None])[0].numpy()


@torch.no_grad()
def qwen2_backbone(files: Checkpoint, config: Audio8Config, rows: np.ndarray) -> list[np.ndarray]:
    """Returns the input of every layer of the backbone for `rows`, and then the output of its final norm."""
    ids = _ids(rows)
    tables = _tensor(files, "codebook_embeddings.weight").view(config.num_codebooks, config.codebook_size, -1)
    x, is_frame = _tensor(files, "embeddings.weight")[ids[:, 0]], ids[:, 0] == ids[:, 1] + config.first_code_id
    for table, codes in zip(tables, ids[:, 1:].T, strict=True):
        x[is_frame] += table[codes[is_frame]]
    model = _qwen2(files, config.backbone, "")
    return _states(model, lambda: model(inputs_embeds=x[None], use_cache=False))


@torch.no_grad()
def qwen2_logits(files: Checkpoint, config: Audio8Config, hidden: np.ndarray, frames: np.ndarray) -> list[np.ndarray]:
    """Returns the logits of each frame's first code or the end, and of its later codes, given the backbone's output."""
    x, choices = torch.from_numpy(hidden), [config.first_code_id + code for code in range(config.codebook_size)]
    first = x @ _tensor(files, "embeddings.weight")[[*choices, config.end_id]].T
    inputs = torch.cat([x[:, None], _tensor(files, "fast_embeddings.weight")[_ids(frames[:, :-1])]], dim=1)
    outputs = _qwen2(files, config.depth, "fast_")(inputs_embeds=inputs, use_cache=False).last_hidden_state
    return [first.numpy(), (outputs[:, 1:] @ _tensor(files, "fast_output.weight").T).numpy()]


def _qwen2(files: Checkpoint, sizes: TransformerConfig, prefix: str) -> Any:
    """Loads the stack whose names start with `prefix` into a Qwen2, with its RoPE table rounded as Audio8's is."""
    settings = transformers.Qwen2Config(
        vocab_size=1,
        hidden_size=sizes.width,
        intermediate_size=sizes.ffn_width,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        head_dim=sizes.head_dim,
        rms_norm_eps=sizes.norm_eps,
        rope_theta=sizes.rope_base,
    )
    model = transformers.AutoModel.from_config(settings, dtype=torch.float32, attn_implementation="eager").eval()
    model.rotary_emb.register_forward_hook(lambda _, __, angles: tuple(x.bfloat16().float() for x in angles))
    model.norm.weight.copy_(_tensor(files, f"{prefix}norm.weight"))
    widths = [heads * sizes.head_dim for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads)]
    for index, layer in enumerate(model.layers):
        for name, stored in _QWEN2_NAMES.items():
            layer.get_submodule(name).weight.copy_(_tensor(files, f"{prefix}layers.{index}.{stored}.weight"))
        for kind in ("weight", "bias"):
            name = f"{prefix}layers.{index}.attention.wqkv.{kind}"
            fused = _tensor(files, name) if name in files.tensors else torch.zeros(sum(widths))
            for letter, part in zip("qkv", fused.split(widths), strict=True):
                if letter != "v":  # Qwen2 rotates a head's two halves, and Audio8 its adjacent pairs.
                    part = part.unflatten(0, (-1, sizes.head_dim // 2, 2)).transpose(1, 2).reshape(part.shape)
                layer.get_parameter(f"self_attn.{letter}_proj.{kind}").copy_(part)
    return model


def _own_model(folder: Path, files: Checkpoint) -> Any:
    """Builds the checkpoint's model and then fills it. `from_pretrained` would leave its RoPE tables unset."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    model = transformers.AutoModel.from_config(config, trust_remote_code=True, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(_tensor(files, name))
    return model.eval()


def _states(model: Any, run: Any) -> list[np.ndarray]:
    """Calls `run`, and returns what went into each of the model's layers, and what came out of its final norm."""
    seen: list[Any] = []
    hooks = [layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])) for layer in model.layers]
    hooks.append(model.norm.register_forward_hook(lambda _, __, output: seen.append(output)))
    run()
    for hook in hooks:
        hook.remove()
    return [state[0].numpy() for state in seen]


def _tensor(files: Checkpoint, name: str) -> Any:
    return torch.from_numpy(files.read(name).astype(np.float32))


def _ids(array: np.ndarray) -> Any:
    return torch.from_numpy(np.ascontiguousarray(array, np.int64))
