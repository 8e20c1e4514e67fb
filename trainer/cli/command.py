"""What the commands share: absl flags, help, and the split of their other arguments."""

import logging
import os
import re
import warnings
from collections.abc import Sequence
from typing import Protocol

from absl import flags

from trainer.core.errors import ConfigError, suggest


class Command(Protocol):
    """A module of this package. Its docstring is the help, and holds the usage and an example."""

    def define_flags(self, values: flags.FlagValues) -> None: ...

    def run(self, words: list[str], values: flags.FlagValues) -> int | None: ...


def run(name: str, command: Command, words: Sequence[str]) -> int | None:
    """Parses a command's flags, and runs it or prints its help."""
    values = flags.FlagValues()
    command.define_flags(values)
    if {"-h", "--help"} & set(words):
        print((command.__doc__ or "").strip())
        if list(values):
            print("\nFlags:")
        for flag in values:
            print(flags.text_wrap(values[flag].help, 96, " " * 19, f"  --{flag:<15}"))
        return 0
    # People type --stop-at as often as --stop_at.
    words = [re.sub(r"(?<=^--)[\w-]+", lambda m: m[0].replace("-", "_"), word) for word in words]
    try:
        rest = values([name, *words])[1:]
    except flags.UnrecognizedFlagError as error:
        hint = suggest(f"--{error.flagname}", [f"--{flag}" for flag in values])
        if not hint.startswith("Did") and "path=value" in (command.__doc__ or ""):
            hint = f"A param is set without dashes, as in {error.flagname}=VALUE. {hint}"
        raise ConfigError(f"`trainer {name}` has no flag --{error.flagname}. {hint}") from None
    except flags.Error as error:
        raise ConfigError(f"{error}. See `trainer {name} --help`.") from None
    for flag in values:
        if values[flag].present > 1 and not isinstance(values[flag], flags.MultiFlag):
            raise ConfigError(f"--{flag} is given twice. Keep one.")
    return command.run(rest, values)


def positional(words: list[str], *names: str, overrides: bool = False) -> list[str]:
    """Checks that `words` has an argument for each name, and more only if those are overrides."""
    for index, name in enumerate(names):
        is_override = index < len(words) and re.fullmatch(r"[\w.\[\]]+=[^/]*", words[index])
        if index >= len(words) or (overrides and is_override and not os.path.exists(words[index])):
            raise ConfigError(f"{name} is missing. It comes before any overrides; see --help.")
    if not overrides and len(words) > len(names):
        raise ConfigError(f"{words[len(names)]!r} is one argument too many. See --help.")
    return words


def define_step(values: flags.FlagValues) -> None:
    flags.DEFINE_integer(
        "step", None, "Which checkpoint; by default the newest.", 0, flag_values=values
    )


def define_ema(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("ema", False, "Use the weight average that learner.ema kept.", values)


def stay_on_cpu() -> None:
    """Keeps a command that only reads files off the accelerators, which a live run may hold."""
    os.environ["JAX_PLATFORMS"] = "cpu"


def quiet_libraries() -> None:
    """Hides the libraries' own logs and deprecations, unless `TRAINER_VERBOSE` is set."""
    if os.environ.get("TRAINER_VERBOSE"):
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for name in ("absl", "asyncio", "jax"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    # A cache entry that a kill cut short is compiled again, which needs no comment.
    warnings.filterwarnings("ignore", ".*persistent compilation cache")
