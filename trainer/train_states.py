"""Lingvo's name for the train state."""

from trainer.core.train_state import TrainState

__all__ = ["TrainState"]
