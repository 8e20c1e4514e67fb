"""Picks the command, reads its flags, and turns errors into exit statuses."""

import importlib
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from trainer.cli import children, jobs
from trainer.cli import command as command_lib
from trainer.core.errors import ConfigError, RunError, suggest
from trainer.runs.signals import SIGNALS, exit_at_once

COMMANDS = (
    "train",
    "show",
    "list",
    "plan",
    "eval",
    "generate",
    "predict",
    "export",
    "checkpoints",
    "sweep",
    "report",
)


def main() -> NoReturn:
    """Runs the command in `sys.argv`, and exits."""
    # Until the loop takes these signals over, there is nothing to save.
    for number in SIGNALS:
        signal.signal(number, exit_at_once)
    children.follow_parent()
    command_lib.quiet_libraries()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Results are UTF-8, whatever a job's locale is.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    status, can_say_goodbye = 0, True
    try:
        status = _run(sys.argv[1:]) or 0
    except (ConfigError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        status = 2 if isinstance(error, ConfigError) else 1
        can_say_goodbye = type(error).__name__ != "PeerLost"
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except SystemExit as stop:
        if not isinstance(stop.code, int):
            raise
        status = stop.code
    except BrokenPipeError:  # As in `trainer show ... | head`.
        os._exit(128 + signal.SIGPIPE)
    except Exception:
        traceback.print_exc()
        status, can_say_goodbye = 1, False
    jobs.leave(status, with_peers=can_say_goodbye)


def _run(words: Sequence[str]) -> int | None:
    if not words or words[0] in ("-h", "--help", "help"):
        if words[1:] and words[1] in COMMANDS:
            return _run([words[1], "--help"])
        print(_overview(), file=sys.stdout if words else sys.stderr)
        return 0 if words else 2
    if words[0] == "--version":
        from importlib.metadata import version

        print(version("mesh-trainer"))
        return 0
    if words[0] not in COMMANDS:
        raise ConfigError(f"{words[0]!r} is not a command. {suggest(words[0], COMMANDS)}")
    return command_lib.run(words[0], _module(words[0]), words[1:])


def _module(name: str) -> command_lib.Command:
    return importlib.import_module(f"trainer.cli.{name}")


def _overview() -> str:
    lines = [f"  {name:<13}{(_module(name).__doc__ or '').splitlines()[0]}" for name in COMMANDS]
    return "\n".join(
        [
            "usage: trainer COMMAND ...\n",
            *lines,
            "\nExample:\n  trainer train tiny_lm num_steps=200\n",
            "`trainer COMMAND --help` says more.",
        ]
    )
