"""Data sets, and the training stream that is a pure function of (seed, position)."""

from trainer.data.base import BaseData, ExampleSpec
from trainer.data.idx import Idx
from trainer.data.mixture import Mixture
from trainer.data.npz import Npz
from trainer.data.source import Source
from trainer.data.splits import Arrays, Batch, Split
from trainer.data.table import Table
from trainer.data.text import Text
from trainer.data.text_codecs import Codec
from trainer.data.tfds import Tfds

__all__ = [
    "Arrays",
    "BaseData",
    "Batch",
    "Codec",
    "ExampleSpec",
    "Idx",
    "Mixture",
    "Npz",
    "Source",
    "Split",
    "Table",
    "Text",
    "Tfds",
]
