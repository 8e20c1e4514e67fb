import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh

from trainer import ConfigError, optimizers


def shampoo(**fields):
    fields = {"learning_rate": 1, "start_preconditioning_step": 0, **fields}
    return optimizers.DistributedShampoo(**fields).get_grad_transformation()


def first_change(tx, grads):
    return tx.update(grads, tx.init(grads), grads)[0]


def lowered(tx, side):
    grads = jax.ShapeDtypeStruct((side, side), jnp.float32)
    traced = jax.jit(lambda g: first_change(tx, g)).trace(grads)
    return traced.lower(lowering_platforms=("cpu",)).as_text()


def test_the_first_step_is_the_orthogonal_factor_of_each_block():
    grad = np.random.default_rng(0).normal(size=(50, 20)).astype(np.float32)
    tx = shampoo(block_size=32, beta1=0, beta2=1)
    factors = [np.linalg.svd(block, full_matrices=False) for block in (grad[:32], grad[32:])]
    expected = np.concatenate([u @ vt for u, _, vt in factors])
    expected *= -np.linalg.norm(grad) / np.linalg.norm(expected)
    np.testing.assert_allclose(jax.jit(lambda g: first_change(tx, g))(grad), expected, atol=1e-2)


def test_the_program_does_not_grow_with_the_number_of_blocks():
    few, many = (lowered(shampoo(block_size=16), side).count("\n") for side in (32, 1024))
    assert many <= few


def test_each_device_takes_an_eighth_of_the_roots():
    mesh = AbstractMesh((4, 2), ("data", "mdl"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    with jax.sharding.use_abstract_mesh(mesh):
        program = lowered(shampoo(block_size=16), 64)
    loops = "".join(line for line in program.splitlines() if "stablehlo.while" in line)
    assert set(re.findall(r"tensor<(\d+)x16x16xf32>", loops)) == {"4"}  # 16 blocks, 2 axes.


def test_a_root_that_fails_keeps_the_last_good_one():
    tx = shampoo(block_size=2)
    update = jax.jit(tx.update)
    grad = jnp.array([1.0, 2, 3, 4])
    _, good = update(grad, tx.init(grad))
    _, after = update(jnp.array([1e20, 1, 1, -1]), good)  # The first statistic overflows.

    old, new = (state[2][0][1].preconditioner[0].root for state in (good, after))
    np.testing.assert_array_equal(new[0], old[0])
    assert not np.allclose(new[1], old[1])
    assert not np.allclose(old[0], np.eye(2))


@pytest.mark.parametrize("graft_type", ["sgd", "rmsprop"])
def test_memory_reduction_halves_the_state(graft_type):
    variables = {"w": jnp.zeros((784, 256)), "b": jnp.zeros(256), "out": jnp.zeros((128, 10))}

    def size(is_small):
        tx = shampoo(graft_type=graft_type, best_effort_memory_usage_reduction=is_small)
        return sum(
            a.size * a.dtype.itemsize for a in jax.tree.leaves(jax.eval_shape(tx.init, variables))
        )

    assert size(True) <= size(False) / 2


def test_reduced_state_solves_a_badly_scaled_problem():
    x = np.random.default_rng(0).normal(size=(64, 8)) * np.logspace(0, -1, 8)
    tx = shampoo(learning_rate=0.3, best_effort_memory_usage_reduction=True)

    def step(carry, _):
        w, state = carry
        loss, grad = jax.value_and_grad(lambda w: jnp.mean((x @ (w - jnp.eye(8))) ** 2))(w)
        change, state = tx.update(grad, state)
        return (w + change, state), loss

    w = jnp.zeros((8, 8))
    _, losses = jax.lax.scan(step, (w, jax.jit(tx.init)(w)), length=150)
    assert losses[-1] < losses[0] / 1000


@pytest.mark.parametrize(
    ("mapped", "plain"),
    [
        (shampoo(block_size=4, batch_axis_name="batch"), shampoo(block_size=4)),
        (optimizers.Sm3().get_grad_transformation(),) * 2,
    ],
    ids=["shampoo", "sm3"],
)
def test_inside_a_users_pmap(mapped, plain):
    grads = {
        "w": np.random.default_rng(0).normal(size=(7, 9)).astype(np.float32),
        "s": np.float32(2),
    }
    copies = jax.tree.map(lambda grad: np.stack([grad] * 8), grads)
    changes = jax.pmap(lambda g: first_change(mapped, g), axis_name="batch")(copies)
    for path, expected in jax.jit(lambda g: first_change(plain, g))(grads).items():
        np.testing.assert_allclose(changes[path], np.stack([expected] * 8), atol=1e-4)


def test_an_axis_name_outside_pmap_is_refused():
    with pytest.raises(ConfigError, match="batch_axis_name=batch is not the axis"):
        lowered(shampoo(batch_axis_name="batch"), 4)
