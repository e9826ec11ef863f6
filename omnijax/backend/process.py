"""Changes settings of the whole process. Only a command that owns its process should call these."""

import atexit
import contextlib
import gc
import signal

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


def allow_open_files(wanted: int) -> None:
    """Raises the limit on open files, often 1,024 or less, as far towards `wanted` as the system allows."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def collect_garbage_rarely() -> None:
    """Shortens a command's start and end. Importing and tracing make many objects and little garbage."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def interrupt_on_signals() -> None:
    """Has Ctrl-C and SIGTERM both raise KeyboardInterrupt."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)


def deferred_signals() -> list[int]:
    """Returns a list to which a first Ctrl-C or SIGTERM is added, with no other effect. A second ends the process."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        for each in _STOP_SIGNALS:
            signal.signal(each, signal.SIG_DFL)

    for number in _STOP_SIGNALS:
        signal.signal(number, note)
    return received
