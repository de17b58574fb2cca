"""Checking a kernel for one set of argument types."""

from __future__ import annotations

from collections.abc import Sequence

from .. import ir
from ..ir import scoping, walk
from ..ir.limits import MOST_AXES
from ..signature import Argument, ArrayArg, ConstArg, ValueArg
from ..span import Span
from ..types import I64, Scalar, Type, is_untyped, with_width
from . import arrays, calls, constants, parameters, promotion
from .context import Context, World
from .loose import Weak
from .precision import DType
from .records import Storage
from .values import Array, Def, Value

_MOST_REPEATED = 2_000_000  # nodes


def parameter_array(cx: Context, buffer: ir.Buffer, dtype: DType) -> Array:
    shape = tuple(ir.Dim(I64, buffer, axis) for axis in range(buffer.rank))
    cx.storage[buffer] = Storage(shape, cx.root, None)
    return arrays.over(buffer, shape, dtype, buffer.name)


def _results(cx: Context, value: Value) -> list[ir.Expr | ir.Buffer]:
    """The kernel's results. An array is copied unless it is all of a buffer made by the kernel."""
    results: list[ir.Expr | ir.Buffer] = []
    for item in () if value is None else value if isinstance(value, tuple) else (value,):
        if isinstance(item, tuple):
            raise cx.error("a kernel cannot return a tuple inside a tuple")
        if not isinstance(item, Array):
            results.append(cx.let(promotion.typed(cx, item), "result"))
            continue
        storage = cx.storage[item.root] if isinstance(item.root, ir.Buffer) else None
        own = storage and storage.allocated and storage.block.home is cx.root
        if not (own and item.whole) or item.root in results:
            item = arrays.materialise(cx, item, "result")
        assert isinstance(item.root, ir.Buffer)
        if is_untyped(item.root.type):  # the caller's dtype must not depend on the kernel's body
            cx.revisions.widths.setdefault(item.root, with_width(item.root.type))
        results.append(item.root)
    return results


def _region_axis(cx: Context, name: str) -> tuple[ir.Var, ir.Var, ir.Var]:
    start, stop, step = (cx.variable(I64, f"{name}_{part}") for part in ("start", "stop", "step"))
    return start, stop, step


def _check_region(cx: Context, name: str, body: ir.Block, rank: int) -> None:
    loops = [nest for nest in walk.find(body, ir.Nest) if nest.axes[0] in cx.inputs.outermost]
    if len(loops) != 1:
        raise ValueError(
            "a region needs a kernel with exactly one outermost parallel loop, "
            f"but `{name}` has {len(loops)}"
        )
    if len(loops[0].axes) != rank:
        raise ValueError(
            f"the region has rank {rank}, but the parallel loop of `{name}` "
            f"has rank {len(loops[0].axes)}"
        )


def check_size(cx: Context, kernel: ir.Kernel) -> None:
    """Refuses a kernel that is huge once every call is expanded, as device compilers do."""
    sizes: dict[ir.Function, int] = {}
    written = 0

    def measure(name: str, span: Span | None, block: ir.Block) -> int:
        nonlocal written
        written += (own := walk.size(block))
        size = own + sum(sizes[call.function] for call in walk.find(block, ir.Call))
        if size - written > _MOST_REPEATED:
            message = (
                f"`{name}` is past the limit of {_MOST_REPEATED:,} operations "
                "once the helpers that it calls are written out"
            )
            raise cx.error(message, "a loop is written out only once", span)
        return size

    for function in walk.functions(kernel.body):
        sizes[function] = measure(function.name, function.span, function.body)
    measure(kernel.name, None, kernel.body)


def elaborate(
    world: World, kernel: Def, args: Sequence[Argument], region_rank: int | None
) -> tuple[ir.Kernel, dict[ir.Buffer, Type]]:
    """The kernel's IR before any pass, and the element types that its untyped arrays must have."""
    node = kernel.node
    cx = world.context(kernel.module, node)
    params: dict[int, ir.Var | ir.Buffer] = {}
    values: dict[str, Value] = {}

    def untyped(position: int, kind: type) -> Weak:
        """A Python number becomes a variable of whichever type it meets."""

        def at(type: Scalar) -> ir.Expr:
            var = params[position] = cx.variable(type, node.params[position].name, cx.root)
            return var

        return Weak(kind, at)

    for k, (param, arg) in enumerate(zip(node.params, args, strict=True)):
        if isinstance(arg, ConstArg) != param.const:
            raise TypeError(
                f"the argument `{param.name}` of `{node.name}` must be {param.annotation.text}"
            )
        if isinstance(arg, ConstArg):
            values[param.name] = constants.from_python(
                world.context(kernel.module, node), arg.value
            )
        elif isinstance(arg, ArrayArg):
            if arg.rank > MOST_AXES:
                raise ValueError(
                    f"`{param.name}` has {arg.rank} axes, past the limit of {MOST_AXES} axes"
                )
            own = ir.Buffer(param.name, arg.type, arg.rank)
            buffer = params[k] = own if arg.same_as is None else params[arg.same_as]
            assert isinstance(buffer, ir.Buffer)
            values[param.name] = parameter_array(cx, buffer, buffer.type)
        elif not isinstance(arg, ValueArg):
            raise TypeError(f"{arg} is no type of an argument")
        elif isinstance(arg.type, type):
            values[param.name] = untyped(k, arg.type)
        else:
            values[param.name] = params[k] = cx.variable(arg.type, param.name)
    if region_rank is not None:
        cx.inputs.region = tuple(_region_axis(cx, f"region{axis}") for axis in range(region_rank))
        cx.known.sizes |= {var for axis in cx.inputs.region for var in axis}

    spans = {param.name: param.span for param in node.params}
    signature = parameters.match(cx, kernel, values, spans, from_python=True)
    value = calls.inline(cx, kernel, signature)
    results = tuple(_results(cx, value))
    body = scoping.tidy(tuple(cx.block.stmts), results)
    if region_rank is not None:
        _check_region(cx, node.name, body, region_rank)
    mentioned = walk.names((body, results)) if cx.inputs.uniforms else {}
    uniforms = tuple((u.key, var) for u, var in cx.inputs.uniforms.items() if var in mentioned)
    result = ir.Kernel(
        node.name,
        tuple(params[k] for k in sorted(params)),
        body,
        results,
        isinstance(value, tuple),
        uniforms,
        cx.inputs.region,
        node.span,
    )
    return result, cx.revisions.widths
