"""Removes the bounds checks that cannot fail, and narrows integers to 32 bits where they fit.

The pass walks the code once, in order. It keeps the true value of each integer as a polynomial, and
tells `ranges.Ranges` what each loop and each test implies. At a subscript, it tries to prove `0 <=
index` and `index < extent`. For example:

    kernel gather(x: f32[n], k: i32[m], y: mut f32[m]):
        for i in parallel(m):
            y[i] = x[k[i]] + x[i]

- `y[i]` and `k[i]` are in bounds, because the loop gives `0 <= i < m`.
- `x[i]` is in bounds if `m <= n`. The host knows both, so it is asked, and the answer joins the
  variant's guard.
- Nothing is known of the value of `k[i]`. That check stays, as a test and a `low.Report`.

The same bounds serve three more ends:

- On a GPU, `i`, `m` and `n` become i32, once the host has said that the sizes are small.
- Arithmetic that cannot wrap is marked `exact`, so later passes and the C compiler may reorder it.
  A result that may wrap is not a polynomial of its operands, so it becomes a new unknown (an atom).
- Some operations get cheaper forms: see `cheaper` and `common.singles`.
"""

from __future__ import annotations

from ....dsl import ir
from ....dsl.ir import walk
from ....dsl.ir.effects import accesses
from ....dsl.types import is_integer
from ...common.footprint import Pairs
from ..facts import Facts
from .conditions import NEGATED
from .expressions import Expressions
from .integers import Integers
from .statements import Statements


def prove(
    body: ir.Block, facts: Facts, overlapping: Pairs, *, narrow: bool, index_limit: int | None
) -> ir.Block:
    """Rewrites `body`. Integers become i32 only if `narrow` is set.

    `index_limit` is the first bound to try on the host's integers, or None if the launch is too
    large for it.
    """
    expressions = Expressions(Integers(body, facts, overlapping), narrow=narrow)
    for var in _index_variables(body):
        if facts.is_host(var) and is_integer(var.type):
            expressions.bound_host(var, index_limit)
    return Statements(expressions).block(body)


def _index_variables(body: ir.Block) -> list[ir.Var]:
    """The variables on which subscripts, sizes and the bounds of loops depend.

    The host is asked only about these. Otherwise a value such as a random seed would choose between
    variants.
    """
    roots: list[object] = [access.index for access in accesses(body)]
    for node in walk.find(body, (ir.InBounds, ir.Axis, ir.Alloc, ir.View, ir.For)):
        roots.append((node.start, node.stop, node.step) if isinstance(node, ir.For) else node)
    found = walk.names(roots)
    for let in reversed(list(walk.find(body, ir.Let))):
        if let.var in found:
            found.update(walk.names(let.value))
    for test in walk.find(body, ir.Op):
        if test.name in NEGATED and any(
            arg in found for arg in test.args if isinstance(arg, ir.Var)
        ):
            found.update({arg: None for arg in test.args if isinstance(arg, ir.Var)})
    return [name for name in found if isinstance(name, ir.Var)]
