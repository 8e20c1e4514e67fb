"""Random-access splits, and ways to cut and hash them."""

import hashlib
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from trainer.core.errors import DataError
from trainer.data import stream

Batch = dict[str, np.ndarray]

_SAMPLE_SIZE = 64


class Split(Protocol):
    """Examples that can be read in any order."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: np.ndarray, /) -> Batch:
        """Returns the examples at `indices`, stacked along a leading axis."""
        ...


class Arrays:
    """A split made of arrays that share their first axis: `Arrays(inputs=x, labels=y)`.

    The arrays may be memory maps. 64-bit numbers are narrowed to 32 bits as they are read.
    """

    def __init__(self, **arrays: Any) -> None:
        self.arrays = {name: np.asarray(array) for name, array in arrays.items()}
        shapes = {name: array.shape for name, array in self.arrays.items()}
        if len({shape[:1] for shape in shapes.values()}) != 1 or () in shapes.values():
            raise DataError(f"A split needs arrays with one row for each example, not {shapes}.")

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, indices: np.ndarray, /) -> Batch:
        return narrowed({name: array[indices] for name, array in self.arrays.items()})


class Subset:
    """Some rows of a split, in an order that is shuffled once and for all."""

    def __init__(self, split: Split, start: int, stop: int) -> None:
        self._split, self._start, self._stop = split, start, stop

    def __len__(self) -> int:
        return self._stop - self._start

    def __getitem__(self, indices: np.ndarray, /) -> Batch:
        return self._split[self.rows(indices)]

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """Returns where these examples are in the whole split."""
        return stream.indices_at(0, np.asarray(indices) + self._start, len(self._split))


def narrowed(batch: Mapping[str, Any]) -> Batch:
    """Returns the batch in dtypes that a device takes, and refuses values that would change."""
    return {name: _narrowed(name, np.asarray(array)) for name, array in batch.items()}


def _narrowed(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "OSUMm":
        raise DataError(f"The array {name!r} must hold numbers, but its dtype is {array.dtype}.")
    if array.dtype.kind not in "iuf" or array.dtype.itemsize <= 4:
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    with np.errstate(over="ignore"):
        narrow = array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
    lost = np.isinf(narrow) & np.isfinite(array) if array.dtype.kind == "f" else narrow != array
    if lost.any():
        raise DataError(f"The array {name!r} holds {array[lost][0]}, which overflows 32 bits.")
    return narrow


def sample_of(split: Split) -> Batch:
    """Returns a few examples that are spread evenly over the split."""
    count = min(len(split), _SAMPLE_SIZE)
    return narrowed(split[np.arange(count) * (len(split) - 1) // max(count - 1, 1)])


def fingerprint(split: Split) -> str:
    """Hashes a split's length and a sample of its examples."""
    return digest(len(split), sample_of(split))


def digest(*parts: Any) -> str:
    """Hashes arrays, batches and plain values."""
    hashed = hashlib.sha256()
    for part in parts:
        if isinstance(part, Mapping):
            part = digest(*(item for pair in sorted(part.items()) for item in pair))
        if isinstance(part, np.ndarray):
            hashed.update(f"{part.dtype.name}{part.shape}".encode())
            hashed.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            hashed.update(f"{part!r};".encode())
    return hashed.hexdigest()[:32]
