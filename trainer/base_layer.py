"""Lingvo's names for layers, their context and their sharding."""

from trainer.core.summaries import JaxContext, add_summary
from trainer.layers.base import BaseLayer
from trainer.partitioning import var_partition_specs

__all__ = ["BaseLayer", "JaxContext", "add_summary", "var_partition_specs"]
