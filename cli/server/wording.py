"""Types and declarations, as an editor shows them."""

from __future__ import annotations

import inspect
from collections.abc import Container
from typing import Any

from ...dsl import ir, syntax
from ...dsl.checker.context import Context
from ...dsl.checker.loose import Weak, is_literal
from ...dsl.checker.precision import TYPES
from ...dsl.checker.values import Array, Builtin, Place, Value, describe
from ...dsl.ir import ops, walk
from ...dsl.ir.poly import Poly
from ...dsl.ir.show import show

_LONGEST_SIZE = 30  # characters
_LONGEST_VALUE = 200
# The built-ins that are neither the Array API standard's nor written in gk.
_ATOMIC = "Updates an element in one step, and returns what it held before."
_MEANINGS = {
    "parallel": "A loop over sizes or ranges whose iterations run in any order.",
    "range": "As Python's. In a `for` it is a sequential loop; in `parallel` it is one axis.",
    "reduce": "Combines the elements along `axis` with a `@reduction`.",
    "scan": "The running results of a `@reduction` along `axis`.",
    "bitcast": "The same bits, as another type of the same width.",
    "fma": "`x1 * x2 + x3`, rounded once.",
    "rsqrt": "`1 / sqrt(x)`. Its last bits are the device's own.",
    "popcount": "The number of bits that are set.",
    "clz": "The number of leading zero bits.",
    "print": "Prints from the device, for debugging.",
    **{f"atomic_{name}": _ATOMIC for name in ("add", "min", "max", "exchange", "cas")},
}


def _size(cx: Context, size: ir.Expr, named: Container[str]) -> str:
    """An extent in terms of the user's own names."""
    lets = cx.known.definitions
    dims = {value: var for var, value in lets.items() if isinstance(value, ir.Dim)}
    budget = iter(range(64))  # lets can share lets, so expanding them all may never end

    def expand(node: Any) -> Any:
        if node in lets and node.name not in named and next(budget, None) is not None:
            return walk.rewrite(lets[node], expand)
        return dims[node] if node in dims and dims[node].name in named else node

    size = walk.rewrite(size, expand)
    # A slice's `max(n - 2, 0)` reads better as `n - 2`.
    if isinstance(size, ir.Op) and size.name == "max" and Poly.of(size.args[1]) == 0:
        size = size.args[0]
    text = show(size)
    return text if len(text) <= _LONGEST_SIZE else "?"


def type_text(cx: Context, value: Value, named: Container[str]) -> str:
    """`named` holds the names that sizes may be written with."""
    match value:
        case ir.Expr():
            return str(value.type)
        case Place():
            return str(value.dtype)
        case Array():
            sizes = ", ".join(_size(cx, size, named) for size in value.shape)
            return f"{value.dtype}[{sizes}]" if sizes else str(value.dtype)
        case tuple():
            items = [type_text(cx, item, named) for item in value]
            return f"({', '.join(items)}{',' * (len(items) == 1)})"
        case Weak():
            return f"untyped {value.kind.__name__}"
    if isinstance(value, bool):
        return f"bool = {value}"
    if is_literal(value):
        digits = repr(value) if isinstance(value, float | complex) or abs(value) < 2**128 else "..."
        return f"untyped {type(value).__name__} = {digits}"
    return f"type = {value}" if isinstance(value, TYPES) else describe(value)


def parameter(param: syntax.Param) -> str:
    default = f" = {param.default.text}" if param.default else ""
    return f"{param.name}: {'mut ' * param.mutable}{param.annotation.text}{default}"


def heading(node: syntax.Declaration) -> str:
    """A declaration on one line, without its body."""
    if isinstance(node, syntax.Definition | syntax.Struct):
        name = node.name + (f"[{', '.join(node.type_params)}]" if node.type_params else "")
        if isinstance(node, syntax.Struct):
            return f"struct {name}"
        result = f" -> {node.result.text}" if node.result else ""
        params = ", ".join(map(parameter, node.params))
        return f"{'kernel' if node.kernel else 'def'} {name}({params}){result}"
    if isinstance(node, syntax.Import):
        return f"from {node.module.id} import {node.original}"
    assert isinstance(node, syntax.Constant | syntax.Uniform)
    text = f"{'const' if isinstance(node, syntax.Constant) else 'uniform'} {node.name}"
    text += f": {node.annotation.text}" if node.annotation else ""
    text += f" = {node.value.text}" if node.value else ""
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]} ..."


def declaration(node: syntax.Declaration) -> tuple[str, str | None]:
    """The code and the docstring to show for a declaration."""
    lines = [heading(node)]
    if isinstance(node, syntax.Struct):
        lines = [f"{lines[0]}:", *(f"    {parameter(field)}" for field in node.fields)]
    elif isinstance(node, syntax.Definition):
        lines = [*(f"@{decorator.text}" for decorator in node.decorators), *lines]
    return "\n".join(lines), getattr(node, "doc", None)


def builtin(name: str, value: Value) -> tuple[str, str | None]:
    """The code and the meaning of a name that the checker itself defines."""
    if isinstance(value, TYPES):
        return f"type {name}" + (f" = {value}" if str(value) != name else ""), None
    if not isinstance(value, Builtin):
        return f"const {name} = {value}", None
    if name in ops.OPERATIONS and name not in ("min", "max"):
        arity = ops.OPERATIONS[name].arity
        params = ["x"] if arity == 1 else [f"x{k + 1}" for k in range(arity)]
    else:
        _, *rest = inspect.signature(value.run).parameters.values()
        params = [str(param.replace(annotation=param.empty)) for param in rest]
    return f"def {name}({', '.join(params)})", _MEANINGS.get(name)
