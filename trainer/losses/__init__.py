"""Loss functions."""

from trainer.losses.robust import robust_loss

__all__ = ["robust_loss"]
