"""Plays sound through a player that the system has."""

import contextlib
import shutil
import subprocess
from collections.abc import Callable, Iterator

from omnijax.errors import OmnijaxError

# Each plays a WAV stream from its standard input, and ends with it.
_PLAYERS = {
    "ffplay": "-nodisp -autoexit -loglevel error -probesize 32 -max_probe_packets 1 -f wav -i -",
    "mpv": "--no-video --no-input-terminal --msg-level=all=error -",
    "play": "-q -V1 -t wav -",
    "paplay": "",
    "aplay": "-q -",
}


def player_command() -> list[str]:
    """Returns the command line of the first player that is installed. Raises if there is none."""
    for name, arguments in _PLAYERS.items():
        if shutil.which(name):
            return [name, *arguments.split()]
    raise OmnijaxError(f"--play needs one of {', '.join(_PLAYERS)}; install ffmpeg, or write a file with -o")


@contextlib.contextmanager
def playing(command: list[str]) -> Iterator[Callable[[bytes], None]]:
    """Yields a function that hands the player the next bytes of a WAV stream. Leaving waits until they are played."""
    stopped = OmnijaxError(f"{command[0]} could not play the speech; check the sound device, or write a file with -o")
    player = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)

    def play(data: bytes) -> None:
        assert player.stdin
        try:
            player.stdin.write(data)
            player.stdin.flush()
        except BrokenPipeError:
            raise stopped from None

    try:
        yield play
        player.communicate()
    finally:
        if player.returncode is None:
            player.kill()
            player.communicate()
    if player.returncode:
        raise stopped
