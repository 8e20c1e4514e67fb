"""Splits that are read one example at a time."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from trainer.core.errors import DataError
from trainer.data import splits
from trainer.data.splits import Batch


class Records:
    """Makes batches out of single examples, which must all look like the first.

    Args:
        read: Returns the arrays of the example at an index.
        size: The number of examples.
        workers: How many of Grain's threads call `read`. With None, the caller's thread does.
        source: Names the data in messages.
    """

    def __init__(
        self, read: Callable[[int], Mapping[str, Any]], size: int, workers: int | None, source: str
    ) -> None:
        self._read, self._size, self._workers, self._source = read, size, workers, source
        self._first = self._example(0) if size else {}

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, indices: np.ndarray, /) -> Batch:
        wanted = np.asarray(indices).tolist()
        batch = {k: np.empty((len(wanted), *a.shape), a.dtype) for k, a in self._first.items()}
        for row, example in enumerate(self._examples(wanted)):
            if not self._fits(example):
                raise DataError(
                    f"{self._source}, example {wanted[row]} has {_layout(example)}, but example 0 "
                    f"has {_layout(self._first)}. All must be alike: pad, crop or cast them."
                )
            for name, array in example.items():
                batch[name][row] = array
        return batch

    @property
    def example_bytes(self) -> int:
        """The size of one example."""
        return sum(array.nbytes for array in self._first.values())

    def _examples(self, indices: list[int]) -> Iterable[Batch]:
        if self._workers is None or len(indices) < 2:
            return map(self._example, indices)
        import grain

        options = grain.ReadOptions(self._workers, prefetch_buffer_size=8 * self._workers)
        return grain.MapDataset.source(indices).map(self._example).to_iter_dataset(options)

    def _example(self, index: int) -> Batch:
        example = self._read(index)
        try:
            return splits.narrowed(example)
        except ValueError as error:  # Ours, or NumPy's about lists of uneven length.
            raise DataError(f"{self._source}, example {index}: {error}") from None

    def _fits(self, example: Batch) -> bool:
        return example.keys() == self._first.keys() and all(
            (array.shape, array.dtype) == (self._first[name].shape, self._first[name].dtype)
            for name, array in example.items()
        )


def _layout(example: Batch) -> str:
    return ", ".join(f"{name} {a.dtype}{list(a.shape)}" for name, a in example.items())
