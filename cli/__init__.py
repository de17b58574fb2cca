"""The `gk` command. Each subcommand is a module with `configure(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from ..dsl.errors import Error
from .report import report, show_warning

_COMMANDS = ("run", "check", "dump", "devices", "cache", "lsp")


def _command(name: str) -> ModuleType:
    """Imports a subcommand on demand, because Pygments imports this package just for its lexer."""
    return import_module(f".{name}", __name__)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gk", description="Check, run and inspect .gk kernels.")
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "commands:\n" + "".join(f"  {n:9}{_command(n).__doc__}\n" for n in _COMMANDS)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 for an error in the program or its data. Wrong usage exits with 2."""
    # argparse's subparsers cannot take options between NAME=VALUE words, so the command's
    # name is parsed first, and then its arguments by a parser of their own.
    chosen = _parser().parse_args(argv)
    command = _command(chosen.command)
    parser = argparse.ArgumentParser(prog=f"gk {chosen.command}", description=command.__doc__)
    command.configure(parser)
    args = parser.parse_intermixed_args(chosen.arguments)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            status: int = command.run(args)
        if not sys.stdout.closed:  # the language server closes it
            sys.stdout.flush()
    except BrokenPipeError:  # as in `gk dump f.gk | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, OSError) as error:
        report(error)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
