"""Runs the Local talker in PyTorch: through its own code, or its backbone alone through transformers' Qwen3."""

import functools

import numpy as np
import torch

from omnijax.verification.checks import peak_error
from omnijax.verification.pytorch import common
from omnijax.verification.talkers import Case, Scores

_DEPTH, _STOP = "depth block and logits", "stop logits"


class TheirLocal(common.TheirMoss):
    """Runs a checkpoint with the interface of MOSS-TTS-Local-Transformer-v1.5."""

    def states(self, rows: np.ndarray) -> list[np.ndarray]:
        if self.folder:
            backbone = self._own.transformer
            return common.states_of(backbone.layers, backbone.norm, lambda: self._own(**common.inputs(rows)))
        x = common.look_up(self.files, ["transformer.embed_tokens.weight", *self._tables()], rows).sum(dim=1)
        return common.stock_states(common.qwen3(self.files, "transformer", "qwen3_config", "language_config"), x)

    @torch.no_grad()
    def scores(self, hidden: np.ndarray, rows: np.ndarray) -> list[Scores]:
        if not self.folder:
            return [Scores(_DEPTH), Scores(_STOP)]
        model, tokens = self._own, self.config.tokens
        earlier = common.look_up(self.files, self._tables()[:-1], rows[:, 1:-1])
        x = torch.cat([torch.from_numpy(hidden)[:, None], earlier], dim=1)
        outputs = model.local_transformer(inputs_embeds=x).last_hidden_state
        logits = torch.stack([head(outputs[:, k]) for k, head in enumerate(model.audio_lm_heads)], dim=1)
        if getattr(model, "local_text_lm_head", None) is not None:
            stop = model.local_text_lm_head(outputs[:, 0])
        else:
            stop = model.text_lm_head(outputs[:, 0])[:, [tokens.assistant_slot, tokens.audio_end]]
        error = functools.partial(peak_error, least_peak=1)  # Both logits of a row may be near 0.
        return [
            Scores(_DEPTH, self.against, logits.numpy()),
            Scores(_STOP, self.against, stop.numpy(), lambda forced: forced.text_logits, error),
        ]

    @torch.no_grad()
    def greedy(self, case: Case, prompt: np.ndarray, most: int) -> np.ndarray:
        given, tail = self._own.generate(**common.inputs(prompt), do_sample=False, max_new_frames=most)[0]
        new = np.asarray(tail)[1 + int(given) :]
        return new[new[:, 0] == self.config.tokens.assistant_slot, 1:]

    def _tables(self) -> list[str]:
        return [f"audio_embeddings.{k}.weight" for k in range(self.config.num_codebooks)]
