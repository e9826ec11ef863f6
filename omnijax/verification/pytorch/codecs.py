"""Runs the codecs in PyTorch. Each function returns the codes of a sound, and the sound of some codes."""

from pathlib import Path

import numpy as np
import torch
import transformers

from omnijax.convert.published import open_folder
from omnijax.verification.pytorch.common import ids, own_model, own_older_model


@torch.no_grad()
def moss_codec(folder: Path, audio: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Encodes `audio` [channels, samples] and decodes `codes` [frames, n] with the checkpoint's own code."""
    model, depth = own_model(folder), codes.shape[1]
    encoded = model.batch_encode([torch.from_numpy(audio)], num_quantizers=depth)
    decoded = model.batch_decode([ids(codes.T)], num_quantizers=depth)
    return (
        encoded.audio_codes[:, 0, : int(encoded.audio_codes_lengths[0])].T.numpy(),
        decoded.audio[0, :, : int(decoded.audio_lengths[0])].float().numpy(),
    )


@torch.no_grad()
def mimi(folder: Path, audio: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Encodes `audio` [channels, samples] and decodes `codes` [frames, n] with transformers' Mimi."""
    model = transformers.MimiModel.from_pretrained(folder, dtype=torch.float32)
    encoded = model.encode(torch.from_numpy(audio)[None]).audio_codes[0, : codes.shape[1]]
    return encoded.T.numpy(), model.decode(ids(codes.T)[None]).audio_values[0].numpy()


@torch.no_grad()
def audio8_codec(folder: Path, audio: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Encodes `audio` [1, samples] and decodes `codes` [frames, Q] with the checkpoint's own code."""
    model = own_older_model(folder, open_folder(folder))
    encoded, _ = model.encode_audio(torch.from_numpy(audio)[None])
    return encoded[0].T.numpy(), model.decode_audio(ids(codes.T)[None])[0].numpy()
