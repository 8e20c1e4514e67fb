"""Multipliers on the learning rate, as functions of the number of updates so far."""

from trainer.schedules.base import BaseSchedule
from trainer.schedules.curves import (
    Constant,
    Cosine,
    DelayedCosine,
    Exponential,
    Linear,
    LinearRampupCosineDecay,
    LinearRampupExponentialDecay,
    LinearRampupPolynomialDecay,
    Polynomial,
)
from trainer.schedules.open_ended import (
    ContinuousSchedule,
    LinearRampupSqrtDecay,
    SqrtDecay,
    Transformer,
)
from trainer.schedules.piecewise import (
    CycleSchedule,
    LinearRampupPiecewiseConstant,
    PiecewiseConstant,
    PiecewiseSchedule,
)

__all__ = [
    "BaseSchedule",
    "Constant",
    "ContinuousSchedule",
    "Cosine",
    "CycleSchedule",
    "DelayedCosine",
    "Exponential",
    "Linear",
    "LinearRampupCosineDecay",
    "LinearRampupExponentialDecay",
    "LinearRampupPiecewiseConstant",
    "LinearRampupPolynomialDecay",
    "LinearRampupSqrtDecay",
    "PiecewiseConstant",
    "PiecewiseSchedule",
    "Polynomial",
    "SqrtDecay",
    "Transformer",
]
