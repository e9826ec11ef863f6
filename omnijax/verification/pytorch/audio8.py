"""Runs Audio8 in PyTorch: through its own code, or transformers' Qwen2."""

import functools
import re
from typing import Any

import numpy as np
import torch
import transformers

from omnijax.models.transformer import TransformerConfig
from omnijax.verification.pytorch.common import (
    ids,
    own_older_model,
    pairs_to_halves,
    processor_class,
    states_of,
    stock_model,
    stock_states,
    tensor,
)
from omnijax.verification.talkers import Case, Scores, TheirTalker

_QWEN2_NAMES = {
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


class TheirAudio8(TheirTalker):
    """Takes the logits from Qwen2 even where the checkpoint's code is trusted, whose depth model needs its cache."""

    stock = "transformers' Qwen2"

    @functools.cached_property
    def _own(self) -> Any:
        return own_older_model(self.folder, self.files)

    def prompt_rows(self, case: Case) -> np.ndarray:
        """Returns the rows of the ids that the processor puts before and after a reference's frames."""
        processor = processor_class(self.folder).from_pretrained(str(self.folder), trust_remote_code=True)
        voice = [{"reference_text": case.options["ref_text"], "reference_codes": ids(x.T)} for x in case.references]
        batch = processor(text=case.text, **(voice[0] if voice else {}))
        before, after = (
            np.pad(batch[f"{part}_input_ids"][0].numpy()[:, None], ((0, 0), (0, self.config.num_codebooks)))
            for part in ("prefix", "suffix")
        )
        frames = [np.column_stack([codes[:, 0] + self.config.first_code_id, codes]) for codes in case.references]
        return np.vstack([before, *frames, after])

    def states(self, rows: np.ndarray) -> list[np.ndarray]:
        if self.folder:
            return states_of(self._own.layers, self._own.norm, lambda: self._own(input_ids=ids(rows.T)[None]))
        config, (text, *codes) = self.config, ids(rows.T)
        tables = tensor(self.files, "codebook_embeddings.weight").view(config.num_codebooks, config.codebook_size, -1)
        x, is_frame = tensor(self.files, "embeddings.weight")[text], text == codes[0] + config.first_code_id
        for table, column in zip(tables, codes, strict=True):
            x[is_frame] += table[column[is_frame]]
        return stock_states(self._qwen2(config.backbone, ""), x)

    @torch.no_grad()
    def scores(self, hidden: np.ndarray, rows: np.ndarray) -> list[Scores]:
        config, files, x = self.config, self.files, torch.from_numpy(hidden)
        choices = [*range(config.first_code_id, config.first_code_id + config.codebook_size), config.end_id]
        first = x @ tensor(files, "embeddings.weight")[choices].T
        x = torch.cat([x[:, None], tensor(files, "fast_embeddings.weight")[ids(rows[:, 1:-1])]], dim=1)
        outputs = self._qwen2(config.depth, "fast_")(inputs_embeds=x, use_cache=False).last_hidden_state
        later = outputs[:, 1:] @ tensor(files, "fast_output.weight").T
        return [
            Scores("first code and stop logits", self.stock, first.numpy(), lambda forced: forced.logits[:, 0]),
            Scores("depth block and logits", self.stock, later.numpy(), lambda forced: forced.logits[:, 1:, :-1]),
        ]

    @torch.no_grad()
    def greedy(self, case: Case, prompt: np.ndarray, most: int) -> np.ndarray:
        return self._own.generate(input_ids=ids(prompt.T)[None], do_sample=False, max_new_tokens=most)[0].T.numpy()

    def _qwen2(self, sizes: TransformerConfig, prefix: str) -> Any:
        """Loads the stack whose names start with `prefix` into a Qwen2, with its RoPE table rounded as Audio8's is."""
        widths = [heads * sizes.head_dim for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads)]

        def read(name: str) -> Any:
            if not (match := re.fullmatch(r"(layers\.\d+)\.self_attn\.([qkv])_proj\.(\w+)", name)):
                stored = functools.reduce(lambda text, pair: text.replace(*pair), _QWEN2_NAMES.items(), name)
                return tensor(self.files, prefix + stored)
            stored = f"{prefix}{match[1]}.attention.wqkv.{match[3]}"
            fused = tensor(self.files, stored) if stored in self.files.tensors else torch.zeros(sum(widths))
            part = fused.split(widths)["qkv".index(match[2])]
            return part if match[2] == "v" else pairs_to_halves(part, sizes.head_dim)

        settings = transformers.Qwen2Config(
            hidden_size=sizes.width,
            intermediate_size=sizes.ffn_width,
            num_hidden_layers=sizes.layers,
            num_attention_heads=sizes.heads,
            num_key_value_heads=sizes.kv_heads,
            head_dim=sizes.head_dim,
            rms_norm_eps=sizes.norm_eps,
            rope_theta=sizes.rope_base,
        )
        model = stock_model(settings, read)
        model.rotary_emb.register_forward_hook(lambda _, __, angles: tuple(x.bfloat16().float() for x in angles))
        return model
