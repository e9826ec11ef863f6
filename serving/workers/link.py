"""Calls between two of the server's own processes, over a socket pair that nothing else can reach."""

import concurrent.futures
import contextlib
import itertools
import logging
import pickle
import queue
import socket
import threading
from collections.abc import Callable
from typing import Any

from omnijax.errors import EngineError, OmnijaxError

logger = logging.getLogger(__name__)

_SIZE_BYTES = 8


class Link:
    """Runs the methods of an object at the other end, in order. No caller ever waits for the socket."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._outbox: queue.SimpleQueue[tuple] = queue.SimpleQueue()
        self._numbers, self._asked = itertools.count(), dict[int, concurrent.futures.Future]()

    def start(self, receiver: object, on_end: Callable[[], None]) -> None:
        """`receiver`'s methods must return at once, with a future if they take time. `on_end` follows the last."""
        threading.Thread(target=self._write, name="omnijax-link-out", daemon=True).start()
        threading.Thread(target=self._read, args=(receiver, on_end), name="omnijax-link-in", daemon=True).start()

    def tell(self, method: str, *arguments: Any) -> None:
        """The arguments are pickled later, so they must not be changed."""
        self._outbox.put((method, None, arguments))

    def ask(self, method: str, *arguments: Any) -> concurrent.futures.Future:
        """The same, for the method's result."""
        future = self._asked[number := next(self._numbers)] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()
        self._outbox.put((method, number, arguments))
        return future

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # The reader sees the end too.
            while True:
                batch = [self._outbox.get()]
                batch += [self._outbox.get() for _ in range(self._outbox.qsize())]
                data = pickle.dumps(batch, pickle.HIGHEST_PROTOCOL)
                self._socket.sendall(len(data).to_bytes(_SIZE_BYTES) + data)

    def _read(self, receiver: object, on_end: Callable[[], None]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                for method, number, arguments in pickle.loads(self._take(int.from_bytes(self._take(_SIZE_BYTES)))):
                    try:
                        self._handle(receiver, method, number, arguments)
                    except Exception as error:
                        logger.exception("A call of %s from another process failed", method)
                        if method and number is not None:
                            self._outbox.put((None, number, (None, portable(error))))
        on_end()

    def _take(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (part := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += part
        return data

    def _handle(self, receiver: object, method: str | None, number: int | None, arguments: tuple) -> None:
        if method is None:
            assert number is not None
            future, (value, error) = self._asked.pop(number), arguments
            future.set_exception(error) if error else future.set_result(value)
        elif isinstance(result := getattr(receiver, method)(*arguments), concurrent.futures.Future):
            result.add_done_callback(lambda done: self._outbox.put((None, number, _outcome(done))))
        elif number is not None:
            self._outbox.put((None, number, (result, None)))


def portable(error: BaseException) -> OmnijaxError:
    """A library's exception may not survive pickling."""
    return error if isinstance(error, OmnijaxError) else EngineError(f"{type(error).__name__}: {error!s:.300}")


def _outcome(done: concurrent.futures.Future) -> tuple[Any, OmnijaxError | None]:
    return (None, portable(error)) if (error := done.exception()) else (done.result(), None)
