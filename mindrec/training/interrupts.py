"""Stopping between steps, not in the middle of one, when the process is told to stop."""

import signal
import threading
from typing import Any, Self

from mindrec.training.workers import Workers

_DEFAULT_HANDLERS: dict[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class Interrupts:
    """Turns the first Ctrl-C or SIGTERM into `received`. A second Ctrl-C stops the run at once.

    SIGTERM still ends the process, once the block is left. Handlers that a program has set are left alone.
    """

    def __init__(self) -> None:
        self.received = 0
        self._taken: list[signal.Signals] = []

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._taken = [each for each, default in _DEFAULT_HANDLERS.items() if signal.getsignal(each) is default]
        for each in self._taken:
            signal.signal(each, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for each in self._taken:
            signal.signal(each, _DEFAULT_HANDLERS[each])
        if self.received == signal.SIGTERM:
            raise SystemExit(128 + signal.SIGTERM)

    def _note(self, number: int, _: Any) -> None:
        # torchrun forwards the terminal's signal, so there one press arrives twice. So may a scheduler's SIGTERM.
        if self.received and number == signal.SIGINT and Workers.current().size == 1:
            raise KeyboardInterrupt
        if self.received != signal.SIGTERM:
            self.received = number
