"""What depends on the machine: on this one, or on one that is only planned for."""

import os
import re
import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp

from nlm_jax.errors import LESS_MEMORY, NlmError, TrainingError, first_line, listing

CPU_ACTIVATION_BYTES = 2 << 30
MEMORY_SHARES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX reads both
OUT_OF_MEMORY = "RESOURCE_EXHAUSTED|[Oo]ut of memory"
# The makers' figures: GB of memory, and dense bfloat16 TFLOP/s. Then what JAX's name for it holds.
ACCELERATORS = {
    "l4": (24, 121, r"\bL4\b"),
    "a100": (80, 312, "A100"),
    "h100": (80, 989, "H100"),
    "h200": (141, 989, "H200"),
    "tpu-v4": (32, 275, "TPU v4"),
    "tpu-v5e": (16, 197, "TPU v5( lite|e)"),
    "tpu-v5p": (95, 459, "TPU v5p?$"),
    "tpu-v6e": (32, 918, "TPU v6"),
}


@dataclass(frozen=True)
class Devices:
    count: int
    platform: str  # cpu, cuda, tpu, or another maker's
    kind: str
    memory: int | None  # bytes of each; None for a CPU, whose memory is the host's
    peak_flops: float | None  # of each
    precision: str  # the faster one

    @property
    def activation_budget(self) -> int:
        """The bytes that one may spend on the activations of a backward pass."""
        return self.memory // 3 if self.memory else CPU_ACTIVATION_BYTES

    def fitting(self, bytes_each: float, on_a_cpu: int, most: int) -> int:
        """How many tokens or rows inference takes at once on each, as a power of two."""
        if self.memory is None:
            return on_a_cpu
        count = min(most, max(1, int(self.activation_budget / bytes_each)))
        return 1 << (count.bit_length() - 1)

    def holds_unsharded(self, parameters: float) -> bool:
        """Whether one can spare a whole copy of so many, and two of their gradients."""
        return 3 * 4 * parameters <= self.activation_budget


@cache
def present_devices() -> Devices:
    device = jax.local_devices()[0]
    known = (peak for _, peak, name in ACCELERATORS.values() if re.search(name, device.device_kind))
    peak, limit = next(known, None), (device.memory_stats() or {}).get("bytes_limit")
    maker = "cuda" if "cuda" in device.client.platform_version.lower() else device.platform
    return Devices(
        jax.device_count(),
        maker,
        device.device_kind,
        limit,
        peak and peak * 1e12,
        fastest_precision(),
    )


def named_devices(name: str) -> Devices:
    """From a text such as 64xH100."""
    found = re.fullmatch(r"([1-9]\d{0,5}) *[x ] *(.+?)s?", name.strip().lower())
    if not found or found[2] not in ACCELERATORS:
        raise NlmError(
            f"{name!r} is not a number of known devices.\n"
            f"Write it as in 64xh100, with one of {listing(ACCELERATORS)}."
        )
    count, kind = int(found[1]), found[2]
    gigabytes, peak, _ = ACCELERATORS[kind]
    maker, usable = ("tpu", 1.0) if kind.startswith("tpu") else ("cuda", _usable_on_a_gpu())
    return Devices(count, maker, kind, round(usable * gigabytes * 1e9), peak * 1e12, "bfloat16")


def _usable_on_a_gpu() -> float:
    """The share of a card's memory that JAX takes."""
    return float(next(filter(None, map(os.environ.get, MEMORY_SHARES)), 0.75))


@cache
def measured_flops(precision: str) -> float:
    """Of one device's best matrix product, to stand for its peak where that is not known."""
    size = 768 if jax.default_backend() == "cpu" else 8192
    x = jnp.ones((size, size), precision)
    product = jax.jit(lambda x: jnp.matmul(x, x, preferred_element_type=jnp.float32))
    seconds = timeit.repeat(lambda: product(x).block_until_ready(), number=1, repeat=12)
    return 2 * size**3 / min(seconds)


def fastest_precision() -> str:
    """bfloat16 where the hardware multiplies it faster. Elsewhere it is slower than float32."""
    device = jax.devices()[0]
    if device.platform == "cpu":
        # Intel's AVX-512 has the instruction too, but runs it at about half of float32's rate.
        flags = set(_cpu_flags())
        native = "amx_bf16" in flags or {"avx512_bf16", "AuthenticAMD"} <= flags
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


@contextmanager
def advice_on_memory() -> Iterator[None]:
    """In place of XLA's pages on its buffers."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        if not (isinstance(error, MemoryError) or re.search(OUT_OF_MEMORY, str(error))):
            raise
        raise TrainingError(
            f"The devices ran out of memory ({first_line(error) or 'on the host'}).\n{LESS_MEMORY} "
            "With the same arguments, nlm plan estimates what each needs."
        ) from error


def describe_devices(mesh: jax.sharding.Mesh) -> str:
    split = ", ".join(f"{axis} {size}" for axis, size in mesh.shape.items() if size > 1)
    return f"{mesh.size} x {jax.devices()[0].device_kind}" + f" ({split})" * bool(split)
