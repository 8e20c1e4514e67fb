"""Imports of packages that only an extra installs."""

import importlib
from types import ModuleType

from trainer.core.errors import ConfigError


def require(module: str, *, extra: str, needed_by: str) -> ModuleType:
    """Imports `module`, or raises a `ConfigError` with the command that installs `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing(error.name or module, extra=extra, needed_by=needed_by) from None


def missing(module: str, *, extra: str, needed_by: str) -> ConfigError:
    """Returns the error for a package that is not installed, for the caller to raise."""
    return ConfigError(
        f"{needed_by} needs {module}, which is not installed. "
        f'In your clone of the project, run: pip install ".[{extra}]"'
    )
