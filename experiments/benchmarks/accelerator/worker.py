"""A process for each library, which is stopped when its time is up."""

import importlib
import multiprocessing
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any


class Worker:
    """Calls a module's functions in another process, since JAX keeps a GPU's memory until exit."""

    def __init__(self, module: str, deadline: float) -> None:
        self._module, self._deadline = f"{__package__}.{module}", deadline
        self._pool: ProcessPoolExecutor | None = None

    def __call__(self, function: str, *arguments: Any) -> Any:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._pid = self._pool.submit(os.getpid).result()
        try:
            call = self._pool.submit(_call, self._module, function, *arguments)
            return call.result(left)
        except (TimeoutError, BrokenProcessPool) as error:
            if isinstance(error, TimeoutError):
                os.kill(self._pid, signal.SIGKILL)
            self.close()
            raise

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def _call(module: str, function: str, *arguments: Any) -> Any:
    return getattr(importlib.import_module(module), function)(*arguments)
