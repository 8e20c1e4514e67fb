"""Update rules on Optax, each with a schedule, regularization and clipping."""

from trainer.optimizers.adam import Adam, AdamW, Lamb
from trainer.optimizers.base import BaseOptimizer
from trainer.optimizers.by_name import Optax
from trainer.optimizers.classic import Adadelta, Adagrad, Ftrl, Lion, RMSProp, Sgd
from trainer.optimizers.factored import ShardedAdafactor, Sm3
from trainer.optimizers.muon import Muon
from trainer.optimizers.shampoo import DistributedShampoo
from trainer.optimizers.slots import ShardedGradientTransformation

__all__ = [
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "BaseOptimizer",
    "DistributedShampoo",
    "Ftrl",
    "Lamb",
    "Lion",
    "Muon",
    "Optax",
    "RMSProp",
    "Sgd",
    "ShardedAdafactor",
    "ShardedGradientTransformation",
    "Sm3",
]
