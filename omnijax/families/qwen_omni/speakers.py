"""Reads the built-in speakers, and turns each one's reference into the vector that the flow is given.

The encoder, an ECAPA-TDNN, runs once for each speaker as the model loads, so it is plain NumPy.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.table import Shape
from omnijax.convert.torch_file import GroupedTorchFile
from omnijax.errors import CheckpointError

SPEAKERS_FILE = "spk_dict.pt"
_SOURCE = "token2wav.code2wav_dit_model.input_embed.spk_encoder"


class Speaker(NamedTuple):
    """Holds the text token that names a speaker to the talker, and the vector that describes it to the flow."""

    bos_token: int
    vector: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeakerEncoder:
    """Describes the encoder of reference mels. The three lists have an entry for each block, and one for the merge."""

    mel_dim: int
    channels: tuple[int, ...]
    kernels: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int
    excitation_width: int
    attention_width: int
    width: int  # of its result
    given_width: int  # of the vector that is stored beside each reference

    @classmethod
    def read(cls, dit: ConfigFile) -> "SpeakerEncoder":
        """Reads the sizes from the `dit_config` section."""
        channels = dit.integers("enc_channels")
        return cls(
            mel_dim=dit.integer("mel_dim"),
            channels=channels,
            kernels=dit.integers("enc_kernel_sizes", count=len(channels)),
            dilations=dit.integers("enc_dilations", count=len(channels)),
            groups=dit.integer("enc_res2net_scale"),
            excitation_width=dit.integer("enc_se_channels"),
            attention_width=dit.integer("enc_attention_channels"),
            width=dit.integer("enc_dim"),
            given_width=dit.integer("enc_emb_dim"),
        )

    @property
    def tensors(self) -> dict[str, Shape]:
        """Returns the shapes of the encoder's stored tensors, by name."""
        merged, convs = self.channels[-1], {"blocks.0.conv": (self.channels[0], self.mel_dim, self.kernels[0])}
        for index, width in enumerate(self.channels[1:-1], 1):
            block, part = f"blocks.{index}", width // self.groups
            convs |= {
                f"{block}.tdnn1.conv": (width, self.channels[index - 1], 1),
                **{
                    f"{block}.res2net_block.blocks.{group}.conv": (part, part, self.kernels[index])
                    for group in range(self.groups - 1)
                },
                f"{block}.tdnn2.conv": (width, width, 1),
                f"{block}.se_block.conv1": (self.excitation_width, width, 1),
                f"{block}.se_block.conv2": (width, self.excitation_width, 1),
            }
        convs |= {
            "mfa.conv": (merged, merged, self.kernels[-1]),
            "asp.tdnn.conv": (self.attention_width, 3 * merged, 1),
            "asp.conv": (merged, self.attention_width, 1),
            "fc": (self.width, 2 * merged, 1),
        }
        parts = (("weight", 3), ("bias", 1))
        return {f"{_SOURCE}.{name}.{kind}": shape[:axes] for name, shape in convs.items() for kind, axes in parts}

    def encode(self, mel: np.ndarray, read: Callable[[str], np.ndarray]) -> np.ndarray:
        """Returns the float32 vector of a reference mel [frames, bins], given a function that reads a tensor."""

        def conv(name: str, x: np.ndarray, dilation: int = 1) -> np.ndarray:
            weight, bias = (read(f"{_SOURCE}.{name}.{kind}").astype(np.float64) for kind in ("weight", "bias"))
            taps = weight.shape[2]
            padded = np.pad(x, ((taps // 2 * dilation,) * 2, (0, 0)), mode="reflect")
            return sum((padded[tap * dilation :][: len(x)] @ weight[:, :, tap].T for tap in range(taps)), bias)

        def layer(name: str, x: np.ndarray, dilation: int = 1) -> np.ndarray:
            return np.maximum(conv(name, x, dilation), 0)

        def statistics(weights: np.ndarray | float) -> np.ndarray:
            mean = (weights * x).sum(axis=0)
            return np.concatenate([mean, np.sqrt(np.maximum((weights * (x - mean) ** 2).sum(axis=0), 1e-12))])[None]

        x, outputs = layer("blocks.0.conv", mel, self.dilations[0]), []
        for index, dilation in enumerate(self.dilations[1:-1], 1):
            block = f"blocks.{index}"
            parts = np.split(layer(f"{block}.tdnn1.conv", x), self.groups, axis=1)
            for group in range(1, self.groups):
                mixed = parts[group] + parts[group - 1] * (group > 1)
                parts[group] = layer(f"{block}.res2net_block.blocks.{group - 1}.conv", mixed, dilation)
            y = layer(f"{block}.tdnn2.conv", np.hstack(parts))
            gate = conv(f"{block}.se_block.conv2", layer(f"{block}.se_block.conv1", y.mean(axis=0, keepdims=True)))
            outputs.append(x := x + y * (1 + np.tanh(gate / 2)) / 2)
        x = layer("mfa.conv", np.hstack(outputs), self.dilations[-1])
        context = np.hstack([x, np.repeat(statistics(1 / len(x)), len(x), axis=0)])
        scores = conv("asp.conv", np.tanh(layer("asp.tdnn.conv", context)))
        weights = np.exp(scores - scores.max(axis=0))
        return conv("fc", statistics(weights / weights.sum(axis=0)))[0].astype(np.float32)

    def no_voice(self, *tensors: np.ndarray) -> np.ndarray:
        """Returns the vector of no speaker, given the encoder's tensors. A mel of zeros gives it at any length."""
        encoded = self.encode(np.zeros((2, self.mel_dim)), dict(zip(self.tensors, tensors, strict=True)).__getitem__)
        return np.concatenate([encoded, np.zeros(self.given_width, np.float32)])


def read_speakers(checkpoint: Checkpoint) -> dict[str, Speaker]:
    """Returns the checkpoint's speakers by name, in the order of their file."""
    encoder = SpeakerEncoder.read(checkpoint.config.section("token2wav_config").section("dit_config"))
    file = GroupedTorchFile(checkpoint.file(SPEAKERS_FILE))
    tensors = {name: checkpoint.read(name) for name in encoder.tensors}

    def rows(name: str, width: int) -> np.ndarray:
        if name not in file.tensors or file.tensors[name].shape[-1:] != (width,) or not file.tensors[name].num_bytes:
            raise CheckpointError(f"{file.path}: {name} must be a tensor with rows of {width} values")
        return file.read(name).astype(np.float32).reshape(-1, width)

    def vector(name: str) -> np.ndarray:
        encoded = encoder.encode(rows(f"{name}.ref_mel", encoder.mel_dim), tensors.__getitem__)
        return np.concatenate([encoded, rows(f"{name}.cond", encoder.given_width)[0]])

    return {name: Speaker(token, vector(name)) for name, token in _tokens(file).items()}


def _tokens(file: GroupedTorchFile) -> dict[str, int]:
    keys = {name: f"{name}.bos_token" for name in file.groups}
    if not keys or any(key not in file.numbers and key not in file.tensors for key in keys.values()):
        raise CheckpointError(f"{file.path} must map each speaker's name to its bos_token, cond and ref_mel")
    return {
        name: int(file.numbers[key] if key in file.numbers else file.read(key).item()) for name, key in keys.items()
    }
