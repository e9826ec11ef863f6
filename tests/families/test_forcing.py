"""What is peculiar to Nano's and Delay's rows and teacher-forced pass, against what the authors' code drew."""

import jax
import numpy as np
import pytest

from omnijax.families.registry import PROMPT_BUILDERS, checked_table
from omnijax.families.sources import open_source
from omnijax.text.tokenizer import open_tokenizer
from tests.families.checkpoints import expected
from tests.families.support import assert_close

force = jax.jit(lambda model, hidden, rows: model.force(hidden, rows))


def opened(folder, variant=None):
    files = open_source(str(folder))["talker"]
    model = checked_table(files).load(files, "float32")
    builder = PROMPT_BUILDERS[variant or files.config.get("model_type")]
    return model, builder(model, open_tokenizer(files.tokenizer_file()))


def arrays_of(arrays, case):
    return {name.removeprefix(f"{case}."): x for name, x in arrays.items() if name.startswith(f"{case}.")}


def forced(model, layout, hidden):
    """The scores of the rows after the first, from the authors' hidden states, and those of each frame's codes."""
    scores = force(model, hidden, layout.rows[1 : len(hidden) + 1])
    return scores, np.asarray(scores.logits)[layout.places - 1, np.arange(model.num_codebooks)]


def test_nano(family):
    (model, prompts), (arrays, about) = opened(family / "nano"), expected("nano")
    want = arrays_of(arrays, "clone")
    layout = prompts.lay_out(prompts.build(about["cases"]["clone"]["text"], [want["reference"]], {}), want["frames"])
    scores, logits = forced(model, layout, want["hidden"])
    assert_close(logits, want["audio_logits"])
    assert_close(scores.text_logits[layout.learnt[1:, 0]][:, np.array([9, 7])], want["stop_logits"])
    fewer = prompts.lay_out(prompts.build("Hi.", [], {}), arrays["fewer_codebooks.frames"])
    assert fewer.learnt.sum(axis=0).tolist() == [15, 14, 14, 0, 0]


def test_delay(family):
    (model, prompts), (arrays, about) = opened(family / "delay", "tts"), expected("delay")
    want, fields = arrays_of(arrays, "clone"), about["cases"]["clone"]["fields"]
    prompt = prompts.build(fields["text"], [want["reference0"]], {"language": fields["language"]})
    layout, start = prompts.lay_out(prompt, want["frames"], as_drawn=True), len(prompt.rows)
    assert np.array_equal(layout.rows[:-1], np.vstack([want["prompt"], want["rows"]]))
    scores, logits = forced(model, layout, want["hidden"])
    assert_close(logits, want["audio_logits"][layout.places - start, np.arange(4), :-1])
    assert_close(scores.text_logits[start - 1 :], want["text_logits"])


@pytest.mark.parametrize("case", ["continuation", "continuation_short_prefix"])
def test_a_delay_continuation_is_the_end_of_one_block(family, case):
    prompts, arrays = opened(family / "delay", "tts")[1], expected("delay")[0]
    prefix, frames = arrays[f"{case}.prefix"], arrays["plain.frames"]
    continued = prompts.lay_out(prompts.build("Hi.", [], {"prefix_codes": prefix}), frames)
    whole = prompts.lay_out(prompts.build("Hi.", [], {}), np.vstack([prefix, frames]))
    assert np.array_equal(continued.rows, whole.rows)
    assert np.array_equal(continued.places, whole.places[len(prefix) :])
