"""A MOSS codec, behind the interface of the published checkpoint's code."""

import types

import torch
import transformers
from torch import nn

from .blocks import attend, group


class Config(transformers.PretrainedConfig):
    model_type = "moss-audio-tokenizer"


class Patch(nn.Module):
    def __init__(self, size, joins):
        super().__init__()
        self.size, self.joins = size, joins

    def forward(self, x):
        if self.joins:
            return x.unflatten(1, (-1, self.size)).transpose(2, 3).flatten(2)
        return x.unflatten(2, (-1, self.size)).transpose(2, 3).flatten(1, 2)


class Stage(nn.Module):
    def __init__(self, sizes, rate):
        super().__init__()
        width, inner = sizes["d_model"], sizes["dim_feedforward"]
        self.heads, self.window = sizes["num_heads"], round(rate * sizes["context_duration"])

        def layer():
            return group(
                norm1=nn.LayerNorm(width, eps=1e-5),
                self_attn=group(in_proj=nn.Linear(width, 3 * width, False), out_proj=nn.Linear(width, width, False)),
                norm2=nn.LayerNorm(width, eps=1e-5),
                ffn=nn.Sequential(nn.Linear(width, inner, False), nn.GELU(), nn.Linear(inner, width, False)),
                **{f"layer_scale_{n}": nn.ParameterDict({"scale": torch.ones(width)}) for n in (1, 2)},
            )

        self.input_proj = nn.Linear(sizes["input_dimension"], width, False)
        self.transformer = group(layers=nn.ModuleList(layer() for _ in range(sizes["num_layers"])))
        self.output_proj = nn.Linear(width, sizes["output_dimension"], False)

    def forward(self, x):
        x = self.input_proj(x)
        for layer in self.transformer.layers:
            attended = attend(layer.self_attn.in_proj(layer.norm1(x)), self.heads, 10000, self.window)
            x = x + layer.layer_scale_1.scale * layer.self_attn.out_proj(attended)
            x = x + layer.layer_scale_2.scale * layer.ffn(layer.norm2(x))
        return self.output_proj(x)


def projection(inputs, outputs):
    return nn.utils.parametrizations.weight_norm(nn.Conv1d(inputs, outputs, 1))


class Model(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.encoder, self.decoder = nn.Sequential(), nn.Sequential()
        rate = config.sampling_rate * config.number_channels
        for chain, modules in ((self.encoder, config.encoder_kwargs), (self.decoder, config.decoder_kwargs)):
            for sizes in modules:
                patch, joins = sizes.get("patch_size"), chain is self.encoder
                chain.append(Patch(patch, joins) if patch else Stage(sizes, rate))
                rate = rate / (patch or 1) if joins else rate * (patch or 1)
        q = types.SimpleNamespace(**config.quantizer_kwargs)
        books = [
            group(
                in_proj=projection(q.rvq_dim, q.codebook_dim),
                codebook=nn.Embedding(q.codebook_size, q.codebook_dim),
                out_proj=projection(q.codebook_dim, q.rvq_dim),
            )
            for _ in range(q.num_quantizers)
        ]
        self.quantizer = group(
            input_proj=projection(q.input_dim, q.rvq_dim),
            quantizers=nn.ModuleList(books),
            output_proj=projection(q.rvq_dim, q.input_dim),
        )
        self.post_init()

    def _init_weights(self, module):
        pass

    def batch_encode(self, waves, num_quantizers):
        [wave], codes = waves, []
        residual = self.quantizer.input_proj(self.encoder(wave.T.reshape(1, -1, 1))[0].T)
        for book in self.quantizer.quantizers[:num_quantizers]:
            codes.append((nn.functional.normalize(book.codebook.weight) @ book.in_proj(residual)).argmax(0))
            residual = residual - book.out_proj(book.codebook(codes[-1]).T)
        return types.SimpleNamespace(audio_codes=torch.stack(codes)[:, None], audio_codes_lengths=[len(codes[0])])

    def batch_decode(self, clips, num_quantizers):
        [codes], books = clips, self.quantizer.quantizers[:num_quantizers]
        total = sum(book.out_proj(book.codebook(row).T) for book, row in zip(books, codes, strict=True))
        wave = self.decoder(self.quantizer.output_proj(total).T[None]).reshape(-1, self.config.number_channels).T
        return types.SimpleNamespace(audio=wave[None], audio_lengths=[wave.shape[1]])
