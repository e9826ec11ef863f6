"""Runs transformers' Whisper on the CPU in float32."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers


class TheirWhisper:
    """Holds the model, and returns NumPy arrays and lists."""

    def __init__(self, folder: Path | str, attention: str = "sdpa") -> None:
        load = transformers.WhisperForConditionalGeneration.from_pretrained
        self.model = load(str(folder), dtype=torch.float32, attn_implementation=attention).eval()
        self._extractor = transformers.WhisperFeatureExtractor(self.model.config.num_mel_bins)
        self._window = 2 * self.model.config.max_source_positions * self._extractor.hop_length

    def features(self, samples: np.ndarray) -> np.ndarray:
        """Returns the features [frames, bins] of a window that starts with these samples."""
        return self._inputs(samples).input_features[0].T.numpy()

    @torch.no_grad()
    def encoded_and_logits(self, samples: np.ndarray, tokens: Sequence[int]) -> tuple[list[np.ndarray], np.ndarray]:
        """Returns the input of each of the encoder's layers and then its output, and the scores after each token."""
        features, ids = self._inputs(samples).input_features, torch.tensor([list(tokens)])
        result = self.model(features, decoder_input_ids=ids, output_hidden_states=True)
        return [each[0].numpy() for each in result.encoder_hidden_states], result.logits[0].numpy()

    def greedy_tokens(self, samples: np.ndarray, language: str | None, *, timed: bool, most: int) -> list[int]:
        """Returns what one pass over the window draws, between the control tokens and the end token."""
        return self._text_and_times(self._generate(samples, language, most, return_timestamps=timed)[0].tolist())

    def token_bounds(self, samples: np.ndarray, language: str | None, most: int) -> tuple[list[int], np.ndarray]:
        """Returns the greedy text tokens, and the seconds at which the first starts and each ends."""
        result = self._generate(samples, language, most, return_token_timestamps=True)
        drawn = result["sequences"][0].tolist()
        tokens = self._text_and_times(drawn)
        first = drawn.index(self.model.generation_config.no_timestamps_token_id)
        return tokens, result["token_timestamps"][0, first : first + len(tokens) + 1].numpy()

    def _generate(self, samples: np.ndarray, language: str | None, most: int, **options: Any) -> Any:
        if getattr(self.model.generation_config, "is_multilingual", False):
            options |= {"language": language, "task": "transcribe"}
        return self.model.generate(
            **self._inputs(samples), max_new_tokens=most, num_beams=1, force_unique_generate_call=True, **options
        )

    def _text_and_times(self, drawn: list[int]) -> list[int]:
        end, untimed = self.model.config.eos_token_id, self.model.generation_config.no_timestamps_token_id
        text = itertools.dropwhile(lambda token: end < token <= untimed, drawn)
        return list(itertools.takewhile(lambda token: token != end, text))

    def _inputs(self, samples: np.ndarray) -> Any:
        options = {"max_length": self._window, "return_attention_mask": True, "return_tensors": "pt"}
        return self._extractor(samples, sampling_rate=self._extractor.sampling_rate, **options)
