"""Runs PyTorch's side of a comparison with MiniCPM-o, on the CPU in float32: its own code, or transformers' parts."""

import importlib
import importlib.machinery
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from torch.nn import functional
from transformers.initialization import no_init_weights

from omnijax.convert.checkpoint import Checkpoint
from omnijax.families.minicpm_o.model import MiniCpmConfig
from omnijax.families.minicpm_o.slicing import PREPROCESSOR_FILE
from omnijax.models.transformer import TransformerConfig
from omnijax.verification.pytorch.common import filled, ids, tensor

_RATE, _PACKAGE = 16000, "minicpm_o_checkpoint"
_UNUSED = "tts.model.embed_tokens.", "tts.projector_spk."  # A checkpoint may lack these.


class LibraryParts:
    """Puts the weights into transformers' Whisper, SigLIP, Qwen3 and Llama, one at a time. It returns NumPy arrays."""

    def __init__(self, files: Checkpoint, config: MiniCpmConfig) -> None:
        self._files, self._config = files, config

    @torch.no_grad()
    def hear(self, clip: np.ndarray) -> np.ndarray:
        """Returns the vectors of a clip of at most 30 s."""
        config, stack = self._config.hearing, self._config.hearing.encoder.transformer
        features = transformers.WhisperFeatureExtractor(config.encoder.mel.bins)(clip, sampling_rate=_RATE)
        settings = transformers.WhisperConfig(**self._files.config.section("audio_config").values)
        settings._attn_implementation = "eager"
        model = self._filled(transformers.models.whisper.modeling_whisper.WhisperEncoder(settings), "apm.")
        x = torch.tensor(features["input_features"][0][:, : -(-len(clip) // config.encoder.mel.hop)])
        x = functional.gelu(model.conv2(functional.gelu(model.conv1(x)))).T
        x, block = (x + model.embed_positions.weight[: len(x)])[None], torch.arange(len(x)) // config.block_rows
        for layer in model.layers:
            x = layer(x, torch.where(block <= block[:, None], 0, -torch.inf)[None, None])
        y = self._projected(model.layer_norm(x.reshape(-1, stack.width)), "audio_projection_layer")
        return functional.avg_pool1d(y.T, config.pooled).T.numpy()

    @torch.no_grad()
    def see(self, image: np.ndarray, pieces: list[np.ndarray]) -> np.ndarray:
        """Returns the vectors of an image, which has been cut into `pieces`."""
        config, stack = self._config.vision, self._config.vision.transformer
        sizes = {"patch_size": config.patch, "image_size": config.side * config.patch, "layer_norm_eps": stack.norm_eps}
        settings = transformers.SiglipVisionConfig(**_sizes(stack), **sizes)
        model = transformers.SiglipVisionModel(settings)
        model = getattr(model, "vision_model", model)
        del model.head
        self._filled(model, "vpm.")
        vectors = []
        for piece in pieces:
            x = model.embeddings.patch_embedding(torch.tensor(piece).permute(2, 0, 1) / 127.5 - 1)
            edges = torch.arange(1, config.side) / config.side
            down, across = (torch.bucketize(torch.arange(n) * (1 / n), edges, right=True) for n in x.shape[1:])
            x = x.permute(1, 2, 0) + model.embeddings.position_embedding(config.side * down[:, None] + across)
            hidden = model.post_layernorm(model.encoder(x.flatten(0, 1)[None]).last_hidden_state[0])
            vectors.append(self._resampled(hidden, *x.shape[:2]))
        return torch.cat(vectors).numpy()

    @torch.no_grad()
    def think(self, tokens: np.ndarray, places: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns the thinker's inputs, outputs and scores for `tokens`, with `vectors` in the rows at `places`."""
        model = self._thinker()
        x = model.model.embed_tokens(ids(tokens))
        x[ids(places)] = torch.tensor(vectors)
        hidden = model.model(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]
        return x.numpy(), hidden.numpy(), model.lm_head(hidden).numpy()

    @torch.no_grad()
    def talk(self, tokens: np.ndarray, hidden: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Returns the talker's scores for each of `codes` and for the one after, given the spoken tokens' states."""
        config = self._config.talker
        assert config
        texts, head = self._tensor("tts.emb_text.weight"), "tts.head_code.0."
        meanings = functional.normalize(self._projected(torch.tensor(hidden), "tts.projector_semantic"))
        spoken = texts[ids(tokens)] + meanings, texts[[config.text_end_row, config.start_row]]
        x = torch.cat([*spoken, self._tensor("tts.emb_code.0.weight")[ids(codes)]])
        outputs = self._talker()(inputs_embeds=x[None], use_cache=False).last_hidden_state[0, len(tokens) + 1 :]
        gain, direction = (self._tensor(name) for name in sorted(self._files.tensors) if name.startswith(head))
        return (outputs @ (gain * functional.normalize(direction)).T).numpy()

    def _thinker(self) -> Any:
        stack = self._config.thinker.transformer
        sizes = {
            "vocab_size": self._config.thinker.vocab_size,
            "head_dim": stack.head_dim,
            "hidden_act": stack.activation,
        }
        sizes |= {"rope_theta": stack.rope_base, "rms_norm_eps": stack.norm_eps, "num_key_value_heads": stack.kv_heads}
        with no_init_weights():  # Drawing eight billion numbers would take minutes.
            return self._filled(
                transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**_sizes(stack), **sizes)), "llm."
            )

    def _talker(self) -> Any:
        assert self._config.talker
        stack = self._config.talker.transformer
        model = transformers.LlamaModel(transformers.LlamaConfig(**_sizes(stack), num_key_value_heads=stack.kv_heads))
        del model.embed_tokens
        return self._filled(model, "tts.model.")

    def _resampled(self, hidden: Any, rows: int, columns: int) -> Any:
        width = self._config.vision.output_width

        def weight(name: str) -> Any:
            return self._tensor(f"resampler.{name}")

        def normed(x: Any, name: str) -> Any:
            return functional.layer_norm(x, [width], weight(f"{name}.weight"), weight(f"{name}.bias"), 1e-6)

        attention = self._filled(torch.nn.MultiheadAttention(width, width // 128), "resampler.attn.")
        rates, index = 10000 ** (-torch.arange(width // 4) / (width // 4)), torch.arange(rows * columns)[:, None]
        waves = [
            wave(place * rates) for place in (index % columns, index // columns) for wave in (torch.sin, torch.cos)
        ]
        z = normed(hidden @ weight("kv_proj.weight").T, "ln_kv")
        mixed = attention(normed(weight("query"), "ln_q"), z + torch.hstack(waves), z)[0]
        return normed(mixed, "ln_post") @ weight("proj")

    def _projected(self, x: Any, name: str) -> Any:
        first, second = (
            [self._tensor(f"{name}.linear{index}.{kind}") for kind in ("weight", "bias")] for index in (1, 2)
        )
        return functional.linear(functional.linear(x, *first).relu(), *second)

    def _filled(self, model: Any, prefix: str) -> Any:
        return filled(model, lambda name: self._tensor(prefix + name))

    def _tensor(self, name: str) -> Any:
        is_tied = name == "llm.lm_head.weight" and self._files.config.get("tie_word_embeddings")
        return tensor(self._files, "llm.model.embed_tokens.weight" if is_tied else name)


class OwnCode(LibraryParts):
    """Runs the processor, the encoders and the two stacks of the Python files in `folder`."""

    def __init__(self, files: Checkpoint, config: MiniCpmConfig, folder: Path) -> None:
        super().__init__(files, config)
        code, processing, tokenizing = _import(
            folder, "modeling_minicpmo", "processing_minicpmo", "tokenization_minicpmo_fast"
        )
        settings = code.MiniCPMOConfig(
            **json.loads(files.file("config.json").read_bytes()), attn_implementation="eager"
        )
        for name in ("top_p", "top_k", "repetition_penalty"):  # Before transformers 5, every config had these.
            setattr(settings.tts_config, name, getattr(settings.tts_config, name, 1))
        with no_init_weights():
            self._model = code.MiniCPMO(settings).float()
        filled(self._model, lambda name: torch.zeros(()) if name.startswith(_UNUSED) else self._tensor(name))
        for layer in self._model.apm.layers:  # Before transformers 5, attention returned its cache too.
            layer.self_attn.register_forward_hook(lambda _, __, result: (*result, None)[:3])
        self._processor = processing.MiniCPMOProcessor(
            processing.MiniCPMVImageProcessor(**files.optional_settings(PREPROCESSOR_FILE).values),
            processing.MiniCPMAAudioProcessor(feature_size=config.hearing.encoder.mel.bins),
            tokenizing.MiniCPMOTokenizerFast.from_pretrained(str(folder)),
        )

    def prompt(self, system: str, clip: np.ndarray, image: np.ndarray, text: str) -> np.ndarray:
        """Returns the ids for a system message and a user's of a clip, an image and a text, with a spoken answer."""
        contents = {"system": system, "user": f"<audio>./</audio>\n<image>./</image>\n{text}"}
        messages = [{"role": role, "content": content} for role, content in contents.items()]
        flags = {"add_generation_prompt": True, "use_tts_template": True, "enable_thinking": False}
        prompt = self._processor.tokenizer.apply_chat_template(messages, tokenize=False, **flags)
        return self._processor([prompt], [[Image.fromarray(image)]], [[clip]])["input_ids"][0].numpy()

    @torch.no_grad()
    def hear(self, clip: np.ndarray) -> np.ndarray:
        features, lengths, _ = self._processor.audio_feature_extract([[clip]], sampling_rate=_RATE)
        given = {"audio_features": features, "audio_feature_lens": lengths}
        return self._model.get_audio_embedding(given, self._model.config.audio_chunk_length)[0][0].numpy()

    @torch.no_grad()
    def see(self, image: np.ndarray, pieces: list[np.ndarray]) -> np.ndarray:
        given = self._processor.image_processor([[Image.fromarray(image)]], return_tensors="pt")
        return self._model.get_vision_embedding(given)[0].flatten(0, 1).numpy()

    def _thinker(self) -> Any:
        return self._model.llm

    def _talker(self) -> Any:
        return self._model.tts.model


def _sizes(stack: TransformerConfig) -> dict[str, Any]:
    sizes = {"hidden_size": stack.width, "intermediate_size": stack.ffn_width}
    return sizes | {"num_hidden_layers": stack.layers, "num_attention_heads": stack.heads}


def _import(folder: Path, *names: str) -> list[Any]:
    """Imports modules from a folder. transformers' own way would ask for packages that they use only in other modes."""
    for known in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
        del sys.modules[known]
    package = importlib.machinery.ModuleSpec(_PACKAGE, None, is_package=True)
    package.submodule_search_locations = [str(folder)]
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(package)
    with mock.patch("sys.dont_write_bytecode", new=True):
        return [importlib.import_module(f"{_PACKAGE}.{name}") for name in names]
