"""`say` with pipes, a player, and long texts that are stopped."""

import os
import pty
import signal
import subprocess
import sys

import pytest

import omnijax
from omnijax.audio.playing import playing
from omnijax.audio.reading import decode_clip
from omnijax.cli.say_progress import Pace
from omnijax.errors import OmnijaxError
from tests.helpers import ROOT, assert_within, eventually, run_cli, run_cli_on_a_full_disk

BOOK = " ".join(f"Line {letter} ends." for letter in "abcdefgh")


@pytest.fixture
def say(tiny):
    return ["say", "-m", tiny, "--dtype", "float32", "--seed", 1]


def started(*arguments, **options):
    command = [sys.executable, "-m", "omnijax", *map(str, arguments)]
    options = {"cwd": ROOT, "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.Popen(command, **options)


def with_player(folder, script):
    """Returns an environment whose only player is a shell script."""
    (folder / "bin").mkdir()
    (player := folder / "bin/aplay").write_text(f"#!/bin/sh\nPATH={os.defpath}\n{script}\n")
    player.chmod(0o755)
    return os.environ | {"PATH": str(player.parent), "PYTHONPATH": str(ROOT)}


def test_a_book_survives_a_full_disk_ctrl_c_and_a_kill(say, tmp_path):
    (tmp_path / "out").mkdir()
    command = [*say, BOOK, "-o", tmp_path / "out/book.mp3", "--subtitles", tmp_path / "out/book.srt"]
    full = run_cli_on_a_full_disk(3_000_000, *command)
    (kept,) = (tmp_path / "out").iterdir()
    assert full.returncode == 1 and f"File too large: '{kept}'" in full.stderr.splitlines()[-1], full.stderr

    for how in (signal.SIGINT, signal.SIGKILL):
        goal = kept.stat().st_size + 1_500_000
        # A player that has stopped reading holds the command still, so that the signal cannot come too late.
        (folder := tmp_path / how.name).mkdir()
        environment = with_player(folder, "head -c 3000000 >/dev/null; exec sleep 20")
        with started(*command, "--play", env=environment) as process:
            eventually(lambda goal=goal: kept.stat().st_size > goal)
            process.send_signal(how)
            said = process.communicate()[1].decode()
        assert "Traceback" not in said and (how == signal.SIGKILL or f"What was spoken is kept in {kept}" in said)

    last = run_cli(*command)
    assert last.returncode == 0 and "Going on" in last.stderr, last.stderr
    whole = run_cli(*say, BOOK, "-o", tmp_path / "book.mp3", "--subtitles", tmp_path / "book.srt")
    assert " s left" in whole.stderr
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["book.mp3", "book.srt"]
    for name in ("book.mp3", "book.srt"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / name).read_bytes()


def test_a_pipe_and_a_player_get_the_same_audio_and_no_file_is_left(say, tmp_path):
    environment = with_player(tmp_path, f"echo noise; cat > {tmp_path}/heard")
    flags = ["--max-frames", 9, "--play"]
    with started(*say, "Hi.", *flags, "-o", "-", "--format", "pcm", env=environment, cwd=tmp_path) as process:
        piped, said = process.communicate()
    assert (process.returncode, len(piped)) == (0, 9 * 3840 * 4), said
    assert (heard := (tmp_path / "heard").read_bytes())[:4] == b"RIFF" and heard[44:] == piped
    with started(*say, "Hi.", *flags, env=environment, cwd=tmp_path) as process:
        assert b"Played" in process.communicate()[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bin", "heard"]


def test_a_closed_pipe_ends_quietly(say):
    with started(*say, BOOK, "-o", "-") as process:
        assert process.stdout.read(4) == b"RIFF"
        process.stdout.close()
        said = process.stderr.read().decode()
    assert process.returncode == 141 and said.splitlines()[-1].startswith("Speaking"), said


@pytest.mark.parametrize("script", ["echo no card >&2; exit 1", "cat >/dev/null; echo Failed to open: no card"])
@pytest.mark.parametrize("size", [1, 1_000_000])
def test_a_player_that_fails_is_quoted(script, size):
    with pytest.raises(OmnijaxError, match=r"sh could not play.*no card"), playing(["sh", "-c", script]) as play:
        play(bytes(size))


def test_playing_needs_a_player_and_audio_never_goes_to_a_terminal(tmp_path):
    with started("say", "Hi.", "--play", env=os.environ | {"PATH": str(tmp_path)}) as process:
        assert b"--play needs one of ffplay" in process.communicate()[1]
    screen, terminal = pty.openpty()
    with open(screen), open(terminal), started("say", "Hi.", "-o", "-", stdout=terminal) as process:
        assert b"pipe it into" in process.communicate()[1]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"%PDF-1.7\n", [], "give plain text"),
        (b"a" * (16 << 20) + b".", [], "larger than 16 MiB"),
        (b"Hi.", ["--pronunciations", "gone.csv"], "cannot read gone.csv"),
        (b"Hi.", ["-o", "-", "--format", "mp4"], "--format must be one of"),
        (b"Hi.", ["-o", "a.wav", "--format", "mp3"], "follows its name"),
    ],
    ids=["pdf", "large", "table", "format", "name"],
)
def test_a_mistake_is_one_line_before_the_model_is_loaded(tmp_path, content, flags, message):
    (tmp_path / "book").write_bytes(content)
    result = run_cli("say", "-m", "./gone", "--file", tmp_path / "book", *flags)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, message in line) == (1, True), line


def test_the_time_left_counts_neither_kept_pieces_nor_compiling():
    pace = Pace(10_000)
    assert [pace.advance(5000, None), pace.advance(100, 900.0), pace.advance(100, 1000.0)] == [
        *("", "", "about 1 h 20 min left")
    ]
    assert [pace.advance(4000, 1310.0), pace.advance(700, 1380.0)] == ["about 80 s left", "about 10 s left"]


def test_the_model_is_given_the_reading_and_the_subtitles_keep_the_writing(say, tiny, tmp_path):
    (tmp_path / "book.txt").write_bytes("Café SQL\r\nIt costs $5. [pause 1s] Go.".encode("utf-16"))
    (tmp_path / "words.csv").write_bytes("Word;Say\r\nSQL;séquel\r\n".encode("cp1252"))
    flags = ["--file", tmp_path / "book.txt", "--pronunciations", tmp_path / "words.csv", "--encoding", "cp1252"]
    result = run_cli(*say, *flags, "--normalize", "-o", tmp_path / "o.wav", "--subtitles", tmp_path / "o.srt")
    assert result.returncode == 0 and "said nothing" not in result.stderr, result.stderr
    assert (tmp_path / "o.srt").read_text("utf-8").splitlines()[2::4] == ["Café SQL", "It costs $5.", "Go."]
    tts, read = (
        omnijax.load(tiny, dtype="float32", max_streams=1),
        "Café séquel\n\nIt costs five dollars. [pause 1s] Go.",
    )
    want = tts.speak(read, seed=1, split="sentence", normalize=True)
    assert_within(decode_clip((tmp_path / "o.wav").read_bytes())[0], want.audio, 2**-15)
