"""Measures what int8 weights cost a trained language model, whose outliers random weights do not have.

The model is a Llama with a tied head, and runs through our backbone. Unquantised, it is first compared with
transformers. The text is the Python language reference that comes with Python, as `pydoc_data.topics`.
"""

import argparse
import dataclasses
import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download

from benchmarks.harness import report
from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.published import open_folder
from omnijax.convert.quantizing import INT8_PATHS, int8_table, load_quantized
from omnijax.convert.qwen3 import qwen3_config, qwen3_rules
from omnijax.convert.table import NameTable, tensor
from omnijax.models.int8 import Int8Matrix
from omnijax.models.layers import Init, project
from omnijax.models.transformer import PagedTransformer, TransformerConfig
from omnijax.pallas_kernels import PAGE_ROWS, Segments
from omnijax.text.tokenizer import Tokenizer

_ROWS = 256
_PARITY = 1e-4  # the relative error of the logits that two float32 implementations may have between them
_GROUP = 64


class LanguageModel(nnx.Module):
    """Scores the next token with a backbone between two tables, which are named as a Delay talker's are."""

    def __init__(self, config: TransformerConfig, vocab_size: int, init: Init) -> None:
        self.text_table, self.text_head = (init.matrix(vocab_size, config.width) for _ in range(2))
        self.backbone = PagedTransformer(config, init)

    @jax.jit
    def logits(self, ids: jax.Array) -> jax.Array:
        """Returns float32 [rows, vocabulary] for one passage."""
        pages, segments = len(ids) // PAGE_ROWS, Segments(*jnp.array([[0], [0], [len(ids)]]))
        x, cache = self.text_table[...][ids], self.backbone.empty_cache(pages)
        return project(self.backbone(x, cache, segments, jnp.arange(pages)[None])[0], self.text_head[...], jnp.float32)


def open_llama(folder: Path) -> tuple[NameTable[LanguageModel], Checkpoint]:
    """Returns the name table and the tensors of a Llama, which is a Qwen3 with no norms on its heads."""
    checkpoint = open_folder(folder)
    config, vocab_size = qwen3_config(checkpoint.config), checkpoint.config.integer("vocab_size")
    config = dataclasses.replace(config, qk_norm=False, head_dim=config.width // config.heads)
    rules = qwen3_rules(config, "model", "backbone")
    rules["text_table"] = rules["text_head"] = tensor("model.embed_tokens.weight", vocab_size, config.width)
    table = NameTable(lambda init: LanguageModel(config, vocab_size, init), rules)
    table.check({name: info.shape for name, info in checkpoint.tensors.items()}, checkpoint.name)
    return table, checkpoint


def rounded_in_groups(checkpoint: Checkpoint) -> Checkpoint:
    """Returns the checkpoint with the values that its matrices would have with a scale for each `_GROUP` inputs."""

    def read(name: str) -> np.ndarray:
        if (value := checkpoint.read(name).astype(np.float32)).ndim == 1:
            return value
        return Int8Matrix.of(value.reshape(-1, _GROUP))[:].reshape(value.shape)

    return dataclasses.replace(checkpoint, read=read)


def forms(table: NameTable, checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
    """Loads each form of the model that is compared with float32."""
    yield "int8", int8_table(table).load(checkpoint, "float32")
    yield "int8, layers alone", int8_table(table, rf"(?!text_)({INT8_PATHS})").load(checkpoint, "float32")
    yield f"int8 in groups of {_GROUP}", table.load(rounded_in_groups(checkpoint), "float32")
    yield "bfloat16", table.load(checkpoint, "bfloat16")
    yield "int8 in bfloat16", int8_table(table).load(checkpoint, "bfloat16")
    yield "fp8 in bfloat16", load_quantized(table, checkpoint, "bfloat16")


@jax.jit
def compare(logits: jax.Array, exact: jax.Array, ids: jax.Array) -> dict[str, jax.Array]:
    """Returns one passage's means: the loss and the divergence from `exact` in nats, and how closely they agree."""
    ours, theirs = jax.nn.log_softmax(logits[:-1]), jax.nn.log_softmax(exact[:-1])
    loss, exact_loss = (-jnp.take_along_axis(x, ids[1:, None], axis=1).mean() for x in (ours, theirs))
    return {
        "loss": loss,
        "loss_change": loss - exact_loss,
        "divergence": (jnp.exp(theirs) * (theirs - ours)).sum(axis=1).mean(),
        "logit_error": jnp.linalg.norm(logits - exact) / jnp.linalg.norm(exact),
        "same_best_token": (ours.argmax(axis=1) == theirs.argmax(axis=1)).mean(),
    }


def error_against_transformers(folder: Path, logits: np.ndarray, ids: np.ndarray) -> float:
    """Returns the relative error of one passage's logits against transformers' in float32."""
    import torch
    import transformers

    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        want = model(torch.as_tensor(ids[None], dtype=torch.long)).logits[0].numpy()
    return float(np.linalg.norm(logits - want) / np.linalg.norm(want))


def main() -> None:
    """Reports each form's means over passages that are spread evenly through the text."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--passages", type=int, default=32, help=f"of {_ROWS} tokens; each holds 50 MB of logits")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    files = [hf_hub_download(args.model, name) for name in ("tokenizer.json", "config.json", "model.safetensors")]
    folder, text = Path(files[0]).parent, "\n".join(dict.fromkeys(topics.values()))
    ids = np.array(Tokenizer(Path(files[0])).template(text), np.int32)
    passages = [ids[start : start + _ROWS] for start in np.linspace(0, len(ids) - _ROWS, args.passages, dtype=int)]
    table, checkpoint = open_llama(folder)
    exact = list(map(table.load(checkpoint, "float32").logits, passages))
    if (parity := error_against_transformers(folder, np.asarray(exact[0]), passages[0])) > _PARITY:
        sys.exit(f"unquantised, our logits differ from transformers' by {parity:.1e}")

    def summary(logits: Any) -> dict[str, float]:
        rows = list(map(compare, logits, exact, passages))
        means = {name: np.mean([row[name] for row in rows]) for name in rows[0]}
        means["loss_change_standard_error"] = np.std([row["loss_change"] for row in rows], ddof=1) / len(rows) ** 0.5
        return {name: round(float(value), 5) for name, value in means.items()}

    results = {"float32": summary(exact)}
    results |= {name: summary(map(model.logits, passages)) for name, model in forms(table, checkpoint)}
    about = {"model": args.model, "tokens": _ROWS * len(passages), "text": hashlib.sha256(text.encode()).hexdigest()}
    report(about | {"error_against_transformers": float(f"{parity:.2g}"), "forms": results}, args.json)


if __name__ == "__main__":
    main()
