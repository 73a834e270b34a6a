"""Meshes of stand-in devices, which have only what JAX reads to arrange them."""

import itertools
import math
from dataclasses import dataclass

import pytest

from nlm_jax.runtime.sharding import device_grid


@dataclass(frozen=True)
class Device:
    id: int
    platform: str
    device_kind: str
    slice_index: int
    coords: tuple[int, ...] = ()
    core_on_chip: int = 0


def gpus(nodes):
    return [Device(n, "gpu", "NVIDIA H100", n // 8) for n in range(8 * nodes)]


def tpus(kind, *sides, slices=1):
    places = itertools.product(range(slices), itertools.product(*map(range, sides)))
    return [Device(n, "tpu", f"TPU {kind}", *place) for n, place in enumerate(places)]


@pytest.mark.parametrize(
    "devices",
    [
        gpus(2),
        gpus(8),
        tpus("v4", 2, 2, 4),
        tpus("v5 lite", 4, 4, 1),
        tpus("v5p", 4, 4, 4),
        tpus("v6 lite", 4, 4, 1),
        tpus("v6 lite", 2, 4, 1, slices=2),
    ],
    ids=lambda devices: f"{len(devices)} {devices[0].device_kind}",
)
def test_every_mesh_uses_each_device_once_and_no_tensor_axis_crosses_nodes(devices):
    for fsdp, tensor in itertools.product((1, 2, 4, 8), repeat=2):
        if math.prod(shape := (len(devices) // (fsdp * tensor), fsdp, tensor)):
            grid = device_grid(shape, devices)
            assert (grid.shape, set(grid.flat)) == (shape, set(devices))
            rows = grid.reshape(-1, tensor)
            assert {len({device.slice_index for device in row}) for row in rows} == {1}
