"""The commands for research forks."""

from collections.abc import Callable

COMMANDS: tuple[Callable[..., None], ...] = ()
