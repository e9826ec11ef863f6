"""The records of Nano, Delay, Realtime and Audio8: their forms, their faults, and preparing them."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import omnijax
from omnijax.audio.reading import decode_clip, prepare_reference
from omnijax.speech.prompt import Utterance
from omnijax.training import data, preparation
from omnijax.training.base import open_base
from omnijax.training.preparation import prepare
from tests.checkpoints import DATA
from tests.helpers import noise, wav_bytes

RECORDS = DATA / "fine-tuning"
CODES = {"nano": [[1] * 4], "delay": [[1] * 4], "realtime": [[1] * 16], "audio8": [[1] * 10]}
TURN = {"role": "assistant", "text": "Hi.", "audio_codes": CODES["realtime"]}


def examples(talkers, path, name, variant=None):
    return data.read_examples(path, open_base(str(talkers / name), variant=variant), None)


def write(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.parametrize(
    ("name", "variant"), [("delay", "tts"), ("delay", "sound_effect"), ("realtime", None), ("audio8", None)]
)
def test_version_1_of_the_prepared_records_gives_what_the_authors_records_give(talkers, tmp_path, name, variant):
    """The files in prepared-v1 must never be made again."""
    theirs, frozen = (folder / f"{variant or name}.jsonl" for folder in (RECORDS, RECORDS / "prepared-v1"))
    prepare(theirs, tmp_path / "now.jsonl", str(talkers / name), variant=variant)
    files = theirs, frozen, tmp_path / "now.jsonl"
    assert len({data.digest(examples(talkers, path, name, variant)) for path in files}) == 1


def test_each_turn_of_a_conversation_gets_the_codes_of_its_clip_as_it_is(talkers, tmp_path, monkeypatch):
    def codes_of(audio):
        """A stand-in for the codec, whose codes tell a clip's length and loudness."""
        return np.full((audio.shape[1] // 3840, 16), int(1e4 * audio.std()) % 1024)

    monkeypatch.setattr(preparation, "encode_all", lambda _, clips: ((key, codes_of(audio)) for key, audio in clips))
    clips = {name: wav_bytes(0.1 * noise(seed, 1, 700 * seed), 8000) for seed, name in enumerate("abc", 1)}
    for name, clip in clips.items():
        (tmp_path / f"{name}.wav").write_bytes(clip)
    turns = [{"role": "User ", "text": " Hello. ", "wav": "a.wav"}, TURN | {"wav": "b.wav"}]
    manifest = write(tmp_path / "in.jsonl", {"id": 7, "ref_wav": "c.wav", "conversations": turns})
    done = prepare(manifest, tmp_path / "out.jsonl", str(talkers / "realtime"), encode_again=True)
    assert (done.frames, done.encoded_clips) == (3, 3)

    a, b, c = (codes_of(prepare_reference(*decode_clip(x), 48000, 2, level=False)).tolist() for x in clips.values())
    turns = [turns[0] | {"text": "Hello.", "audio_codes": a}, turns[1] | {"audio_codes": b}]
    wanted = {"omnijax_version": 1, "id": 7, "ref_wav": "c.wav", "conversations": turns, "ref_audio_codes": c}
    line = json.loads((tmp_path / "out.jsonl").read_text())
    assert set(line.pop("omnijax_codec")) == {"name", "digest"} and line == wanted


def test_a_table_of_sound_effects_needs_no_text(talkers, tmp_path, caplog):
    (tmp_path / "a.csv").write_text("file_name;Ambient Sound\nrain.wav;Rain on a tin roof.\n")
    with pytest.raises(omnijax.InputError, match="none of the 1 records"):
        prepare(tmp_path / "a.csv", tmp_path / "out.jsonl", str(talkers / "delay"), variant="sound_effect")
    assert "line 2: there is no clip 'rain.wav'" in caplog.text


@pytest.fixture(scope="module")
def realtime_prompts(talkers):
    return open_base(str(talkers / "realtime")).prompts()


@given(st.lists(st.tuples(st.sampled_from(["user", "assistant"]), st.integers(1, 20), st.integers(1, 9)), max_size=4))
def test_all_of_the_assistants_speech_is_learnt_and_nothing_else(realtime_prompts, turns):
    turns = [*turns, ("assistant", 1, 1)]
    said = [Utterance(role, "a " * words, np.full((frames, 16), n)) for n, (role, words, frames) in enumerate(turns)]
    rows, learnt, places = realtime_prompts.lay_out_conversation([], said)
    spoken = [turn.frames for turn in said if turn.role == "assistant"]
    assert rows[learnt].tolist() == [code for frames in spoken for code in (*frames.flat, 1026)]
    assert np.array_equal(rows[places, 1 + np.arange(16)], np.vstack(spoken))


@pytest.mark.parametrize(
    ("name", "variant", "change", "fault"),
    [
        ("nano", None, {"reference_audio_codes": [CODES["nano"]] * 2}, "takes 1 reference clips"),
        ("nano", None, {"audio_codes": [[1] * 5]}, "[frames, 1 to 4]"),
        (
            "nano",
            None,
            {"audio_codes": None, "conversations": [TURN | {"audio_codes": [[1]]}] * 2},
            "single utterances",
        ),
        ("delay", "sound_effect", {}, "it has no ambient_sound"),
        ("delay", "voice_generator", {}, "it has no instruction"),
        ("delay", "voice_generator", {"ref_audio_codes": CODES["delay"]}, "takes no reference clips"),
        ("realtime", None, {"audio_codes": None, "conversations": "Hi."}, "must be a list of objects"),
        ("realtime", None, {"audio_codes": None, "conversations": [TURN, {"role": "bot"}]}, "turn 2: its role must be"),
        (
            "realtime",
            None,
            {"audio_codes": None, "conversations": [TURN | {"role": "user"}]},
            "no turn of the assistant's",
        ),
        (
            "realtime",
            None,
            {"audio_codes": None, "conversations": [TURN | {"audio_codes": [[1] * 20]}]},
            "[frames, 16]",
        ),
        ("audio8", None, {"ref_audio_codes": CODES["audio8"]}, "it has no reference_text"),
        ("audio8", None, {"audio_codes": None, "target_codes": "none.npy"}, "No such file"),
        ("audio8", None, {"audio_codes": None, "target_codes": "a.jsonl"}, "it is no .npy file"),
        ("audio8", None, {"audio_codes": None, "target_codes": "cut.npy"}, "it is no .npy file"),
        ("audio8", None, {"audio_codes": [[1] * 10] * 2048}, "the model holds 2048"),
    ],
)
def test_a_record_that_the_talker_cannot_take_is_named(talkers, tmp_path, caplog, name, variant, change, fault):
    (tmp_path / "cut.npy").write_bytes((RECORDS / "a.npy").read_bytes()[:-4])
    path = write(tmp_path / "a.jsonl", {"text": "Hi.", "audio_codes": CODES[name]} | change)
    with pytest.raises(omnijax.InputError, match="1 of the records"):
        examples(talkers, path, name, variant)
    assert "a.jsonl, line 1: " in caplog.text
    assert fault in caplog.text


def test_a_description_and_a_duration_are_read_as_a_spreadsheet_writes_them(talkers, tmp_path):
    record = json.loads((RECORDS / "sound_effect.jsonl").read_text())
    typed = record | {"ambient_sound": record["ambient_sound"].replace(" ", "\xa0"), "tokens": "7.00E+00"}
    prepare(
        write(tmp_path / "a.jsonl", record, typed),
        output := tmp_path / "out.jsonl",
        str(talkers / "delay"),
        variant="sound_effect",
    )
    assert len({example.rows.tobytes() for example in examples(talkers, output, "delay", "sound_effect")}) == 1


def test_a_field_that_serving_would_refuse_is_left_out_with_one_warning(talkers, tmp_path, caplog):
    record = {"text": "Hi.", "audio_codes": CODES["nano"]}
    path = write(tmp_path / "a.jsonl", record, *[record | {"language": "en"}] * 2)
    assert len({example.rows.tobytes() for example in examples(talkers, path, "nano")}) == 1
    assert caplog.messages == ["This model's prompts have no language, so the records' is left out"]


def test_keys_that_an_earlier_release_only_carried_along_are_still_ignored(tmp_path):
    lines = (DATA / "training-v1/records.jsonl").read_text("utf-8").splitlines()
    path = write(
        tmp_path / "a.jsonl", *(json.loads(line) | {"ref_wav": "a.wav", "reference_codes": 1} for line in lines)
    )
    old, carried = (examples(DATA / "training-v1", x, "base") for x in (DATA / "training-v1/records.jsonl", path))
    assert data.digest(carried) == data.digest(old)
