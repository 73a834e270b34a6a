"""When glibc gives freed memory back to the system. With another C library, this does nothing."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import jax

TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4  # of mallopt
KEEPING = {TRIM_THRESHOLD: -1, MMAP_MAX: 0}
USUAL = {TRIM_THRESHOLD: 64 << 20, MMAP_THRESHOLD: 32 << 20, MMAP_MAX: 65536}
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def run_in_the_calling_thread() -> None:
    """Only the main thread's heap can keep a large block. This acts if JAX has not started yet."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """A step on a CPU would otherwise fetch and zero its activations' pages afresh every time."""
    _set(KEEPING if jax.default_backend() == "cpu" else {})
    try:
        yield
    finally:
        _set(USUAL if jax.default_backend() == "cpu" else {})


def _set(options: dict[int, int]) -> None:
    for option, value in options.items():
        if _GLIBC:
            _GLIBC.mallopt(option, value)


def return_freed_memory() -> None:
    """glibc keeps what XLA's compiler has freed, some 200 MB a compilation, until it is asked."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
