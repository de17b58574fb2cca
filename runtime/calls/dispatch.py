"""The generated Python at the start of a kernel call. kernel.py describes the whole call.

This code is generated so that it has no loop over the parameters. It only looks up a table,
converts scalars and compares addresses. `Runner.using` does the ordering against other work.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...dsl import ir
from ...dsl.signature import KernelInfo
from .. import regions, values
from ..arrays import direct
from ..core import scope
from ..core.array import Array
from ..core.backend import Backend
from ..launch.host import HostProgram
from ..launch.pysource import Source, indent, tuple_of
from . import binding, call

Table = dict[tuple[Any, ...], Callable[..., Any]]


def _const_key(value: Any) -> object:
    # By `repr` too, because 1, 1.0 and True must differ.
    return repr(value), tuple(value) if isinstance(value, list) else value


def _key(info: KernelInfo) -> str:
    forms = {
        "array": "{0}.layout.kind",
        "value": "{0}.layout.kind if type({0}) is Array else type({0})",
        "const": "const_key({0})",
    }
    return "".join(forms[p.kind].format(f"p{k}") + ", " for k, p in enumerate(info.params))


def front(
    info: KernelInfo, table: Table, slow: Callable[..., Any]
) -> tuple[Callable[..., Any], Callable[..., tuple[Any, ...]]]:
    """Writes a kernel's `__call__`, and the function that gives a call's key in `table`.

    `__call__` matches the arguments to the parameters, makes direct views of other libraries'
    arrays, and calls the table's entry for the kinds and classes. With no entry, it calls `slow`.
    """
    source = Source()
    source.namespace.update(
        Array=Array,
        MISSING=binding.MISSING,
        const_key=_const_key,
        arrange=partial(binding.arrange, info),
        parse=regions.bounds,
        table=table,
        slow=slow,
        views=direct.views,
    )
    names = [f"p{k}" for k in range(len(info.params))]
    args, key = tuple_of(names), _key(info)
    head = "".join(f"{name}=MISSING, " for name in names) + ("/, " if names else "")
    fill = [f"given = {args}", "used = 0"]
    for name, param in zip(names, info.params, strict=True):
        label = source.bind(param.name)
        fill += [
            f"if {name} is MISSING:",
            f"    if {label} in named: {name} = named[{label}]; used += 1",
        ]
        fill += [
            f"    else: {name} = {source.bind(param.default)}"
            if param.has_default
            else "    else: used = -len(named) - 1"
        ]
    fill += [
        "if rest or used != len(named):",
        "    arrange([p for p in given + rest if p is not MISSING], named)  # raises",
    ]
    view = [
        f"if type({name}) in views: {name} = views[type({name})]({name})"
        for name, param in zip(names, info.params, strict=True)
        if param.kind == "array"
    ]
    lines = [
        f"def key(bounds, {', '.join(names)}): return ({key}len(bounds),)",
        f"def call({head}*rest, region=None, **named):",
        f"    if rest or named or {f'{names[-1]} is MISSING' if names else 'False'}:",
        *indent(indent(fill)),
        "    bounds = () if region is None else parse(region)",
        "    if views:",
        *indent(indent(view or ["pass"])),
        f"    try: enter = table[{key}len(bounds),]",
        "    except (KeyError, AttributeError, TypeError): enter = slow",
        f"    return enter(bounds, {', '.join(names)})",
    ]
    return source.run(lines, "call"), source.namespace.pop("key")


def overlaps(items: Sequence[Any]) -> tuple[object, ...]:
    """For each pair of arrays whose spans meet, what decides whether they share an element."""
    arrays = [item for item in items if isinstance(item, Array)]
    return tuple(
        [
            (a.layout, b.layout, b.address - a.address)
            if a.low < b.high and b.low < a.high
            else None
            for a, b in itertools.combinations(arrays, 2)
        ]
    )


class Entrance:
    """The generated code for calls of one specialisation, with arguments of the same classes.

    `inputs(bounds, *args)` converts the scalars, and gives all that the host program takes.
    `run(bounds, *args)` does the whole call, for `gk.Array`s that need no staging and are known not
    to conflict. `enter` does the same, unless a written array's span of addresses meets another's:
    then it hands the call to `slow`.
    """

    def __init__(
        self,
        info: KernelInfo,
        kernel: ir.Kernel,
        bound: binding.Bound,
        backend: Backend,
        program: HostProgram,
        defaults: values.Defaults,
        slow: Callable[..., Any],
    ) -> None:
        self.kernel, self.program, source = kernel, program, Source()
        bind = source.bind
        inputs: list[str] = []
        reads: list[str] = []
        writes: list[str] = []
        for k, typed in zip(binding.positions(info), kernel.params, strict=True):
            name, param, item = f"p{k}", info.params[k], bound.items[k]
            if binding.is_array(param, item):
                (writes if param.mutable else reads).append(name)
                inputs.append(name)
            else:
                what = binding.describe(info, param)
                convert = bind(partial(values.convert, typed.type, what=what, defaults=defaults))
                inputs.append(values.shortcut(typed.type, type(item), name, f"{convert}({name})"))
        for key, var in kernel.uniforms:
            state, key = bound.modules.owner(key)
            value = f"{bind(state.uniforms)}[{bind(key)}]"
            inputs.append(value if values.is_real(var.type) else f"bytes({value})")
        inputs += [f"bounds[{k}]" for k in range(3 * len(kernel.region))]

        params = ", ".join(["bounds", *(f"p{k}" for k in range(len(info.params)))])
        pairs = [(a, b) for n, a in enumerate(writes) for b in writes[n + 1 :] + reads]
        meet = " or ".join(f"{a}.low < {b}.high and {b}.low < {a}.high" for a, b in pairs)
        runner = f"active.runners.get({bind(backend)}) or {bind(scope.runner)}({bind(backend)})"
        arrays = f"{tuple_of(reads)}, {tuple_of(writes)}"
        using = f"via.using({arrays}, {bind(program)}, {tuple_of(['q', *inputs])})"
        finish = f"{bind(call.device_results)}({bind(kernel)}, q, {tuple_of(reads)}"
        shared = " or ".join(f"{name}.block.peer is not None" for name in reads + writes)
        choose = f"{bind(backend.foreign.runner_for)}({arrays})"
        route = [
            f"active = {bind(scope.current.get)}()",
            f"if active is not None: q = via = {runner}",
            f"elif {shared or False}: q = (via := {choose}).queue",
            f"else: q = via = {bind(backend.queue)}",
        ]
        body = [*route, f"return {finish}, *{using})" if kernel.results else using]
        lines = [
            f"def inputs({params}): return {tuple_of(inputs)}",
            f"def run({params}):",
            *indent(body),
            f"def enter({params}):",
            *indent([f"if {meet or False}: return {bind(slow)}({params})", *body]),
        ]
        self.enter: Callable[..., Any] = source.run(lines, "enter")
        self.run: Callable[..., Any] = source.namespace.pop("run")
        self.inputs: Callable[..., tuple[Any, ...]] = source.namespace.pop("inputs")
