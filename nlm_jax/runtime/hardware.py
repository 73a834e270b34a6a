"""What depends on the machine: on this one, or on one that is only planned for."""

import os
import re
import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nlm_jax.errors import LESS_MEMORY, NlmError, TrainingError, first_line, listing

SPARE_ON_A_CPU = 2 << 30  # bytes
MEMORY_SHARES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX reads both
OUT_OF_MEMORY = "RESOURCE_EXHAUSTED|[Oo]ut of memory"


class Accelerator(NamedTuple):
    """An accelerator's specifications, as its maker states them."""

    gigabytes: int
    teraflops: int  # dense, in bfloat16
    name: str  # a pattern for JAX's name of it
    capability: tuple[int, int] | None = None  # NVIDIA's compute capability


ACCELERATORS = {
    "l4": Accelerator(24, 121, r"\bL4\b", (8, 9)),
    "a100": Accelerator(80, 312, "A100", (8, 0)),
    "h100": Accelerator(80, 989, "H100", (9, 0)),
    "h200": Accelerator(141, 989, "H200", (9, 0)),
    "tpu-v4": Accelerator(32, 275, "TPU v4"),
    "tpu-v5e": Accelerator(16, 197, "TPU v5( lite|e)"),
    "tpu-v5p": Accelerator(95, 459, "TPU v5p?$"),
    "tpu-v6e": Accelerator(32, 918, "TPU v6"),
}
AMPERE = (8, 0)
HOPPER = (9, 0)
LEVEL_O1 = 19  # in XLA's enumeration, which JAX 0.10 takes only as a number


@dataclass(frozen=True)
class Devices:
    """Some devices of one kind, which need not be on this machine."""

    count: int
    platform: str  # cpu, cuda, tpu, or another maker's
    kind: str
    memory: int | None  # bytes of each; None for a CPU, whose memory is the host's
    peak_flops: float | None  # of each
    precision: str  # the faster one
    capability: tuple[int, ...] | None = None  # of an NVIDIA GPU

    @property
    def are_here(self) -> bool:
        """Say whether these are the devices that JAX sees."""
        return self == present_devices()

    @property
    def is_hopper_or_later(self) -> bool:
        """Say whether these are NVIDIA GPUs of the H100's generation or a later one."""
        return self.capability is not None and self.capability >= HOPPER

    def fitting(self, bytes_each: float, held: int, on_a_cpu: int, most: int) -> int:
        """Return how many tokens or rows inference takes at once on each, as a power of two.

        They get a quarter of what the `held` weights leave, since an optimizer may have the rest.
        """
        if self.memory is None:
            return on_a_cpu
        count = min(most, max(1, int((self.memory - held) / 4 / bytes_each)))
        return 1 << (count.bit_length() - 1)

    def holds_unsharded(self, parameters: float) -> bool:
        """Say whether a device can spare room for all the parameters and two gradients."""
        return 3 * 4 * parameters <= (self.memory // 3 if self.memory else SPARE_ON_A_CPU)


@cache
def present_devices() -> Devices:
    """Describe the devices that JAX sees."""
    device = jax.local_devices()[0]
    kind = device.device_kind
    known = (a.teraflops * 1e12 for a in ACCELERATORS.values() if re.search(a.name, kind))
    peak = next(known, None)
    limit = (device.memory_stats() or {}).get("bytes_limit")
    maker = "cuda" if "cuda" in device.client.platform_version.lower() else device.platform
    precision = fastest_precision()
    return Devices(jax.device_count(), maker, kind, limit, peak, precision, _capability(device))


def _capability(device: Any) -> tuple[int, ...] | None:
    stated = str(getattr(device, "compute_capability", ""))
    return tuple(map(int, stated.split("."))) if re.fullmatch(r"\d+\.\d+", stated) else None


def named_devices(name: str) -> Devices:
    """Describe the devices that a text such as 64xH100 names."""
    found = re.fullmatch(r"([1-9]\d{0,5}) *[x ] *(.+?)s?", name.strip().lower())
    if not found or found[2] not in ACCELERATORS:
        raise NlmError(
            f"{name!r} is not a number of known devices.\n"
            f"Write it as in 64xh100, with one of {listing(ACCELERATORS)}."
        )
    count = int(found[1])
    kind = found[2]
    gigabytes, peak, _, capability = ACCELERATORS[kind]
    maker, usable = ("tpu", 1.0) if kind.startswith("tpu") else ("cuda", _usable_on_a_gpu())
    memory = round(usable * gigabytes * 1e9)
    return Devices(count, maker, kind, memory, peak * 1e12, "bfloat16", capability)


def _usable_on_a_gpu() -> float:
    """Return the share of a card's memory that JAX takes."""
    return float(next(filter(None, map(os.environ.get, MEMORY_SHARES)), 0.75))


@cache
def measured_flops(precision: str) -> float:
    """Measure one device's best matrix product, to stand for a peak that is not known."""
    size = 768 if jax.default_backend() == "cpu" else 8192
    x = jnp.ones((size, size), precision)
    product = jax.jit(lambda x: jnp.matmul(x, x, preferred_element_type=jnp.float32))
    seconds = timeit.repeat(lambda: product(x).block_until_ready(), number=1, repeat=12)
    return 2 * size**3 / min(seconds)


def fastest_precision() -> str:
    """Return bfloat16 where the hardware multiplies it faster, and otherwise float32."""
    device = jax.devices()[0]
    if device.platform == "cpu":
        # Intel's AVX-512 has the instruction too, but runs it at about half of float32's rate.
        flags = set(_cpu_flags())
        native = "amx_bf16" in flags or {"avx512_bf16", "AuthenticAMD"} <= flags
    elif device.platform == "gpu":
        native = (_capability(device) or AMPERE) >= AMPERE
    else:
        native = True
    return "bfloat16" if native else "float32"


def _cpu_flags() -> list[str]:
    try:
        return Path("/proc/cpuinfo").read_text(encoding="utf-8").split()
    except OSError:
        return []


def compiler_options(platform: str, devices: int, deterministic: bool) -> dict[str, Any]:
    """Return XLA's options for a training step. Only a GPU needs any."""
    if platform != "gpu":
        return {}
    # XLA might otherwise skip a rounding to bfloat16, and store the array in float32.
    options: dict[str, Any] = {"xla_allow_excess_precision": False}
    if devices > 1:  # This level overlaps the collectives with the computation.
        options["optimization_level"] = LEVEL_O1
    if deterministic:  # Sums then take no atomics, and kernels are not chosen by timing them.
        options["xla_gpu_deterministic_ops"] = True
        options["xla_gpu_enable_triton_gemm"] = False  # In JAX 0.11, these have no untimed choice.
    return options


@contextmanager
def advice_on_memory() -> Iterator[None]:
    """Turn running out of memory into advice, in place of XLA's pages on its buffers."""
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
    """Name a mesh's devices, and the axes that split them."""
    split = ", ".join(f"{axis} {size}" for axis, size in mesh.shape.items() if size > 1)
    devices = f"{mesh.size} x {jax.devices()[0].device_kind}"
    return f"{devices} ({split})" if split else devices


def record_of(mesh: jax.sharding.Mesh) -> dict[str, Any]:
    """Describe a mesh's devices for a run's config.json."""
    return {"count": mesh.size, "kind": jax.devices()[0].device_kind, "hosts": jax.process_count()}
