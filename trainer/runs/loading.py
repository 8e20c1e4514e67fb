"""Turns CONFIG and its overrides into an experiment's Params."""

import difflib
import hashlib
import inspect
import json
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from trainer.config import Params, dumping, imports, marks, overrides, syntax
from trainer.config.params import class_of
from trainer.config.syntax import Block, Setting, Text
from trainer.core.errors import ConfigError, suggest
from trainer.runs.bundled import bundled_configs
from trainer.runs.experiment import INCIDENTAL, Experiment, build_experiment, resolve_without_data
from trainer.runs.workdir import Workdir

# Only training calls these, so a run can be used after their code is gone.
HOOKS = ("callbacks", "writers")


def load_config(config: str | os.PathLike[str], *overrides: str) -> Params[Experiment]:
    """Returns an experiment's Params, with its references still live.

    Args:
        config: A bundled name, a YAML file, `file.py:function`, `package.module:function`, or a
            workdir.
        *overrides: Settings such as `"learner.optimizer.learning_rate=3e-4"`.
    """
    replaced = {word.partition("=")[0] for word in overrides}.intersection(HOOKS)
    with imports.following_moves(overrides):
        params = _load(os.fspath(config), (), replaced)
    params = with_overrides(params, overrides)
    resolve_without_data(params)
    return params


def with_overrides(params: Params[Experiment], words: Sequence[str]) -> Params[Experiment]:
    """Returns a copy of `params` with `path=value` settings applied."""
    return _apply(params, [syntax.read_override(word) for word in words])


def from_yaml(text: str, source: str, without: Collection[str] = ()) -> Params[Experiment]:
    """Reads a whole config, as a checkpoint holds one, and imports nothing for some params."""
    settings = syntax.read_yaml(text, source).settings
    return _from_block(Block(tuple(s for s in settings if s.key not in without)), ())


def config_name(config: str) -> str:
    """Returns a short name for CONFIG that is safe in a path."""
    name = config.rpartition(":")[2] if _is_function(config) else Path(config).stem
    return re.sub(r"[^\w.-]+", "_", name) or "run"


def default_workdir(name: str, params: Params[Experiment]) -> Path:
    """Returns `runs/<name>-<hash>`."""
    return Path("runs") / f"{name}-{config_hash(params, Path('runs'))}"


def config_hash(params: Params[Experiment], folder: Path, swept: Collection[str] = ()) -> str:
    """Names an experiment within a folder. Defaults stay out, so new params don't alter the name.

    The parent of a folder named `runs` is a project, which may be moved whole. So paths within
    it count by their place there. The mesh and the logging count only if they hold a `swept` path.
    """
    plain = dumping.to_plain(build_experiment(params).params, defaults=False)
    essence = {key: value for key, value in plain.items() if key not in INCIDENTAL}
    compared = {re.split(r"[.\[]", path)[0] for path in swept}.intersection(INCIDENTAL)
    essence |= {key: plain.get(key, "default") for key in compared}
    text = json.dumps(essence, sort_keys=True)
    if folder.name == "runs":
        project = json.dumps(os.path.abspath(folder.parent)).removesuffix('"')
        text = re.sub(re.escape(project) + '(?=[/"])', '".', text)
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def named_workdir(config: str) -> Path | None:
    """Returns CONFIG as a path, if it is a workdir."""
    path = Path(marks.absolute(config))
    return path if config not in bundled_configs() and path.is_dir() else None


def _is_function(config: str) -> bool:
    return bool(re.fullmatch(r".+:[\w.]+", config)) and not os.path.exists(marks.absolute(config))


def _load(
    config: str, bases: tuple[Path, ...], replaced: Collection[str] = ()
) -> Params[Experiment]:
    bundled = bundled_configs()
    if "://" in config:
        raise ConfigError(f"{config} is a URL. A config must be a local file or workdir.")
    if folder := named_workdir(config):
        return from_yaml(*Workdir.existing(folder).saved_config(), without=replaced)
    if _is_function(config):
        return _call(config)
    path = bundled.get(config) or Path(marks.absolute(config))
    if config in bundled and path.suffix == ".py":
        return _call(f"{path}:{config}")
    if not path.exists():
        nearby = [os.path.join(os.path.dirname(config), f.name) for f in path.parent.glob("*.y*ml")]
        raise ConfigError(
            f"{config} is not a bundled config, a file or a workdir. "
            + suggest(config, [*bundled, *nearby])
        )
    if path.suffix == ".py":
        raise ConfigError(f"{config} needs the name of a function in it: {config}:FUNCTION.")
    if path.resolve() in bases:
        raise ConfigError(f"`base` goes in a circle: {' -> '.join(map(str, [*bases, path]))}.")
    with marks.relative_to(path.parent):
        return _from_block(syntax.read_yaml_file(path), (*bases, path.resolve()))


def _from_block(block: Block, bases: tuple[Path, ...]) -> Params[Experiment]:
    params = Experiment.Params()
    for setting in block.settings:
        if setting.key != "base" and difflib.get_close_matches(setting.key, ["base"], cutoff=0.7):
            raise ConfigError(f"{setting.origin}: there is no {setting.key!r}. Did you mean base?")
    for index, base in enumerate(s for s in block.settings if s.key == "base"):
        if index or not isinstance(base.value, Text):
            raise ConfigError(
                f"{base.origin}: a config has one `base`, which names another config."
            )
        try:
            params = _load(base.value.value, bases)
        except ConfigError as error:
            raise ConfigError(f"{base.origin}: base: {error}") from None
    return _apply(params, [s for s in block.settings if s.key != "base"])


def _apply(params: Params[Experiment], settings: list[Setting]) -> Params[Experiment]:
    params = overrides.apply(params, settings, Experiment)
    # A length in epochs replaces the base's length in steps, and the other way round.
    lengths = {"num_steps", "num_epochs"}
    given = lengths & {setting.key for setting in settings}
    if len(given) == 1 and getattr(params, next(iter(given))) is not None:
        setattr(params, (lengths - given).pop(), None)
    return params


def _call(spec: str) -> Params[Experiment]:
    function = imports.load_object(spec)
    try:
        inspect.signature(function).bind()
    except TypeError:
        raise ConfigError(f"{spec} must be a function that needs no arguments.") from None
    with marks.relative_to(Path(inspect.getfile(function)).parent):
        params = function()
    if not (isinstance(params, Params) and issubclass(class_of(params), Experiment)):
        raise ConfigError(
            f"{spec} must return an Experiment's Params, as `trainer.load_config(...)` and "
            f"`trainer.Experiment.Params()` do, but returned {type(params).__name__}."
        )
    return params.Copy()
