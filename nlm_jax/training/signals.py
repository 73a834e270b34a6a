"""Holding Ctrl-C and SIGTERM back until the trainer can stop cleanly."""

import signal
import threading
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nlm_jax.runtime import hosts
from nlm_jax.runtime.sharding import put, replicated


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


class Agreement:
    """Tells every host, at the same step, of a signal that any one of them has had."""

    def __init__(self, request: StopRequest, mesh: Mesh) -> None:
        self._request, self._each = request, NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._largest = jax.jit(jnp.max, out_shardings=replicated(mesh))
        self._asked: jax.Array | None = None

    def cause(self) -> signal.Signals | None:
        """Return any signal. Among hosts it is as of the last call, so that no step waits."""
        if not hosts.are_several():
            return self._request.cause
        local = np.full(self._each.num_devices, self._request.cause or 0, np.int32)
        answer, self._asked = self._asked, self._largest(put(local, self._each))
        return signal.Signals(int(answer)) if answer is not None and answer else None

    def final_cause(self) -> signal.Signals | None:
        """Ask, and wait for the answer."""
        self.cause()
        return self.cause()
