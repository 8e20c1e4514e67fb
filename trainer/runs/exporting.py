"""Takes trained variables out of a workdir, with no mesh and none of the model's code."""

import os
from pathlib import Path

import numpy as np
import safetensors.numpy

from trainer.checkpoints.sources import Checkpoint
from trainer.core.console import say
from trainer.core.errors import ConfigError
from trainer.core.files import output_file
from trainer.runs.workdir import Workdir


def load_variables(
    workdir: str | os.PathLike[str], step: int | None = None, *, ema: bool = False
) -> dict[str, np.ndarray]:
    """Returns a run's variables as NumPy arrays, by path.

    Args:
        workdir: The run's folder. The run may be live.
        step: Which checkpoint; by default the newest that is whole.
        ema: Whether to take the weight average in place of the trained variables.
    """
    return _load(workdir, step, ema)[1]


def read_variables(checkpoint: Checkpoint, ema: bool) -> dict[str, np.ndarray]:
    """Returns a checkpoint's variables, or their averages, by path."""
    names = variable_names(checkpoint, ema)
    arrays = checkpoint.read_to_host(list(names.values()))
    return {path: arrays[name] for path, name in names.items()}


def variable_names(checkpoint: Checkpoint, ema: bool) -> dict[str, str]:
    """Returns the name under which each variable, or its average, is stored."""
    stored = [name.partition("/") for name in checkpoint.shapes]
    names = {path: f"variables/{path}" for kind, _, path in stored if kind == "variables"}
    averages = {path: f"ema/{path}" for kind, _, path in stored if kind == "ema"}
    if ema and not averages:
        raise ConfigError(
            f"{checkpoint.folder} has no average: it was trained without learner.ema."
        )
    return names | averages if ema else names


def say_what_is_used(step: int, ema: bool) -> None:
    say(f"Using the {'weight average' if ema else 'variables'} of step {step}.")


def export_safetensors(workdir: str, out: Path, step: int | None, ema: bool) -> Path:
    """Writes one tensor for each variable path, and returns the file."""
    file = out / "model.safetensors" if out.is_dir() else out
    if file.exists() and not _is_safetensors(file):
        raise ConfigError(f"{file} exists and is not a safetensors file. Choose another name.")
    step, variables = _load(workdir, step, ema)
    with output_file(file, safetensors.SafetensorError) as temporary:
        # One entry only: the library writes several in random order, and the bytes would vary.
        safetensors.numpy.save_file(variables, temporary, {"step": str(step)})
    say_what_is_used(step, ema)
    return file


def _load(
    workdir: str | os.PathLike[str], step: int | None, ema: bool
) -> tuple[int, dict[str, np.ndarray]]:
    def read(checkpoint: Checkpoint) -> tuple[int, dict[str, np.ndarray]]:
        return checkpoint.manifest.step, read_variables(checkpoint, ema)

    return Workdir.existing(workdir).store.load(read, step)[0]


def _is_safetensors(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(9)[8:] in (b"{", b"") and file.stat().st_size not in range(1, 9)
