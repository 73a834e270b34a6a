"""The device mesh, and where arrays live on it. Models name their axes, and know no more."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import mesh_utils
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from nlm_jax.errors import NlmError, listing
from nlm_jax.parameters import Axes, parameter_axes, split_parameters
from nlm_jax.runtime.hardware import Devices

AXES = ("data", "fsdp", "tensor")
ROWS = ("data", "fsdp")  # the mesh axes that split a batch
# From a parameter's axis to the mesh's. With these, attention and the feed-forward network each
# need one sum over the tensor axis (Shoeybi et al. 2019).
RULES = {"width": "fsdp", "heads": "tensor", "hidden": "tensor", "vocabulary": "tensor"}
RULES |= {"experts": "tensor"}
# Flax's annotations name the mesh's own axes, and its guides call the tensor axis "model".
OF_THE_MESH = {axis: axis for axis in AXES} | {"model": "tensor"}
AUTO = (AxisType.Auto,) * len(AXES)  # the compiler carries shardings through the model
AnyMesh = Mesh | AbstractMesh
Shardings = dict[str, NamedSharding]


def make_mesh(data: int | None = None, fsdp: int = 1, tensor: int = 1) -> Mesh:
    """Return a mesh of the devices, in which `data` takes those that the other axes leave."""
    devices = jax.devices()
    return mesh_over(devices, mesh_shape(data, fsdp, tensor, len(devices), "JAX sees"))


def mesh_over(devices: Sequence[Any], shape: tuple[int, ...]) -> Mesh:
    """Return a mesh of this shape over the first of the devices."""
    return Mesh(device_grid(shape, devices[: math.prod(shape)]), AXES, axis_types=AUTO)


def device_grid(shape: tuple[int, ...], devices: Sequence[Any]) -> np.ndarray:
    """Arrange the devices so that only the first axes cross nodes, whose links are slow."""
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    across = list[int]()
    if slices == 1 or devices[0].platform != "tpu":
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    for size in shape:
        across.append(math.gcd(size, slices // math.prod(across)))
    within = [size // parts for size, parts in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within, across, devices, allow_split_physical_axes=True
    )


def abstract_mesh_for(devices: Devices, data: int | None, fsdp: int, tensor: int) -> AbstractMesh:
    """Return a mesh of devices that need not be here. Nothing can be allocated on it."""
    remedy = " Or plan for others, as in --devices 64xh100."
    shape = mesh_shape(data, fsdp, tensor, devices.count, "the plan is for", remedy)
    maker = devices.platform if devices.platform in ("cpu", "tpu") else "gpu"
    device = AbstractDevice(devices.kind, None, maker)
    return AbstractMesh(shape, AXES, AUTO, abstract_device=device)


def mesh_shape(
    data: int | None, fsdp: int, tensor: int, devices: int, where: str, remedy: str = ""
) -> tuple[int, int, int]:
    """Return the sizes of the three axes, or refuse those that do not fit the devices."""
    shape = data or max(1, devices // (fsdp * tensor)), fsdp, tensor
    # Devices are left idle only where mesh.data asks for that, and never a whole host's.
    may_idle = data is not None and jax.process_count() == 1
    if math.prod(shape) == devices or (may_idle and math.prod(shape) < devices):
        return shape
    sizes = [size for size in range(1, devices + 1) if devices % size == 0]
    fitting = [(devices // (f * t), f, t) for t in sizes for f in sizes if devices % (f * t) == 0]
    fitting.sort(key=lambda other: np.abs(np.log(other) - np.log(shape)).sum())
    fitting_ones = listing(" x ".join(map(str, other)) for other in fitting[:4])
    raise NlmError(
        f"mesh.data, mesh.fsdp and mesh.tensor are {data or 'auto'} x {fsdp} x {tensor}, but "
        f"{where} {devices} device(s).\nThese use them all: {fitting_ones}.{remedy}"
    )


def row_devices(mesh: AnyMesh) -> int:
    """Count the parts that a batch is split into."""
    return math.prod(mesh.shape[axis] for axis in ROWS)


def replicated(mesh: AnyMesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_rows(mesh: AnyMesh) -> NamedSharding:
    """Return the sharding that splits the first axis over the devices."""
    return NamedSharding(mesh, PartitionSpec(ROWS))


def shardings_of(module: nnx.Module, mesh: AnyMesh) -> Shardings:
    """Return each parameter's sharding. An axis that the mesh does not divide is left whole."""
    axes = parameter_axes(module)
    arrays = split_parameters(module)[1]
    return {name: _sharding(array.shape, axes[name], mesh) for name, array in arrays.items()}


def shardings_of_any(module: nnx.Module, mesh: AnyMesh) -> Shardings:
    """Return `shardings_of`, but split a matrix with no named axis along its longest for FSDP."""
    axes = parameter_axes(module)
    fsdp = mesh.shape["fsdp"]

    def sharding(shape: tuple[int, ...], named: Axes | None) -> NamedSharding:
        if named is None:  # It is not a parameter.
            return replicated(mesh)
        if len(shape) > 1 and not any(named):
            longest = np.argmax([0 if size % fsdp else size for size in shape])
            named = tuple("width" if axis == longest else None for axis in range(len(shape)))
        return _sharding(shape, named, mesh)

    arrays = split_parameters(module)[1]
    return {name: sharding(np.shape(array), axes.get(name)) for name, array in arrays.items()}


def _sharding(shape: tuple[int, ...], axes: Axes, mesh: AnyMesh) -> NamedSharding:
    def split(size: int, axis: str | None) -> str | None:
        over = (RULES | OF_THE_MESH).get(axis or "")
        if axis is not None and over is None:
            raise NlmError(
                f"A parameter has the axis {axis!r}, by which nothing can be sharded.\n"
                f"Name it None or one of {listing(RULES | OF_THE_MESH)}."
            )
        return over if over and mesh.shape[over] > 1 and size % mesh.shape[over] == 0 else None

    return NamedSharding(mesh, PartitionSpec(*map(split, shape, axes)))


def batch_shardings(batch: Any, mesh: AnyMesh) -> Any:
    """Split each array by its rows, unless it has none or the devices do not divide them."""

    def sharding(array: Any) -> NamedSharding:
        divides = array.shape and array.shape[0] % row_devices(mesh) == 0
        return by_rows(mesh) if divides else replicated(mesh)

    return jax.tree.map(sharding, batch)


def bytes_on_a_device(arrays: Any) -> int:
    """Count the bytes of one device's shards of a tree of arrays, which may be abstract."""

    def shape(array: Any) -> tuple[int, ...]:
        is_placed = hasattr(array, "sharding")  # A user's module may hold NumPy arrays.
        return array.sharding.shard_shape(array.shape) if is_placed else array.shape

    return sum(math.prod(shape(array)) * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def from_layers(layers: Iterable[np.ndarray], like: jax.ShapeDtypeStruct) -> jax.Array:
    """Build an array from its slices along the first axis, which is whole on every device.

    This host holds only its own devices' shards of it, and one such slice.
    """
    shape = like.shape
    sharding = like.sharding
    indices = {str(i): i for i in sharding.addressable_devices_indices_map(shape).values() if i}
    shards = {key: np.empty(sharding.shard_shape(shape), like.dtype) for key in indices}
    for number, layer in enumerate(layers):
        for key, index in indices.items():
            shards[key][number] = layer[index[1:]]
    return jax.make_array_from_callback(shape, sharding, lambda index: shards[str(index)])


def put(arrays: Any, sharding: NamedSharding) -> Any:
    """Place arrays that every host has on the devices."""

    def placed(array: Any) -> jax.Array:
        if isinstance(array, jax.Array):
            return jax.device_put(array, sharding)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    return jax.tree.map(placed, arrays)


def local_rows(placement: np.ndarray, mesh: AnyMesh, others: int) -> np.ndarray:
    """Put `others` in the rows of other hosts' devices, so that this host need not read them."""
    local = np.full_like(placement, others)
    for index in by_rows(mesh).addressable_devices_indices_map(placement.shape).values():
        local[index] = placement[index]
    return local


def mesh_of(parameters: dict[str, jax.Array]) -> Mesh | None:
    """Return the mesh that the parameters are on, if it has the library's axes."""
    shardings = (getattr(array, "sharding", None) for array in jax.tree.leaves(parameters))
    meshes = (sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding))
    return next((cast(Mesh, mesh) for mesh in meshes if mesh.axis_names == AXES), None)


def split_rows(arrays: tuple[np.ndarray, ...], mesh: Mesh | None) -> Any:
    """Split a batch over the mesh, if there is one and its devices divide the rows."""
    if mesh is None or len(arrays[0]) % row_devices(mesh):
        return arrays
    return put(arrays, by_rows(mesh))


def tracing_on(mesh: AnyMesh | None) -> AbstractContextManager[Any]:
    """Make a mesh known within a function that is being compiled, as for `rows_stay_split`."""
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh) if mesh else nullcontext()


def platform(mesh: AnyMesh | None = None) -> str:
    """Return cpu, gpu or tpu, for this mesh or for the one that is being compiled for."""
    device = (mesh or jax.sharding.get_abstract_mesh()).abstract_mesh.abstract_device
    return device.platform if device else jax.default_backend()


def row_axes() -> tuple[str, ...]:
    """Return the mesh axes that still split the rows, in a function that is being compiled."""
    mesh = jax.sharding.get_abstract_mesh()
    is_ours = mesh.axis_names == AXES
    return tuple(a for a in ROWS if is_ours and a in mesh.auto_axes and mesh.shape[a] > 1)


def _divides(axes: Sequence[str], rows: int) -> bool:
    return rows % math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in axes) == 0


def rows_stay_split(x: jax.Array) -> jax.Array:
    """Keep activations split by rows, where the compiler might split them as the weights are."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = row_axes()
    if mesh.axis_names != AXES or not _divides(axes, len(x)):
        return x
    if "fsdp" not in axes and mesh.shape["tensor"] == 1:
        return x
    return jax.lax.with_sharding_constraint(x, PartitionSpec(axes or None))


def for_look_ups(table: jax.Array) -> jax.Array:
    """Shard a table by its entries alone, or the compiler would gather all the batch's rows."""
    mesh = jax.sharding.get_abstract_mesh()
    if row_axes() != ROWS:
        return table
    spec = _sharding(table.shape, ("vocabulary", None), mesh).spec
    return jax.lax.with_sharding_constraint(table, spec)


def on_each_share(f: Callable[[Any, Any], Any], whole: Any, rows: Any, axes: Sequence[str]) -> Any:
    """Stack what f(whole, rows) gives for each device's share of the rows, along these mesh axes.

    The compiler would reduce a gradient in every round of a loop. Within f it reduces none.
    """

    def stacked(whole: Any, rows: Any) -> Any:
        return jax.tree.map(lambda result: jnp.expand_dims(result, 0), f(whole, rows))

    if not axes or not all(_divides(axes, len(array)) for array in jax.tree.leaves(rows)):
        return stacked(whole, rows)
    mesh = jax.sharding.get_abstract_mesh()
    split = PartitionSpec(tuple(axes))
    manual = {*axes, *(axis for axis in mesh.auto_axes if mesh.shape[axis] == 1)}
    specs: Any = {"in_specs": (PartitionSpec(), split), "out_specs": split}
    return jax.shard_map(stacked, axis_names=manual, check_vma=False, **specs)(whole, rows)


def on_whole_matrices(
    f: Callable[[jax.Array], jax.Array], stack: jax.Array, sharding: NamedSharding
) -> jax.Array:
    """Apply f, which keeps shapes, to a stack of matrices whose rows or columns are sharded.

    The devices trade their parts, so that each has a few of the matrices whole, and then trade
    back. The compiler would instead gather the whole stack on every device.
    """
    spec = (*sharding.spec, *[None] * (stack.ndim - len(sharding.spec)))
    over = tuple(axis for axis in spec[-2:] if axis)
    if not over:
        return f(stack)
    down, across = (sharding.mesh.shape[axis] if axis else 1 for axis in spec[-2:])

    def on_a_device(shard: jax.Array) -> jax.Array:
        *_, rows, columns = shard.shape
        count = shard.size // (rows * columns)
        spare = -count % (down * across)
        x = jnp.pad(shard.reshape(count, rows, columns), ((0, spare), (0, 0), (0, 0)))
        parts = jax.lax.all_to_all(x, over, 0, 0, tiled=True)
        parts = parts.reshape(down, across, -1, rows, columns)
        whole = f(parts.transpose(2, 0, 3, 1, 4).reshape(-1, down * rows, across * columns))
        parts = whole.reshape(-1, down, rows, across, columns).transpose(1, 3, 0, 2, 4)
        x = jax.lax.all_to_all(parts.reshape(x.shape), over, 0, 0, tiled=True)
        return x[:count].reshape(shard.shape)

    specs: Any = {"in_specs": sharding.spec, "out_specs": sharding.spec}
    return jax.shard_map(on_a_device, mesh=sharding.mesh, check_vma=False, **specs)(stack)


def summed_over_experts(f: Callable[[Any, Any, Any], Any], matrices: Any, rows: Any) -> jax.Array:
    """Sum f(a device's matrices, its first expert's number, its rows) over the devices."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.axis_names != AXES or mesh.size == 1 or not mesh.auto_axes:
        return f(matrices, 0, rows)
    over = RULES["experts"]
    experts = len(matrices[0])
    is_split = mesh.shape[over] > 1 and experts % mesh.shape[over] == 0

    def on_a_device(matrices: Any, numbers: jax.Array, rows: Any) -> jax.Array:
        part = f(matrices, numbers[0], rows)
        return jax.lax.psum(part, over) if is_split else part

    by_row = PartitionSpec(row_axes() or None if _divides(row_axes(), len(rows[0])) else None)
    by_expert = PartitionSpec(over if is_split else None)
    specs: Any = {"in_specs": (by_expert, by_expert, by_row), "out_specs": by_row}
    sharded = jax.shard_map(on_a_device, axis_names=set(mesh.auto_axes), check_vma=False, **specs)
    return sharded(matrices, jnp.arange(experts), rows)


def for_each_shard(
    attend: Callable[[Any, Any], jax.Array], vectors: Any, segments: Any
) -> jax.Array:
    """Run a fused kernel on each device's rows and heads, since the compiler cannot split it."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.axis_names != AXES or mesh.size == 1 or not mesh.auto_axes:
        return attend(vectors, segments)
    tensor = mesh.shape["tensor"]
    # Key heads that the devices do not divide are repeated until they do.
    copies = tensor // math.gcd(tensor, vectors[1].shape[2])
    vectors = vectors[0], *(x.repeat(copies, axis=2) for x in vectors[1:])
    rows = row_axes() if row_axes() and _divides(row_axes(), len(segments[0])) else None
    by_heads = PartitionSpec(rows, None, "tensor" if tensor > 1 else None)
    specs: Any = {"in_specs": (by_heads, PartitionSpec(rows)), "out_specs": by_heads}
    sharded = jax.shard_map(attend, axis_names=set(mesh.auto_axes), check_vma=False, **specs)
    return sharded(vectors, segments)
