"""Declarative, config-driven JAX training. Names load on first use, so importing is instant."""

import importlib
from typing import Any

_HOMES = {
    "BaseCallback": "runs.callbacks",
    "ConfigError": "core.errors",
    "Experiment": "runs.experiment",
    "Params": "config",
    "Ref": "config",
    "RunError": "core.errors",
    "Samples": "runs.generating",
    "load_config": "runs.loading",
    "load_variables": "runs.exporting",
    "train": "runs.training",
}
_MODULES = (
    "base_layer",
    "config",
    "data",
    "layers",
    "learners",
    "losses",
    "models",
    "optimizers",
    "partitioning",
    "py_utils",
    "schedules",
    "stateful",
    "train_states",
    "writers",
)
__all__ = [
    "BaseCallback",
    "ConfigError",
    "Experiment",
    "Params",
    "Ref",
    "RunError",
    "Samples",
    "load_config",
    "load_variables",
    "train",
]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_MODULES])
