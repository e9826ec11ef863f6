"""Runs transformers' Qwen2.5-Omni on the CPU in float32, around the faults of its recent releases."""

from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers


class Pass(NamedTuple):
    """Holds what a language model's stack was given for its prompt, and the scores that it made of each row."""

    inputs: np.ndarray  # [rows, width]
    positions: np.ndarray  # [rows, 3]
    logits: np.ndarray


class TheirReply(NamedTuple):
    """Holds the results of one greedy reply. The last four are None where there is no speech."""

    thinker: Pass
    tokens: np.ndarray
    talker: Pass | None = None
    codes: np.ndarray | None = None
    mel: np.ndarray | None = None
    samples: np.ndarray | None = None


def keep_talkers_mask(model: Any) -> None:
    """Gives the talker the mask that `generate` drops, and without which it leaves out its first two codes' rows."""

    def add_mask(_: Any, arguments: tuple, named: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if named.get("attention_mask") is None:
            new = named["input_ids"] if named.get("inputs_embeds") is None else named["inputs_embeds"]
            cache = next((each for each in named.values() if hasattr(each, "get_seq_length")), None)
            rows = new.shape[1] + (0 if cache is None else cache.get_seq_length())
            named["attention_mask"] = torch.ones((1, rows), dtype=torch.long, device=new.device)
        return arguments, named

    model.talker.register_forward_pre_hook(add_mask, with_kwargs=True)


class TheirOmni:
    """Holds the model, and returns NumPy arrays. `preprocessor` is the contents of preprocessor_config.json."""

    def __init__(self, folder: Path, preprocessor: dict[str, Any]) -> None:
        self._config = transformers.Qwen2_5OmniConfig.from_pretrained(str(folder))
        options = {"dtype": torch.float32, "attn_implementation": "sdpa"}
        if self._config.enable_audio_output:
            self._model = transformers.Qwen2_5OmniForConditionalGeneration.from_pretrained(str(folder), **options)
            self._thinker = self._model.eval().thinker
            keep_talkers_mask(self._model)
        else:
            load = transformers.Qwen2_5OmniThinkerForConditionalGeneration.from_pretrained
            self._thinker = load(str(folder), config=self._config.thinker_config, **options).eval()
        self._hearing = transformers.WhisperFeatureExtractor(self._config.thinker_config.audio_config.num_mel_bins)
        sizes = {"min_pixels": 3136, "max_pixels": 12845056} | preprocessor
        taken = ("min_pixels", "max_pixels", "image_mean", "image_std", "patch_size", "merge_size")
        # With torchvision, the usual class would resize in another way than the authors' release.
        self._seeing = transformers.Qwen2VLImageProcessorPil(**{name: sizes[name] for name in taken if name in sizes})

    @torch.no_grad()
    def reply(
        self, ids: np.ndarray, clip: np.ndarray, image: np.ndarray, voice: str, noise: np.ndarray, most: tuple[int, int]
    ) -> TheirReply:
        """Answers a prompt that has one clip and one image, with at most so many tokens and codes."""
        prompt, seen = torch.tensor(ids[None].astype(np.int64)), self._seeing(images=[image], return_tensors="pt")
        heard = self._hearing(clip, sampling_rate=16000, return_attention_mask=True, return_tensors="pt")
        inputs = {
            "attention_mask": torch.ones_like(prompt),
            "input_features": heard.input_features,
            "feature_attention_mask": heard.attention_mask,
            "image_grid_thw": seen.image_grid_thw,
        }
        thinker, end = _Watched(self._thinker, self._thinker.lm_head), self._config.thinker_config.eos_token_id
        own = {"pixel_values": seen.pixel_values, "do_sample": False, "max_new_tokens": most[0], "eos_token_id": end}
        if not self._config.enable_audio_output:
            tokens = self._thinker.generate(prompt, **inputs, **own)[0, len(ids) :].numpy()
            return TheirReply(thinker.first_pass(), tokens)

        model, config, made = self._model, self._config.talker_config, dict[str, np.ndarray]()
        talker = _Watched(model.talker, model.talker.codec_head)
        model.token2wav.register_forward_pre_hook(lambda _, given: made.update(codes=given[0][0].numpy()))
        vocoder = model.token2wav.code2wav_bigvgan_model
        vocoder.register_forward_pre_hook(lambda _, given: made.update(mel=given[0][0].T.numpy()))
        # It bans only the start code, and fails in the flow if it then draws another id that is no code.
        no_codes = torch.arange(config.vocab_size) > self._config.token2wav_config.dit_config.num_embeds
        no_codes[config.tts_codec_end_token_id] = False
        with mock.patch("torch.randn", lambda shape, **_: torch.tensor(noise[None, : shape[1]])):
            text, samples = model.generate(
                prompt,
                speaker=voice,
                **inputs,
                **{f"thinker_{name}": value for name, value in own.items()},
                talker_do_sample=False,
                talker_max_new_tokens=most[1],
                talker_eos_token_id=[config.tts_codec_end_token_id],
                talker_logits_processor=[lambda _, scores: scores.masked_fill(no_codes, -torch.inf)],
            )
        tokens = text[0, len(ids) :].numpy()
        return TheirReply(
            thinker.first_pass(), tokens, talker.first_pass(), made["codes"], made["mel"], samples.numpy()
        )


class _Watched:
    """Notes the first call of the stack of layers inside a language model."""

    def __init__(self, model: Any, head: Any) -> None:
        stack = next(each for each in model.modules() if hasattr(each, "embed_tokens") and hasattr(each, "layers"))
        self._head, self._noted = head, list[Any]()
        stack.register_forward_hook(self._note, with_kwargs=True)

    def _note(self, _: Any, arguments: tuple, named: dict[str, Any], output: Any) -> None:
        if not self._noted:
            self._noted = [named["inputs_embeds"][0].clone(), named["position_ids"][-3:, 0].T, output[0][0].clone()]

    def first_pass(self) -> Pass:
        inputs, positions, hidden = self._noted
        return Pass(inputs.numpy(), positions.numpy().astype(np.int32), self._head(hidden).numpy())
