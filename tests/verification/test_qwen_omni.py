import copy

import numpy as np
import pytest

from tests.qwen_omni import CONFIG, write_checkpoint


@pytest.mark.usefixtures("torch")
def test_only_the_part_that_differs_from_transformers_fails(chat, tmp_path, monkeypatch):
    from omnijax.verification.comparison import compare

    config = copy.deepcopy(CONFIG)  # transformers reads these under other names, or has the published ones by default.
    config["token2wav_config"]["dit_config"] |= {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
    ids = {name: value for name, value in config["thinker_config"].items() if name.startswith(("audio_", "v", "im"))}
    config["talker_config"] |= {name: value for name, value in ids.items() if isinstance(value, int)}
    config["talker_config"] |= {"embedding_size": 64, "tts_codec_mask_token_id": 80}
    config["thinker_config"]["pad_token_id"] = 500
    monkeypatch.setattr("omnijax.verification.qwen_omni.load_chat", lambda *arguments, **options: chat)
    decode = "omnijax.families.qwen_omni.clips.ClipDecoder.samples"
    monkeypatch.setattr(decode, lambda self, mel: np.zeros(240 * len(mel), np.float32))
    checks = list(compare(str(write_checkpoint(tmp_path, config))))
    assert [check.name for check in checks if check.failed] == ["samples"]
    assert sum(check.error is not None for check in checks) == 9
