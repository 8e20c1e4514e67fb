"""Update rules on Optax, each with a schedule, regularization and clipping."""

from trainer.optimizers.adam import Adam, AdamW, Lamb
from trainer.optimizers.base import BaseOptimizer
from trainer.optimizers.classic import Adadelta, Adagrad, Ftrl, Lion, RMSProp, Sgd
from trainer.optimizers.slots import ShardedGradientTransformation

__all__ = [
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "BaseOptimizer",
    "Ftrl",
    "Lamb",
    "Lion",
    "RMSProp",
    "Sgd",
    "ShardedGradientTransformation",
]
