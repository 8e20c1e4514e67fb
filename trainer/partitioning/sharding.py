"""From split mappings to JAX's partition specs, for variables and for activations."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from trainer.core.errors import ConfigError, suggest
from trainer.core.paths import path_name
from trainer.core.weight_params import DimSplit, WeightParams

Axes = tuple[str, ...]


def axes_of(split: DimSplit, names: Sequence[str], owner: str) -> Axes:
    """Returns the names of the axes over which one dimension of `owner` is split."""
    axes = []
    for axis in split if isinstance(split, list | tuple) else [split]:
        if axis is None or axis == -1:
            continue
        if axis not in names and axis not in range(len(names)):
            hint = suggest(str(axis), names)
            raise ConfigError(f"{owner} is split over {axis!r}, which is not a mesh axis. {hint}")
        axes.append(axis if isinstance(axis, str) else names[int(axis)])  # type: ignore[arg-type]
    return tuple(axes)


def dividing(size: int, axes: Axes, sizes: Mapping[str, int]) -> Axes:
    """Returns those of `axes` that together divide a dimension, preferring the first."""
    kept: Axes = ()
    for axis in axes:
        if size % math.prod(sizes[a] for a in (*kept, axis)) == 0:
            kept += (axis,)
    return kept


def partition_spec(dims: Sequence[Axes]) -> PartitionSpec:
    return PartitionSpec(*(axes[0] if len(axes) == 1 else axes or None for axes in dims))


def var_partition_specs(
    var_specs: Any, device_mesh: Any, device_axis_names: Sequence[str] | None = None
) -> Any:
    """Returns a `PartitionSpec` for each weight params in a tree, as its mappings say.

    Args:
        var_specs: A tree of weight params.
        device_mesh: A `jax.sharding.Mesh`, or any array of the mesh's shape.
        device_axis_names: The names of its axes, unless it has them itself.
    """
    names = device_axis_names or device_mesh.axis_names
    shape = tuple(getattr(device_mesh, "axis_sizes", None) or np.shape(device_mesh))
    if len(names) != len(shape):
        raise ConfigError(f"A mesh of shape {shape} needs {len(shape)} axis names, not {names}.")

    def convert(keys: Any, spec: WeightParams) -> PartitionSpec:
        check_mesh_shape(spec, shape, path_name(keys))
        return partition_spec([axes_of(s, names, path_name(keys)) for s in spec.full_split])

    return jax.tree.map_with_path(convert, var_specs)


def check_mesh_shape(spec: WeightParams, shape: tuple[int, ...], path: str) -> None:
    """Refuses a variable whose mappings were written for a mesh of another shape."""
    if spec.device_mesh is not None and np.shape(spec.device_mesh) != shape:
        raise ConfigError(
            f"{path} was declared for a device_mesh of shape {np.shape(spec.device_mesh)}, but "
            f"the mesh is {shape}. Leave device_mesh out of its weight params to fit any mesh."
        )


def fitted_spec(
    shape: Sequence[int], splits: Sequence[DimSplit], sizes: Mapping[str, int], owner: str
) -> PartitionSpec:
    """Returns the partition spec of `splits`, less the axes of size 1 or that don't divide."""
    dims = [[a for a in axes_of(split, list(sizes), owner) if sizes[a] > 1] for split in splits]
    return partition_spec([dividing(n, (*a,), sizes) for n, a in zip(shape, dims, strict=True)])


def shardings_of(specs: Any, mesh: Any) -> Any:
    """Returns a `NamedSharding` for each weight params in a tree."""

    def convert(keys: Any, spec: WeightParams) -> NamedSharding:
        fitted = fitted_spec(spec.full_shape, spec.full_split, mesh.shape, path_name(keys))
        return NamedSharding(mesh, fitted)

    return jax.tree.map_with_path(convert, specs)


def constrain(x: jax.Array, *splits: DimSplit) -> jax.Array:
    """Asks for an activation to be split so. With no mesh, or a mesh of one, it does nothing."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.size == 1:
        return x
    return jax.lax.with_sharding_constraint(x, fitted_spec(x.shape, splits, mesh.shape, "An array"))


def parts_of(spec: WeightParams, sizes: Mapping[str, int]) -> int:
    """Returns the number of different shards of an array."""
    return math.prod(
        sizes[axis]
        for size, split in zip(spec.full_shape, spec.full_split, strict=True)
        for axis in dividing(size, axes_of(split, list(sizes), "An array"), sizes)
    )


def bytes_per_device(specs: Any, sizes: Mapping[str, int]) -> int:
    """Returns what one device holds of a tree of weight params."""
    return sum(spec.nbytes // parts_of(spec, sizes) for spec in jax.tree.leaves(specs))
