"""The errors that omnijax raises on purpose. Each message names the cause and, where it can, what would work."""


class OmnijaxError(Exception):
    """The base of every error below. The command line prints these as one line."""


class CheckpointError(OmnijaxError, ValueError):
    """A model cannot be found, read or written, or its files do not fit together."""


class InputError(OmnijaxError, ValueError):
    """A text, clip or option cannot be used. `param` names the option at fault, if there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class DeviceMemoryError(OmnijaxError):
    """The model or its streams do not fit on the device."""


class OverloadedError(OmnijaxError):
    """Every slot is busy and the queue is full."""


class EngineError(OmnijaxError):
    """A device step failed, and the requests in it were ended."""
