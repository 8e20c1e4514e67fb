"""Optimizers that hold their own state, with Keras's names and defaults."""

from trainer.stateful.options import EMAOption, GradientsClipOption, Variable
from trainer.stateful.rules import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    AdamW,
    Ftrl,
    LossScaleOptimizer,
    RMSprop,
)

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "EMAOption",
    "Ftrl",
    "GradientsClipOption",
    "LossScaleOptimizer",
    "RMSprop",
    "Variable",
]
