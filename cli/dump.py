"""Print the source that gk generates."""

from __future__ import annotations

import argparse
import ast
import contextlib
import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace

from ..codegen.dump.listing import PASSES, dump, dump_after
from ..dsl import ir
from ..dsl.errors import CompileError
from ..dsl.program import Program
from ..dsl.signature import Derivative, KernelInfo
from ..dsl.types import F32, F64, I64, SCALARS, Scalar, Type
from .options import add_compile_options, assignment, const_value, find_kernel, load_program
from .report import CommandError, bad_arguments, wants_colour


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--kernel", metavar="K", help="only this kernel")
    parser.add_argument(
        "--grad",
        metavar="NAME",
        help="the gradient by this parameter, or by several with commas between",
    )
    parser.add_argument(
        "--target",
        choices=["opencl", "cuda", "ir", "header"],
        default="opencl",
        help="default: opencl",
    )
    parser.add_argument(
        "--type",
        action="append",
        default=[],
        type=assignment,
        metavar="T=TYPE",
        help="a type parameter; f32 if not given",
    )
    parser.add_argument(
        "--after", type=_pass, metavar="PASS", help=f"show the IR after one of {', '.join(PASSES)}"
    )
    parser.add_argument(
        "--lines", action="store_true", help="keep the #line directives that devices are given"
    )
    add_compile_options(parser)


def _pass(name: str) -> str:
    if name not in PASSES:
        listed = "".join(f"\n  {known:10} {does}" for known, does in PASSES.items())
        raise argparse.ArgumentTypeError(f"there is no pass {name!r}; in order, they are:{listed}")
    return name


def run(args: argparse.Namespace) -> int:
    program = load_program(args.file, args)
    chosen = [find_kernel(program, args.kernel)] if args.kernel else [*program.kernels.values()]
    wrt = args.grad.split(",") if args.grad is not None else []
    if wrt and not (chosen := [info for info in chosen if set(wrt) <= set(_run_time(info))]):
        raise CommandError(f"--grad {args.grad}: no kernel here has such run-time parameters")
    given = {name: const_value(text, program) for name, text in args.define}
    types: dict[str, Type] = {name: F32 for info in chosen for name in info.type_params}
    for name, text in args.type:
        if name not in types:
            known = f"there is {', '.join(types)}" if types else "nothing here is generic"
            raise CommandError(f"--type {name}: no such type parameter; {known}")
        types[name] = _type(text, program)

    kernels = []
    for info in chosen:
        unset = [p.name for p in info.params if p.kind == "const" and not p.has_default]
        if missing := " ".join(f"-D {name}=VALUE" for name in unset if name not in given):
            if args.kernel:
                raise CommandError(f"{info.name} needs {missing}")
            warnings.warn(f"{info.name} is left out: it needs {missing}", stacklevel=1)
            continue
        consts = {p.name: given.get(p.name, p.default) for p in info.params if p.kind == "const"}
        guessed = [name for name in info.type_params if name not in dict(args.type)]
        with bad_arguments(), _noting(guessed):
            arguments = program.sample_arguments(info.name, types, consts)
            kernels.append(program.specialise(info.name, arguments))
            if wrt:
                steps = _gradient(info, kernels.pop(), wrt)
                kernels.append(program.specialise(info.name, (*arguments, *steps)))
    structs = [info.type for info in program.structs.values() if info.type]
    math = program.options.math
    if args.after:
        text = dump_after(kernels, args.after, "cuda" if args.target == "cuda" else "opencl", math)
    else:
        text = dump(kernels, args.target, math, structs, directives=args.lines)
    if wants_colour(sys.stdout):
        from .highlight import highlight

        text = highlight(text, "ir" if args.after else args.target)
    print(text.rstrip("\n"))
    return 0


def _run_time(info: KernelInfo) -> list[str]:
    return [param.name for param in info.params if param.kind != "const"]


def _gradient(info: KernelInfo, kernel: ir.Kernel, wrt: list[str]) -> tuple[Derivative, ...]:
    """What `gk.grad` runs for a kernel that gives one float, and else `gk.vjp`'s pull."""
    inputs = tuple(map(_run_time(info).index, dict.fromkeys(wrt)))
    match kernel.results:
        case [ir.Expr(type=Scalar(kind="float"))] if not kernel.returns_tuple:
            return Derivative("outputs"), Derivative("grad", inputs)
    count = len(kernel.results) + sum(param.mutable for param in info.params)
    return Derivative("outputs"), Derivative("vjp", inputs, tuple(range(count)))


@contextlib.contextmanager
def _noting(guessed: list[str]) -> Iterator[None]:
    """Adds a note to compile errors about the type parameters that were guessed to be f32."""
    try:
        yield
    except CompileError as error:
        notes = tuple(f"{name} is f32 unless you give --type {name}=TYPE" for name in guessed)
        raise CompileError([replace(d, notes=d.notes + notes) for d in error.diagnostics]) from None


def _type(text: str, program: Program) -> Type:
    """Parses a type, such as `f32` or `Pair[f32]`."""
    real = F64 if program.options.precision == "double" else F32
    structs = {name: info.type for name, info in program.structs.items() if info.type}
    names: dict[str, Type] = {**SCALARS, "int": I64, "real": real, **structs}

    def read(node: ast.expr) -> Type:
        match node:
            case ast.Name(name) if name in names:
                return names[name]
            case ast.Subscript(ast.Name(name), inside) if name in program.structs:
                items = inside.elts if isinstance(inside, ast.Tuple) else [inside]
                with bad_arguments():
                    return program.struct_type(name, tuple(map(read, items)))
        raise CommandError(f"{text} is not a type; the types are {', '.join(names)}")

    try:
        node = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        node = ast.Constant(None)
    return read(node)
