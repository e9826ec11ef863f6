"""Runs the Realtime talker in PyTorch: through its authors' code, or transformers' Qwen3."""

import functools
import importlib
import importlib.util
import inspect
import sys
from typing import Any

import numpy as np
import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.masking_utils import create_causal_mask

from omnijax.convert.checkpoint import Checkpoint
from omnijax.verification.pytorch import common
from omnijax.verification.talkers import Case, Scores, TheirTalker

_PACKAGE = "mossttsrealtime"
_MODEL_FILE = f"modeling_{_PACKAGE}.py"
_GREEDILY = {"do_sample": False, "repetition_penalty": 1}


class TheirRealtime(TheirTalker):
    """Takes the code from the checkpoint's files, or else from the authors' package if Python can import that."""

    stock = common.QWEN3

    @classmethod
    def lacks_code(cls, files: Checkpoint) -> str:
        if _MODEL_FILE in files.files or importlib.util.find_spec(_PACKAGE):
            return ""
        return "put moss_tts_realtime, a folder of the authors' MOSS-TTS repository, on PYTHONPATH"

    @functools.cached_property
    def _own(self) -> Any:
        model = common.own_model(self.folder, self._class("modeling", "MossTTSRealtime"))
        vars(sys.modules[type(model.local_transformer).__module__])["create_causal_mask"] = _causal_mask
        return model

    def prompt_rows(self, case: Case) -> np.ndarray:
        given: list[Any] = []
        with self._own.register_forward_pre_hook(lambda *call: given.append(call[2]["input_ids"]), with_kwargs=True):
            self._begin(case)
        return given[0][0].numpy()

    def states(self, rows: np.ndarray) -> list[np.ndarray]:
        if self.folder:
            backbone = self._own.language_model
            return common.states_of(backbone.layers, backbone.norm, lambda: self._own(**common.inputs(rows)))
        x = common.look_up(self.files, [f"embed_tokens.{k}.weight" for k in range(rows.shape[1])], rows).sum(dim=1)
        return common.stock_states(common.qwen3(self.files, "language_model", "language_config"), x)

    @torch.no_grad()
    def scores(self, hidden: np.ndarray, rows: np.ndarray) -> list[Scores]:
        files, first, codebooks = self.files, torch.from_numpy(hidden)[:, None], range(self.config.num_codebooks)
        if self.folder:  # It puts the backbone's output in the place of the first id.
            earlier = common.ids(np.pad(rows[:, 1:-1], ((0, 0), (1, 0))))
            logits = self._own.local_transformer(input_ids=earlier, backbone_last_hidden_state=first).logits
        else:
            tables = [f"local_transformer.model.embed_tokens.{k}.weight" for k in codebooks[:-1]]
            x = torch.cat([first, common.look_up(files, tables, rows[:, 1:-1])], dim=1)
            depth = common.qwen3(files, "local_transformer.model", "local_config")
            outputs = depth(inputs_embeds=x, use_cache=False).last_hidden_state
            heads = (common.tensor(files, f"local_transformer.local_lm_heads.{k}.weight") for k in codebooks)
            logits = torch.stack([outputs[:, k] @ head.T for k, head in enumerate(heads)], dim=1)
        return [Scores("depth block and logits", self.against, logits.numpy())]

    @torch.compiler.set_stance("force_eager")
    def greedy(self, case: Case, prompt: np.ndarray, most: int) -> np.ndarray:
        speaker, first, later_ids = self._begin(case)
        drawn = [first]
        while len(drawn) < most and not speaker.is_finished:
            drawn.append(speaker.step(next(later_ids, None), **_GREEDILY))
        frames = torch.cat(drawn).numpy()
        return frames[(frames < self.config.codebook_size).all(axis=1)]

    @torch.compiler.set_stance("force_eager")
    def _begin(self, case: Case) -> tuple[Any, Any, Any]:
        """Reads a request's prompt. Returns the authors' generator, its first frame, and the text ids still to come."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=True)
        processor = self._class("processing", "MossTTSRealtimeProcessor")(tokenizer)
        pads = {"text_pad_id": processor.text_pad_token_id, "aud_pad_id": processor.audio_pad_token_id}
        speaker = self._class("streaming", "MossTTSRealtimeInference")(self._own, tokenizer, **pads)
        header = np.array(tokenizer.encode("<|im_start|>assistant\n"))[:, None]
        header = np.pad(header, ((0, 0), (0, processor.channels)), constant_values=processor.audio_channel_pad)
        rows, lead = np.vstack([processor.make_ensemble(*case.references), header]), processor.delay_tokens_len
        text = tokenizer.encode(case.text, add_special_tokens=False)
        return speaker, speaker.prefill([rows], [text[:lead]], **_GREEDILY), iter(text[lead:])

    def _class(self, part: str, name: str) -> Any:
        if _MODEL_FILE in self.files.files:
            return get_class_from_dynamic_module(f"{part}_{_PACKAGE}.{name}", self.folder)
        return getattr(importlib.import_module(f"{_PACKAGE}.{part}_{_PACKAGE}"), name)


def _causal_mask(**arguments: Any) -> Any:
    """Takes the arguments that the authors' depth model passes, which are those of transformers 5.0."""
    taken = inspect.signature(create_causal_mask).parameters
    arguments = {name.replace("input_embeds", "inputs_embeds"): value for name, value in arguments.items()}
    return create_causal_mask(**{name: value for name, value in arguments.items() if name in taken})
