"""Plain Linen and NNX networks inside a model, however they are told the mode."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import trainer
from trainer import models
from trainer.models.functions import ModelFunctions

X = np.random.default_rng(0).normal(3, 1, (8, 16)).astype(np.float32)


def normalize_and_drop(x, train):
    x = nn.BatchNorm(not train, momentum=0.75)(x)
    return nn.Dropout(0.5, deterministic=not train)(x)


class ByArgument(nn.Module):
    @nn.compact
    def __call__(self, x, deterministic):
        return normalize_and_drop(x, not deterministic)


class ByField(nn.Module):
    training: bool

    @nn.compact
    def __call__(self, x):
        return normalize_and_drop(x, self.training)


class ByArgumentWithDefault(nn.Module):
    @nn.compact
    def __call__(self, x, is_train=True):
        return normalize_and_drop(x, is_train)


class WithStreams(nnx.Module):
    def __init__(self, *, rngs):
        self.parts = nnx.List([nnx.BatchNorm(16, momentum=0.75, rngs=rngs)])
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.parts[0](x))


class GivenStreams(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.drop = nnx.BatchNorm(16, momentum=0.75, rngs=rngs), nnx.Dropout(0.5)

    def __call__(self, x, *, rngs):
        return self.drop(self.norm(x), rngs=rngs)


class RandomFeatures(nnx.Module):
    def __init__(self, rngs):
        self.fixed = jax.random.normal(rngs.params(), (16, 16))
        self.w = nnx.Param(jnp.eye(16), out_sharding=("mdl", None))

    def __call__(self, x):
        return x @ self.fixed @ self.w


class Normed(nnx.Module):
    def __init__(self, rngs):
        linear, twos = nnx.Linear(16, 16, rngs=rngs), nnx.initializers.constant(2.0)
        self.layer = nnx.WeightNorm(linear, scale_init=twos, rngs=rngs)

    def __call__(self, x):
        return self.layer(x)


class SowsALoss(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("losses", "size", jnp.sum(x * x))
        return x


class Pair(nn.Module):
    def __call__(self, x):
        return x, x


def functions(network, precision="float32", labels=X):
    model = models.Regressor.Params().Set(network=trainer.Params(network)).Instantiate()
    return ModelFunctions(model, {"inputs": X, "labels": labels}, precision)


def call(model, variables, train, seeds=(1, 2)):
    apply = jax.jit(lambda key: model.apply(variables, "__call__", X, key=key, train=train))
    return [apply(jax.random.key(seed)) for seed in seeds]


@pytest.mark.quick
@pytest.mark.parametrize(
    "network", [ByArgument, ByArgumentWithDefault, ByField, WithStreams, GivenStreams]
)
def test_dropout_and_batch_statistics_follow_the_mode(network):
    model = functions(network)
    variables = jax.jit(model.init)(jax.random.key(0))

    first, again, other = call(model, variables, train=True, seeds=(1, 1, 2))
    evaluated, _ = call(model, variables, train=False)

    kept = np.asarray(first.result) != 0
    standardized = (X - X.mean(0)) / X.std(0)
    np.testing.assert_allclose(np.asarray(first.result)[kept], 2 * standardized[kept], atol=1e-3)
    np.testing.assert_array_equal(first.result, again.result)
    assert not np.array_equal(kept, other.result != 0)
    (mean,) = (value for path, value in first.statistics.items() if path.endswith("/mean"))
    np.testing.assert_allclose(mean, X.mean(0) / 4, rtol=1e-5)
    np.testing.assert_allclose(evaluated.result, X, rtol=1e-4)
    assert not evaluated.statistics


def test_an_nnx_networks_random_constant_is_drawn_once_and_its_sharding_is_read():
    model = functions(RandomFeatures)
    variables = jax.jit(model.init)(jax.random.key(0))

    for applied in call(model, variables, train=True):
        np.testing.assert_allclose(applied.result, X @ variables["network/fixed"], atol=1e-4)
    assert model.specs["network/w"].tensor_split_dims_mapping == ["mdl", None]


def test_an_nnx_networks_arrays_in_a_dict_are_variables():
    model = functions(Normed)
    variables = jax.jit(model.init)(jax.random.key(0))
    assert np.all(variables["network/layer/scales/kernel"] == 2)
    variables["network/layer/scales/kernel"] = jnp.full(16, 3.0)

    kernel = variables["network/layer/layer_instance/kernel"]
    expected = X @ (3 * kernel / np.linalg.norm(kernel, axis=0))
    np.testing.assert_allclose(call(model, variables, train=False)[0].result, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("network", "labels", "message"),
    [
        (Pair, X, "Pair must return one array"),
        (SowsALoss, X, "sows into 'losses', which nothing adds to the loss"),
        (ByField, X[:, 0], r"returns the shape \[8, 16\], but the labels have the shape \[8\]"),
        (object, X, "must be a layer, or a Flax Linen or NNX module"),
    ],
)
def test_a_network_that_does_not_fit_is_refused(network, labels, message):
    with pytest.raises(trainer.ConfigError, match=message):
        functions(network, labels=labels)


def test_logits_that_are_nan_have_no_accuracy():
    network = trainer.Params(ByField)
    batch = {"inputs": np.full((2, 3), np.nan, np.float32), "labels": np.int32([0, 1])}
    model = ModelFunctions(models.Classifier(network=network), batch, "float32")
    key = jax.random.key(0)

    found = model.apply(model.init(key), "compute_metrics", batch, key=key, train=False).result

    assert np.isnan(found["accuracy"].value).all()
