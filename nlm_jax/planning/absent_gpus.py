"""GPUs that are not here. XLA's compiler needs only a description of them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NamedTuple
from unittest import mock

from jax.experimental import topologies

from nlm_jax.errors import NlmError, first_line, listing
from nlm_jax.runtime.hardware import ACCELERATORS, Devices

GPUS_IN_A_HOST = 8


class Card(NamedTuple):
    """A GPU's specifications, as NVIDIA publishes them."""

    multiprocessors: int
    gigabytes_a_second: int
    l2_mebibytes: int
    shared_kibibytes: int  # of a multiprocessor


CARDS = {
    "l4": Card(58, 300, 48, 100),
    "a100": Card(108, 2039, 40, 164),
    "h100": Card(132, 3352, 50, 228),
    "h200": Card(132, 4800, 50, 228),
}


@contextmanager
def stand_ins(devices: Devices) -> Iterator[list[Any]]:
    """Give devices to compile for, which can run nothing."""

    def is_at_least(capability: str) -> bool:
        return (devices.capability or ()) >= tuple(map(int, capability.split(".")))

    # JAX would ask the GPU that is here what cuDNN can do.
    with mock.patch(
        "jax._src.cudnn.fused_attention_stablehlo.check_compute_capability", is_at_least
    ):
        yield _described(devices)


def _described(devices: Devices) -> list[Any]:
    if devices.kind not in CARDS:
        raise NlmError(
            f"--compile can stand in for {listing(CARDS)}, but not for {devices.kind}.\n"
            "Run it on those devices, without --devices."
        )
    in_a_host = math.gcd(devices.count, GPUS_IN_A_HOST)
    topology = f"1x{devices.count // in_a_host}x{in_a_host}"
    try:
        described = _description(devices.kind, _cuda_version())
        return topologies.get_topology_desc(
            platform="cuda", target_config=described, topology=topology
        ).devices
    except (PackageNotFoundError, RuntimeError) as error:
        problem = (
            f"failed: {first_line(error)}" if isinstance(error, RuntimeError) else "is missing"
        )
        raise NlmError(
            f"Compiling for a GPU needs JAX's CUDA plug-in, which {problem}.\n"
            'Install it with pip install ".[cuda]". It needs no GPU for this.'
        ) from error


def _cuda_version() -> int:
    try:
        version("jax-cuda13-pjrt")
    except PackageNotFoundError:
        version("jax-cuda12-pjrt")
        return 12
    return 13


def _description(kind: str, cuda: int) -> str:
    """Describe a GPU as the text of XLA's GpuTargetConfigProto."""
    card = CARDS[kind]
    shared = card.shared_kibibytes * 2**10
    capability = ACCELERATORS[kind].capability or ()
    fields = {
        "core_count": card.multiprocessors,
        "fpus_per_core": 64 if capability == (8, 0) else 128,
        "clock_rate_ghz": 1.4 if capability == (8, 0) else 2.0,
        "device_memory_size": ACCELERATORS[kind].gigabytes * 10**9,
        "memory_bandwidth": card.gigabytes_a_second * 10**9,
        "l2_cache_size": card.l2_mebibytes * 2**20,
        "shared_memory_per_core": shared,
        "shared_memory_per_block_optin": shared - 2**10,
        "shared_memory_per_block": 48 * 2**10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 1536 if capability == (8, 9) else 2048,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "cuda_compute_capability": "{{ major: {} minor: {} }}".format(*capability),
    }
    return (
        f"gpu_device_info {{ {' '.join(f'{name}: {value}' for name, value in fields.items())} }} "
        f'platform_name: "CUDA" device_description_str: "{kind}" '
        f"dnn_version_info {{ major: 9 minor: 11 }} runtime_version {{ major: {cuda} }}"
    )
