"""The benchmark's calls, against the pretend model, with units that last 50 ms."""

import json

import pytest

from omnijax.bench import caller
from omnijax.bench.caller import Player
from omnijax.bench.command import BenchSettings, benchmark
from omnijax.bench.workload import Run, parse_runs
from omnijax.errors import InputError, OmnijaxError
from tests.serving.support import serving


def run(client, runs, **settings):
    return benchmark(BenchSettings(parse_runs(runs, None, None, None), url=str(client.base_url), **settings))


def test_calls_follow_the_script_and_are_reported(own_chat, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(caller, "UNIT_S", 0.05)
    fields = {"sliding_window_mode": "context", "context_max_units": "9"}
    with serving(own_chat, takes_scripts=True, api_key="k") as client:
        options = {"json_path": tmp_path / "a.json", "api_key": "k", "fields": fields}
        assert run(client, "duplex:3:10,duplex-video:1:2", **options)
        own_chat.engine.room = 1
        assert not run(client, "duplex:2:1", api_key="k")
    sound, video = json.loads((tmp_path / "a.json").read_text())["runs"]
    assert (sound["units"], sound["speaking_units"], sound["audio_s"], video["units"]) == (30, 15, 15, 2)
    assert 0 < sound["unit_to_sound_ms"]["p50"] <= sound["unit_to_sound_ms"]["p99"]
    assert not own_chat.engine.open_lines
    calls, seeing = own_chat.engine.lines[1:4], own_chat.engine.lines[4]
    assert {(x.options.context_rows, x.options.context_max_units) for x in calls} == {(4000, 9)}
    assert len({line.clip for line in calls}) == len({tuple(x.script for x in line.pushes) for line in calls}) == 3
    assert all(sorted(push.script.words for push in line.pushes) == [0] * 5 + [4] * 5 for line in calls)
    assert [push.frames.ids.tolist() for push in seeing.pushes] == [[640, 1]] * 2
    printed = capsys.readouterr().out
    assert "duplex:3:10  a unit's sound after" in printed
    assert "1 failed: the server is full" in printed


def test_calls_need_random_weights_and_last_two_minutes(client):
    assert parse_runs("duplex:200", None, None, None) == [Run("duplex", 200, 120)]
    with pytest.raises(OmnijaxError, match="only a server with --random-weights"):
        run(client, "duplex:1")
    with pytest.raises(InputError, match="cannot share a command with chat"):
        run(client, "duplex:1,chat:1")
    with pytest.raises(InputError, match="only with --random-weights"):
        benchmark(BenchSettings([Run("duplex", 1, 1)]))


@pytest.mark.parametrize(
    ("pieces", "gaps", "needed"),
    [
        ([(5, 1), (6.09, 2), (6.95, 3)], [], 0.09),
        ([(5, 0.84), (6, 1.84)], [], 0),
        ([(5, 1), (6.3, 2), (7.3, 3), (8.35, 4)], [0.2, 0.05], 0.35),
    ],
)
def test_a_player_has_a_gap_when_a_piece_is_later_than_any_before(pieces, gaps, needed):
    player = Player()
    for piece in pieces:
        player.take(*piece)
    assert [*player.gaps_s, player.needed_delay_s] == pytest.approx([*gaps, needed])
