"""An Audio8 talker, its processor and its codec, behind the interface of the published checkpoint's code."""

import itertools
from pathlib import Path

import tokenizers
import torch
import transformers
from torch import nn
from torch.nn import functional


class Config(transformers.PretrainedConfig):
    model_type = "arktts"


def rotated(x, base):
    size = x.shape[-1]
    angles = torch.outer(torch.arange(x.shape[-2]).float(), 1 / base ** (torch.arange(0, size, 2) / size))
    turns = torch.complex(angles.cos().bfloat16().float(), angles.sin().bfloat16().float())
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous()) * turns).flatten(-2)


def block(x, w, head_dim, base, eps, window):
    """Runs x [1, time, width] through the layer whose tensors `w` finds by name."""
    normed = functional.rms_norm(x, x.shape[-1:], w("attention_norm.weight"), eps)
    qkv = functional.linear(normed, w("attention.wqkv.weight"), w("attention.wqkv.bias"))
    inner = w("attention.wo.weight").shape[1]
    parts = qkv.split([inner, *[(qkv.shape[-1] - inner) // 2] * 2], -1)
    query, key, value = (part.unflatten(-1, (-1, head_dim)).transpose(1, 2) for part in parts)
    seen = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril().triu(1 - window)
    mixed = functional.scaled_dot_product_attention(
        rotated(query, base), rotated(key, base), value, seen, enable_gqa=True
    )
    x = x + mixed.transpose(1, 2).flatten(2) @ w("attention.wo.weight").T * w("attention_layer_scale.gamma", 1)
    y = functional.rms_norm(x, x.shape[-1:], w("ffn_norm.weight"), eps)
    hidden = functional.silu(y @ w("feed_forward.w1.weight").T) * (y @ w("feed_forward.w3.weight").T)
    return x + hidden @ w("feed_forward.w2.weight").T * w("ffn_layer_scale.gamma", 1)


class Layer(nn.Module):
    def __init__(self, config, prefix):
        super().__init__()
        heads, kv_heads, size, ffn = (
            getattr(config, prefix + key) for key in ("n_head", "n_local_heads", "head_dim", "intermediate_size")
        )
        width, self.sizes = config.dim, (size, config.rope_base, config.norm_eps, config.max_seq_len)
        wqkv, wo = nn.Linear(width, (heads + 2 * kv_heads) * size, not prefix), nn.Linear(heads * size, width, False)
        self.attention = nn.ModuleDict({"wqkv": wqkv, "wo": wo})
        shapes = {"w1": (width, ffn), "w2": (ffn, width), "w3": (width, ffn)}
        self.feed_forward = nn.ModuleDict({name: nn.Linear(*shape, False) for name, shape in shapes.items()})
        self.attention_norm, self.ffn_norm = nn.RMSNorm(width), nn.RMSNorm(width)

    def forward(self, x):
        return block(x, dict(self.named_parameters()).get, *self.sizes)


class Model(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        width, size = config.dim, config.codebook_size
        self.embeddings = nn.Embedding(config.vocab_size, width)
        self.codebook_embeddings = nn.Embedding(config.num_codebooks * size, width)
        self.layers = nn.Sequential(*(Layer(config, "") for _ in range(config.n_layer)))
        self.fast_layers = nn.Sequential(*(Layer(config, "fast_") for _ in range(config.n_fast_layer)))
        self.norm, self.fast_norm = nn.RMSNorm(width, config.norm_eps), nn.RMSNorm(width, config.norm_eps)
        self.fast_embeddings, self.fast_output = nn.Embedding(size, width), nn.Linear(width, size, False)

    def forward(self, input_ids):
        config, ids, codes = self.config, input_ids[:, 0], input_ids[:, 1:]
        audio = self.codebook_embeddings(codes + torch.arange(config.num_codebooks)[:, None] * config.codebook_size)
        return self.norm(
            self.layers(self.embeddings(ids) + audio.sum(1) * (ids >= config.semantic_begin_id)[..., None])
        )

    def generate(self, input_ids, do_sample, max_new_tokens):
        config, start = self.config, input_ids.shape[2]
        choices = [*range(config.semantic_begin_id, config.semantic_end_id + 1), config.eos_token_id]
        for _ in range(max_new_tokens):
            hidden = self(input_ids)[:, -1:]
            codes = [int((hidden @ self.embeddings.weight[choices].T).argmax())]
            if codes[0] == config.codebook_size:
                break
            while len(codes) < config.num_codebooks:
                inputs = torch.cat([hidden, self.fast_embeddings(torch.tensor([codes]))], 1)
                codes.append(int(self.fast_output(self.fast_norm(self.fast_layers(inputs)))[0, -1].argmax()))
            input_ids = torch.cat([input_ids, torch.tensor([choices[codes[0]], *codes])[None, :, None]], 2)
        return input_ids[:, 1:, start:]

    def encode_audio(self, audio):
        return Codec(self.config.name_or_path).encode(audio), None

    def decode_audio(self, codes):
        return Codec(self.config.name_or_path).decode(codes), None


class Codec:
    """Signals are [1, channels, time]."""

    def __init__(self, folder):
        self.w = torch.load(Path(folder) / "codec.pth", weights_only=True)
        self.quantizers = ["quantizer.semantic_quantizer.quantizers.0"]
        self.quantizers += [f"quantizer.quantizer.quantizers.{k}" for k in range(9)]

    def encode(self, x):
        x = self.conv(x, "encoder.block.0")
        for b, stride in enumerate((2, 4, 8, 8), 1):
            x = self.snake(self.units(x, f"encoder.block.{b}.block", 0), f"encoder.block.{b}.block.3")
            x = self.conv(x, f"encoder.block.{b}.block.4", stride)
        x = self.conv(self.snake(self.attend(x, "encoder.block.4.block.5", 512), "encoder.block.5"), "encoder.block.6")
        for j in range(2):
            x = self.mix(self.conv(x, f"quantizer.downsample.{j}.0", 2), f"quantizer.downsample.{j}.1")
        x, codes = self.attend(x, "quantizer.pre_module", 128), []
        for name in self.quantizers:
            directions = functional.normalize(self.w[f"{name}.codebook.weight"])
            codes.append((directions @ self.project(x, f"{name}.in_proj")).argmax(1))
            x = x - self.entry(codes[-1], name)
        return torch.stack(codes, 1)

    def decode(self, codes):
        x = self.attend(sum(map(self.entry, codes.unbind(1), self.quantizers)), "quantizer.post_module", 128)
        for j in range(2):
            x = self.mix(self.up(x, f"quantizer.upsample.{j}.0", 2), f"quantizer.upsample.{j}.1")
        x = self.conv(x, "decoder.model.0")
        for b, stride in enumerate((8, 8, 4, 2), 1):
            x = self.up(self.snake(x, f"decoder.model.{b}.block.0"), f"decoder.model.{b}.block.1", stride)
            x = self.units(x, f"decoder.model.{b}.block", 2)
        return self.conv(self.snake(x, "decoder.model.5"), "decoder.model.6").tanh()[0]

    def weight(self, name):
        if f"{name}.conv.weight" in self.w:
            return self.w[f"{name}.conv.weight"], self.w[f"{name}.conv.bias"]
        gain, direction = (self.w[f"{name}.conv.parametrizations.weight.original{i}"] for i in (0, 1))
        return torch._weight_norm(direction, gain), self.w[f"{name}.conv.bias"]

    def conv(self, x, name, stride=1, dilation=1):
        weight, bias = self.weight(name)
        padded = functional.pad(x, ((weight.shape[2] - 1) * dilation + 1 - stride, 0))
        return functional.conv1d(padded, weight, bias, stride, 0, dilation, x.shape[1] // weight.shape[1])

    def up(self, x, name, stride):
        return functional.conv_transpose1d(x, *self.weight(name), stride)[..., : x.shape[2] * stride]

    def snake(self, x, name):
        return x + (self.w[f"{name}.alpha"] * x).sin() ** 2 / (self.w[f"{name}.alpha"] + 1e-9)

    def units(self, x, name, first):
        for index, dilation in enumerate((1, 3, 9), first):
            y = self.conv(self.snake(x, f"{name}.{index}.block.0"), f"{name}.{index}.block.1", 1, dilation)
            x = x + self.conv(self.snake(y, f"{name}.{index}.block.2"), f"{name}.{index}.block.3")
        return x

    def mix(self, x, name):
        def both(part):
            return self.w[f"{name}.{part}.weight"], self.w[f"{name}.{part}.bias"]

        y = functional.layer_norm(self.conv(x, f"{name}.dwconv").mT, x.shape[1:2], *both("norm"), 1e-6)
        y = functional.linear(functional.gelu(functional.linear(y, *both("pwconv1"))), *both("pwconv2"))
        return x + (y * self.w[f"{name}.gamma"]).mT

    def attend(self, x, name, window):
        x = x.mT
        for prefix in (f"{name}.layers.{i}." for i in itertools.count()):
            if not (layer := {key.removeprefix(prefix): w for key, w in self.w.items() if key.startswith(prefix)}):
                return functional.rms_norm(x, x.shape[-1:], self.w[f"{name}.norm.weight"], 1e-5).mT
            x = block(x, layer.get, 64, 1e4, 1e-5, window)

    def project(self, x, name):
        weight = torch._weight_norm(self.w[f"{name}.weight_v"], self.w[f"{name}.weight_g"])
        return functional.conv1d(x, weight, self.w[f"{name}.bias"])

    def entry(self, codes, name):
        codebook = self.w[f"{name}.codebook.weight"]
        return self.project(codebook[codes.clamp(max=len(codebook) - 1)].mT, f"{name}.out_proj")


class Processor:
    @classmethod
    def from_pretrained(cls, folder, trust_remote_code):
        processor = cls()
        processor.tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
        return processor

    def __call__(self, text, reference_text=None, reference_codes=None):
        head, task = ["<|im_start|>system\n"], "convert the provided text to speech"
        tail = [
            "<|im_end|>\n",
            "<|im_start|>user\n",
            " ".join(text.split()),
            "<|im_end|>\n",
            "<|im_start|>assistant\n<|voice|>",
        ]
        if reference_codes is None:
            head, tail = [*head, task, *tail], []
        else:
            head += [
                f"{task} reference to the following:\n\nText:\n",
                f"<|speaker:0|>{reference_text}",
                "\n\nSpeech:\n",
            ]
        ids = ([i for part in parts for i in self.tokenizer.encode(part).ids] for parts in (head, tail))
        return {
            f"{name}_input_ids": torch.tensor([x], dtype=torch.long)
            for name, x in zip(("prefix", "suffix"), ids, strict=True)
        }
