"""Compares the config now given with a checkpoint's, and decides what a resume may load."""

import dataclasses
import json
import os
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from trainer.checkpoints.sources import Checkpoint
from trainer.config import Fixed, dumping
from trainer.config.params import class_of, path_of, walk
from trainer.config.schema import fields_of
from trainer.core import processes
from trainer.core.errors import ConfigError, some
from trainer.data import splits
from trainer.runs.program import VARIABLES, Program

RESETS = ("optimizer", "data")

_OPTIMIZER_STATE = ("slots/", "ema/")
_NEW_RUN = "Train in another --workdir; init_from can load any variables that still fit."


@dataclasses.dataclass(frozen=True)
class Change:
    """One resolved value that differs."""

    path: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.path}: {dumping.to_text(self.old)} -> {dumping.to_text(self.new)}"

    @property
    def is_move(self) -> bool:
        """Whether this is a new place for a file, or for the same name in a file of code."""
        old, new = str(self.old), str(self.new)
        return old[:1] == new[:1] == "/" and old.partition(".py:")[2] == new.partition(".py:")[2]


def identity(program: Program) -> dict[str, Any]:
    """Returns what a checkpoint records of its config and data, as JSON data."""
    return {
        "config": dumping.to_yaml(dumping.to_plain(program.params)),
        "settings": json.loads(json.dumps(dumping.to_plain(program.experiment.params))),
        "data_fingerprint": program.data.fingerprint(),
        "eval_fingerprints": _eval_fingerprints(program),
        "example_offset": program.example_offset,
        "rules": {path: a.rule for path, a in program.assignments.items() if a.rule},
    }


def differences(old: Any, new: Any, path: str = "") -> Iterator[Change]:
    """Yields the changes between two results of `to_plain`."""
    if isinstance(old, dict) and isinstance(new, dict):
        if old.get("type") != new.get("type"):
            yield Change(path, old.get("type"), new.get("type"))
        # A param that only one release or one class has is no change by the user.
        keys = [k for k in {**old, **new} if "type" not in new or (k in old and k in new)]
        for key in keys:
            if key != "type":
                yield from differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif _are_params(old) and _are_params(new) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif old != new:
        yield Change(path, _brief(old), _brief(new))


def under(changes: Iterable[Change], *paths: str) -> list[Change]:
    """Returns the changes to these params, or to anything in them."""
    starts = tuple(path + mark for path in paths for mark in ".[")
    return [change for change in changes if f"{change.path}.".startswith(starts)]


def check_model(program: Program, checkpoint: Checkpoint, changes: list[Change]) -> None:
    """Refuses a model that the saved variables do not fit."""
    fixed = {
        path_of(params, name)
        for params in walk(program.experiment.params)
        for name, field in fields_of(class_of(params)).items()
        if any(isinstance(mark, Fixed) for mark in field.type.marks)
    }
    if blamed := [change for change in changes if change.path in fixed]:
        raise _refusal(
            checkpoint, blamed, "the saved variables would mean something else", _NEW_RUN
        )
    if misfit := _misfit(program, checkpoint, (VARIABLES,)):
        blamed = under(changes, "model") or under(changes, "data")
        raise _refusal(checkpoint, blamed, misfit, _NEW_RUN)


def check_resume(
    program: Program, checkpoint: Checkpoint, now: dict[str, Any], resets: Collection[str]
) -> list[Change]:
    """Returns the changes since `checkpoint`, and refuses those that its state does not fit."""
    saved = checkpoint.manifest.run
    changes = list(differences(saved["settings"], now["settings"]))
    check_model(program, checkpoint, changes)
    if (program.experiment.num_steps or 0) < checkpoint.manifest.step:
        length = "num_steps" if program.params.num_epochs is None else "num_epochs"
        blamed = under(changes, "num_steps")
        raise _refusal(checkpoint, blamed, f"the run is past {length}", f"Raise {length}.")
    blamed = [c for c in under(changes, "init_from") if not c.is_move or _exists(c.old)]
    if blamed and program.experiment.init_from is not None:
        fix = "Name this --workdir and use init_from=null to go on, or name another to start again."
        raise _refusal(checkpoint, blamed, "a warm start applies only before the first step", fix)
    problems = {}
    if misfit := optimizer_misfit(program, checkpoint, now):
        problems["optimizer"] = under(changes, "learner"), misfit
    if blamed := under(changes, "seed"):
        problems["data"] = blamed, "the seed decides the order of the data"
    if saved["data_fingerprint"] != now["data_fingerprint"]:
        problem = "the examples are not those trained on so far (see data.path, and its content)"
        problems["data"] = blamed + under(changes, "data"), problem
    if unmet := [name for name in problems if name not in resets]:
        restarts = {"optimizer": "the optimizer's slots", "data": "the data from its beginning"}
        raise _refusal(
            checkpoint,
            [change for name in unmet for change in problems[name][0]],
            ", and ".join(problems[name][1] for name in unmet),
            f"To keep the variables and restart {' and '.join(restarts[n] for n in unmet)}, "
            f"add --reset {','.join(problems)}.",
        )
    return changes


def optimizer_misfit(program: Program, checkpoint: Checkpoint, now: dict[str, Any]) -> str | None:
    """Says why the saved slots and average do not fit the learner, if they don't."""
    saved = checkpoint.manifest.run["rules"]
    for path, rule in now["rules"].items():
        if saved.get(path, rule) != rule:
            return f"the slots of {path} are {saved[path]}'s, not {rule}'s"
    return _misfit(program, checkpoint, _OPTIMIZER_STATE)


def rate_jumps(program: Program, checkpoint: Checkpoint, changes: list[Change]) -> list[str]:
    """Describes each rate that moves because the run's length did, and how to hold it."""
    saved = checkpoint.manifest.run
    progress = saved["progress"]
    notes = []
    for owner, rate in program.learner.rates(progress["step"] - progress["skipped_steps"]).items():
        old = saved["rates"].get(owner, rate)
        for change in under(changes, f"learner.{owner}.learning_rate"):
            old = old * change.new / change.old if change.old else rate  # That part was meant.
        causes = under(changes, f"learner.{owner}.lr_schedule")
        if causes and under(changes, "num_steps") and abs(rate - old) > 1e-6 * abs(old):
            hold = " ".join(f"{change.path}={dumping.to_text(change.old)}" for change in causes)
            notes.append(
                f"The new num_steps moves the rate of learner.{owner} from {old:.4g} to "
                f"{rate:.4g} at this step. To hold it, add: {hold}"
            )
    return notes


def _eval_fingerprints(program: Program) -> dict[str, str]:
    """Recognises each eval set, if anything ranks the evaluations."""
    experiment = program.experiment
    if experiment.early_stopping is None and not experiment.checkpoint.keep_best:
        return {}
    return {name: splits.fingerprint(split) for name, split in program.data.eval_splits().items()}


def _misfit(program: Program, checkpoint: Checkpoint, kinds: tuple[str, ...]) -> str | None:
    saved = {n: s.shape for n, s in checkpoint.shapes.items() if n.startswith(kinds)}
    named = program.named(program.abstract_state())
    wanted = {name: like.shape for name, like in named.items() if name.startswith(kinds)}
    for name in wanted:
        if saved.get(name, wanted[name]) != wanted[name]:
            return f"{name} was saved as {list(saved[name])} and would be {list(wanted[name])}"
    if missing := [name for name in wanted if name not in saved]:
        return f"it lacks {some(missing, 1)}"
    if unused := [name for name in saved if name not in wanted]:
        return f"{some(unused, 1)} would be lost"
    return None


def _refusal(
    checkpoint: Checkpoint, blamed: Iterable[Change], problem: str, fix: str
) -> ConfigError:
    lines = [f"Checkpoint {checkpoint.folder} does not fit this config: {problem}."]
    return ConfigError("\n".join([*lines, *(f"  {change}" for change in blamed), fix]))


def _exists(path: str) -> bool:
    return processes.on_primary(lambda: os.path.exists(path))


def _are_params(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _brief(value: Any) -> Any:
    if isinstance(value, list):
        return [_brief(item) for item in value]
    return value.get("type", value) if isinstance(value, dict) else value
