"""Holding back Ctrl-C and SIGTERM until the work so far is safe."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from .processes import from_all


class HeldSignals:
    """A context in which a signal is noted, and takes effect at `release` or the end.

    Attributes:
        caught: The signal's number, or 0.
        is_urgent: Whether Ctrl-C was pressed again, so that nothing should be awaited.
    """

    def __init__(self, is_on: bool):
        self.caught: int = 0
        self.is_urgent: bool = False
        self._time, self._pid = 0.0, os.getpid()
        self._handlers: dict[int, Any] = {}
        # Only the main thread may handle signals. `None` is a handler written in C.
        if is_on and threading.current_thread() is threading.main_thread():
            found = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)}
            self._handlers = {
                n: old for n, old in found.items() if old not in (None, signal.SIG_IGN)
            }

    def __enter__(self) -> Self:
        for number in self._handlers:
            signal.signal(number, self._catch)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        number, self.caught = self.caught, 0
        if number:
            signal.raise_signal(number)

    def anywhere(self) -> bool:
        """Whether any process has caught a signal, which all then take as their own."""
        if number := max(from_all(self.caught)):
            self.caught = number
        return number > 0

    def release(self) -> None:
        """Let the signal act. If the program's own handler returns, hold the next."""
        self.__exit__()
        self.__enter__()

    def _catch(self, number: int, frame: FrameType | None) -> None:
        is_first, now = not self.caught, time.monotonic()
        # A launcher may pass on the Ctrl-C that we also got, so a second must be late.
        insists = not is_first and number == signal.SIGINT and now > self._time + 1
        if is_first or insists:
            self.caught, self.is_urgent, self._time = number, insists, now
        if insists or os.getpid() != self._pid:  # a forked loader has nothing to save
            self.release()
