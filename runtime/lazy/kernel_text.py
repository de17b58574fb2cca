"""Writes a trace as a gk kernel on whole arrays.

The text holds no lengths and no values, so one compiled kernel serves many calls. For `x * 2 + y`
on arrays of f32 it is:

    kernel fused(a0: f32[n0], a1: f32[n0], a2: mut f32[n0], s0: f32):
        a2[...] = ((a0 * s0) + a1)
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..dtypes import DType, type_of
from .nodes import Instruction
from .windows import Loop, Window

NAME = "fused"
_DEEPEST = 24  # parentheses in a statement, well within the language's limit


@dataclass(frozen=True)
class Text:
    """The kernel takes the user's `defs`, then the windows, then the numbers."""

    source: str
    defs: tuple[object, ...]  # names in the user's module, or other modules' defs


def _plus(name: str, number: int) -> str:
    return f"{name} + {number}" if number else name


def _listed(items: Iterable[str]) -> str:
    text = ", ".join(items)
    return text and f"[{text}]"


def _depth(text: str) -> int:
    return max(itertools.accumulate((c == "(") - (c == ")") for c in text))


def _view(loop: Loop, array: int) -> str:
    number, start = loop.places[array]
    window = loop.windows[number]
    parts = ["None"] * loop.rank
    for axis, first, more in zip(window.axes, start, window.halo, strict=True):
        parts[axis] = f"{first}:{_plus(f'n{axis}', first)}" if more else ":"
    return f"a{number}[{', '.join(parts)}]" if window.axes and set(parts) != {":"} else f"a{number}"


class _Definition:
    """A kernel or a def being written. Structs are type parameters, since they are the user's."""

    def __init__(self, defs: Sequence[object]) -> None:
        self.params = {f"f{k}": "const" for k in range(len(defs))}
        self.body: list[str] = []
        self._structs: dict[DType, str] = {}

    def type(self, dtype: DType) -> str:
        if dtype.names:
            return self._structs.setdefault(dtype, f"S{len(self._structs)}")
        return str(type_of(dtype))

    def array(self, name: str, window: Window, written: bool) -> None:
        sizes = [_plus(f"n{a}", more) for a, more in zip(window.axes, window.halo, strict=True)]
        self.params[name] = "mut " * written + self.type(window.layout.dtype) + _listed(sizes)

    def text(self, head: str, results: Sequence[str] = ()) -> str:
        params = ", ".join(f"{name}: {type}" for name, type in self.params.items())
        returns = f"({', '.join(results)})" if len(results) > 1 else "".join(results)
        line = f"{head}{_listed(self._structs.values())}({params}){returns and ' -> '}{returns}:"
        return "\n    ".join([line, *self.body]) + "\n"


def write(
    instructions: Sequence[Instruction],
    loop: Loop,
    stores: Sequence[tuple[int, int]],
    totals: Sequence[int],
) -> Text:
    """`stores` pairs an instruction's number with the number of the array that its value goes to.

    The kernel returns the values of the instructions in `totals`, which are reductions.
    """
    uses: Counter[int] = Counter()
    for form, *refs in instructions:
        for k, ref in enumerate(refs):
            if ref is not None and ref >= 0:
                uses[ref] += form.text.count(f"{{{k}}}")
    uses.update(k for k, _ in stores)
    defs = tuple(dict.fromkeys(name for form, *_ in instructions for name in form.defs))
    kernel = _Definition(defs)
    written = {loop.places[array][0] for _, array in stores}
    for k, window in enumerate(loop.windows):
        kernel.array(f"a{k}", window, k in written)
    kept = loop.rank - loop.reduced
    axis = kept if loop.reduced == 1 else tuple(range(kept, loop.rank)) or None

    # If a reduction along an axis reads a named array twice, the compiler stores that array. To
    # avoid this, the elements come from a scalar def, `inner`.
    inner = _Definition(defs) if loop.reduced and max(uses.values(), default=0) > 1 else kernel
    passed = {name: name for name in inner.params}
    numbers = itertools.count()
    texts: list[str] = []

    def operand(ref: int | None, dtype: DType) -> str:
        if ref is None:
            name = text = f"s{next(numbers)}"
            kernel.params[name] = kernel.type(dtype)
        elif ref < 0:
            name, text = f"x{~ref}", _view(loop, ~ref)
        else:
            return texts[ref]
        if inner is kernel:
            return text
        passed[name], inner.params[name] = text, inner.type(dtype)
        return name

    for k, (form, *refs) in enumerate(instructions):
        operands = list(map(operand, refs, form.operands))
        if k in totals and inner is not kernel:
            inner.body.append(f"return {operands[0]}")
            operands = [f"element({', '.join(passed.values())})"]
        if k in totals and any(len(window.axes) < loop.rank for window in loop.windows):
            # This reduction's operands may lack an axis that only another result's operands have.
            lengths = "".join(f"n{a}, " for a in range(loop.rank))
            operands = [f"broadcast_to({operands[0]}, ({lengths.strip()}))"]
        called = [f"f{defs.index(name)}" for name in form.defs]
        text = form.text.format(*operands, axis=axis, f=called)
        if k not in totals and not text.isidentifier() and (uses[k] > 1 or _depth(text) > _DEEPEST):
            inner.body.append(f"t{k} = {text}")
            text = f"t{k}"
        texts.append(text)
    for k, array in stores:
        target = _view(loop, array)
        kernel.body.append(f"{target}{'[...]' * target.isidentifier()} = {texts[k]}")
    if totals:
        kernel.body.append(f"return {', '.join(texts[k] for k in totals)}")
    sizes = _listed(f"n{a}" for a in range(kept if loop.reduced else 0))
    text = kernel.text(
        f"kernel {NAME}", [kernel.type(instructions[k][0].dtype) + sizes for k in totals]
    )
    return Text(text if inner is kernel else f"{inner.text('def element')}\n{text}", defs)
