"""Shampoo's linear algebra: cutting variables into blocks, and working on all blocks at once."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

# Accelerators multiply in fewer bits by default, which small eigenvalues do not survive.
_einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


@dataclasses.dataclass(frozen=True)
class Blocking:
    """How a variable is cut into equal blocks, which one leading axis then indexes.

    Blocks at the edges are padded with zeros. That changes no result: a padded statistic is block
    diagonal, and its largest eigenvalue is in the real part.

    Attributes:
        shape: The variable's shape, after small axes are merged.
        block: The shape of a block.
    """

    shape: tuple[int, ...]
    block: tuple[int, ...]

    @classmethod
    def of(cls, shape: Sequence[int], block_size: int, merge_up_to: int | None) -> Self:
        merged: list[int] = []
        for size in shape:
            if (
                merged
                and merge_up_to
                and (merged[-1] * size <= merge_up_to or 1 in (merged[-1], size))
            ):
                merged[-1] *= size
            else:
                merged.append(size)
        return cls(tuple(merged), tuple(min(size, block_size) for size in merged))

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of blocks along each axis."""
        return tuple(-(-size // side) for size, side in zip(self.shape, self.block, strict=True))

    def cut(self, array: jax.Array) -> jax.Array:
        """Returns [blocks, *block]."""
        sides = zip(self.shape, self.block, strict=True)
        padded = jnp.pad(array.reshape(self.shape), [(0, -size % side) for size, side in sides])
        interleaved = padded.reshape(np.ravel([self.grid, self.block], order="F").tolist())
        return interleaved.transpose(self._grid_first).reshape(-1, *self.block)

    def join(self, blocks: jax.Array) -> jax.Array:
        """Undoes `cut`, up to the merging of axes."""
        gridded = blocks.reshape(*self.grid, *self.block)
        interleaved = gridded.transpose(np.argsort(self._grid_first).tolist())
        padded = interleaved.reshape(np.multiply(self.grid, self.block).tolist())
        return padded[tuple(slice(size) for size in self.shape)]

    @property
    def _grid_first(self) -> list[int]:
        axes = range(2 * len(self.shape))
        return [*axes[::2], *axes[1::2]]


def gram(blocks: jax.Array, axis: int) -> jax.Array:
    """Returns GₐGₐᵀ for each block G, unfolded along its axis a."""
    unfolded = jnp.moveaxis(blocks, axis + 1, 1).reshape(len(blocks), blocks.shape[axis + 1], -1)
    return _einsum("nik,njk->nij", unfolded, unfolded)


def precondition(blocks: jax.Array, roots: Sequence[jax.Array]) -> jax.Array:
    """Multiplies each block by one matrix along each of its axes."""
    for root in roots:  # Each product moves its axis to the end, so that all come round again.
        blocks = _einsum("ni...,nij->n...j", blocks, root)
    return blocks


def pack(matrices: jax.Array) -> jax.Array:
    """Returns the upper triangles of symmetric matrices, as rows."""
    rows, columns = np.triu_indices(matrices.shape[-1])
    return matrices[:, rows, columns]


def unpack(triangles: jax.Array) -> jax.Array:
    """Undoes `pack`."""
    side = math.isqrt(2 * triangles.shape[-1])
    rows, columns = np.triu_indices(side)
    places = np.empty((side, side), np.int32)
    places[rows, columns] = places[columns, rows] = np.arange(len(rows))
    return triangles[:, places]
