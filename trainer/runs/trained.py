"""A trained model, brought back from its workdir onto this job's devices."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

import jax

from trainer.checkpoints.sources import Checkpoint
from trainer.config import Params, dumping, imports
from trainer.core import processes
from trainer.core.errors import ConfigError
from trainer.data import Table
from trainer.models.functions import Variables
from trainer.partitioning import BATCH_AXES, Mesh
from trainer.runs import changes, devices, loading, metrics
from trainer.runs.evaluation import Evaluator
from trainer.runs.experiment import Experiment
from trainer.runs.exporting import say_what_is_used, variable_names
from trainer.runs.program import Program
from trainer.runs.workdir import Workdir


@dataclasses.dataclass(frozen=True)
class Trained:
    """A checkpoint's variables, and the program that they belong to."""

    program: Program
    variables: Variables
    checkpoint: Checkpoint

    def check_encoding(self) -> None:
        """Refuses another training table, which would standardize and number inputs otherwise."""
        data, saved = self.program.data, self.checkpoint.manifest.run
        if isinstance(data, Table) and data.fingerprint() != saved["data_fingerprint"]:
            raise data.invalid(
                "path",
                "does not give the rows that the model trained on, whose means, deviations and "
                "categories encode its inputs. Point it at that table. To evaluate another, add "
                "data.eval_paths.NAME=FILE.",
            )

    def evaluate(self) -> dict[str, Any]:
        """Returns the step and the metrics of every eval set, by their full names."""
        step = self.checkpoint.manifest.step
        self.check_encoding()
        evaluator = processes.together(lambda: Evaluator(self.program))
        result: dict[str, Any] = {"step": step}
        for row in evaluator.run(self.variables, step, lambda: False) or []:
            split = row.pop("split")
            result |= {"split": split} if split == "eval" else {}
            result |= {metrics.full_name(split, k): v for k, v in row.items() if k != "step"}
        return result


def saved_params(checkpoint: Checkpoint, overrides: Sequence[str]) -> Params[Experiment]:
    """Returns the config that a checkpoint was saved with, with its length in steps.

    The overrides are not applied. They only say where code has moved to.
    """
    saved = checkpoint.manifest.run
    with imports.following_moves(overrides):
        params = loading.from_yaml(saved["config"], str(checkpoint.folder), without=loading.HOOKS)
    return params.Set(num_steps=saved["settings"]["num_steps"], num_epochs=None)


def load_trained(
    workdir: str | os.PathLike[str], overrides: Sequence[str], step: int | None
) -> Trained:
    """Loads a checkpoint under the config that it was saved with, plus overrides.

    With `eval_ema`, the variables are the weight average.
    """
    devices.use_compile_cache()

    def load(checkpoint: Checkpoint) -> Trained:
        saved = checkpoint.manifest.run
        params = saved_params(checkpoint, overrides)
        program = processes.together(lambda: Program(_for_these_devices(params, overrides)))
        settings = dumping.to_plain(program.experiment.params)
        changes.check_model(
            program, checkpoint, list(changes.differences(saved["settings"], settings))
        )
        names = variable_names(checkpoint, program.experiment.eval_ema)
        arrays = checkpoint.read({names[path]: program.shardings.mdl_vars[path] for path in names})
        variables = {path: arrays[names[path]].astype(s.dtype) for path, s in program.specs.items()}
        say_what_is_used(checkpoint.manifest.step, program.experiment.eval_ema)
        return Trained(program, variables, checkpoint)

    return Workdir.existing(workdir).store.load(load, step)[0]


def _for_these_devices(params: Params[Experiment], overrides: Sequence[str]) -> Params[Experiment]:
    """Drops a saved mesh, and pads a saved batch, that this job's devices do not fit."""
    given = {word.partition("=")[0] for word in overrides}
    try:
        params.mesh.Instantiate().sizes(jax.device_count())
    except ConfigError:
        params.mesh = Mesh.Params()
    params = loading.with_overrides(params, overrides)
    if not given & {"batch_size", "microbatches"}:
        sizes = params.mesh.Instantiate().sizes(jax.device_count())
        shards = math.prod(sizes[axis] for axis in BATCH_AXES)
        rows = math.ceil(params.batch_size / params.microbatches / shards) * shards
        params.Set(batch_size=rows, microbatches=1)
    return params
