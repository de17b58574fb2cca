"""Makes float scatters independent of timing, for `math="reproducible"`.

Float addition rounds, so a sum depends on the order in which iterations arrive. Integer addition
does not. So each term is cut at fixed bit positions into bins, and each bin is summed as an
integer, in a limb of 64 bits. stdlib/_binned.gk has that arithmetic. For an array of f32,

    for i in parallel(n):
        a[key[i]] += x[i]

becomes, in outline,

    a_sums = zeros((m, 3), u64)
    for i in parallel(n):
        for limb in range(3):
            scatter_add_binned(a_sums[key[i], limb], binned_word(x[i], limb))
    for k in parallel(m):
        a[k] = binned_total(a[k], a_sums[k, 0], a_sums[k, 1], a_sums[k, 2], 0)

The loop's body still runs once, so it may do anything else as well. Scatters that cannot collide
become plain additions instead. This module decides where the sums go, and `bins` writes the code.

The array of sums usually exists only around its loop. But if the array takes part in a `View`,
other names may reach the same elements. Then every array of that family has lasting sums: they live
as long as the array, each view is repeated on them, and they are empty between loops.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from .. import ir
from ..analysis.races import touches_own_element
from ..analysis.subscripts import Numbering
from ..ir import build, effects, walk
from ..ir.effects import Access
from ..types import I64, has_floats
from .bins import Fields, Limbs
from .expand import Library

_Family = frozenset[ir.Buffer]


def bin_scatters(kernel: ir.Kernel, library: Library) -> ir.Kernel:
    if not _sums(kernel.body):
        return kernel
    binner = _Binner(kernel, library)
    body = walk.rewrite(binner.nests(kernel.body), binner.plain)
    start: list[ir.Stmt] = []
    for param in dict.fromkeys(kernel.params):
        if isinstance(param, ir.Buffer) and param in binner.lasting:
            start += binner.lasting[param].allocate(serial=False)
    body = (*start, *binner.declare(body, serial=False))
    return replace(kernel, body=body, as_written=kernel if binner.shapes else None)


def _is_sum(node: object) -> bool:
    return isinstance(node, ir.Scatter) and node.op == "add" and has_floats(node.value.type)


def _sums(tree: object) -> list[ir.Scatter]:
    return list(filter(_is_sum, walk.find(tree, ir.Scatter)))


def _numbering(body: ir.Block) -> Numbering:
    """A `Numbering` that treats a loop index with a variable step as if it were its axis.

    Loops under a region have such steps. A step is never 0, so the index still tells iterations
    apart.
    """
    plain = Numbering(body)
    axes = {}
    for nest in walk.find(body, ir.Nest):
        for axis, let in zip(nest.axes, effects.loop_indices(nest), strict=True):
            line = plain.poly(let.value).split(axis.var)
            if line and line[0].constant is None and not isinstance(axis.count, ir.Const):
                axes[let.var] = ir.Let(let.var, axis.var)
    return Numbering(walk.rewrite(body, lambda n: axes.get(n.var, n) if type(n) is ir.Let else n))


class _Binner:
    def __init__(self, kernel: ir.Kernel, library: Library) -> None:
        self.library, self.numbering = library, _numbering(kernel.body)
        self.sums = _sums(kernel.body)
        self.families = effects.families(kernel.body)
        self.params = kernel.params
        self.allocs = {alloc.buffer: alloc for alloc in walk.find(kernel.body, ir.Alloc)}
        self.shapes: dict[ir.Buffer, tuple[ir.Expr, ...]] = {}
        self.lasting: dict[ir.Buffer, Limbs] = {}

    def family(self, buffer: ir.Buffer) -> _Family:
        return self.families.get(buffer, frozenset({buffer}))

    def shape(self, buffer: ir.Buffer) -> tuple[ir.Expr, ...]:
        """The buffer's extents. Each unknown one is a new variable, which `declare` binds."""

        def extent(axis: int) -> ir.Expr:
            if buffer in self.params:
                return ir.Dim(I64, buffer, axis)
            given = self.allocs[buffer].shape[axis] if buffer in self.allocs else None
            return given if isinstance(given, ir.Const) else ir.Var(I64, f"{buffer.name}_size")

        return self.shapes.setdefault(buffer, tuple(map(extent, range(buffer.rank))))

    def fields(self, family: _Family) -> Fields:
        return Fields.of([scatter for scatter in self.sums if scatter.buffer in family])

    def collides(self, nest: ir.Nest, family: _Family) -> bool:
        """Whether two iterations, of this nest or of one inside it, may add to one element."""
        buffer, *others = {s.buffer for s in _sums(nest) if s.buffer in family}
        if others or buffer in set(walk.bound(nest)):
            return True
        if touches_own_element(ir.Kernel("", (), (nest,)), buffer):
            return False
        for loop in walk.find(nest, ir.Nest):
            own = [scatter for scatter in _sums(loop) if scatter.buffer is buffer]
            if own and not loop.serial:
                if not self.numbering.owned(loop.axes, own, set(walk.bound(loop))):
                    return True
        return False

    def nests(self, tree: Any) -> Any:
        """Puts each array's sums around the outermost nest whose iterations share the array."""
        if not isinstance(tree, ir.Nest) or tree.serial:
            return tree if isinstance(tree, ir.Expr) else walk.map_children(tree, self.nests)
        nest, before, after = tree, list[ir.Stmt](), list[ir.Stmt]()
        outside = [name for name in walk.free(nest) if isinstance(name, ir.Buffer)]
        for family in dict.fromkeys(self.family(scatter.buffer) for scatter in _sums(nest)):
            if family.isdisjoint(outside) or not self.collides(nest, family):
                continue
            if len(family) == 1:
                limbs = self.brief_limbs(nest, *family)
                binned = {limbs.array: limbs}
                before += limbs.allocate(serial=False, span=nest.span)
            else:
                binned = self.lasting_limbs(family)
            reached = effects.written([*_sums(nest), *walk.find(nest, ir.View)])
            for buffer in outside:
                if buffer in reached and buffer in family:
                    after += binned[buffer].finish(clear=len(family) > 1, span=nest.span)
            nest = _through(nest, binned)
        return (*before, walk.map_children(nest, self.nests), *after)

    def brief_limbs(self, nest: ir.Nest, buffer: ir.Buffer) -> Limbs:
        """Sums for one loop. They omit each axis on which all its scatters use one subscript."""
        inside = set(walk.bound(nest))
        columns = zip(*(s.index for s in _sums(nest) if s.buffer is buffer), strict=True)
        fixed = {
            axis: column[0]
            for axis, column in enumerate(columns)
            if len(set(column)) == 1
            and inside.isdisjoint(walk.names(column))
            and not walk.holds(column, ir.Load, ir.InBounds, ir.Call)
        }
        fields = Fields.of([scatter for scatter in _sums(nest) if scatter.buffer is buffer])
        return Limbs(buffer, self.shape(buffer), fields, self.library, fixed)

    def lasting_limbs(self, family: _Family) -> dict[ir.Buffer, Limbs]:
        for buffer in family - self.lasting.keys():
            fields = self.fields(family)
            self.lasting[buffer] = Limbs(buffer, self.shape(buffer), fields, self.library, {})
        return {buffer: self.lasting[buffer] for buffer in family}

    @staticmethod
    def plain(node: Any) -> Any:
        """Makes a float scatter a load and a store, as an atomic might flush subnormals."""
        return build.plain_update(node) if _is_sum(node) else node

    def declare(self, tree: Any, *, serial: bool) -> Any:
        """Binds the variables of `shape`, and gives lasting sums their storage and their views."""
        match tree:
            case ir.Expr():
                return tree
            case ir.Nest():
                inner = any(not nest.serial for nest in walk.find(tree.body, ir.Nest))
                serial = not inner
            case ir.Alloc() if tree.buffer in self.shapes:
                shape, limbs = self.shapes[tree.buffer], self.lasting.get(tree.buffer)
                lets = (ir.Let(size, extent) for size, extent in _unknown(shape, tree.shape))
                sums = limbs.allocate(serial=serial, span=tree.span) if limbs else ()
                return (*lets, replace(tree, shape=shape), *sums)
            case ir.Declare(name=ir.Buffer() as buffer) if buffer in self.lasting:
                sizes = [size for size in self.shapes[buffer] if isinstance(size, ir.Var)]
                return (tree, ir.Declare(self.lasting[buffer].sums), *map(ir.Declare, sizes))
            case ir.View() if tree.buffer in self.lasting:
                sums_view = self.lasting[tree.buffer].view(tree, self.lasting[tree.source])
                sizes_now = _unknown(self.shapes[tree.buffer], tree.shape)
                return (*(ir.Assign(*pair) for pair in sizes_now), sums_view, tree)
        return walk.map_children(tree, lambda child: self.declare(child, serial=serial))


def _unknown(sizes: Iterable[ir.Expr], extents: Iterable[ir.Expr]) -> list[tuple[ir.Var, ir.Expr]]:
    return [(s, e) for s, e in zip(sizes, extents, strict=True) if isinstance(s, ir.Var)]


def _through(nest: ir.Nest, binned: dict[ir.Buffer, Limbs]) -> ir.Nest:
    """Rewrites the nest's accesses to these arrays, so that they include the sums so far."""

    def change(node: Any) -> Any:
        if not isinstance(node, Access) or node.buffer not in binned:
            return node
        limbs = binned[node.buffer]
        if isinstance(node, ir.Load):
            return limbs.load(node)
        if isinstance(node, ir.Atomic | ir.Update):  # on a field with no float sums
            return node
        return limbs.add(node) if _is_sum(node) else limbs.write(node)

    return replace(nest, body=walk.rewrite(nest.body, change))
