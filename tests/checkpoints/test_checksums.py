"""The checksum, against a plain version written from docs/format.md."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trainer.checkpoints.checksums import checksum

LARGE = (512, 520)  # Such arrays are summed on the devices, and small ones on the host.


def documented(array):
    data, width = array.tobytes(), min(array.itemsize, 4)
    words = [int.from_bytes(data[at : at + width], "little") for at in range(0, len(data), width)]
    digits = ""
    for a, b in [(0x9E3779B1, 0x00000001), (0x7FEB352D, 0x846CA68B)]:
        total = 0
        for index, word in enumerate(words):
            x = word ^ (index * a + b) % 2**32
            x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
            x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
            total += x ^ x >> 16
        digits += f"{total % 2**32:08x}"
    return digits


@pytest.mark.quick
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("float32", (3, 4, 5)),
        ("float32", ()),
        ("float32", (0, 2)),
        ("bfloat16", (7, 3)),
        ("float16", (5,)),
        ("int8", (9,)),
        ("int32", (2, 2)),
        ("bool", (11,)),
        ("float64", (3, 2)),
        ("float32", (64, 64, 65)),
        ("bfloat16", LARGE),
        ("bool", LARGE),
        ("float64", LARGE),
    ],
)
def test_it_is_the_documented_algorithm(dtype, shape):
    array = np.asarray(np.random.default_rng(0).integers(-3, 3, shape) * 7.3).astype(
        jnp.dtype(dtype)
    )
    with jax.enable_x64(dtype == "float64"):
        assert checksum(jnp.asarray(array)) == (documented(array), True)


@pytest.mark.parametrize("split", [("a", "b"), (None, ("b", "a")), ("b", None)])
@pytest.mark.parametrize("shape", [(8, 16), LARGE])
def test_it_is_the_same_on_any_mesh(split, shape):
    array = np.random.default_rng(1).normal(size=shape).astype(np.float32)
    mesh = Mesh(np.reshape(jax.devices(), (2, 4)), ("a", "b"))
    sharded = jax.device_put(array, NamedSharding(mesh, PartitionSpec(*split)))
    assert checksum(sharded)[0] == documented(array)


def test_any_one_bit_two_signs_or_a_swap_change_it():
    array = np.float32([1, 2, -3, 0])
    others = [array * np.float32([-1, -1, 1, 1]), array[[1, 0, 2, 3]]]
    for bit in range(128):
        others.append(array.copy())
        others[-1].view(np.uint8)[bit // 8] ^= 1 << bit % 8
    assert len({checksum(jnp.asarray(a))[0] for a in [array, *others]}) == 131


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("shape", [(2, 2), LARGE])
def test_it_notices_values_that_are_not_finite(value, dtype, shape):
    assert not checksum(jnp.ones(shape, dtype).at[1, 0].set(value))[1]
