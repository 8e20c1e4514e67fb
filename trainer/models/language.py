"""Next-token prediction, with the built-in decoder or with a user's network."""

import math
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.config import Params
from trainer.config.params import class_of
from trainer.core.errors import ConfigError
from trainer.core.weight_params import WeightInit
from trainer.data import ExampleSpec
from trainer.layers import Decoder, kernels
from trainer.layers.attention import Layout
from trainer.layers.linear import constrain_features
from trainer.layers.networks import takes_argument
from trainer.models.base import BaseModel, Batch, Metric
from trainer.models.supervised import Classifier, cross_entropy, require_labels
from trainer.partitioning import constrain


class _PredictsTokens:
    """What all language models report."""

    def derive_metrics(self, means: Mapping[str, float]) -> Mapping[str, float]:
        return {"perplexity": math.inf if means["loss"] > 700 else math.exp(means["loss"])}

    def tokens_per_example(self, example: ExampleSpec) -> int | None:
        return example.arrays["labels"].size


def require_tokens(model: BaseModel, example: ExampleSpec) -> None:
    """Refuses data that is not windows of tokens with a label for each."""
    require_labels(model, example, classes=True)
    inputs, labels = example.arrays["inputs"], example.arrays["labels"]
    if inputs.ndim != 1 or inputs.shape != labels.shape:
        raise ConfigError(
            f"{type(model).__name__} needs windows of tokens, but the data gives inputs of shape "
            f"{list(inputs.shape)} and labels of shape {list(labels.shape)}. Try data=Text."
        )


class TransformerLm(_PredictsTokens, BaseModel, Decoder):
    """The built-in decoder as a language model. It reports `loss` in nats and `perplexity`."""

    # Dataclasses would take `BaseModel`'s default over `Decoder`'s.
    params_init: WeightInit = Decoder.params_init

    @nn.nowrap
    def fit_to_data(self, example: ExampleSpec) -> Params[Any]:
        require_tokens(self, example)
        needed = {"vocab_size": example.num_classes or 0}
        if self.rotary is None:
            needed["max_len"] = example.arrays["inputs"].shape[0]
        for name, least in needed.items():
            if (getattr(self, name) or least) < least:
                raise self.invalid(name, f"is too small: the data needs {least}.")
        return self.params.Copy().Set(**{n: getattr(self, n) or v for n, v in needed.items()})

    @nn.nowrap
    def check_mesh(self, sizes: Mapping[str, int]) -> None:
        if self.num_heads % sizes["mdl"]:
            fits = ", ".join(str(n) for n in range(1, sizes["mdl"]) if self.num_heads % n == 0)
            raise self.invalid(
                "num_heads",
                f"does not divide over mesh.mdl={sizes['mdl']}. Try mesh.mdl of {fits}.",
            )

    def compute_metrics(self, batch: Batch, *, train: bool) -> dict[str, Metric]:
        layout = None
        if "segment_ids" in batch:
            layout = Layout(batch["positions"], batch["segment_ids"])
        hidden = self(batch["inputs"], layout, train=train)
        loss = _token_losses(hidden, self.output_matrix(), batch["labels"])
        return {"loss": Metric(loss, batch.get("weights", 1.0))}

    def logits(self, tokens: jax.Array, layout: Layout | None = None) -> jax.Array:
        """Returns [batch, time, vocab_size] for ids of shape [batch, time]."""
        return kernels.project(self(tokens, layout, train=False), self.output_matrix())

    def next_logits(self, tokens: jax.Array, layout: Layout) -> jax.Array:
        """Returns [batch, vocab_size]: the logits that follow the last of the tokens."""
        return self(tokens, layout, train=False)[:, -1] @ self.output_matrix()

    @nn.nowrap
    def longest_input(self) -> int | None:
        """Returns the most tokens that the model can take at once, if there is a limit."""
        return self.max_len


def _token_losses(hidden: jax.Array, matrix: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns each token's cross-entropy, holding about `4 * dim` logits a token at a time."""
    matrix = constrain(matrix, None, "mdl")

    def losses(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        return cross_entropy(constrain_features(kernels.project(chunk[0], matrix), "mdl"), chunk[1])

    batch, time, dim = hidden.shape
    count = min(time, matrix.shape[1] // (4 * dim))
    if count <= 1:
        return losses((hidden, labels))

    def chunks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, -time % length), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(batch, -1, length, *x.shape[2:]).swapaxes(0, 1)

    length = -(-time // count)
    by_chunk = jax.lax.map(jax.checkpoint(losses), (chunks(hidden), chunks(labels)))
    return by_chunk.swapaxes(0, 1).reshape(batch, -1)[:, :time]


class LanguageModel(_PredictsTokens, Classifier):
    """A user's causal network, from [batch, time] ids to [batch, time, vocabulary] logits.

    With packed documents the network must take `segment_ids`, and may take `positions`. It
    reports `loss`, `accuracy` and `perplexity`.
    """

    @nn.nowrap
    def fit_to_data(self, example: ExampleSpec) -> Params[Any]:
        require_tokens(self, example)
        return super().fit_to_data(example)

    @nn.nowrap
    def _output_size_fields(self) -> list[str]:
        # Only here are the classes the vocabulary. A classifier of tokens has one of each.
        return [*super()._output_size_fields(), "vocab_size"]

    def logits(self, tokens: jax.Array) -> jax.Array:
        """Returns [batch, time, vocabulary] for ids of shape [batch, time]."""
        return self._logits({"inputs": tokens}, train=False)

    def _logits(self, batch: Batch, *, train: bool) -> jax.Array:
        tokens, network = batch["inputs"].astype(jnp.int32), self.children.network
        if "segment_ids" in batch and not takes_argument(network, "segment_ids"):
            raise ConfigError(
                "The data packs several documents into a row, which the network cannot keep apart. "
                f"Give {class_of(self.network).__name__}.__call__ a `segment_ids` argument."
            )
        layout = {
            "segment_ids": batch.get("segment_ids", jnp.zeros_like(tokens)),
            "positions": batch.get("positions", jnp.indices(tokens.shape)[1]),
        }
        return self(
            tokens, train=train, **{k: v for k, v in layout.items() if takes_argument(network, k)}
        )
