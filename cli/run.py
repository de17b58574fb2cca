"""Run a kernel on numbers and .npy files."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..dsl import syntax
from ..dsl.checker.precision import fixed
from ..dsl.program import Program
from ..dsl.signature import KernelInfo, Parameter
from ..runtime import values
from ..runtime.module import load
from . import files
from .options import add_compile_options, assignment, const_value, find_kernel, load_program
from .report import CommandError, bad_arguments


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("kernel", metavar="KERNEL")
    parser.add_argument(
        "values",
        nargs="*",
        default=[],
        type=assignment,
        metavar="NAME=VALUE",
        help="a parameter or a uniform: a number, a .npy file, or JSON for a struct or an array",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("out"), metavar="DIR", help="for arrays; default: out"
    )
    parser.add_argument("--device", metavar="D", help="such as cuda, opencl:cpu or reference")
    parser.add_argument("--sanitize", action="store_true", help="look for races, slowly")
    add_compile_options(parser)


def run(args: argparse.Namespace) -> int:
    program = load_program(args.file, args)
    info = find_kernel(program, args.kernel)
    params = {p.name: p for p in info.params}
    given = {n: text for n, text in args.define if n in params and params[n].kind == "const"}
    for name, text in args.values:
        if name in given:
            raise CommandError(f"{name} is given twice")
        if name not in params and name not in program.uniforms:
            raise CommandError(f"there is no parameter or uniform {name} for {_signature(info)}")
        given[name] = text
    if missing := [p.name for p in info.params if p.name not in given and not p.has_default]:
        raise CommandError(f"no value is given for {', '.join(missing)} in {_signature(info)}")

    changed = {p.name: args.out / f"{p.name}.npy" for p in info.params if p.mutable}
    results = {name: args.out / f"{name}.npy" for name in _result_names(info)}
    inputs = [Path(args.file), *(Path(text) for text in given.values() if _is_file(text))]
    arguments = {
        name: _value(name, text, params.get(name), program) for name, text in given.items()
    }
    files.check_outputs([*changed.values()], inputs)

    with bad_arguments(), _suggesting_precision(info, arguments):
        module = load(
            args.file,
            device=args.device,
            precision=args.precision,
            math=args.math,
            contract=args.contract,
            sanitize=args.sanitize,
            constants=program.options.constants,
        )
        for name in given.keys() - params.keys():
            setattr(module, name, arguments.pop(name))
        returned = getattr(module, args.kernel)(**arguments)

    arrays = {path: np.asarray(arguments[name]) for name, path in changed.items()}
    lines = []
    returned = returned if isinstance(returned, tuple) else [returned][: len(results)]
    for path, result in zip(results.values(), returned, strict=True):
        if isinstance(result, np.ndarray) and result.ndim:
            arrays[path] = result
        else:
            lines.append(_show(np.asarray(result)))
    files.check_outputs([*arrays], inputs)
    files.write_arrays(arrays)
    lines += [f"Wrote {path}" for path in arrays]
    print("".join(f"{line}\n" for line in lines), end="")
    return 0


def _signature(info: KernelInfo) -> str:
    return f"{info.name}({', '.join(f'{p.name}: {p.annotation}' for p in info.params)})"


def _result_names(info: KernelInfo) -> list[str]:
    """The results' file names: `result`, or `result-0` and so on for a tuple.

    A single result is `result-0` too if a `mut` parameter has taken the name `result`.
    """
    if isinstance(info.result, syntax.Tuple):
        return [f"result-{k}" for k in range(len(info.result.items))]
    if info.result is None:
        return []
    return ["result-0" if any(p.name == "result" and p.mutable for p in info.params) else "result"]


def _is_file(text: str) -> bool:
    return text.lower().endswith(".npy")


def _value(name: str, text: str, param: Parameter | None, program: Program) -> object:
    """Converts command-line text to an argument, or if `param` is None to a uniform's value."""
    if param and param.kind == "const":
        return const_value(text, program)
    if _is_file(text):
        return files.read_array(Path(text))
    value = _literal(name, text)
    if param is None or param.kind != "array":
        return value
    if not isinstance(value, list) or param.type is None:
        raise CommandError(f"{name} is {param.annotation}: give a .npy file")
    shape = []
    item: object = value
    while isinstance(item, list):
        shape.append(len(item))
        item = item[0] if item else None
    if 0 in shape:
        raise CommandError(f"{name} is empty: give a .npy file")
    type = fixed(param.type, tuple(shape))
    with bad_arguments():
        return values.to_numpy(type, values.convert(type, value, name))


def _literal(name: str, text: str) -> object:
    if text in ("True", "False"):
        return text == "True"
    for read in (lambda digits: int(digits, 0), float, complex):
        with contextlib.suppress(ValueError):
            return read(text)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        why = f" ({error})" if re.match(r"\s*[\[{]", text) else ""
        raise CommandError(f"{name} is not a number, a .npy file or JSON{why}") from None


@contextlib.contextmanager
def _suggesting_precision(info: KernelInfo, arguments: dict[str, Any]) -> Iterator[None]:
    """Suggests `--precision` for a common mistake: NumPy defaults to f64, and `real` to f32."""
    try:
        yield
    except TypeError as error:
        for p in info.params:
            dtype = getattr(arguments.get(p.name), "dtype", None)
            names = (node.id for node in syntax.walk(p.tree) if isinstance(node, syntax.Name))
            is_real = p.kind == "array" and next(names, None) == "real"
            if p.type and dtype is not None and is_real:
                mode = {"f4": "single", "f8": "double"}.get(dtype.str[1:])
                if mode and dtype.itemsize != p.type.dtype.itemsize:
                    raise TypeError(f"{error}\n   help: add --precision {mode}") from error
        raise


def _show(value: Any) -> str:
    """Formats a result as `gk run` reads it, with the fewest digits that give the same value."""
    if np.ndim(value):
        return f"[{', '.join(map(_show, value))}]"
    if names := value.dtype.names:
        return f"{{{', '.join(f'{json.dumps(name)}: {_show(value[name])}' for name in names)}}}"
    return str(value[()]).lower()
