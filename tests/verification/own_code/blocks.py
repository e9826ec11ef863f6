"""What the PyTorch talker and codec of the test checkpoints share. Both follow the published descriptions."""

import torch
from torch import nn


def group(**modules):
    return nn.ModuleDict(modules)


def paired_rope(x, base):
    """x [batch, heads, time, size], with adjacent values turned as one complex number."""
    size = x.shape[-1]
    angles = torch.outer(torch.arange(x.shape[-2]).float(), base ** -(torch.arange(0, size, 2) / size))
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)


def attend(qkv, heads, base, window):
    query, key, value = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    seen = torch.ones(qkv.shape[1], qkv.shape[1], dtype=torch.bool).tril().triu(1 - window)
    result = nn.functional.scaled_dot_product_attention(paired_rope(query, base), paired_rope(key, base), value, seen)
    return result.transpose(1, 2).flatten(2)
