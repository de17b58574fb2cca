"""The options that say how a file is compiled, and loading a file with them."""

from __future__ import annotations

import argparse
import ast
import math
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

from ..dsl import syntax
from ..dsl.errors import CompileError
from ..dsl.program import Program
from ..dsl.signature import DefRef, KernelInfo, Math, Options, Precision
from ..dsl.syntax import source
from ..dsl.syntax.parser import parse
from ..dsl.types import I64, SCALARS
from ..runtime import LIBRARY, cache
from .report import CommandError, bad_arguments


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.isidentifier() and equals and value):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def add_mode(parser: argparse.ArgumentParser, flag: str, literal: object) -> None:
    """Adds an option that takes one of the values of a `Literal` type, by default the first."""
    modes = get_args(literal)
    parser.add_argument(flag, choices=modes, default=modes[0], help=f"default: {modes[0]}")


def add_compile_options(parser: argparse.ArgumentParser) -> None:
    add_mode(parser, "--precision", Precision)
    add_mode(parser, "--math", Math)
    parser.add_argument("--contract", action="store_true", help="compute a * b + c as one fma")
    parser.add_argument(
        "-D",
        dest="define",
        action="append",
        default=[],
        type=assignment,
        metavar="NAME=VALUE",
        help="set a constant of the file, or a const parameter",
    )


def const_value(text: str, program: Program | None = None) -> object:
    """A number, None, a type, a `def` of the program, or a tuple of these."""
    names = {**SCALARS, "int": I64, "inf": math.inf, "nan": math.nan}
    names |= {name: DefRef(name) for name in program.defs} if program else {}

    def read(node: ast.expr) -> object:
        match node:
            case ast.Name(name) if name in names:
                return names[name]
            case ast.UnaryOp(ast.USub(), ast.Name("inf")):
                return -math.inf
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(read, items))
        value = ast.literal_eval(node)
        if not isinstance(value, int | float | complex | None):
            raise ValueError
        return value

    try:
        return read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise CommandError(
            f"{text!r} is not a number, None, a type, the name of a def, or a tuple of these"
        ) from None


def load_program(file: str, args: argparse.Namespace) -> Program:
    """Loads and checks the file. Each `-D` sets a constant, unless it names a const parameter."""

    def load(names: list[str]) -> Program:
        constants = {name: const_value(defined[name]) for name in names}
        options = Options(args.precision, args.math, constants=constants, contract=args.contract)
        with bad_arguments():
            return Program.load(Path(file), options, LIBRARY, cache.folder())

    defined: dict[str, str] = dict(args.define)
    try:
        program = load([])
    except CompileError:
        # The errors may go away once the constants have the values given with -D.
        if not (defined and (names := _constants_among(defined, file))):
            raise
        return load(names)
    params = {p.name for k in program.kernels.values() for p in k.params if p.kind == "const"}
    names = [name for name in defined if name in program.constants or name not in params]
    return load(names) if names else program


def _constants_among(names: Iterable[str], file: str) -> list[str]:
    """The `names` that the file declares as constants or imports. The file need only parse."""
    declared = parse(source.read(Path(file), file), cache.folder()).declarations
    found = {node.name for node in declared if isinstance(node, syntax.Constant | syntax.Import)}
    return [name for name in names if name in found]


def find_kernel(program: Program, name: str) -> KernelInfo:
    if name not in program.kernels:
        known = ", ".join(program.kernels) or "none"
        raise CommandError(f"{program.name} has no kernel {name}; it has {known}")
    return program.kernels[name]
