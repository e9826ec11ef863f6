"""From prepared records to batches."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnijax.errors import InputError
from omnijax.training import data
from omnijax.training.base import open_base
from omnijax.training.loss import IGNORED
from omnijax.training.manifest import Entry
from omnijax.training.records import RecordParser
from tests.checkpoints import expected


def examples_of(lengths):
    """Example n has n + 1 in every place, and all of it is learnt."""
    rows = [np.full((1 + length, 2), n + 1, np.int32) for n, length in enumerate(lengths)]
    return [data.Example(each, each > 0) for each in rows]


@given(st.lists(st.integers(1, 16), min_size=1, max_size=20), st.integers(1, 3), st.integers(1, 4))
def test_every_example_is_laid_out_once_and_whole(lengths, batch_size, devices):
    found = {}
    for batch in data.Batches(examples_of(lengths), 16, batch_size, devices).once():
        assert len(batch.rows) % devices == 0
        assert (batch.labels[batch.examples == 0] == IGNORED).all()
        for rows, numbers, positions in zip(batch.rows, batch.examples, batch.positions, strict=True):
            for number in set(numbers) - {0}:
                [name] = set(rows[numbers == number].flat)
                assert name not in found
                found[name] = positions[numbers == number].tolist()
    assert found == {n + 1: list(range(length)) for n, length in enumerate(lengths)}


@given(st.integers(0, 2**31 - 1), st.integers(0, 11))
def test_a_step_has_the_same_batch_wherever_the_run_began(seed, first_step):
    batches = data.Batches(examples_of([16] * 9), 16, 3)
    whole, rest = ([b.rows[:, 0, 0].tolist() for b in batches.for_training(seed, n, 12)] for n in (0, first_step))
    assert rest == whole[first_step:]
    epochs = np.reshape(whole, (4, 9))
    assert (np.sort(epochs) == np.arange(1, 10)).all()
    assert len(np.unique(epochs, axis=0)) > 1


def test_an_example_is_the_served_prompt_then_its_frames_then_the_end(golden, tmp_path):
    arrays, about = expected("talker")
    request, frames = about["cases"]["clone"]["request"], arrays["case.clone.frames"]
    references = [arrays[f"reference.{name}.codes"].tolist() for name in request["reference"]]
    record = request | {"reference_audio_codes": [None, *references], "audio_codes": frames.tolist()}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    [example] = data.read_examples(tmp_path / "a.jsonl", base := open_base(str(golden / "talker")), None)
    prompt = arrays["case.clone.rows"]
    assert np.array_equal(example.rows[: len(prompt)], prompt)
    [batch], tokens = data.Batches([example], example.length, 1).once(), base.table.abstract("float32").config.tokens
    labels = [[IGNORED] * 13] * (len(prompt) - 1) + [[tokens.assistant_slot, *frame] for frame in frames]
    assert batch.labels[0].tolist() == [*labels, [tokens.audio_end, *[IGNORED] * 12]]


@pytest.mark.parametrize(("given_as", "prompted"), [("en", "English"), ("Norwegian", "Norwegian"), ("", None)])
def test_a_language_is_prompted_as_the_server_would(tiny, given_as, prompted):
    base, fields = open_base(str(tiny)), {"text": "Hi.", "audio": "a.wav", "language": given_as, "tokens": "25.0"}
    record = RecordParser(base.table.abstract("float32"), base.prompts()).parse(Entry("a record", tiny, fields))
    assert (record.options.get("language"), record.options["duration_frames"]) == (prompted, 25)


def test_each_bad_record_is_named(tiny, tmp_path, caplog):
    good = {"text": "Hi.", "audio_codes": [[1, 2, 3]]}
    faults = {
        "from 0 to 63, and 64 is not": {"audio_codes": [[1, 2, 64]]},
        "must be integers [frames, 3]": {"audio_codes": [[1, 2]]},
        "run `omnijax prepare` first": {"ref_audio": "me.wav"},
        "--sequence-rows is 100": {"audio_codes": [[1, 2, 3]] * 100},
        "it has no text": {"text": " "},
        "tokens must be a whole number": {"tokens": "many"},
        "is newer than this omnijax reads": {"omnijax_version": 2},
    }
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(good | change) for change in [{}, *faults.values()]))
    with pytest.raises(InputError, match="7 of the records"):
        data.read_examples(tmp_path / "a.jsonl", open_base(str(tiny)), 100)
    for number, (fault, message) in enumerate(zip(faults, caplog.messages, strict=True), 2):
        assert f"a.jsonl, line {number}: " in message
        assert fault in message
