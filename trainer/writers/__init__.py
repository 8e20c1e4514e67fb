"""Where a run's metrics go, besides `metrics.jsonl`."""

from trainer.writers.base import BaseWriter
from trainer.writers.tensorboard import TensorBoard

__all__ = ["BaseWriter", "TensorBoard"]
