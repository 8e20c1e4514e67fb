"""Copies of one layer applied in turn, unrolled or under scan, with rematerialization."""

from typing import Any, Literal

import flax.linen as nn
import jax

from trainer.config import Params, PositiveInt
from trainer.layers.base import BaseLayer

Remat = Literal["dots", "full"] | None

_POLICIES = {
    "dots": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}


class Stack(BaseLayer):
    """Applies `x = layer(x, *args, **kwargs)` once for each copy of a layer.

    Attributes:
        layer: The layer to repeat.
        num_layers: The number of copies.
        scan: Whether to compile the layer once and stack its variables at `layers/...`, under a
            repeat prefix. Otherwise they are at `layers[0]/...`, `layers[1]/...` and so on.
        remat: What the backward pass recomputes rather than stores: with `dots` all but the
            results of projections, with `full` all but each copy's input.
    """

    layer: Params[BaseLayer]
    num_layers: PositiveInt
    scan: bool = False
    remat: Remat = None

    def create_layer_variables(self) -> None:
        if self.scan:
            self.create_child("layers", self.layer)
        else:
            self.create_children("layers", [self.layer] * self.num_layers)

    def __call__(self, x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        def once(layer: Any, x: jax.Array) -> tuple[jax.Array, None]:
            return layer(x, *args, **kwargs), None

        step: Any = once
        if self.remat is not None:
            step = nn.remat(once, policy=_POLICIES[self.remat], prevent_cse=not self.scan)
        if self.scan:
            # As a key, True stands for every collection and every random stream.
            scanned = nn.scan(
                step,
                {True: 0},
                split_rngs={True: True},
                length=self.num_layers,
                check_constancy_invariants=False,  # Nothing is broadcast, so save its trace.
            )
            return scanned(self.layers, x)[0]
        for layer in self.layers:
            x, _ = step(layer, x)
        return x
