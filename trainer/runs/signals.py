"""Turns SIGTERM and Ctrl-C into a request to save and stop."""

import os
import signal
import threading
from typing import Any, NoReturn, Self

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    """Within this context, a signal only sets `number`. A second Ctrl-C ends the process.

    Off the main thread, where Python allows no handlers, it does nothing.
    """

    def __init__(self) -> None:
        self.number = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in SIGNALS}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def __bool__(self) -> bool:
        return bool(self.number)

    def _handle(self, number: int, frame: Any) -> None:
        # Schedulers may send SIGTERM twice, to the job and to each process, so that is no hurry.
        if self.number and number == signal.SIGINT:
            previous = self._previous[number]
            previous(number, frame) if callable(previous) else exit_at_once(number, frame)
        self.number = self.number or number


def exit_at_once(number: int, frame: Any = None) -> NoReturn:
    """A handler that ends the process, which is safe at any moment."""
    os._exit(128 + number)


def raise_stopped(number: int) -> NoReturn:
    """Raises what Python programs expect of the signal."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
