"""Inverse roots of batches of matrices, shared out over devices.

They come from the coupled Newton iteration (Guo and Higham, 2006), which needs only matrix
products. An eigendecomposition would call LAPACK, which can hang when several CPU devices do so.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

_MAX_ITERATIONS = 100
# The last iteration, which follows the loop, squares this error.
_TOLERANCE = 3e-4
# The least ridge with which to try again, relative to the largest eigenvalue.
_RETRY_RIDGE = 1e-6
_SQUARINGS = 10
_SMALLEST = 16


def inverse_roots(
    statistics: Sequence[jax.Array], orders: Sequence[int], epsilon: float, axis_name: str | None
) -> list[jax.Array]:
    """Returns (S + epsilon·λmax·I)^(−1/order) for each batch of matrices S, or NaN on failure.

    Matrices of about one size form one batch, so the program does not grow with their number.
    """
    sides = [batch.shape[-1] for batch in statistics]
    # Up to the next power of two, but no further than the largest of all.
    sizes = [min(max(_SMALLEST, 1 << (side - 1).bit_length()), max(sides)) for side in sides]
    roots: dict[int, jax.Array] = {}
    for size in dict.fromkeys(sizes):
        members = [i for i in range(len(sizes)) if sizes[i] == size]
        lengths = [len(statistics[i]) for i in members]
        matrices = jnp.concatenate([_enlarged(statistics[i], size) for i in members])
        each_order = np.repeat([orders[i] for i in members], lengths).astype(np.int32)
        compute = functools.partial(_inverse_root, epsilon=epsilon, highest=int(each_order.max()))
        with jax.default_matmul_precision("highest"):
            found = _shared_out(jax.vmap(compute), matrices, each_order, axis_name)
        for i, batch in zip(members, jnp.split(found, np.cumsum(lengths)[:-1]), strict=True):
            roots[i] = batch[:, : sides[i], : sides[i]]
    return [roots[i] for i in range(len(statistics))]


def _enlarged(matrices: jax.Array, size: int) -> jax.Array:
    """Adds a diagonal block whose eigenvalue lies among the matrix's own."""
    side = matrices.shape[-1]
    if side == size:
        return matrices
    filler = matrices[:, :1, :1] * np.diag(np.arange(size) >= side)
    return jnp.pad(matrices, [(0, 0), (0, size - side), (0, size - side)]) + filler


def _shared_out(
    compute: Callable[..., jax.Array], matrices: jax.Array, orders: np.ndarray, axis: str | None
) -> jax.Array:
    """Has each device of the mapped axis, or else of the mesh, compute its share."""
    mesh = jax.sharding.get_abstract_mesh()
    if axis is not None:
        devices = jax.lax.axis_size(axis)
    else:
        devices = mesh.size if not mesh.empty and mesh.are_all_axes_auto else 1
    if devices == 1:
        return compute(matrices, orders)

    count, padding = len(matrices), (0, -len(matrices) % devices)
    arrays = jnp.pad(matrices, [padding, (0, 0), (0, 0)]), jnp.pad(orders, padding, "edge")
    if axis is None:
        split = PartitionSpec(mesh.axis_names)
        on_each = jax.shard_map(compute, in_specs=split, out_specs=split, check_vma=False)
        return on_each(*arrays)[:count]
    own = (a.reshape(devices, -1, *a.shape[1:])[jax.lax.axis_index(axis)] for a in arrays)
    return jax.lax.all_gather(compute(*own), axis, tiled=True)[:count]


class _Iterate(NamedTuple):
    """`rest` is root^order·(A + ridge·I) throughout, and tends to I."""

    root: jax.Array
    rest: jax.Array
    ridge: jax.Array


@functools.partial(jax.jit, static_argnames=("epsilon", "highest"))
def _inverse_root(matrix: jax.Array, order: jax.Array, epsilon: float, highest: int) -> jax.Array:
    """Takes one root, of an even order up to `highest`."""
    eye = jnp.eye(len(matrix), dtype=matrix.dtype)
    largest = _largest_eigenvalue(matrix)
    is_usable = jnp.isfinite(largest) & (largest > 0)

    def start(ridge: jax.Array) -> _Iterate:
        # The iteration converges for eigenvalues below order + 1.
        factor = (order + 1) / 2 / (1 + ridge)
        return _Iterate(
            factor ** (1 / order) * eye, factor * (matrix / largest + ridge * eye), ridge
        )

    def error(now: _Iterate) -> jax.Array:
        return jnp.abs(now.rest - eye).max()

    def advance(now: _Iterate) -> _Iterate:
        step = eye + (eye - now.rest) / order
        power = square = step @ step
        for reached in range(2, highest, 2):
            power = jnp.where(order > reached, power @ square, power)
        return _Iterate(now.root @ step, power @ now.rest, now.ridge)

    def goes_on(carry: tuple[jax.Array, _Iterate]) -> jax.Array:
        return is_usable & (carry[0] < _MAX_ITERATIONS) & (error(carry[1]) > _TOLERANCE)

    def turn(carry: tuple[jax.Array, _Iterate]) -> tuple[jax.Array, _Iterate]:
        # It diverges if rounding left an eigenvalue further below zero than the ridge lifts it.
        now = advance(carry[1])
        again = start(jnp.maximum(10 * now.ridge, _RETRY_RIDGE))
        return carry[0] + 1, jax.tree.map(
            functools.partial(jnp.where, error(now) < order), now, again
        )

    first = jnp.zeros((), jnp.int32), start(jnp.asarray(epsilon, matrix.dtype))
    _, last = jax.lax.while_loop(goes_on, turn, first)
    root = advance(last).root * largest ** (-1 / order)
    return jnp.where(is_usable & (error(last) <= _TOLERANCE), (root + root.T) / 2, jnp.nan)


def _largest_eigenvalue(matrix: jax.Array) -> jax.Array:
    """Averages the eigenvalues, weighted by a high power of themselves."""

    def square(_: jax.Array, weights: jax.Array) -> jax.Array:
        weights = weights @ weights
        return weights / jnp.trace(weights)

    weights = jax.lax.fori_loop(0, _SQUARINGS, square, matrix / jnp.diagonal(matrix).max())
    return jnp.sum(weights * matrix)
