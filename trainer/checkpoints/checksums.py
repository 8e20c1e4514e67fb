"""A checksum of an array's bits that is computed where the shards lie, and is the same on any mesh.

Each element's bits, as an unsigned word, are mixed with its flat index, and the results are summed
modulo 2³². That is done twice, with different constants. For a fixed index the mixing is a
bijection, so a change to any one element always shows.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

ALGORITHM = "indexed-murmur3-sum-64"

_LANES = ((0x9E3779B1, 0x00000001), (0x7FEB352D, 0x846CA68B))


def checksum(array: jax.Array) -> tuple[str, bool]:
    """Returns the checksum as 16 hex digits, and whether all the values are finite."""
    first, second, non_finite = np.asarray(_sums(array).addressable_data(0)).tolist()
    return f"{first:08x}{second:08x}", not non_finite


@jax.jit
def _sums(array: jax.Array) -> jax.Array:
    array = jnp.atleast_1d(array)
    non_finite = (~jnp.isfinite(array)).astype(jnp.uint32)
    if array.dtype == bool:
        array = array.astype(jnp.uint8)
    width = min(array.dtype.itemsize, 4)
    words = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * width}")).astype(jnp.uint32)
    index = jnp.zeros(words.shape, jnp.uint32)
    for axis in range(words.ndim):
        stride = np.uint32(math.prod(words.shape[axis + 1 :]) % 2**32)
        index += stride * jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis)
    mixed = [_mix(words ^ (index * np.uint32(a) + np.uint32(b))) for a, b in _LANES]
    # One reduction of all three is one pass. Three reductions would each store their input.
    rows = jax.lax.reduce(
        (*mixed, jax.lax.broadcast_in_dim(non_finite, words.shape, range(array.ndim))),
        (np.uint32(0),) * 3,
        lambda a, b: (a[0] + b[0], a[1] + b[1], a[2] | b[2]),
        [words.ndim - 1],
    )
    return jnp.stack([rows[0].sum(), rows[1].sum(), rows[2].any()], dtype=jnp.uint32)


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
