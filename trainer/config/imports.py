"""Names for Python objects in configs: built in, `package.module:name` or `file.py:name`."""

import contextlib
import contextvars
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from trainer.config import marks
from trainer.config.configurable import HasParams
from trainer.core.errors import ConfigError, suggest

_FILE_MODULE = "trainer_file_"
_FILE_SPEC = r"=(.+\.py):([\w.]+)$"

# The file that is being run for a class or function in it, if any.
importing: contextvars.ContextVar[Path | None] = contextvars.ContextVar("importing", default=None)
_new_homes: contextvars.ContextVar[Sequence[tuple[Path, str]]] = contextvars.ContextVar(
    "new_homes", default=()
)


@contextlib.contextmanager
def following_moves(overrides: Sequence[str]) -> Iterator[None]:
    """Lets a `file.py:name` in the overrides stand in for a file that is gone.

    A saved config is read before its overrides, which otherwise could not mend it.
    """
    specs = [match.groups() for word in overrides if (match := re.search(_FILE_SPEC, word))]
    token = _new_homes.set([(Path(marks.absolute(file)), name) for file, name in specs])
    try:
        yield
    finally:
        _new_homes.reset(token)


def load_object(spec: str, path: str = "") -> Any:
    """Imports `package.module:name` or `file.py:name`, for the field `path` if there is one."""
    source, _, name = spec.rpartition(":")
    found: Any
    if source.endswith(".py"):
        found = load_file(_existing_file(source, name, path))
    else:
        found = _import_module(source)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [known for known in dir(found) if not known.startswith("_")]
            raise ConfigError(f"{source} has no {name!r}. {suggest(part, public)}")
        found = getattr(found, part)
    return found


def load_file(path: Path) -> ModuleType:
    """Runs a Python file, once. It can import the files beside it, as a script can."""
    main = sys.modules["__main__"]
    if os.path.abspath(getattr(main, "__file__", "")) == str(path):
        return main
    name = _FILE_MODULE + hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        _add_to_import_path(path.parent)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        token = importing.set(path)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            importing.reset(token)
    return sys.modules[name]


def find_class(name: str, base: type, path: str) -> Any:
    """Returns the class that `name` stands for in the field `path`, which takes any `base`."""
    if ":" not in name:
        known = built_in_classes(base)
        if name not in known:
            problem = f"{path} has no built-in type {name!r}. {suggest(name, known)}".strip()
            raise ConfigError(f"{problem} Name your own as file.py:Class or package.module:Class.")
        return known[name]
    try:
        cls = load_object(name, path)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    if not callable(cls) or not (
        base is object or (inspect.isclass(cls) and issubclass(cls, base))
    ):
        wanted = "a class" if base is object else f"a subclass of {base.__name__}"
        raise ConfigError(f"{path} must be {wanted}, and {name} is not.")
    return cls


def built_in_classes(base: type) -> dict[str, type]:
    """Returns our concrete subclasses of `base`, by name."""
    base = HasParams if base is object else base
    found = {base.__name__: base} if _is_built_in(base) else {}
    subclasses: list[type] = base.__subclasses__()
    for subclass in subclasses:
        found |= built_in_classes(subclass)
    return found


def name_of(value: Any) -> str | None:
    """Returns the name by which a config finds a class or function, or None if it has none."""
    if inspect.isclass(value) and hasattr(value, "Params") and _is_built_in(value):
        return value.__name__
    module = sys.modules.get(getattr(value, "__module__", ""))
    name = getattr(value, "__qualname__", getattr(value, "__name__", None))
    if module is None or name is None:
        return None
    if not inspect.isclass(value):
        reached: Any = module
        for part in name.split("."):
            reached = getattr(reached, part, None)
        if reached is not value:
            return None
    file = getattr(module, "__file__", None)
    if file and _is_loose_file(module.__name__, Path(file)):
        return f"{os.path.abspath(file)}:{name}"
    return f"{module.__name__}:{name}"


def _existing_file(source: str, name: str, path: str) -> Path:
    file, homes = Path(marks.absolute(source)), _new_homes.get()
    places = [file, *(home for home, named in homes if named == name)]
    places += [home for home, _ in homes if home.name == file.name]
    for place in places:
        if place.is_file():
            return place
    hint = suggest(file.name, [other.name for other in file.parent.glob("*.py")])
    if path and os.path.isabs(source):
        hint += f" If it has moved, add {path}=FOLDER/{file.name}:{name}."
    raise ConfigError(f"There is no file {file}. {hint.strip()}".strip())


_added_folders: set[Path] = set()


def _add_to_import_path(folder: Path) -> None:
    _added_folders.add(folder)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _is_loose_file(module: str, file: Path) -> bool:
    """Tells whether a later process, started in another folder, could not import it by name."""
    if module == "__main__" or module.startswith(_FILE_MODULE):
        return file.suffix == ".py"
    scripts = Path(sys.path[0] or ".").absolute()
    return module == file.stem and file.absolute().parent in {*_added_folders, scripts}


def _is_built_in(cls: type) -> bool:
    private = cls.__name__.startswith(("_", "Base", "HasParams", "Configurable"))
    home = sys.modules.get(cls.__module__)
    declared = getattr(home, cls.__name__, None) is cls  # Flax's transforms make subclasses too.
    return cls.__module__.startswith("trainer.") and declared and not private


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ConfigError(f"{name!r} is neither a module nor a file that ends in .py.")
    _add_to_import_path(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The user's module exists, and its own import failed.
        raise ConfigError(
            f"There is no module {name!r}. Install it, or name its file: path/to/file.py:name."
        ) from None
