"""`BaseLayer`'s API, and the simple layers against Flax's."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from trainer import base_layer, layers, py_utils

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(1, 2, (4, 5, 6, 3)).astype(np.float32)


def random_like(tree):
    random = np.random.default_rng(1)
    return jax.tree.map(lambda a: random.uniform(0.5, 1.5, a.shape).astype(np.float32), tree)


def variables_of(layer, *args, **kwargs):
    return random_like(nn.unbox(jax.eval_shape(lambda: layer.init(KEY, *args, **kwargs))))


class Shift(base_layer.BaseLayer):
    dim: int = 3

    def create_layer_variables(self):
        super().create_layer_variables()
        self.create_variable("w", py_utils.weight_params([self.params.dim]))
        zero = py_utils.WeightInit.Constant(0.0)
        self.create_variable("calls", py_utils.weight_params([], zero, None, ["non_trainable"]))

    def __call__(self, x):
        self.update_variable("calls", self.theta.calls + 1)
        return x + self.theta.w


class Shifts(base_layer.BaseLayer):
    def create_layer_variables(self):
        own = Shift.Params().Set(params_init=py_utils.WeightInit.Constant(10.0))
        self.create_child("own", own)
        self.create_children("others", [Shift.Params()] * 2)

    def __call__(self, x):
        return self.others[1](self.others[0](self.own(x)))


@pytest.mark.quick
def test_children_inherit_the_initializer_and_update_their_statistics():
    layer = Shifts.Params().Set(params_init=py_utils.WeightInit.Constant(2.0)).Instantiate()
    variables = layer.init(KEY, np.zeros(3))

    y, changed = layer.apply(variables, np.zeros(3), mutable=["non_trainable"])

    np.testing.assert_array_equal(y, [14, 14, 14])
    assert list(variables["params"]) == ["own", "others[0]", "others[1]"]
    assert nn.unbox(variables)["non_trainable"]["own"]["calls"] == 0
    assert nn.unbox(changed)["non_trainable"]["own"]["calls"] == 1


def test_a_trained_variable_cannot_be_updated_by_hand():
    with pytest.raises(ValueError, match="'w' is trained"):
        Shift().init(KEY, method=lambda layer: layer.update_variable("w", layer.theta.w))


@pytest.mark.parametrize(
    ("ours", "flaxs", "names"),
    [
        (layers.Linear(input_dim=3, output_dim=7), nn.Dense(7), {"w": "kernel", "b": "bias"}),
        (
            layers.LayerNorm(dim=3, use_bias=True),
            nn.LayerNorm(1e-5, use_fast_variance=False),
            {"b": "bias"},
        ),
        (layers.RmsNorm(dim=3), nn.RMSNorm(1e-5), {}),
        (
            layers.Conv(input_dim=3, output_dim=7, stride=2),
            nn.Conv(7, (3, 3), 2, use_bias=False),
            {"w": "kernel"},
        ),
    ],
    ids=["linear", "layer norm", "rms norm", "conv"],
)
def test_values_and_gradients_equal_flaxs(ours, flaxs, names):
    def loss(own, x, layer, names):
        renamed = {names.get(name, name): value for name, value in own.items()}
        return jnp.sin(layer.apply({"params": renamed}, x)).sum()

    own, both = variables_of(ours, X)["params"], jax.value_and_grad(loss, (0, 1))

    found, wanted = jax.jit(lambda: (both(own, X, ours, {}), both(own, X, flaxs, names)))()

    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-3), found, wanted)


@pytest.mark.parametrize("train", [True, False])
def test_batch_norm_equals_flaxs(train):
    ours, flaxs = layers.BatchNorm(dim=3), nn.BatchNorm(not train, momentum=0.9)
    variables = variables_of(ours, X, train=train)
    own, statistics = variables["params"], variables["non_trainable"]
    theirs = {
        "params": {"scale": own["scale"], "bias": own["b"]},
        "batch_stats": {"mean": statistics["mean"], "var": statistics["variance"]},
    }

    found = jax.jit(lambda: ours.apply(variables, X, train=train, mutable="non_trainable"))()
    wanted = jax.jit(lambda: flaxs.apply(theirs, X, mutable="batch_stats"))()

    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


def test_dropout_keeps_the_mean_and_acts_only_in_training():
    layer, ones = layers.Dropout(rate=0.2), np.ones(10_000, np.float32)

    dropped = np.asarray(layer.apply({}, ones, train=True, rngs={"dropout": KEY}))

    assert set(dropped) == {0, 1.25}
    assert dropped.mean() == pytest.approx(1, abs=0.02)
    np.testing.assert_array_equal(layer.apply({}, ones, train=False), ones)


def test_the_quantizer_picks_the_nearest_direction_and_then_moves_it():
    layer = layers.VectorQuantizer(dim=2, num_latent_classes=3, num_groups=1, decay=0.5)
    codebook = np.array([[[1, 0], [0, 1], [-1, 0]]], np.float32)
    x = np.array([[[4, 3], [0, 9], [4, -3]]], np.float32)

    codes, changed = layer.apply(
        {"non_trainable": {"codebook": codebook}}, x, train=True, mutable="non_trainable"
    )

    assert codes.ravel().tolist() == [0, 1, 0]
    moved = changed["non_trainable"]["codebook"][0]
    np.testing.assert_allclose(moved, [[0.9, 0], [0, 1], [-1, 0]], atol=1e-6)
