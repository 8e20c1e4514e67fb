"""Data sets, and the training stream that is a pure function of (seed, position)."""

from trainer.data.base import BaseData, ExampleSpec
from trainer.data.idx import Idx
from trainer.data.splits import Arrays, Batch, Split
from trainer.data.text import Text

__all__ = ["Arrays", "BaseData", "Batch", "ExampleSpec", "Idx", "Split", "Text"]
