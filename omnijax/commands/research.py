"""The commands for research forks."""

from collections.abc import Callable

from omnijax.commands.evaluate import eval
from omnijax.commands.export import export
from omnijax.commands.prepare import prepare
from omnijax.commands.train import train
from omnijax.commands.verify import verify

COMMANDS: tuple[Callable[..., None], ...] = (verify, prepare, train, export, eval)
