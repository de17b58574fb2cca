"""Makes the kernels that `gk.jvp`, `gk.vjp` and `gk.grad` run, and lists the passes that do it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import ir, syntax
from ..ir import build, walk
from ..signature import Derivative
from ..types import I64, Fixed, has_floats, members
from . import activity, liveness, nodes, products
from .forward import Forward
from .nodes import Add, Name
from .normal import bits, folds, views
from .normal.scalars import Normaliser
from .reverse import jumps
from .reverse.adjoints import Adjoint
from .reverse.sweeps import Reverse
from .rules import Rules
from .sums.nests import without_collisions
from .writer import Index, Writer, is_float, part, shapes_of

_Output = ir.Expr | ir.Buffer


def _head(body: ir.Block) -> int:
    """How many statements at the start only name sizes and check them."""
    plain = (isinstance(s, ir.Let | ir.Check) and not walk.holds(s, ir.Load) for s in body)
    return next((k for k, is_plain in enumerate(plain) if not is_plain), len(body))


def _shape(param: ir.Buffer, head: ir.Block) -> Index:
    """A parameter's shape in the kernel's own terms, so that its loops and new ones can fuse."""
    named: dict[ir.Expr, ir.Expr] = {}
    for stmt in head:
        match stmt:
            case ir.Let(var=size, value=ir.Dim() as extent):
                named.setdefault(extent, size)
            case ir.Check(condition=ir.Op(name="eq", args=(ir.Dim() as extent, other))):
                if stmt.failure.kind != "assert" and isinstance(other, ir.Var | ir.Const):
                    named.setdefault(extent, other)
    extents = (ir.Dim(I64, param, axis) for axis in range(param.rank))
    return tuple(named.get(extent, extent) for extent in extents)


def derive(
    kernel: ir.Kernel, source: syntax.Definition, steps: Sequence[Derivative], rules: Rules
) -> ir.Kernel:
    """Takes the kernel that the checker made of `source` through the steps."""
    params = (param for param in source.params if not param.const)
    mutable = [k for k, param in enumerate(params) if param.mutable]
    # The checker puts the results at the kernel's name, but an error should name the `return`.
    count = max(len(kernel.body) - len(kernel.results), 0)
    last = (
        replace(stmt, span=source.body[-1].span) if stmt.span == kernel.span else stmt
        for stmt in kernel.body[count:]
    )
    kernel = replace(kernel, body=products.without_markers((*kernel.body[:count], *last)))
    for step in steps[1:]:
        if step.mode in ("grad", "value_and_grad"):
            _require_scalar(kernel, step)
    kernel = _with_outputs(kernel, mutable)
    for k, step in enumerate(steps[1:], 2):
        kernel = _differentiate(kernel, step, rules, smooth=k < len(steps))
    return kernel


def _require_scalar(kernel: ir.Kernel, step: Derivative) -> None:
    match kernel.results:
        case [ir.Expr(type=type)] if is_float(type) and not kernel.returns_tuple:
            return
        case [ir.Expr(type=type)] if not kernel.returns_tuple:
            found = str(type)
        case _:
            found = (
                "a tuple" if kernel.returns_tuple else "an array" if kernel.results else "nothing"
            )
    raise TypeError(
        f"gk.{step.mode} needs a kernel that returns one real float, but {kernel.name}() returns "
        f"{found}; gk.vjp takes any outputs"
    )


def _with_outputs(kernel: ir.Kernel, mutable: Sequence[int]) -> ir.Kernel:
    """A kernel that works on copies of the parameters at these positions, and returns them too."""
    head, writer = kernel.body[: _head(kernel.body)], Writer(kernel.span)
    copies: dict[Any, ir.Buffer] = {}
    for param in (kernel.params[k] for k in mutable):
        assert isinstance(param, ir.Buffer)
        copies[param] = replace(param)
        writer.copy(copies[param], param, _shape(param, head))

    def change(node: Any) -> Any:
        if isinstance(node, ir.Dim):
            return node
        return (
            copies.get(node, node)
            if isinstance(node, ir.Buffer)
            else walk.map_children(node, change)
        )

    rest, results = walk.map_children((kernel.body[len(head) :], kernel.results), change)
    results += tuple(copies.values())
    body = (*head, *writer.out, *rest)
    return replace(kernel, body=body, results=results, returns_tuple=True)


@dataclass
class _Normal:
    """A kernel in normal form. Each output is a constant, a variable or an array."""

    body: ir.Block
    outputs: list[_Output]
    active: set[Name]
    shapes: dict[ir.Buffer, Index]


def _normal(kernel: ir.Kernel, inputs: list[Name], wanted: Sequence[int], rules: Rules) -> _Normal:
    """Only the outputs at the positions in `wanted` need a derivative."""

    def needed(outputs: Sequence[_Output]) -> list[Name]:
        return list(walk.names([outputs[k] for k in wanted]))

    body = views.without_views(kernel)
    body = folds.only_sums(body, kernel, activity.active(body, inputs, needed(kernel.results)))
    normaliser = Normaliser(body, inputs, rules, kernel.span)
    normaliser.statements(body)
    outputs = [r if isinstance(r, ir.Buffer) else normaliser.result(r) for r in kernel.results]
    body = tuple(normaliser.out)
    bits.check(body, inputs, needed(outputs))
    active = activity.active(body, inputs, needed(outputs))
    folds.refuse_races(body, active)
    shapes = shapes_of(body, ())
    shapes |= {p: _shape(p, body[: _head(body)]) for p in kernel.params if isinstance(p, ir.Buffer)}
    return _Normal(body, outputs, active, shapes)


def _finished(
    kernel: ir.Kernel,
    params: Sequence[Name],
    body: Sequence[ir.Stmt],
    results: Sequence[_Output],
    replay: bool = False,
) -> ir.Kernel:
    block = nodes.without_rules(tuple(body))
    block = nodes.plain(liveness.prune(block, walk.names(results), replay=replay)[0])
    all_params = (*kernel.params, *params)
    return replace(kernel, params=all_params, body=block, results=(*results,), as_written=None)


def _require_shape(writer: Writer, given: ir.Buffer, shape: Index, what: str) -> None:
    def spelled(count: int) -> list[str]:
        return [", "] * (count - 1)

    rank, extents = given.rank, [ir.Dim(I64, given, axis) for axis in range(given.rank)]
    pieces = (f"{what} has shape (", *spelled(rank), "), but must have (", *spelled(rank), ")")
    assert writer.span is not None
    for extent, wanted in zip(extents, shape, strict=True):
        failure = ir.Failure("value", pieces, writer.span)
        writer.emit(ir.Check(build.op("eq", extent, wanted), failure, (*extents, *shape)))


def _differentiate(
    kernel: ir.Kernel, derivative: Derivative, rules: Rules, *, smooth: bool
) -> ir.Kernel:
    """With `smooth`, the result can be differentiated again."""
    inputs = [kernel.params[k] for k in derivative.inputs]
    for param in inputs:
        if not has_floats(param.type):
            raise TypeError(
                f"{kernel.name}(): {param.name!r} holds no floats, so it has no derivative"
            )
    if derivative.mode == "jvp":
        return _forward(kernel, inputs, rules)
    return _reverse(kernel, inputs, derivative, rules, smooth)


def _forward(kernel: ir.Kernel, inputs: list[Name], rules: Rules) -> ir.Kernel:
    """It takes a tangent for each input, and gives the outputs followed by their tangents."""
    normal = _normal(kernel, inputs, range(len(kernel.results)), rules)
    given = {param: replace(param, name=f"d_{param.name}") for param in inputs}
    forward = Forward(normal.active, given, kernel.span)
    head = _head(normal.body)
    forward.statements(normal.body[:head])
    for param, tangent in given.items():
        if isinstance(param, ir.Buffer) and isinstance(tangent, ir.Buffer):
            _require_shape(forward, tangent, normal.shapes[param], f"the tangent of `{param.name}`")
    forward.statements(normal.body[head:])
    tangents: list[_Output] = []
    for output in normal.outputs:
        if isinstance(output, ir.Expr):
            tangents.append(forward.tangent(output))
        elif output in normal.active:
            tangents.append(forward.tangents[output])
        else:
            tangents.append(blank := replace(output))
            forward.zeros(blank, normal.shapes[output])
    return _finished(kernel, list(given.values()), forward.out, [*normal.outputs, *tangents])


def _reverse(
    kernel: ir.Kernel, inputs: list[Name], derivative: Derivative, rules: Rules, smooth: bool
) -> ir.Kernel:
    """It takes the memory limit, and for "vjp" then the cotangents. It gives the gradients."""
    seeded = derivative.outputs if derivative.mode == "vjp" else (0,)
    normal = _normal(kernel, inputs, seeded, rules)
    body, limit = jumps.without_jumps(normal.body), ir.Var(I64, "memory_limit")
    reverse = Reverse(body, normal.shapes, normal.active, rules.library, smooth, kernel.span)
    params: list[Name] = [limit]
    opened: list[Name] = []
    with reverse.block() as seeds:
        for k in seeded:
            output = normal.outputs[k]
            if derivative.mode == "vjp":
                params.append(_seed(reverse, output, k, opened))
            else:
                assert isinstance(output, ir.Expr)
                reverse.add(output, Adjoint(build.const(output.type, 1)))
    in_memory = [p for p in inputs if isinstance(p, ir.Buffer) or members(p.type)]
    forward, backward = reverse.sweep(body, set(), opened=opened, inputs=in_memory)
    with reverse.block() as end:
        results: list[_Output] = [
            reverse.memory[p] if p in in_memory else reverse.current(p)  # type: ignore[arg-type]
            for p in inputs
        ]
    if derivative.mode == "value_and_grad":
        results.insert(0, normal.outputs[0])
    share = ir.Let(reverse.limit, build.op("floordiv", limit, max(len(reverse.limited), 1)))
    whole = (share, *forward, *seeds, *backward, *end)
    # For "vjp", the call that gave the outputs has reported all that the forward sweep would.
    again = derivative.mode == "vjp"
    whole = liveness.prune(whole, walk.names(results), replay=again)[0]
    return _finished(kernel, params, without_collisions(whole), results, again)


def local_gradient(kernel: ir.Kernel, rules: Rules) -> tuple[ir.Block, ir.Expr]:
    """Code for the gradient by the first parameter, of a kernel that has only values.

    Its loops are reversed as in a parallel iteration, so its arrays have constant sizes.
    """
    first = kernel.params[0]
    assert isinstance(first, ir.Var)
    normal = _normal(kernel, [first], (0,), rules)
    body, (output,) = jumps.without_jumps(normal.body), normal.outputs
    assert isinstance(output, ir.Expr)
    reverse = Reverse(body, {}, normal.active, rules.library, True, kernel.span)
    with reverse.block(ir.Nest((), body)) as end:
        reverse.add(output, Adjoint(build.const(output.type, 1)))
        tables = [first] if members(first.type) else []
        forward, backward = reverse.sweep(body, set(), inputs=tables)
        slope = reverse.memory_of(first) if tables else reverse.current(first)
        slope = reverse.without_signed_zeros(slope)
    whole = liveness.prune((*forward, *backward, *end), walk.names(slope), replay=False)[0]
    return nodes.plain(whole), slope


def _seed(reverse: Reverse, output: _Output, position: int, opened: list[Name]) -> Name:
    """Starts an output's adjoint from its cotangent, and gives the parameter for that."""
    type, name, what = output.type, f"cotangent{position}", f"cotangent {position}"
    if isinstance(output, ir.Buffer):
        given = ir.Buffer(name, type, output.rank)
        _require_shape(reverse, given, reverse.shapes[output], what)
        reverse.copy(reverse.memory_of(output), given, reverse.shapes[output])
        opened.append(output)
        return given
    shape = tuple(map(build.index, type.shape)) if isinstance(type, Fixed) else ()
    given = ir.Buffer(name, ir.element_of(type), len(shape))
    _require_shape(reverse, given, shape, what)

    def scalar(path: ir.Path) -> ir.Expr:
        index = tuple(key for key in path[: len(shape)] if isinstance(key, ir.Expr))
        return part(ir.Load(given.type, given, index), path[len(shape) :])

    def add(path: ir.Path) -> None:
        assert isinstance(output, ir.Var)
        if is_float(scalar(path).type):
            reverse.emit(Add(reverse.memory_of(output), scalar(path), path))

    if isinstance(output, ir.Var) and output in reverse.active:
        if members(type):
            reverse.open(output)
            opened.append(output)
            reverse.scalars(type, add)
        else:
            reverse.add(output, Adjoint(reverse.let(scalar(()), name)))
    return given
