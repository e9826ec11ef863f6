"""Defines the errors that omnijax raises on purpose. Each names the cause and, where it can, what would work."""


class OmnijaxError(Exception):
    """Every error that omnijax raises on purpose derives from this one. The command line prints these as one line."""


class CheckpointError(OmnijaxError, ValueError):
    """Reports that a model cannot be found, read or written, or its files do not fit together."""


class InputError(OmnijaxError, ValueError):
    """Reports that a text, clip or option cannot be used. `param` names the option at fault, if there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextError(InputError):
    """Reports that a conversation is too long for the model, so that it may fit without its oldest turns."""


class DeviceMemoryError(OmnijaxError):
    """Reports that the model or its streams do not fit on the device."""


class OverloadedError(OmnijaxError):
    """Reports that every slot is busy and the queue is full."""


class EngineError(OmnijaxError):
    """Reports that a device step failed, and the requests in it were ended."""
