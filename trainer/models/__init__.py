"""Models: layers that turn a batch into per-example metrics."""

from trainer.models.base import BaseModel, Metric
from trainer.models.language import LanguageModel, TransformerLm
from trainer.models.lora import Lora
from trainer.models.pretrained import PretrainedLm
from trainer.models.supervised import Classifier, Regressor

__all__ = [
    "BaseModel",
    "Classifier",
    "LanguageModel",
    "Lora",
    "Metric",
    "PretrainedLm",
    "Regressor",
    "TransformerLm",
]
