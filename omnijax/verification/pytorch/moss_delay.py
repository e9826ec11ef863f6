"""Runs a Delay talker in PyTorch: through its own code, or transformers' Qwen3."""

import contextlib
import io

import numpy as np
import torch

from omnijax.verification.pytorch import common
from omnijax.verification.talkers import Case, Scores


class TheirDelay(common.TheirMoss):
    """Runs a checkpoint with the interface of MOSS-TTS, which its variants share."""

    def states(self, rows: np.ndarray) -> list[np.ndarray]:
        if self.folder:
            backbone = self._own.language_model
            return common.states_of(backbone.layers, backbone.norm, lambda: self._own(**common.inputs(rows)))
        tables = [f"emb_ext.{k}.weight" for k in range(self.config.num_codebooks)]
        x = common.look_up(self.files, ["language_model.embed_tokens.weight", *tables], rows).sum(dim=1)
        return common.stock_states(common.qwen3(self.files, "language_model", "language_config"), x)

    @torch.no_grad()
    def scores(self, hidden: np.ndarray, rows: np.ndarray) -> list[Scores]:
        x, heads = torch.from_numpy(hidden), range(1 + self.config.num_codebooks)
        if self.folder:
            text, *codes = (head(x) for head in self._own.lm_heads)
        else:
            text, *codes = (x @ common.tensor(self.files, f"lm_heads.{k}.weight").T for k in heads)
        return [
            Scores("code logits", self.against, torch.stack(codes, dim=1)[..., :-1].numpy()),  # The pad is never drawn.
            Scores("text logits", self.against, text.numpy(), lambda forced: forced.text_logits),
        ]

    def greedy(self, case: Case, prompt: np.ndarray, most: int) -> np.ndarray:
        count = self.config.num_codebooks
        greedily = {"text_temperature": 0, "audio_temperature": 0, "audio_repetition_penalty": 1}
        with contextlib.redirect_stderr(io.StringIO()):  # It draws a progress bar.
            given, tail = self._own.generate(**common.inputs(prompt), max_new_tokens=most + 2 * count, **greedily)[0]
        codes = tail.numpy()[int(given) :, 1:]
        frames = codes[np.arange(len(codes) - count + 1)[:, None] + np.arange(count), np.arange(count)]
        return frames[(frames < self.config.codebook_size).all(axis=1)][:most]
