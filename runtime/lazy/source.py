"""A trace as a gk kernel on whole arrays. The text has no lengths and no values in it."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..dtypes import type_of
from .nodes import Step
from .windows import Loop, Window

NAME = "fused"
_DEEPEST = 24  # parentheses in a statement, well within the language's limit


@dataclass(frozen=True)
class Text:
    """The kernel takes the user's `defs`, then the windows, then the numbers."""

    source: str
    defs: tuple[str, ...]


def _plus(name: str, number: int) -> str:
    return f"{name} + {number}" if number else name


def _depth(text: str) -> int:
    return max(itertools.accumulate((c == "(") - (c == ")") for c in text))


def _annotation(window: Window, written: bool) -> str:
    sizes = ", ".join(
        _plus(f"n{a}", more) for a, more in zip(window.axes, window.halo, strict=True)
    )
    return f"{'mut ' * written}{type_of(window.layout.dtype)}{f'[{sizes}]' * bool(sizes)}"


def _view(loop: Loop, array: int) -> str:
    number, start = loop.places[array]
    window = loop.windows[number]
    parts = ["None"] * loop.rank
    for axis, first, more in zip(window.axes, start, window.halo, strict=True):
        parts[axis] = f"{first}:{_plus(f'n{axis}', first)}" if more else ":"
    return f"a{number}[{', '.join(parts)}]" if window.axes and set(parts) != {":"} else f"a{number}"


def write(
    steps: Sequence[Step], loop: Loop, stores: Sequence[tuple[int, int]], totals: Sequence[int]
) -> Text:
    """`stores` pairs steps with the arrays that they go to. The steps in `totals` are returned."""
    uses = Counter(ref for step in steps for ref in step[1:] if ref is not None and ref >= 0)
    uses.update(step for step, _ in stores)
    defs = tuple(dict.fromkeys(step[0].name for step in steps if step[0].name))
    written = {loop.places[array][0] for _, array in stores}
    params = [f"f{k}: const" for k in range(len(defs))]
    params += [f"a{k}: {_annotation(w, k in written)}" for k, w in enumerate(loop.windows)]
    kept = loop.rank - loop.reduced
    axis = str(kept if loop.reduced == 1 else tuple(range(kept, loop.rank)) or None)

    # The fuser stores a named array that a reduction along an axis reads twice, so there the
    # elements come from a scalar function.
    apart = loop.reduced and max(uses.values(), default=0) > 1
    passed = {f"f{k}": f"f{k}" for k in range(len(defs))}
    declared = params[: len(defs)]

    def operand(name: str, text: str, dtype: object) -> str:
        if apart and name not in passed:
            passed[name] = text
            declared.append(f"{name}: {dtype}")
        return name if apart else text

    numbers = itertools.count()
    texts: list[str] = []
    body: list[str] = []
    helper: list[str] = []
    for k, (form, *refs) in enumerate(steps):
        operands = []
        for ref, dtype in zip(refs, form.operands, strict=True):
            if ref is None:
                name = f"s{next(numbers)}"
                params.append(f"{name}: {type_of(dtype)}")
                operands.append(operand(name, name, type_of(dtype)))
            elif ref < 0:
                operands.append(operand(f"x{~ref}", _view(loop, ~ref), type_of(dtype)))
            else:
                operands.append(texts[ref])
        if apart and k in totals:
            lines = [f"def element({', '.join(declared)}):", *body, f"return {operands[0]}"]
            helper, body = ["\n    ".join(lines)], []
            operands = [f"element({', '.join(passed.values())})"]
        call = f"f{defs.index(form.name)}" if form.name else ""
        texts.append(form.text.format(*operands, axis=axis, call=call))
        deep = k not in totals and _depth(texts[k]) > _DEEPEST
        if deep or (uses[k] > 1 and not texts[k].isidentifier()):
            body.append(f"t{k} = {texts[k]}")
            texts[k] = f"t{k}"
    for step, array in stores:
        target = _view(loop, array)
        body.append(f"{target}{'[...]' * target.isidentifier()} = {texts[step]}")
    sizes = f"[{', '.join(f'n{a}' for a in range(kept))}]" if loop.reduced else ""
    results = [f"{type_of(steps[k][0].dtype)}{sizes}" for k in totals]
    returns = ""
    if totals:
        returns = f" -> ({', '.join(results)})" if len(totals) > 1 else f" -> {results[0]}"
        body.append(f"return {', '.join(texts[k] for k in totals)}")
    kernel = "\n    ".join([f"kernel {NAME}({', '.join(params)}){returns}:", *body])
    return Text("\n\n".join([*helper, kernel]) + "\n", defs)
