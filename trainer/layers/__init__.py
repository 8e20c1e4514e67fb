"""Built-in layers: Linen modules that are configured by Params and know their sharding."""

from trainer.layers.attention import Rotary
from trainer.layers.base import BaseLayer
from trainer.layers.decoder import Decoder
from trainer.layers.linear import Dropout, Embedding, FeedForward, Linear, Mlp
from trainer.layers.networks import call_network
from trainer.layers.ngrammer import Ngrammer, VectorQuantizer
from trainer.layers.norms import BaseNorm, LayerNorm, RmsNorm
from trainer.layers.stack import Stack
from trainer.layers.vision import BatchNorm, Conv, ResNet

__all__ = [
    "BaseLayer",
    "BaseNorm",
    "BatchNorm",
    "Conv",
    "Decoder",
    "Dropout",
    "Embedding",
    "FeedForward",
    "LayerNorm",
    "Linear",
    "Mlp",
    "Ngrammer",
    "ResNet",
    "RmsNorm",
    "Rotary",
    "Stack",
    "VectorQuantizer",
    "call_network",
]
