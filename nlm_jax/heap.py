"""When glibc gives freed memory back to the system. With another C library, this does nothing."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["tune_for_training"]

TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4  # of mallopt
KEEPING = {TRIM_THRESHOLD: -1, MMAP_MAX: 0}
USUAL = {TRIM_THRESHOLD: 64 << 20, MMAP_THRESHOLD: 32 << 20, MMAP_MAX: 65536}
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_may_tune = False


def tune_for_training() -> None:
    """Speed up training on a CPU by letting each step reuse the previous step's memory.

    This changes settings of the whole process, so call it only from your own main program, before
    anything uses JAX. It allows the trainer to change glibc's `malloc` settings. It also turns off
    JAX's asynchronous dispatch on the CPU, because only the main thread's heap can keep a large
    block.
    """
    import jax  # The commands import this module, and `nlm --help` loads no JAX.

    global _may_tune
    _may_tune = True
    jax.config.update("jax_cpu_enable_async_dispatch", False)


@contextmanager
def keeping_freed_memory(platform_name: str) -> Iterator[None]:
    """Keep freed pages, which a step on a CPU would otherwise fetch and zero afresh every time."""
    tunes = _may_tune and platform_name == "cpu"
    _set(KEEPING if tunes else {})
    try:
        yield
    finally:
        _set(USUAL if tunes else {})


def _set(options: dict[int, int]) -> None:
    for option, value in options.items():
        if _GLIBC:
            _GLIBC.mallopt(option, value)


def return_freed_memory() -> None:
    """Ask glibc to give back what XLA's compiler has freed, some 200 MB a compilation."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
