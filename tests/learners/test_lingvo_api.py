import jax
import jax.numpy as jnp
import numpy as np
import pytest

from trainer import Params, learners, optimizers
from trainer.optimizers import vectorization as opt_vec
from trainer.py_utils import NestedMap, weight_params


@pytest.mark.quick
def test_an_update_in_three_parts_and_a_skipped_one():
    learner = learners.MultiOptimizerLearner.Params().Instantiate(
        optimizer=optimizers.Adam.ParamsA().Set(learning_rate=1.0),
        auxiliary_optimizers=[Params(optimizers.Sgd, learning_rate=0.5)],
        auxiliary_regex=[r"table\[1\]"],
        bprop_variable_exclusion=["frozen"],
    )
    one = np.ones(2, np.float32)
    variables = NestedMap(table=[one, one], frozen=one, amax=one)
    specs = jax.tree.map(lambda v: weight_params(v.shape), dict(variables))
    specs["amax"].collections = ["overwrite_with_gradient"]

    @jax.jit
    def update(grads, states, variables):
        updates, states = learner.update_states(grads, states, variables, specs)
        return learner.apply_gradient(variables, updates, specs), states

    states = learner.get_grad_tx(var_weight_params=specs).init(variables)
    first = update(jax.tree.map(lambda v: 4 * v, variables), states, variables)
    assert isinstance(first[0], NestedMap)
    np.testing.assert_allclose(np.array(jax.tree.leaves(first[0]))[:, 0], [4, 1, 0, -1], atol=1e-6)

    second = update(NestedMap(table=[one, np.nan * one], frozen=one, amax=one), first[1], first[0])
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_each_optimizers_spec_has_the_nesting_of_a_single_one():
    adafactor = optimizers.ShardedAdafactor.Params()
    matrix = weight_params(
        [256, 256], device_mesh=np.zeros((1, 2)), tensor_split_dims_mapping=[-1, 1]
    )
    specs = NestedMap(ngram=[NestedMap(w=matrix)], rest=weight_params([4]))
    single = learners.Learner(optimizer=adafactor).get_grad_tx(specs).init_partition_spec(specs)
    learner = learners.MultiOptimizerLearner(
        optimizer=adafactor, auxiliary_optimizers=[adafactor], auxiliary_regex=["ngram"]
    )

    chains = learner.get_grad_tx(specs).init_partition_spec(specs)

    assert len(chains) == len(learner._auxiliary_optimizers) + 1
    nestings = {jax.tree.structure(c[2], is_leaf=lambda x: x is None) for c in [single, *chains]}
    assert (len(single), len(nestings)) == (4, 1)
    assert chains[1][2].row_variance.ngram[0].w.tensor_split_dims_mapping == [-1]
    assert chains[1][2].column_variance.ngram[0].w.tensor_split_dims_mapping == [1]


class AddsItsFirstSum(optimizers.BaseOptimizer):
    def _get_raw_grad_transformation(self, lr):
        def init_partition_spec(specs):
            assert not any(spec.repeat_prefix for spec in jax.tree.leaves(specs))
            return specs

        return optimizers.ShardedGradientTransformation(
            init=lambda params: jax.tree.map(jnp.sum, params),
            update=lambda grads, state, params: (jax.tree.map(jnp.add, grads, state), state),
            init_partition_spec=init_partition_spec,
        )


def test_a_rule_sees_one_slice_of_the_prefix():
    split = [("data", "mdl"), None]
    specs = NestedMap(
        a=weight_params((), repeat_prefix=[2], repeat_prefix_split_dims_mapping=[-1]),
        b=weight_params((2,)),
        c=weight_params((), repeat_prefix=[2, 2], repeat_prefix_split_dims_mapping=split),
    )
    variables = NestedMap(a=jnp.array([1.0, 2]), b=jnp.array([1.0, 2]), c=jnp.eye(2))
    tx = learners.Learner(optimizer=AddsItsFirstSum.Params()).get_grad_tx(specs)

    spec = tx.init_partition_spec(specs)
    updates, _ = tx.update(jax.tree.map(jnp.zeros_like, variables), tx.init(variables), variables)

    assert spec["p#2#i-1"][2].a == specs.a
    assert spec[opt_vec.NO_PREFIX_KEY][2].b == specs.b
    assert spec["p#2.2#tsdata,smdl."][2].c == specs.c
    expected = {"a": [1, 2], "b": [3, 3], "c": [[1, 0], [0, 1]]}
    assert {path: update.tolist() for path, update in updates.items()} == expected
