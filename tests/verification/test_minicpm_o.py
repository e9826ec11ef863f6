import numpy as np
import pytest

from tests.minicpm_o import shared_chat, write_checkpoint


@pytest.mark.usefixtures("torch")
def test_only_the_part_that_differs_from_transformers_fails(tmp_path, monkeypatch):
    from omnijax.verification.comparison import compare

    monkeypatch.setattr("omnijax.verification.minicpm_o.load_chat", lambda *arguments, **options: shared_chat())
    monkeypatch.setattr("omnijax.verification.minicpm_o._talked", lambda *arguments: np.zeros((17, 6562)))
    checks = list(compare(str(write_checkpoint(tmp_path))))
    assert [check.name for check in checks if check.failed] == ["talker's logits"]
    assert [check.name for check in checks if check.error is None] == ["prompt rows"]
    assert len(checks) == 7
