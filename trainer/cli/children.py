"""Starts `trainer` processes that take their signals from this one, and die with it."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.runs.signals import SIGNALS

_LIFELINE = "TRAINER_LIFELINE"


class Children:
    """The processes that this one starts. From its creation on, they get this one's signals.

    Attributes:
        signal_number: The last signal that was passed on, or 0.
    """

    def __init__(self) -> None:
        self.signal_number = 0
        self._started: list[subprocess.Popen[bytes]] = []
        self._lifeline, self._held_open = os.pipe()
        for number in SIGNALS:
            signal.signal(number, self._forward)

    def start(
        self, words: Sequence[str], env: Mapping[str, str] | None = None, **streams: Any
    ) -> subprocess.Popen[bytes]:
        """Starts `trainer WORDS...`, from the same copy of the package as this process."""
        entry = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
        child = subprocess.Popen(
            [sys.executable, *entry, *words],
            env={**os.environ, **(env or {}), _LIFELINE: str(self._lifeline)},
            stdin=subprocess.DEVNULL,
            pass_fds=[self._lifeline],
            # Out of the terminal's reach, so that one Ctrl-C reaches it once, from here.
            start_new_session=True,
            **streams,
        )
        self._started.append(child)
        return child

    def _forward(self, number: int, frame: Any) -> None:
        self.signal_number = number
        for child in self._started:
            child.send_signal(number)


def follow_parent() -> None:
    """In a process that `Children` started, arranges to exit as soon as the parent is gone."""
    if (lifeline := os.environ.pop(_LIFELINE, None)) is None:
        return

    def watch() -> None:
        os.read(int(lifeline), 1)  # Nothing is ever written: this returns when the parent dies.
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
