"""The device mesh, and where arrays live on it. Models know nothing of this."""

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from nlm_jax.errors import NlmError
from nlm_jax.parameters import ModuleType, join_parameters, split_parameters


def make_mesh(data: int | None = None) -> Mesh:
    """A mesh that splits each batch over `data` devices, or over all of them."""
    devices = jax.devices()
    if data is not None and data > len(devices):
        raise NlmError(
            f"mesh.data is {data}, but JAX sees {len(devices)} {devices[0].platform} device(s).\n"
            f"Set it to at most {len(devices)}, or leave it out to use them all."
        )
    devices = devices[:data]
    # Auto axes leave it to the compiler to carry shardings through the model.
    return jax.make_mesh((len(devices),), ("data",), axis_types=(AxisType.Auto,), devices=devices)


def replicated(mesh: Mesh) -> NamedSharding:
    """A whole copy on every device."""
    return NamedSharding(mesh, PartitionSpec())


def by_rows(mesh: Mesh) -> NamedSharding:
    """The first axis split over the devices."""
    return NamedSharding(mesh, PartitionSpec("data"))


def replicate(module: ModuleType, mesh: Mesh) -> ModuleType:
    graph, parameters = split_parameters(module)
    return join_parameters(graph, jax.device_put(parameters, replicated(mesh)))
