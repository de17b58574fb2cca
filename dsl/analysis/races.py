"""Reports the races that are compile errors, and decides if one array may be passed twice."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from .. import ir
from ..errors import Diagnostic
from ..ir import effects, walk
from ..ir.poly import Poly
from ..span import Span
from .ownership import Definitions, Sharing, doubtful_loops, mentions
from .trials import Race, find_collisions, find_races


def check_races(kernel: ir.Kernel, loops: Sequence[Sharing]) -> list[Diagnostic]:
    """Errors for the races that happen whatever the data, the sizes and the arguments.

    `loops` is the result of `doubtful_loops` for the kernel's body.
    """
    found: dict[Span, Diagnostic] = {}
    for race in find_races(kernel, [loop for loop in loops if not loop.library]):
        span = race.write.span or kernel.span
        assert span is not None
        found.setdefault(span, _diagnostic(span, race))
    return list(found.values())


def collisions(
    kernel: ir.Kernel, spans: Collection[Span | None], *, with_reads: bool = False
) -> set[Span | None]:
    """The `spans` whose writes may reach the same element as another iteration's write.

    With `with_reads`, it looks for another iteration's read on the same line instead.
    """
    loops = doubtful_loops(kernel.body, all_updates=True)
    return find_collisions(kernel, loops, spans, with_reads)


def _diagnostic(span: Span, race: Race) -> Diagnostic:
    write, other = race.write, race.other
    name, where = write.array.name, f" on line {other.span.line}" if other.span else ""
    does, also_does = effects.verb(write.access), effects.verb(other.access)
    if (write.span, does) == (other.span, also_does):
        message = f"race: several iterations write the same element of '{name}'"
        example = f"iterations ({race.first}) and ({race.second}) both write {race.element}"
        help = (
            "give each iteration its own element, or combine the values with +=, min or max; "
            "an array made inside the loop is private to each iteration"
        )
    else:
        message = (
            f"race: one iteration {does} an element of '{name}' that another {also_does}{where}"
        )
        example = (
            f"iteration ({race.first}) {does} {race.element}, and ({race.second}) {also_does} it"
        )
        help = "write to a second array, or use a sequential loop: for ... in range(...)"
    sizes = f"with {race.sizes}, " if race.sizes else ""
    return Diagnostic(span, f"{message}: {sizes}{example}", help)


# One array passed for two parameters


def touches_own_element(kernel: ir.Kernel, buffer: ir.Buffer) -> bool:
    """Whether, in every nest that writes `buffer`, each iteration keeps to its own elements.

    All of a nest's accesses must use the same subscripts. If the nest holds other nests, only the
    subscripts that tell its iterations apart must agree, and the inner nests must pass the test
    too.
    """
    if buffer not in effects.written(kernel.body):
        return True
    if any(view.source is buffer for view in walk.find(kernel.body, ir.View)):
        return False
    known = Definitions(kernel.body)
    return all(
        _keeps_apart(nest, buffer, known)
        for nest in walk.find(kernel.body, ir.Nest)
        if buffer in effects.written(nest)
    )


def _keeps_apart(nest: ir.Nest, buffer: ir.Buffer, known: Definitions) -> bool:
    rows = {
        tuple(known.subscript(access, axis) for axis in range(buffer.rank))
        for access in effects.accesses(nest.body)
        if access.buffer is buffer
    }
    if len(rows) > 1 and not walk.holds(nest.body, ir.Nest):
        return False
    if nest.serial:
        return True
    varying = set(walk.bound(nest))
    counts: dict[ir.Expr, Poly] = {a.var: known.count(a) for a in walk.find(nest, ir.Axis)}
    own: set[ir.Expr] = {axis.var for axis in nest.axes}
    strides: dict[ir.Expr, Poly] = {}  # the step of each axis's loop, which is never 0
    for axis, let in zip(nest.axes, effects.loop_indices(nest), strict=True):
        if line := known.poly(let.value).split(axis.var):
            strides[axis.var] = line[0]

    def decided(subscript: Poly) -> tuple[Poly, frozenset[ir.Expr]] | None:
        """The subscript without inner nests' axes, and the nest's axes that it determines."""
        slopes, rest = {}, subscript
        for atom in subscript.atoms:
            if atom in counts and (line := rest.split(atom)):
                slopes[atom], rest = line
        if any(mentions(poly, varying) for poly in (rest, *slopes.values())):
            return None
        match sorted(slopes, key=lambda axis: slopes[axis] == 1):
            case [only] if only in own:
                distinct = bool(slopes[only].constant) or slopes[only] == strides.get(only)
            case [high, low] if high in own and slopes[low] == 1:
                spare = (slopes[high] - counts[low]).constant
                distinct = spare is not None and spare >= 0
            case _:
                distinct = False
        outer = sum((slopes[a] * Poly.atom(a) for a in slopes if a in own), rest)
        return (outer, frozenset(own & slopes.keys())) if distinct else None

    open_axes = {axis for axis in own if counts[axis] != 1}
    for column in zip(*rows, strict=True):
        answers = {decided(subscript) for subscript in column}
        if len(answers) == 1 and (answer := answers.pop()):
            open_axes -= answer[1]
    return not open_axes
