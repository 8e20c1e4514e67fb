"""Projections, embeddings, dropout, and the feed-forward networks made of them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import jax
import jax.numpy as jnp

from trainer.config import Fixed, PositiveInt, Range
from trainer.core.weight_params import WeightInit, weight_params
from trainer.layers import kernels
from trainer.layers.base import BaseLayer
from trainer.partitioning import BATCH_AXES, constrain

Activation = Annotated[Literal["relu", "gelu", "gelu_exact", "silu", "tanh"], Fixed()]
DropoutRate = Annotated[float, Range(at_least=0, below=1)]
Split = Literal["output", "input"]

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": kernels.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


def constrain_features(x: jax.Array, axis: str | None) -> jax.Array:
    """Splits [batch, ..., features] over the batch axes, and its features over `axis`."""
    return constrain(x, BATCH_AXES, *[None] * (x.ndim - 2), axis) if x.ndim > 1 else x


def split_mapping(split: Split) -> list[str]:
    """Returns the mesh axes of the inputs and the outputs of a matrix."""
    return ["data", "mdl"] if split == "output" else ["mdl", "data"]


class Linear(BaseLayer):
    """`x @ w + b` on the last axis.

    Attributes:
        input_dim: The size of that axis.
        output_dim: Its size afterwards.
        use_bias: Whether to add `b`.
        split: The side that `mesh.mdl` splits; `mesh.data` splits the other. An `output` layer
            followed by an `input` layer needs no communication between them.
    """

    input_dim: PositiveInt
    output_dim: PositiveInt
    use_bias: bool = True
    split: Split = "output"

    def create_layer_variables(self) -> None:
        shape, mapping = [self.input_dim, self.output_dim], split_mapping(self.split)
        self.create_variable("w", weight_params(shape, tensor_split_dims_mapping=mapping))
        if self.use_bias:
            self.create_variable("b", weight_params([self.output_dim], WeightInit.Constant(0.0)))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = kernels.project(x, self.theta.w)
        y = y + self.theta.b if self.use_bias else y
        return constrain_features(y, "mdl" if self.split == "output" else None)


class Embedding(BaseLayer):
    """A table of vectors.

    Attributes:
        num_rows: The number of ids.
        dim: The size of a vector.
    """

    num_rows: PositiveInt
    dim: PositiveInt

    def create_layer_variables(self) -> None:
        spec = weight_params([self.num_rows, self.dim], tensor_split_dims_mapping=["mdl", "data"])
        self.create_variable("emb_var", spec)

    def __call__(self, ids: jax.Array) -> jax.Array:
        # Gathering `data` first keeps the look-up local to each device's rows of the batch.
        table = constrain(self.theta.emb_var, "mdl", None)
        return constrain_features(jnp.take(table, ids.astype(jnp.int32), axis=0), None)


class Dropout(BaseLayer):
    """In training, zeroes each element with probability `rate` and scales up the rest.

    Attributes:
        rate: That probability.
    """

    rate: DropoutRate = 0.0

    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        if not train or self.rate == 0:
            return x
        keep = jax.random.bernoulli(self.make_rng("dropout"), 1 - self.rate, x.shape)
        return jnp.where(keep, x / (1 - self.rate), 0)


class FeedForward(BaseLayer):
    """A transformer's `down(f(up(x)))`, or gated, `down(f(gate(x)) · up(x))` (arXiv:2002.05202).

    Attributes:
        dim: The size of the input and the output.
        hidden_dim: The size in between.
        activation: The function f.
        gated: Whether to use the gated form.
        use_bias: Whether the projections have biases.
        output_init: The initializer of `down`.
    """

    dim: PositiveInt
    hidden_dim: PositiveInt
    activation: Activation = "gelu"
    gated: bool = False
    use_bias: bool = False
    output_init: WeightInit = WeightInit()

    def create_layer_variables(self) -> None:
        linear = Linear.Params().Set(use_bias=self.use_bias)
        for name in ("gate", "up") if self.gated else ("up",):
            self.create_child(name, linear.Set(input_dim=self.dim, output_dim=self.hidden_dim))
        linear.Set(input_dim=self.hidden_dim, output_dim=self.dim, split="input")
        self.create_child("down", linear.Set(params_init=self.output_init))

    def __call__(self, x: jax.Array) -> jax.Array:
        f = ACTIVATIONS[self.activation]
        return self.down(f(self.gate(x)) * self.up(x) if self.gated else f(self.up(x)))


class Mlp(BaseLayer):
    """A multi-layer perceptron on flattened examples.

    Attributes:
        input_shape: The shape of one example. The data supplies it.
        num_outputs: The size of the result. The data supplies it.
        hidden_dims: The sizes of the layers in between.
        activation: The function after each of those.
        dropout: The share of their outputs that is dropped in training.
        use_bias: Whether the layers have biases.
    """

    input_shape: Sequence[PositiveInt]
    num_outputs: PositiveInt
    hidden_dims: Sequence[PositiveInt] = (256, 128)
    activation: Activation = "relu"
    dropout: DropoutRate = 0.0
    use_bias: bool = True

    def create_layer_variables(self) -> None:
        dims = [math.prod(self.input_shape), *self.hidden_dims, self.num_outputs]
        layers = [
            Linear.Params().Set(
                input_dim=dims[i],
                output_dim=dims[i + 1],
                use_bias=self.use_bias,
                split="input" if i % 2 else "output",
            )
            for i in range(len(dims) - 1)
        ]
        self.create_children("layers", layers)
        self.create_child("drop", Dropout.Params().Set(rate=self.dropout))

    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        x = x.reshape(len(x), -1)
        for layer in self.layers[:-1]:
            x = self.drop(ACTIVATIONS[self.activation](layer(x)), train=train)
        return self.layers[-1](x)
