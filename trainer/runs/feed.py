"""Blocks of examples for several steps, read ahead and placed on the devices."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from trainer.core import processes
from trainer.core.background import in_background
from trainer.core.errors import DataError

Block = dict[str, jax.Array]

# Signals and the progress bar wait for the dispatch in flight: this long, rounded up to a step.
_SECONDS_PER_DISPATCH = 1.0


class Feed:
    """Reads the next block on another thread while the devices work, and sizes the blocks.

    Attributes:
        waited: The seconds that the devices have spent waiting for data.
    """

    def __init__(
        self, read: Callable[[np.ndarray], dict[str, np.ndarray]], block: dict[str, Any]
    ) -> None:
        """`read` returns the examples at some positions, and `block` has stand-ins for a block."""
        self._read, self._block = read, block
        first = next(iter(block.values()))
        self._shape, self._sharding = first.shape[:3], first.sharding
        # The sharding, not the process's rank, says which rows its devices hold.
        places = self._sharding.addressable_devices_indices_map(self._shape)
        self._spans = sorted({index[2].indices(self._shape[2])[:2] for index in places.values()})
        self._pace, self.waited = 1, 0.0

    def request(self, position: int, most: int) -> None:
        """Starts reading up to `most` steps' examples, from that position on."""
        count = min(most, self._pace)
        self._next = in_background(lambda: self._load(position, count)), count

    def take(self) -> tuple[Block, int]:
        """Returns the requested block, and the number of steps in it."""
        future, count = self._next
        started = time.perf_counter()
        block = processes.together(future.result)
        self.waited += time.perf_counter() - started
        return block, count

    def took(self, count: int, seconds: float) -> None:
        """Sizes later blocks by how long `count` steps took."""
        fits = math.ceil(count * _SECONDS_PER_DISPATCH / max(seconds, 1e-6))
        self._pace = -processes.largest(-min(fits, self._shape[0]))[0]

    def _load(self, position: int, count: int) -> Block:
        capacity, microbatches, size = self._shape
        starts = position + size * np.arange(count * microbatches, dtype=np.int64)
        shards: dict[tuple[str, int], np.ndarray] = {}
        for first, last in self._spans:
            batch = self._read((starts[:, None] + np.arange(first, last)).ravel())
            for name, like in self._block.items():
                rows = (count * microbatches * (last - first), *like.shape[3:])
                if name not in batch or batch[name].shape != rows:
                    found = list(batch[name].shape[1:]) if name in batch else "missing"
                    raise DataError(
                        f"Near position {position} the data's {name!r} is {found}, but its "
                        f"examples have the shape {list(rows[1:])}. All must be alike."
                    )
                shard = np.asarray(batch[name], like.dtype).reshape(
                    count, microbatches, -1, *rows[1:]
                )
                if count < capacity:
                    shard, part = np.zeros((capacity, *shard.shape[1:]), like.dtype), shard
                    shard[:count] = part
                shards[name, first] = shard

        def shard_of(name: str, index: Any) -> np.ndarray:
            return shards[name, index[2].start or 0]

        return {
            name: jax.make_array_from_callback(
                like.shape, self._sharding, functools.partial(shard_of, name)
            )
            for name, like in self._block.items()
        }
