"""Holds the published sizes and control ids of MiniCPM-o 4.5, for `--random-weights`."""

from typing import Any

from omnijax.convert.qwen3 import qwen3_sizes

END_CODE = 6561
CONTROL_IDS = {
    **{"<unk>": 128244, "<|endoftext|>": 151643, "<|im_start|>": 151644, "<|im_end|>": 151645},
    **{"<image>": 151669, "</image>": 151670, "<slice>": 151679, "</slice>": 151680, "<image_id>": 151681},
    **{"</image_id>": 151682, "<unit>": 151683, "</unit>": 151684, "<|audio_start|>": 151697, "<|audio_end|>": 151699},
    **{"<|tts_bos|>": 151703, "<|tts_eos|>": 151704, "<|listen|>": 151705, "<|speak|>": 151706},
    **{"<|turn_eos|>": 151717, "<|chunk_eos|>": 151718, "<|chunk_tts_eos|>": 151721, "<|tts_pad|>": 151722},
}

MINICPM_O: dict[str, Any] = {
    "model_type": "minicpmo",
    **qwen3_sizes(4096, 12288, 36, 32, 151748),
    "audio_config": {
        **{"d_model": 1024, "encoder_layers": 24, "encoder_attention_heads": 16, "encoder_ffn_dim": 4096},
        **{"num_mel_bins": 80, "max_source_positions": 1500},
    },
    "drop_vision_last_layer": False,
    "vision_config": {
        **{"hidden_size": 1152, "num_hidden_layers": 27, "num_attention_heads": 16, "intermediate_size": 4304},
        **{"patch_size": 14, "image_size": 980},
    },
    "tts_config": {
        **{"hidden_size": 768, "num_hidden_layers": 20, "num_attention_heads": 12, "intermediate_size": 3072},
        **{"num_text_tokens": 152064, "num_audio_tokens": END_CODE + 1},
    },
}
