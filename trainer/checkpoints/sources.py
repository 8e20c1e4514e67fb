"""Stored arrays that can be read straight into shards: a checkpoint, or safetensors files."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from trainer.checkpoints.checksums import checksum, prepare
from trainer.checkpoints.manifest import Manifest
from trainer.core import processes
from trainer.core.errors import ConfigError, Damaged

ARRAYS_FOLDER = "state"

Shardings = Mapping[str, jax.sharding.Sharding]

_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class Source(Protocol):
    """Named arrays in storage."""

    @property
    def shapes(self) -> Mapping[str, jax.ShapeDtypeStruct]:
        """The shape and dtype of each array."""

    def read(self, shardings: Shardings) -> dict[str, jax.Array]:
        """Loads the named arrays, in their stored dtypes. Each process reads its own shards."""


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to make one array from stored ones: `combine(*arrays)`, traced under `jit`."""

    names: tuple[str, ...]
    combine: Callable[..., jax.Array] = lambda array: array


class Checkpoint:
    """One saved step. Opening it checks the manifest, and reading it checks the rest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)

    @functools.cached_property
    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(entry["shape"], jnp.dtype(entry["dtype"]))
            for name, entry in self.manifest.arrays.items()
        }

    def read(self, shardings: Shardings) -> dict[str, jax.Array]:
        processes.on_primary(lambda: self.manifest.check_files(self.folder))
        arrays = processes.together(lambda: self._restore(shardings))
        prepare(arrays.values())
        found = {name: checksum(arrays[name])[0] for name in shardings}
        # Each process has read its own copy of a replicated array, so they can disagree.
        processes.together(lambda: self._compare(found))
        return arrays

    def read_to_host(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Loads arrays into NumPy, with no mesh and no accelerator."""
        host = jax.sharding.make_single_device_sharding(jax.local_devices(backend="cpu")[0])
        return {name: np.asarray(a) for name, a in self.read(dict.fromkeys(names, host)).items()}

    def verify(self) -> None:
        """Raises `Damaged` unless every file and array is whole. It holds about 1 GiB at a time."""
        self.manifest.check_files(self.folder)
        arrays_only = Checkpoint(self.folder)
        arrays_only.manifest = dataclasses.replace(self.manifest, files={})
        groups: dict[int, list[str]] = {}
        total = 0
        for name, shape in self.shapes.items():
            total += shape.size * shape.dtype.itemsize
            groups.setdefault(total >> 30, []).append(name)
        for names in groups.values():
            arrays_only.read_to_host(names)

    def _compare(self, checksums: Mapping[str, str]) -> None:
        for name, found in checksums.items():
            if found != self.manifest.arrays[name]["checksum"]:
                raise Damaged(f"the array {name} in {self.folder} does not match its checksum")

    def _restore(self, shardings: Shardings) -> dict[str, jax.Array]:
        import orbax.checkpoint as ocp  # Half a second, which a fresh run need not wait for.

        wanted = {name: self.shapes[name].update(sharding=s) for name, s in shardings.items()}
        # Orbax stores no empty arrays.
        empty = {
            n: jnp.zeros(w.shape, w.dtype, device=w.sharding)
            for n, w in wanted.items()
            if not w.size
        }
        stored = {name: shape for name, shape in wanted.items() if shape.size}
        arguments = ocp.args.PyTreeRestore(
            stored, ocp.checkpoint_utils.construct_restore_args(stored), partial_restore=True
        )
        try:
            # The handler has no barrier, at which the others would hang if one process failed.
            restored = ocp.PyTreeCheckpointHandler().restore(
                self.folder / ARRAYS_FOLDER, args=arguments
            )
        except Exception as error:
            if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
                raise
            reason = str(error).partition("[")[0].strip()[:300] or type(error).__name__
            raise Damaged(f"{self.folder / ARRAYS_FOLDER} cannot be read: {reason}") from None
        return {**restored, **empty}


class Safetensors:
    """The tensors of one or more safetensors files."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._slices: dict[str, tuple[Any, Any]] = {}
        self.shapes: dict[str, jax.ShapeDtypeStruct] = {}
        for path in paths:
            try:
                file = safetensors.safe_open(path, framework="numpy")
            except (safetensors.SafetensorError, OSError) as error:
                raise ConfigError(f"{path} is not a whole safetensors file: {error}.") from None
            for name in file.keys():  # noqa: SIM118 (it is not a dict)
                part = file.get_slice(name)
                if part.get_dtype() not in _SAFETENSORS_DTYPES:
                    raise ConfigError(
                        f"{name} in {path} has the unsupported type {part.get_dtype()}."
                    )
                dtype = jax.dtypes.canonicalize_dtype(_SAFETENSORS_DTYPES[part.get_dtype()])
                self._slices[name] = file, part
                self.shapes[name] = jax.ShapeDtypeStruct(part.get_shape(), dtype)

    def read(self, shardings: Shardings) -> dict[str, jax.Array]:
        return {
            name: jax.make_array_from_callback(
                self.shapes[name].shape, sharding, functools.partial(self._shard, name)
            )
            for name, sharding in shardings.items()
        }

    def _shard(self, name: str, index: Any) -> np.ndarray:
        file, part = self._slices[name]
        is_whole = all(piece == slice(None) for piece in index)
        return np.asarray(
            file.get_tensor(name) if is_whole else part[index], self.shapes[name].dtype
        )
