"""Several hosts in one run. Each runs the same command, and the first writes for them all."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from zlib import crc32

import jax
import numpy as np
from jax.experimental import multihost_utils

from nlm_jax import console
from nlm_jax.errors import NlmError

PATIENCE = 30  # seconds without a word from a host, after which the others give up
LONGEST_WAIT = 7 * 24 * 3600 * 1000  # milliseconds, for a host that is alive and preparing data
_barriers = itertools.count()


def join() -> None:
    """Connect to the other hosts, if NLM_HOSTS says that there are any."""
    count = os.environ.get("NLM_HOSTS")
    if count and not jax.distributed.is_initialized():
        where = {} if count == "auto" else _stated(count)  # JAX finds Slurm's and a TPU's itself
        # JAX would take SIGTERM for itself, and a host that was not training yet would ignore it.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(
            heartbeat_timeout_seconds=PATIENCE, shutdown_timeout_seconds=PATIENCE, **where
        )
    if not is_first():
        console.keep_quiet()


def _stated(count: str) -> dict[str, Any]:
    number = os.environ.get("NLM_HOST", "")
    address = os.environ.get("NLM_COORDINATOR", "")
    is_counted = count.isdecimal() and number.isdecimal() and int(number) < int(count)
    if not is_counted or ":" not in address:
        raise NlmError(
            f"NLM_HOSTS is {count!r}, NLM_HOST {number!r} and NLM_COORDINATOR {address!r}.\n"
            "Give the number of hosts, this one's from 0, and host 0's ADDRESS:PORT. "
            "Under Slurm or on a TPU, NLM_HOSTS=auto is enough."
        )
    return {
        "coordinator_address": address,
        "coordinator_bind_address": address,
        "num_processes": int(count),
        "process_id": int(number),
        "cluster_detection_method": "deactivate",
    }


def is_first() -> bool:
    """Say whether this is the host that writes for them all."""
    return jax.process_index() == 0


def are_several() -> bool:
    return jax.process_count() > 1


def wait_for_all() -> None:
    """Wait for the other hosts for as long as they live. A collective gives up in 30 seconds."""
    if are_several():
        from orbax.checkpoint import multihost  # slow to import

        multihost.get_barrier_sync_fn()(key=f"nlm-{next(_barriers)}", timeout_ms=LONGEST_WAIT)


@contextmanager
def first_goes_first() -> Iterator[None]:
    """Let the first host run the body before the others, which then find what it wrote."""
    if not is_first():
        wait_for_all()
    yield
    if is_first():
        wait_for_all()
    wait_for_all()


def of_the_first(number: int) -> int:
    """Return the first host's number on every host. They must all call this."""
    return int(multihost_utils.broadcast_one_to_all(np.uint32(number))) if are_several() else number


def agree(value: object) -> bool:
    """Say whether every host has this value. They must all call this."""
    digest = np.uint32(crc32(repr(value).encode()))
    return not (are_several() and np.ptp(multihost_utils.process_allgather(digest)))


def check_alike(*choices: object) -> None:
    """Refuse to go on unless the hosts have chosen alike, since each would wait for the others."""
    if not agree(choices):
        raise NlmError(
            "The hosts have chosen different attention kernels or micro-batches.\n"
            "Run nlm check on each of them, to find the one whose devices differ."
        )


def on_host(array: jax.Array) -> np.ndarray:
    """Fetch a whole array. If other hosts hold some of it, they must all call this."""
    if array.is_fully_addressable:
        return np.array(array)
    return multihost_utils.process_allgather(array, tiled=True)


@dataclass(frozen=True)
class _Remote:
    """A stack of layers as the first host sees it. Indexing gathers that layer from them all."""

    stack: jax.Array
    first_request: int
    last: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape

    def __getitem__(self, index: tuple[int, ...]) -> np.ndarray:
        return self._layer(index[0])[index[1:]]

    def _layer(self, layer: int) -> np.ndarray:
        if layer not in self.last:  # Its experts are asked for one by one.
            _request(self.first_request + layer)
            self.last.clear()
            self.last[layer] = on_host(self.stack[layer])
        return self.last[layer]

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return np.stack([self._layer(layer) for layer in range(self.shape[0])])


def on_the_first(use: Callable[[dict[str, Any]], None], arrays: dict[str, jax.Array]) -> None:
    """Let the first host use the arrays, and gather each layer as it is read. All must call."""
    if not are_several():
        return use(arrays)
    found = dict[str, Any]()
    layers = list[tuple[jax.Array, int]]()
    for name, array in arrays.items():
        found[name] = _Remote(array, 1 + len(layers)) if array.ndim > 2 else on_host(array)
        layers += [(array, layer) for layer in range(array.shape[0] if array.ndim > 2 else 0)]
    if is_first():
        try:
            return use(found)
        finally:
            _request(0)
    while number := _request(0):
        stack, layer = layers[number - 1]
        on_host(stack[layer])
    return None


def _request(number: int) -> int:
    wait_for_all()  # since the first may have been writing a large file
    return of_the_first(number)
