"""The device mesh, and how variables and activations are split over it."""

from trainer.partitioning.mesh import BATCH_AXES, Mesh, ShardingRule
from trainer.partitioning.sharding import constrain

__all__ = ["BATCH_AXES", "Mesh", "ShardingRule", "constrain"]
