"""Chooses and runs a subcommand. Each is a module with `add_arguments` and `run`."""

import argparse
import atexit
import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from jitunwind import __version__
from jitunwind._cli import console
from jitunwind._errors import UnwindError

_COMMANDS = ("encode", "dump", "verify")
_WRONG_INPUT, _CANNOT_RUN = 1, 2


class _Parser(argparse.ArgumentParser):
    """Keeps the control characters of a wrong argument from the terminal."""

    def error(self, message: str) -> NoReturn:
        super().error(console.printable(message))


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="jitunwind", description="Checked unwind info for ARM64 and Thumb-2.")
    parser.add_argument("--version", action="version", version=f"jitunwind {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    # Importing them all would take longer than most runs do.
    for name in [name for name in _COMMANDS if name in arguments[:1]] or _COMMANDS:
        module = import_module(f"jitunwind._cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser.parse_args(arguments)


def run(arguments: Sequence[str] | None) -> int:
    if arguments is None:
        # This process is ours, and nearly all that it allocates stays alive until it ends.
        gc.set_threshold(2_000_000)
        atexit.register(gc.freeze)
    try:
        options = _parse(sys.argv[1:] if arguments is None else arguments)
        status: int = options.run(options)
    except console.CannotRunError as error:
        console.complain(f"jitunwind: {error}")
        return _CANNOT_RUN
    except UnwindError as error:
        console.complain(str(error))
        return _WRONG_INPUT
    except MemoryError:
        console.complain("jitunwind: out of memory")
        return _CANNOT_RUN
    except Exception as error:  # Python would exit with 1, which says that the input is wrong
        if isinstance(error.__cause__, KeyboardInterrupt):  # wrapped while a class was being made
            raise error.__cause__ from None
        console.complain(f"jitunwind: internal error, please report it: {error!r}")
        return _CANNOT_RUN
    return status
