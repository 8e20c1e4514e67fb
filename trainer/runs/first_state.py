"""The start of a run that has no checkpoint: fresh, or loaded from what `init_from` names."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from trainer.checkpoints import checksums
from trainer.checkpoints.sources import Checkpoint, Recipe, Safetensors, Source
from trainer.core import processes
from trainer.core.errors import ConfigError, RunError, some
from trainer.core.weight_params import weight_params
from trainer.partitioning import Mesh
from trainer.partitioning.placement import place_variables
from trainer.partitioning.sharding import shardings_of
from trainer.runs import changes
from trainer.runs.carry_over import carry_over
from trainer.runs.exporting import variable_names
from trainer.runs.program import VARIABLES, Program
from trainer.runs.progress import Progress
from trainer.runs.resuming import Start
from trainer.runs.warm_start import InitFrom, find_recipe
from trainer.runs.workdir import Workdir


def first_start(program: Program, identity: dict[str, Any]) -> Start:
    """Returns the start of a new run."""
    experiment = program.experiment
    start = Start({}, Progress())
    if experiment.init_from is not None:
        start = _warm_start(program, experiment.init_from.Instantiate(), identity)
    missing = [path for path in program.specs if VARIABLES + path not in start.arrays]
    if missing and (pretrained := processes.together(program.model.model._pretrained)):
        recipes = {VARIABLES + p: pretrained.recipes[p] for p in missing if p in pretrained.recipes}
        start.arrays |= load_recipes(program, pretrained.source, recipes)
        fresh = [path for path in missing if path not in pretrained.recipes]
        counts = f"{len(recipes)} variables loaded, {len(fresh)} fresh"
        start.notes.append(f"From {pretrained.place}: {counts}.")
        start.notes += [f"  fresh: {some(fresh, 2)}"] if fresh else []
    is_end = start.progress.step == experiment.num_steps
    start.progress.eval_pending = is_end and experiment.eval_every is not None
    return start


def check_first_values(variables: Mapping[str, jax.Array]) -> None:
    """Refuses now the variables that the first save, minutes away, would refuse."""
    checksums.prepare(variables.values())
    if bad := [path for path, x in variables.items() if not checksums.checksum(x)[1]]:
        raise RunError(
            f"The first values of {some(bad)} are not all finite, so no checkpoint could hold "
            "them. For a mask, store a large number such as -1e9 in place of -inf, or make the "
            "mask in the network's call. Otherwise, mend the initializer or the loaded weights."
        )


def load_recipes(
    program: Program, source: Source, recipes: Mapping[str, Recipe]
) -> dict[str, jax.Array]:
    """Makes parts of the state from stored arrays. No device or host holds one of them whole."""
    targets = program.named(program.abstract_state())
    needed = {name: source.shapes[name] for recipe in recipes.values() for name in recipe.names}
    specs = {name: weight_params(like.shape, dtype=like.dtype) for name, like in needed.items()}
    placed, _ = place_variables(specs, Mesh(), program.sizes)

    def convert(stored: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return {
            name: recipe.combine(*(stored[n] for n in recipe.names)).astype(targets[name].dtype)
            for name, recipe in recipes.items()
        }

    converted = jax.jit(convert, out_shardings={name: targets[name].sharding for name in recipes})
    return jax.block_until_ready(converted(source.read(shardings_of(placed, program.mesh))))


def _warm_start(program: Program, init: InitFrom, identity: dict[str, Any]) -> Start:
    path = Path(init.path)
    if not processes.on_primary(path.exists):
        raise init.invalid("path", "does not exist. It must be a workdir or a safetensors file.")
    if path.is_dir():
        store = processes.together(lambda: Workdir.existing(path)).store
        return store.load(
            lambda saved: _from_checkpoint(program, init, saved, identity), init.step
        )[0]
    needs = "a workdir as the path. Name the run's folder there, or remove this setting"
    init.refuse_unless(False, needs, "step", "ema", "fork")
    source = processes.together(lambda: Safetensors([path]))
    names = {VARIABLES + new: old for old, new in init.renamed(list(source.shapes)).items()}
    return _load(program, init, source, names, str(path))


def _from_checkpoint(
    program: Program, init: InitFrom, checkpoint: Checkpoint, identity: dict[str, Any]
) -> Start:
    if init.ema and not any(name.startswith("ema/") for name in checkpoint.shapes):
        raise init.invalid("ema", f"needs an average, and {checkpoint.folder} has none.")
    stored = variable_names(checkpoint, init.ema)
    renamed = init.renamed(list(stored))
    if init.fork:
        return _fork(program, init, checkpoint, renamed, identity)
    names = {VARIABLES + new: stored[old] for old, new in renamed.items()}
    return _load(program, init, checkpoint, names, str(checkpoint.folder))


def _fork(
    program: Program,
    init: InitFrom,
    checkpoint: Checkpoint,
    renamed: dict[str, str],
    identity: dict[str, Any],
) -> Start:
    saved, names = checkpoint.manifest.run, {}
    for name in checkpoint.shapes:
        kind, _, rest = name.partition("/")
        path, slash, slot = rest.rpartition("/") if kind == "slots" else (rest, "", "")
        names[f"{kind}/{renamed.get(path, path)}{slash}{slot}"] = name
    every_change = changes.differences(saved["settings"], identity["settings"])
    differs = [change for change in every_change if not change.path.startswith("init_from")]
    step = checkpoint.manifest.step
    problems = {
        "the same data": saved["data_fingerprint"] != identity["data_fingerprint"],
        "the same seed": saved["settings"]["seed"] != program.experiment.seed,
        "the same optimizers": set(saved["rules"].values()) != set(identity["rules"].values()),
        f"num_steps of {step} or more": (program.experiment.num_steps or 0) < step,
    }
    if unmet := [need for need, is_unmet in problems.items() if is_unmet]:
        found = some(differs, 8) or "the content of data.path"
        raise init.invalid("fork", f"needs {' and '.join(unmet)}. These differ: {found}.")
    start = _load(program, init, checkpoint, names, str(checkpoint.folder))
    # The fork has logs, checkpoints and an allowance of rollbacks of its own.
    own = {"rows": [], "callbacks_pending": [], "stopped_early": False, "pinned": []}
    start.progress = Progress.restored({**saved["progress"], **own, "anchor": None, "rollbacks": 0})
    carry_over(start.progress, saved, identity, steps=[])
    start.notes += [f"Forked at step {step}.", *(f"  changed {change}" for change in differs)]
    start.notes += changes.rate_jumps(program, checkpoint, differs)
    return start


def _load(
    program: Program, init: InitFrom, source: Source, names: dict[str, str], place: str
) -> Start:
    """Loads what the model and the source share. `names` maps our names to the stored ones."""
    targets = program.named(program.abstract_state())
    wanted = (
        list(targets) if init.fork else [VARIABLES + p for p in init.selected(list(program.specs))]
    )
    shapes = {new: source.shapes[old] for new, old in names.items()}
    recipes, misfits = {}, {}
    for name in wanted:
        path = name.removeprefix(VARIABLES)
        recipe = find_recipe(name, targets[name].shape, shapes)
        if recipe is None:
            if (init.fork and not name.startswith("loss_scale/")) or init.take:
                raise init.invalid(
                    "fork" if init.fork else "take", f"needs {path}, which {place} lacks."
                )
            continue
        stored = [shapes[piece] for piece in recipe.names]
        alike = all(piece.shape == stored[0].shape for piece in stored)
        found = jax.eval_shape(recipe.combine, *stored).shape if alike else stored[0].shape
        if alike and found == targets[name].shape:
            recipes[name] = Recipe(tuple(names[piece] for piece in recipe.names), recipe.combine)
        else:
            misfits[path] = f"{list(targets[name].shape)} in this model, but {list(found)}"
    if misfits:
        raise _misfit_error(init, misfits, place, others_fit=bool(recipes))
    used = {piece for recipe in recipes.values() for piece in recipe.names}
    unused = [
        new.removeprefix(VARIABLES)
        for new, old in names.items()
        if old not in used and new.startswith(VARIABLES)
    ]
    fresh = [path for path in program.specs if VARIABLES + path not in recipes]
    if not recipes:
        raise init.invalid(
            "path",
            f"has none of the variables to load. It has {some(unused)}, and the model has "
            f"{some(fresh)}. Map them with {init.param_path('rename')}.",
        )
    loaded = len(program.specs) - len(fresh)
    notes = [f"Warm start from {place}: {loaded} variables loaded, {len(fresh)} fresh."]
    notes += [
        f"  {title}: {some(found, 8)}"
        for title, found in [("fresh", fresh), ("not used", unused)]
        if found
    ]
    return Start(load_recipes(program, source, recipes), Progress(), notes=notes)


def _misfit_error(
    init: InitFrom, misfits: dict[str, str], place: str, *, others_fit: bool
) -> ConfigError:
    first, *rest = misfits
    problem = f"{first} is {misfits[first]} in {place}."
    if not others_fit or init.fork:
        why = "A fork takes every variable" if init.fork else "No variable fits"
        return ConfigError(f"{problem} {why}, so give the model the source's sizes.")
    more = f" The shapes of {some(rest)} differ too." if rest else ""
    leave = ",".join([*init.leave, *(f"^{re.escape(path)}$" for path in misfits)])
    fix = f"To leave {'them' if rest else 'it'} fresh, use init_from.leave={shlex.quote(leave)}"
    return ConfigError(f"{problem}{more} {fix}")
