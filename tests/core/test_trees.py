import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from trainer import ConfigError, base_layer, py_utils, train_states
from trainer.py_utils import NestedMap, WeightInit

pytestmark = pytest.mark.quick


def test_nested_map_is_a_dict_with_attributes_and_a_pytree():
    tree = NestedMap(b=1.0, a=NestedMap(c=[2.0]))
    tree.d = 3.0

    doubled = jax.jit(lambda t: jax.tree.map(lambda x: 2 * x, t))(tree)

    assert (doubled.a.c[0], doubled["b"], doubled.d) == (4, 2, 6)
    assert not hasattr(tree, "e")


def test_copies_are_nested_maps():
    tree = NestedMap(a=NestedMap(b=1))
    shallow, deep = tree.copy(), tree.DeepCopy()
    tree.a.b = 2

    assert (type(shallow), type(deep.a)) == (NestedMap, NestedMap)
    assert (shallow.a.b, deep.a.b) == (2, 1)


def test_paths_name_fields_keys_and_positions():
    spec = py_utils.weight_params([2])
    state = train_states.TrainState(step=PartitionSpec(), mdl_vars={"w": spec}, opt_states={})
    nested = NestedMap(lm={"table": [NestedMap(emb_var=0)]})

    names = py_utils.extract_prefixed_keys_from_nested_map

    assert jax.tree.leaves(names(state)) == ["step", "mdl_vars/w"]
    assert names(nested).lm["table"][0].emb_var == "lm/table[0]/emb_var"


def test_partition_specs_take_names_indices_and_prefixes():
    specs = NestedMap(
        plain=py_utils.weight_params([4, 4]),
        split=py_utils.weight_params([4, 4, 4], tensor_split_dims_mapping=[1, -1, ("replica", 2)]),
        stack=py_utils.weight_params(
            [4],
            tensor_split_dims_mapping=["mdl"],
            repeat_prefix=[2],
            repeat_prefix_split_dims_mapping=["data"],
        ),
    )

    found = base_layer.var_partition_specs(
        specs, np.arange(8).reshape(2, 2, 2), ["replica", "data", "mdl"]
    )

    assert found.plain == PartitionSpec(None, None)
    assert found.split == PartitionSpec("data", None, ("replica", "mdl"))
    assert found.stack == PartitionSpec("data", "mdl")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"collections": ["non_trainabel"]}, "Did you mean non_trainable"),
        ({"tensor_split_dims_mapping": ["data"]}, "one entry for each dimension"),
    ],
)
def test_impossible_weight_params_are_refused(fields, message):
    with pytest.raises(ConfigError, match=message):
        py_utils.weight_params([2, 2], **fields)


@pytest.mark.parametrize(
    ("init", "deviation"),
    [
        (WeightInit.Gaussian(0.5), 0.5),
        (WeightInit.Uniform(3.0), 3**0.5),
        (WeightInit.Xavier(), (2 / 500) ** 0.5),
        (WeightInit("lecun"), 0.05),
        (WeightInit("he"), 0.05 * 2**0.5),
        (WeightInit.Constant(2.0), 0.0),
    ],
)
def test_initializers_have_the_spread_of_their_formula(init, deviation):
    values = init.draw(jax.random.key(0), (400, 100), np.float32)

    assert float(values.std()) == pytest.approx(deviation, rel=0.02)
