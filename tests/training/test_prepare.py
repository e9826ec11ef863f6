"""`omnijax prepare`."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

import omnijax
from omnijax.audio.reading import decode_clip, prepare_reference
from omnijax.training.base import open_base
from omnijax.training.data import read_examples
from omnijax.training.preparation import prepare
from tests.helpers import noise, run_cli, wav_bytes

# More clips than the encoder has slots, and one longer than a batch.
SECONDS = [0.3, 0.1, 5.5, *[0.17] * 9, 1.0]


@pytest.fixture
def manifest(tmp_path):
    (tmp_path / "clips").mkdir()
    for n, seconds in enumerate(SECONDS):
        (tmp_path / f"clips/{n}.wav").write_bytes(wav_bytes(noise(n, 1 + n % 2, int(8000 * seconds)), 8000))
    lines = [{"audio": f"clips/{n}.wav", "text": f"Clip {n}.", "speaker": "mé"} for n in range(len(SECONDS))]
    lines[1]["ref_audio"] = "clips/0.wav"
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return tmp_path / "in.jsonl"


def written(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def test_an_interrupted_run_resumes_and_gives_each_clips_own_codes(tiny, manifest, tmp_path):
    def interrupt(done, total):
        if done == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(manifest, output := tmp_path / "out.jsonl", str(tiny), progress=interrupt)
    assert not output.exists()
    assert prepare(manifest, output, str(tiny)).encoded_clips == len(SECONDS) - 4

    codec, records = omnijax.load_codec(tiny), written(output)
    for given, record in zip(written(manifest), records, strict=True):
        clip = decode_clip((tmp_path / given["audio"]).read_bytes())
        audio = prepare_reference(*clip, codec.sample_rate, codec.channels, level=True)
        assert record["audio_codes"] == codec.encode(audio, 3).tolist()
        assert record.items() >= (given | {"omnijax_version": 1}).items()
    assert records[1]["reference_audio_codes"] == [records[0]["audio_codes"]]

    (tmp_path / "clips/2.wav").write_bytes(wav_bytes(noise(99, 1, 1300), 8000))
    assert prepare(manifest, output, str(tiny)).encoded_clips == 1
    assert len(written(output)[2]["audio_codes"]) == 2


def test_bad_records_are_named_and_the_good_are_written(tiny, manifest, tmp_path):
    (tmp_path / "clips/3.wav").unlink()
    (tmp_path / "clips/4.wav").write_text("not sound")
    (tmp_path / "clips/5.wav").write_bytes(wav_bytes(noise(0, 1, 100), 8000))
    result = run_cli("prepare", manifest, tmp_path / "out.jsonl", "-m", tiny)
    assert result.returncode == 1
    for number, fault in [(4, "there is no clip"), (5, "is not audio"), (6, "shorter than a frame")]:
        assert any(f"line {number}: " in line and fault in line for line in result.stderr.splitlines()), result.stderr
    assert f"Encoding {len(SECONDS) - 1}/{len(SECONDS) - 1}" in result.stderr
    assert len(written(tmp_path / "out.jsonl")) == len(SECONDS) - 3


def test_no_file_of_the_users_is_written_over(tiny, tmp_path):
    (manifest := tmp_path / "in.jsonl").write_text(content := '{"text": "Hi.", "audio_codes": [[1, 2, 3]]}')
    prepare(manifest, output := tmp_path / "out.jsonl", str(tiny))
    output.write_text("edited")
    for taken in (manifest, output):
        with pytest.raises(omnijax.InputError, match="exists"):
            prepare(manifest, taken, str(tiny))
    assert (manifest.read_text(), output.read_text()) == (content, "edited")


def test_a_codec_that_does_not_fit_is_refused(tiny, tiny_mimi, manifest, tmp_path):
    with pytest.raises(omnijax.CheckpointError, match="8 codebooks of 2048"):
        prepare(manifest, tmp_path / "out.jsonl", str(tiny), codec=str(tiny_mimi))


def test_an_untouched_output_is_taken_without_its_cache(tiny, manifest, tmp_path):
    prepare(manifest, output := tmp_path / "out.jsonl", str(tiny))
    before = output.read_bytes()
    (tmp_path / "out.jsonl.cache").unlink()
    assert prepare(manifest, output, str(tiny)).records == len(SECONDS) and output.read_bytes() == before
    output.write_bytes(edited := before.split(b"\n", 1)[1])
    with pytest.raises(omnijax.InputError, match="exists"):
        prepare(manifest, output, str(tiny))
    assert output.read_bytes() == edited


def test_codes_of_another_codec_can_be_made_anew_from_their_clips(tiny, manifest, tmp_path, caplog):
    manifest.write_text(json.dumps({"audio": "clips/0.wav", "text": "Hi.", "audio_codes": [[1] * 32]}))
    with pytest.raises(omnijax.InputError, match="none of the 1 records"):
        prepare(manifest, output := tmp_path / "out.jsonl", str(tiny))
    assert "another codec's; `omnijax prepare --encode-again`" in caplog.text
    assert prepare(manifest, output, str(tiny), encode_again=True).encoded_clips == 1
    assert [len(frame) for frame in written(output)[0]["audio_codes"]] == [3, 3, 3]


def test_codes_of_the_same_shape_from_another_codec_are_refused(tiny, manifest, tmp_path, caplog):
    moved, other = (shutil.copytree(tiny.parent / "codec", tmp_path / name) for name in ("moved", "other"))
    for file in other.glob("*.safetensors"):
        save_file({name: -x if "codebook" in name else x for name, x in load_file(file).items()}, file)
    manifest.write_text(json.dumps({"audio": str(tmp_path / "clips/0.wav"), "text": "Hi."}))
    prepare(manifest, theirs := tmp_path / "theirs.jsonl", str(tiny), codec=str(other))
    assert read_examples(theirs, open_base(str(tiny), str(other)), None)

    with pytest.raises(omnijax.InputError, match="1 of the records"):
        read_examples(theirs, open_base(str(tiny)), None)
    with pytest.raises(omnijax.InputError, match="none of the 1 records"):
        prepare(theirs, tmp_path / "out.jsonl", str(tiny))
    assert caplog.text.count(f"made by the codec '{other}'") == 2

    prepare(theirs, tmp_path / "out.jsonl", str(tiny), encode_again=True)
    assert read_examples(tmp_path / "out.jsonl", open_base(str(tiny), str(moved)), None)
