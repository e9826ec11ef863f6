"""What the metrics say of a stream's player."""

from omnijax.serving.metrics import Playback


def test_a_players_longest_wait_counts_from_when_it_ran_dry():
    playback = Playback()
    assert playback.first_audio_s is None
    for at_s, duration_s in ((2, 1), (2.5, 1), (4.5, 1), (5.75, 1)):
        playback.add(at_s, duration_s)
    assert (playback.first_audio_s, playback.underrun_s) == (2, 0.5)
