"""The generated front of a kernel, which takes a repeated kind of call straight to its program.

`call` looks its arguments' layouts and classes up in a table. What it finds there converts the
scalars and checks only what layouts cannot tell: that arrays do not overlap, that the stream is
already listed as their user, and that no lazy work must come first. Every other call goes to
`slow`, which checks everything.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...dsl import ir
from ...dsl.signature import KernelInfo
from ...dsl.types import Type
from .. import regions, values
from ..core import scope
from ..core.array import Array
from ..core.backend import Backend
from ..core.faults import NO_CAUSES, blame, caller
from ..core.memory import WRITTEN
from ..launch.host import HostProgram
from ..launch.pysource import Source, indent, tuple_of
from . import binding

Table = dict[tuple[Any, ...], Callable[..., Any]]
Converter = Callable[[Any], Any]


def _const_key(value: Any) -> object:
    # By `repr` too, because 1, 1.0 and True must differ.
    return repr(value), tuple(value) if isinstance(value, list) else value


def _key(info: KernelInfo) -> str:
    forms = {
        "array": "{0}._layout",
        "value": "{0}._layout if type({0}) is Array else type({0})",
        "const": "const_key({0})",
    }
    return "".join(forms[p.kind].format(f"p{k}") + ", " for k, p in enumerate(info.params))


def front(
    info: KernelInfo, table: Table, slow: Callable[..., Any]
) -> tuple[Callable[..., Any], Callable[..., tuple[Any, ...]]]:
    """`call`, and a function from the region's bounds and the arguments to their key in `table`."""
    source = Source()
    source.namespace.update(
        Array=Array,
        MISSING=binding.MISSING,
        const_key=_const_key,
        arrange=partial(binding.arrange, info),
        parse=regions.bounds,
        table=table,
        slow=slow,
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
    lines = [
        f"def key(bounds, {', '.join(names)}): return ({key}len(bounds),)",
        f"def call({head}*rest, region=None, **named):",
        f"    if rest or named or {f'{names[-1]} is MISSING' if names else 'False'}:",
        *indent(indent(fill)),
        "    bounds = () if region is None else parse(region)",
        f"    try: enter = table[{key}len(bounds),]",
        "    except (KeyError, AttributeError, TypeError): enter = slow",
        f"    return enter(bounds, {', '.join(names)})",
    ]
    return source.run(lines, "call"), source.namespace.pop("key")


def overlaps(items: Sequence[Any]) -> tuple[int | None, ...]:
    """For each pair of arrays, the distance between them if their spans meet."""
    arrays = [item for item in items if isinstance(item, Array)]
    return tuple(
        [
            b._address - a._address if a._low < b._high and b._low < a._high else None
            for a, b in itertools.combinations(arrays, 2)
        ]
    )


def _blaming(source: Source, reads: list[str], writes: list[str]) -> list[str]:
    """Python that sets `causes` as `blame` does, but calls it only if a block would change.

    In a loop of calls on one stream, every array soon has the same set of causes, or none.
    """
    first = f"{writes[0]}._block.causes" if writes else source.bind(NO_CAUSES)
    differs = [f"({a}._block.causes and {a}._block.causes is not causes)" for a in reads]
    differs += [f"{a}._block.causes is not causes" for a in writes]
    update = f"causes = {source.bind(blame)}({tuple_of(reads)}, {tuple_of(writes)}, "
    return [
        "if q.reports == reports:",
        f"    causes = {first}",
        f"    if {' or '.join(differs[: len(reads)] + differs[len(reads) + 1 :]) or False}:",
        f"        {update}{source.bind(NO_CAUSES)})",
        "else:",
        f"    record = q.records.get({source.bind(caller)}.thread)",
        f"    causes = {source.bind(NO_CAUSES)} if record is None else record.causes",
        f"    if {' or '.join(differs) or False}: {update}causes)",
    ]


def entrance(
    info: KernelInfo,
    kernel: ir.Kernel,
    args: Sequence[Any],
    backend: Backend,
    *,
    program: HostProgram,
    converter: Callable[[int, Type], Converter],
    modules: binding.Modules,
    finish: Callable[..., Any],
    slow: Callable[..., Any] | None,
) -> Callable[..., Any]:
    """The way in for calls like this one, whose arrays are all `gk.Array`s.

    It hands `slow` a call whose arrays' spans overlap, or that is recorded or profiled. With no
    `slow`, the caller has seen to both.
    """
    source = Source()
    bind = source.bind
    names = [f"p{k}" for k in range(len(args))]
    runtime = [k for k, param in enumerate(info.params) if param.kind != "const"]
    inputs: list[str] = []
    reads: list[str] = []
    writes: list[str] = []
    for k, param in zip(runtime, kernel.params, strict=True):
        name = names[k]
        if isinstance(args[k], Array):
            (writes if info.params[k].mutable else reads).append(name)
            inputs.append(name)
        else:
            careful = f"{bind(converter(k, param.type))}({name})"
            inputs.append(values.shortcut(param.type, type(args[k]), name, careful))
    for key, var in kernel.uniforms:
        state, key = modules.owner(key)
        value = f"{bind(state.uniforms)}[{bind(key)}]"
        inputs.append(value if values.is_real(var.type) else f"bytes({value})")
    inputs += [f"bounds[{k}]" for k in range(3 * len(kernel.region))]

    give_up = f"return {bind(slow)}(bounds, {', '.join(names)})"
    pairs = [(a, b) for n, a in enumerate(writes) for b in writes[n + 1 :] + reads]
    overlap = " or ".join(f"{a}._low < {b}._high and {b}._low < {a}._high" for a, b in pairs)
    unlisted = [f"{a}._read is not mark" for a in reads]
    unlisted += [f"{a}._written is not mark" for a in writes]
    unlisted += [f"{a}._block.lazy == {WRITTEN}" for a in reads]
    unlisted += [f"{a}._block.lazy" for a in writes]
    run, arguments = bind(program), ", ".join(["q", *inputs])
    lists = f"{tuple_of(reads)}, {tuple_of(writes)}"
    body = [
        f"active = {bind(scope.current.get)}()",
        f"if active is None: q = {bind(backend.queue)}",
        *([f"elif active.recorder or active.profiles: {give_up}"] if slow else []),
        f"else: q = active.queues.get({bind(backend)}, {bind(backend.queue)})",
        *([f"if {overlap}: {give_up}"] if pairs and slow else []),
        "mark, reports = q.mark, q.reports",
        f"if {' or '.join(unlisted)}:",
        f"    results = q.using({lists}, {bind(partial)}({run}, {arguments}))",
        "else:",
        f"    results = {run}({arguments})",
        f"    if q.mark is not mark: q.note({lists})",
        *_blaming(source, reads, writes),
        *(
            [f"return {bind(finish)}(q, q, results, {tuple_of(reads)}, causes)"]
            if kernel.results
            else []
        ),
    ]
    enter: Callable[..., Any] = source.run(
        [f"def enter(bounds, {', '.join(names)}):", *indent(body)], "enter"
    )
    return enter
