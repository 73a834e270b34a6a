"""What depends on the machine."""

import ctypes
import gc
import platform
from pathlib import Path

import jax

CPU_ACTIVATION_BYTES = 2 << 30


def fastest_precision() -> str:
    """bfloat16 where the hardware multiplies it natively. Emulated, it is slower than float32."""
    device = jax.devices()[0]
    if device.platform == "cpu":
        native = not {"avx512_bf16", "amx_bf16"}.isdisjoint(_cpu_flags())
    elif device.platform == "gpu":
        major = str(getattr(device, "compute_capability", "")).partition(".")[0]
        native = not major.isdigit() or int(major) >= 8  # NVIDIA's cards have it since Ampere
    else:
        native = True
    return "bfloat16" if native else "float32"


def _cpu_flags() -> list[str]:
    try:
        return Path("/proc/cpuinfo").read_text(encoding="utf-8").split()
    except OSError:
        return []


def activation_budget() -> int:
    """The bytes that one device may spend on the activations of a backward pass."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit // 3 if limit else CPU_ACTIVATION_BYTES


def return_freed_memory() -> None:
    """glibc keeps what XLA's compiler has freed, some 200 MB a compilation, until it is asked."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def describe_devices(count: int) -> str:
    return f"{count} x {jax.devices()[0].device_kind}"
