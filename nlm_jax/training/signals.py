"""Holding Ctrl-C and SIGTERM back until the trainer can stop cleanly."""

import signal
import threading
from typing import Any, Self


class StopRequest:
    """While entered, a signal is only noted. After one, Ctrl-C has its usual effect again."""

    def __init__(self) -> None:
        self.cause: signal.Signals | None = None
        self._usual: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            for kind in (signal.SIGINT, signal.SIGTERM):
                self._usual[kind] = signal.signal(kind, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for kind, handler in self._usual.items():
            signal.signal(kind, handler or signal.SIG_DFL)

    def _note(self, number: int, _frame: object) -> None:
        self.cause = signal.Signals(number)
        # A scheduler may repeat its SIGTERM, and that must not cut the save short.
        signal.signal(signal.SIGINT, self._usual[signal.SIGINT] or signal.SIG_DFL)
