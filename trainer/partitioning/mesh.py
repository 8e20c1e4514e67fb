"""The mesh's params, and its layout over the physical devices."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Any

import jax
from jax.experimental import mesh_utils

from trainer.config import Configurable, Range, Regex
from trainer.core.errors import ConfigError, some

# From the axis that communicates least to the one that communicates most.
AXES = ("replica", "data", "mdl")
BATCH_AXES = ("replica", "data")

AxisSize = Annotated[int, Range(at_least=-1)]


@dataclasses.dataclass(frozen=True)
class ShardingRule:
    """Overrides how some variables are split.

    Attributes:
        regex: Selects variables by path.
        split: For each of their dimensions a mesh axis, a list of axes, or null for no split.
    """

    regex: Regex
    split: tuple[str | tuple[str, ...] | None, ...]


class Mesh(Configurable):
    """How the devices are arranged. One axis may be -1, and takes all that the others leave.

    Attributes:
        replica: Plain data parallelism: each replica holds all the variables.
        data: Fully sharded data parallelism: splits the batch, the variables and the slots.
        mdl: Tensor parallelism: splits the variables and the activations.
        rules: Overrides of the layers' own, or the default, sharding.
    """

    replica: AxisSize = 1
    data: AxisSize = -1
    mdl: AxisSize = 1
    rules: Sequence[ShardingRule] = ()

    def validate(self) -> None:
        for axis in AXES:
            if getattr(self, axis) == 0:
                raise self.invalid(axis, "is impossible. Use 1 for no split, or -1 for the rest.")
        free = [self.param_path(axis) for axis in AXES if getattr(self, axis) == -1]
        if len(free) > 1:
            raise ConfigError(
                f"Only one mesh axis may be -1, but {' and '.join(free)} are. "
                f"Give one a size, as in {self.param_path('data')}=1."
            )

    def sizes(self, device_count: int, *, planned: bool = False) -> dict[str, int]:
        """Returns the size of each axis on that many devices."""
        given = {axis: getattr(self, axis) for axis in AXES}
        fixed = math.prod(size for size in given.values() if size > 0)
        sizes = {axis: device_count // fixed if n == -1 else n for axis, n in given.items()}
        if math.prod(sizes.values()) == device_count:
            return sizes
        shown = " × ".join(f"{self.param_path(axis)}={size}" for axis, size in given.items())
        needs = f"a multiple of {fixed}" if -1 in given.values() else str(fixed)
        other = "plan for" if planned else "try this mesh on a CPU with"
        raise ConfigError(
            f"{shown} needs {needs} devices, but there {'are' if device_count > 1 else 'is'} "
            f"{device_count}. Make the sizes multiply to {device_count} (-1 takes the rest), or "
            f"{other} --{'devices' if planned else 'cpu_devices'} {fixed}."
        )


def device_mesh(sizes: dict[str, int], devices: Sequence[Any]) -> jax.sharding.Mesh:
    """Lays the axes over the hardware: the first across slices or nodes, the last within one."""
    counts = collections.Counter(device.process_index for device in devices)
    if len(set(counts.values())) > 1:
        found = some((f"process {index} has {n}" for index, n in sorted(counts.items())), 8)
        raise ConfigError(f"Every process needs the same number of devices, but {found}.")
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    by_process = slices == 1 and devices[0].platform != "tpu"
    islands = len(counts) if by_process else slices
    across: list[int] = []
    for size in sizes.values():
        across.append(math.gcd(size, islands // math.prod(across)))
    within = [size // outer for size, outer in zip(sizes.values(), across, strict=True)]
    if islands == 1:
        grid = mesh_utils.create_device_mesh(within, devices, allow_split_physical_axes=True)
    else:
        grid = mesh_utils.create_hybrid_device_mesh(
            within, across, devices, process_is_granule=by_process, allow_split_physical_axes=True
        )
    return jax.sharding.Mesh(grid, tuple(sizes), axis_types=_automatic(sizes))


def abstract_mesh(sizes: dict[str, int]) -> jax.sharding.AbstractMesh:
    """Returns a mesh with no devices behind it, for planning."""
    return jax.sharding.AbstractMesh(tuple(sizes.values()), tuple(sizes), _automatic(sizes))


def _automatic(sizes: dict[str, int]) -> tuple[jax.sharding.AxisType, ...]:
    # With explicit axes, users' plain models would have to state the sharding of every result.
    return (jax.sharding.AxisType.Auto,) * len(sizes)
