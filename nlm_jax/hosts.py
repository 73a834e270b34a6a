"""Several hosts in one run. Each runs the same command, and the first writes for them all."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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
    number, address = os.environ.get("NLM_HOST", ""), os.environ.get("NLM_COORDINATOR", "")
    if not (
        count.isdecimal() and number.isdecimal() and int(number) < int(count) and ":" in address
    ):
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
    return jax.process_index() == 0


def are_several() -> bool:
    return jax.process_count() > 1


def wait_for_all() -> None:
    """For as long as they live. A collective operation would give up within 30 seconds."""
    if are_several():
        from orbax.checkpoint import multihost  # slow to import

        multihost.get_barrier_sync_fn()(key=f"nlm-{next(_barriers)}", timeout_ms=LONGEST_WAIT)


@contextmanager
def first_goes_first() -> Iterator[None]:
    """The others then find what it wrote."""
    if not is_first():
        wait_for_all()
    yield
    if is_first():
        wait_for_all()
    wait_for_all()


def of_the_first(number: int) -> int:
    return int(multihost_utils.broadcast_one_to_all(np.uint32(number))) if are_several() else number


def on_host(array: jax.Array) -> np.ndarray:
    """All of it, even if other hosts hold some. Then they must all ask."""
    if array.is_fully_addressable:
        return np.array(array)
    return multihost_utils.process_allgather(array, tiled=True)


def on_first_host(array: jax.Array) -> np.ndarray:
    """All must ask, and the others get zeros. A stack goes a layer at a time, to fit a device."""
    if array.ndim < 3:
        whole = on_host(array)
    else:
        whole = np.empty(array.shape if is_first() else (1, *array.shape[1:]), array.dtype)
        for layer in range(len(array)):
            whole[layer if is_first() else 0] = on_host(array[layer])
    return whole if is_first() else np.broadcast_to(np.zeros((), array.dtype), array.shape)
