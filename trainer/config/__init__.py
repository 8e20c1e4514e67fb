"""Params: typed, hierarchical configuration on Fiddle."""

from trainer.config.configurable import Configurable, template
from trainer.config.marks import (
    FilePath,
    Fixed,
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Range,
    Regex,
)
from trainer.config.params import Params
from trainer.config.refs import Ref

__all__ = [
    "Configurable",
    "FilePath",
    "Fixed",
    "Fraction",
    "NonNegativeFloat",
    "NonNegativeInt",
    "Params",
    "PositiveFloat",
    "PositiveInt",
    "Range",
    "Ref",
    "Regex",
    "template",
]
