"""Runs the Nano talker in PyTorch: through its own code, or transformers' GPT-NeoX, which is GPT-2 with RoPE."""

import functools
from typing import Any

import numpy as np
import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from omnijax.models.transformer import TransformerConfig
from omnijax.verification.pytorch import common
from omnijax.verification.talkers import Case, Scores, TheirTalker

_TEXT_TABLE = "transformer.wte.weight"
_NEOX_NAMES = {
    "layers": "h",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "final_layer_norm": "ln_f",
    "attention": "attn",
    "query_key_value": "c_attn",
    "dense": "c_proj",
    "dense_h_to_4h": "fc_in",
    "dense_4h_to_h": "fc_out",
}


class TheirNano(TheirTalker):
    """Runs a checkpoint with the interface of MOSS-TTS-Nano, whose model builds its own prompts."""

    stock = "transformers' GPT-NeoX"

    @functools.cached_property
    def _own(self) -> Any:
        return common.own_older_model(self.folder, self.files)

    def prompt_rows(self, case: Case) -> np.ndarray:
        kind = get_class_from_dynamic_module(
            "tokenization_moss_tts_nano.MossTTSNanoSentencePieceTokenizer", self.folder
        )
        tokenizer = kind(vocab_file=str(self.files.tokenizer_file()))
        voice = {"mode": "voice_clone", "prompt_audio_codes": common.ids(*case.references)} if case.references else {}
        return self._own.build_inference_input_ids(case.text, tokenizer, **voice)[0][0].numpy()

    def states(self, rows: np.ndarray) -> list[np.ndarray]:
        if self.folder:
            backbone = self._own.transformer
            return common.states_of(backbone.h, backbone.ln_f, lambda: self._own(**common.inputs(rows)))
        x = common.look_up(self.files, self._tables(), rows).sum(dim=1)
        return common.stock_states(self._neox(self.config.backbone, "transformer"), x)

    @torch.no_grad()
    def scores(self, hidden: np.ndarray, rows: np.ndarray) -> list[Scores]:
        earlier = common.look_up(self.files, self._tables()[:-1], rows[:, :-1])
        x = torch.cat([torch.from_numpy(hidden)[:, None], earlier], dim=1)
        depth = self._own.local_transformer if self.folder else self._neox(self.config.depth, "local_transformer")
        mask = torch.ones(x.shape[:2], dtype=torch.bool)
        outputs = depth(inputs_embeds=x, attention_mask=mask, use_cache=False).last_hidden_state
        text, *codes = (outputs[:, k] @ common.tensor(self.files, name).T for k, name in enumerate(self._tables()))
        return [
            Scores("depth block and logits", self.against, torch.stack(codes, dim=1).numpy()),
            Scores("text logits", self.against, text.numpy(), lambda forced: forced.text_logits),
        ]

    def greedy(self, case: Case, prompt: np.ndarray, most: int) -> np.ndarray:
        drawn = self._own.generate(**common.inputs(prompt), do_sample=False, max_new_frames=most)
        return drawn.audio_token_ids[0].numpy()

    def _tables(self) -> list[str]:
        return [_TEXT_TABLE, *(f"audio_embeddings.{k}.weight" for k in range(self.config.num_codebooks))]

    def _neox(self, sizes: TransformerConfig, prefix: str) -> Any:
        def read(name: str) -> Any:
            stored = common.tensor(self.files, ".".join([prefix, *(_NEOX_NAMES.get(x, x) for x in name.split("."))]))
            if "query_key_value" not in name:
                return stored
            query, key, value = stored.chunk(3)
            parts = *(common.pairs_to_halves(x, sizes.head_dim) for x in (query, key)), value
            return torch.cat([x.unflatten(0, (sizes.heads, -1)) for x in parts], dim=1).flatten(0, 1)  # head by head

        settings = transformers.GPTNeoXConfig(
            hidden_size=sizes.width,
            intermediate_size=sizes.ffn_width,
            num_hidden_layers=sizes.layers,
            num_attention_heads=sizes.heads,
            hidden_act=sizes.activation,
            layer_norm_eps=sizes.norm_eps,
            use_parallel_residual=False,
            rope_parameters={"rope_type": "default", "rope_theta": sizes.rope_base, "partial_rotary_factor": 1.0},
        )
        return common.stock_model(settings, read)
