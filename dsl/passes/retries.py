"""Makes atomic the statements from a read of a scalar to a later write of it.

A device does this with compare-and-swap, which repeats the computation whenever another iteration
changed the scalar first. But the statements may have other effects, which must happen only once:

    old = a[k]
    v = x[i] * 2
    if v > old:
        a[k] = v
        won[i] = True

So they are rearranged into three parts.

1. The statements that do not depend on the scalar, here `v = x[i] * 2`, move ahead.
2. An `Update` holds a copy of just the statements that compute the new value, here `v if v > old
   else old`. Only this part is repeated.
3. The original statements follow. They see the value that the update replaced, and no longer write
   the scalar. Here they set `won[i]`.

An update that is a sum, a minimum or the like becomes a `Scatter` instead, if nothing else needs
the old value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from .. import ir
from ..analysis.addresses import Addresses
from ..ir import build, effects, scoping, walk
from ..ir.effects import Access, Write
from ..ir.scoping import Name, header
from ..span import Span
from ..types import BOOL, Scalar, is_integer

_LABELLED = (ir.For, ir.Loop, ir.Scope)


class NotAtomicError(Exception):
    """The statements cannot be expressed as one `Update`."""


def _prints(tree: object) -> bool:
    return walk.holds(walk.with_functions(tree), ir.Print)


def _silent(block: ir.Block) -> ir.Block:
    """The block with no `Print`, in it or in the functions that it calls."""
    quiet: dict[ir.Function, ir.Function] = {}

    def change(node: Any) -> Any:
        if isinstance(node, ir.Call):
            return replace(node, function=quiet[node.function])
        return () if isinstance(node, ir.Print) else node

    for function in walk.functions(block):
        body = walk.rewrite(function.body, change) if _prints(function.body) else None
        quiet[function] = function if body is None else replace(function, body=body)
    return walk.rewrite(block, change) if _prints(block) else block


def _sets(tree: object) -> set[Name]:
    views = (view.buffer for view in walk.find(tree, ir.View))
    return {*walk.bound(tree), *views, *(assign.var for assign in walk.find(tree, ir.Assign))}


def _target(stmt: ir.Stmt) -> Name | None:
    """The name that a statement sets, if setting it is the statement's purpose."""
    if isinstance(stmt, ir.Let | ir.Assign | ir.Fold):
        return stmt.var
    if isinstance(stmt, ir.Declare):
        return stmt.name
    return stmt.buffer if isinstance(stmt, ir.Alloc | ir.Store | ir.Scatter) else None


def _pruned(block: ir.Block, wanted: set[Name], keep: Callable[[ir.Stmt], bool]) -> ir.Block:
    """Drops statements that only set local names, unless `wanted` needs them or `keep` holds."""
    local, needed = set(walk.bound(block)), set(wanted)

    def sweep(block: ir.Block) -> ir.Block:
        kept = []
        for stmt in reversed(block):
            blocks = {key: sweep(inner) for key, inner in scoping.blocks_of(stmt).items()}
            target, own = _target(stmt), header(stmt)
            if isinstance(stmt, ir.Nest):
                useful = any(reduction.var in needed for reduction in stmt.reductions)
            else:
                useful = not blocks and (target not in local or target in needed)
            if useful or any(blocks.values()) or keep(own):
                needed.update(walk.names(own))
                kept.append(scoping.with_blocks(stmt, blocks))
        return tuple(reversed(kept))

    while True:
        known, result = len(needed), sweep(block)
        if len(needed) == known:
            return result


def _reached(tree: ir.Node, condition: ir.Expr) -> Iterator[tuple[ir.Load, ir.Expr]]:
    """The loads of a simple statement in order, each with the condition under which it happens."""
    if isinstance(tree, ir.Select):
        yield from _reached(tree.condition, condition)
        for side, test in ((tree.then, tree.condition), (tree.otherwise, _not(tree.condition))):
            yield from _reached(side, build.all_of([condition, test]))
        return
    for child in walk.children(tree):
        yield from _reached(child, condition)
    if isinstance(tree, ir.Load):
        yield tree, condition


def _not(condition: ir.Expr) -> ir.Expr:
    return build.op("not", condition)


class ReadModifyWrite:
    """The statements of one block, from a read of a scalar to `write`.

    The `Update` copies each outer variable that it assigns, perhaps before the variable has a
    value. Such variables are added to `preset`, so that the caller can initialise them where they
    are declared.
    """

    def __init__(self, write: Write, addresses: Addresses, preset: set[ir.Var]) -> None:
        self.write, self.addresses, self.preset = write, addresses, preset
        self.old = ir.Var(write.value.type, "old")

    def is_own(self, node: object) -> bool:
        """Whether this is a plain access or a scatter that reaches exactly the scalar."""
        if not isinstance(node, ir.Load | ir.Store | ir.Scatter):
            return False
        return self.addresses.covers(node, self.write) and self.addresses.covers(self.write, node)

    def _is_write(self, node: object) -> bool:
        return isinstance(node, Write) and self.is_own(node)

    def _others(self, tree: object) -> list[Access]:
        """The accesses that may reach the scalar, but are not known to."""
        near = (a for a in effects.accesses(tree) if self.addresses.may_meet(a, self.write))
        return [access for access in near if not self.is_own(access)]

    def _clash(self, a: object, b: object) -> bool:
        """Whether a write in either tree may reach the same scalar as an access in the other."""
        return any(
            self.addresses.may_meet(x, y) and not isinstance(x, ir.Load)
            for first, second in ((a, b), (b, a))
            for x in effects.accesses(first)
            for y in effects.accesses(second)
        )

    def _parted(self, stmts: ir.Block) -> tuple[ir.Block, ir.Block]:
        """The statements that can run before the scalar is read, and the others."""
        ahead: list[ir.Stmt] = []
        rest: list[ir.Stmt] = []
        sets: set[Name] = set()
        uses: set[Name] = set()
        for k, stmt in enumerate(stmts):
            names = walk.names(stmt)
            tied = not (sets.isdisjoint(names) and uses.isdisjoint(_sets(stmt)))
            jumps, own = effects.jumps_out(stmt), any(map(self.is_own, effects.accesses(stmt)))
            if not (own or tied or (jumps and rest) or self._clash(stmt, rest)):
                ahead.append(stmt)
            elif jumps or walk.holds(stmt, ir.Check) or _prints(stmt):
                return tuple(ahead), (*rest, *stmts[k:])
            else:
                rest.append(stmt)
                sets |= _sets(stmt)
                uses.update(names)
        return tuple(ahead), tuple(rest)

    def _anchor(self, stmts: ir.Block) -> tuple[Access, ir.Expr]:
        """An access whose subscripts are valid before `stmts`, and the condition for making it."""
        *before, last = stmts
        if isinstance(last, ir.Store | ir.Scatter) and not effects.jumps_out(stmts):
            where = last.index, last.path, last.guard
            if _sets(before).isdisjoint(walk.names(where)) and not self._clash(where, before):
                if not any(map(self.is_own, effects.accesses(where))):
                    return last, build.TRUE
        for load, condition in _reached(header(stmts[0]), build.TRUE):
            if self.is_own(load) and not _prints(condition):
                return load, condition
        raise NotAtomicError

    def _through(self, stmts: ir.Block, cell: ir.Var) -> ir.Block:
        """The statements with a variable in place of the scalar."""

        def change(node: Any) -> Any:
            if not self.is_own(node):
                return node
            if isinstance(node, ir.Load):
                return cell
            scatters = isinstance(node, ir.Scatter)
            value = build.op(node.op, cell, node.value) if scatters else node.value
            return ir.Assign(cell, value, span=node.span)

        return walk.rewrite(stmts, change)

    def _attempt(self, stmts: ir.Block, cell: ir.Var) -> ir.Block:
        """The part to repeat: the statements that compute `cell`, without other effects."""
        local, label = set(walk.bound(stmts)), ir.Label("decided")
        labels = {getattr(stmt, "label", None) for stmt in walk.find(stmts, _LABELLED)}

        def change(node: Any) -> Any:
            if isinstance(node, ir.Break | ir.Continue) and node.label not in labels:
                return ir.Break(label, span=node.span)
            outward = isinstance(node, Write | ir.Fold) and _target(node) not in local
            return () if outward or isinstance(node, ir.Atomic | ir.Update | ir.Print) else node

        body = walk.rewrite(stmts, change)
        assigned = (assign.var for assign in walk.find(body, ir.Assign))
        copies = {var: replace(var) for var in assigned if var not in local and var is not cell}
        start = [s for v, copy in copies.items() for s in (ir.Declare(copy), ir.Assign(copy, v))]
        body = scoping.leave_early(label, walk.substitute(body, copies), self.write.span)
        body = _pruned((*start, *body), {cell}, lambda _: False)
        outward = [a for a in effects.accesses(stmts) if a.buffer not in local]
        loads = list(walk.find(body, ir.Load))
        if self._clash(loads, outward) or not local.isdisjoint(walk.free(body)):
            raise NotAtomicError
        if any(not nest.serial for nest in walk.find(body, ir.Nest)):
            raise NotAtomicError
        self.preset.update(copies)
        return body

    def _check_order(self, stmts: ir.Block) -> None:
        """Refuses statements that may read the scalar another way after writing it.

        The `Update` does all its reads before its write, so the original statements must do so too.
        """
        writes = list(filter(self._is_write, walk.walk(stmts)))
        if walk.holds(stmts, ir.View) or any(self._writes(n) for n in walk.find(stmts, ir.Nest)):
            raise NotAtomicError
        nodes = list(walk.walk(stmts))
        first = next(k for k, node in enumerate(nodes) if node is writes[0])
        later = [n for n in nodes[first + walk.size(writes[0]) :] if isinstance(n, ir.Load)]
        loops = [loop for loop in walk.find(stmts, (ir.For, ir.Loop)) if self._writes(loop)]
        if self._others((later, loops)):
            raise NotAtomicError

    def _writes(self, tree: object) -> bool:
        return any(map(self.is_own, walk.find(tree, (ir.Store, ir.Scatter))))

    def sunk(self, stmts: ir.Block) -> ir.Stmt | None:
        """Moves the later statements into both branches of a first `If`, if only one branch reads.

        That branch then holds both the read and the write, as needed for
        `if k >= 0 and v > a[k]: a[k] = v`.
        """
        first, *rest = stmts
        if not isinstance(first, ir.If) or not rest or walk.holds(rest, ir.Nest, *_LABELLED):
            return None
        blocks = scoping.blocks_of(first)
        reads = [key for key in blocks if any(map(self.is_own, walk.find(blocks[key], ir.Load)))]
        if len(reads) != 1:
            return None
        tails = {key: tuple(rest) if key in reads else walk.fresh(tuple(rest)) for key in blocks}
        return scoping.with_blocks(first, {key: blocks[key] + tails[key] for key in blocks})

    def indivisible(self, stmts: ir.Block, live: set[Name], apart: ir.Expr) -> ir.Block:
        """The atomic form of `stmts`. `live` has the names that later statements use.

        If `apart` holds at run time, no other iteration updates the scalar, and the plain form runs
        instead.
        """
        ahead, rest = self._parted(stmts)
        self._check_order(rest)
        anchor, made = self._anchor(rest)
        cell, span = ir.Var(self.old.type, "new"), self.write.span
        through = self._through(rest, cell)
        start = ir.Declare(cell, span=span), ir.Assign(cell, self.old, span=span)
        attempt = self._attempt(through, cell)
        copied = _sets(attempt)

        def keep(stmt: ir.Stmt) -> bool:
            return _prints(stmt) or (_target(stmt) not in copied and build.can_fail(stmt))

        *before, last = through
        if isinstance(last, ir.Assign) and last.var is cell:  # nothing reads `cell` after it
            last = ir.Let(unused := replace(cell), last.value, span=span)
            copied.add(unused)
        after = _pruned((*start, *before, last), live, keep)
        if self._others(after):
            raise NotAtomicError
        match attempt:
            case (*lets, ir.Assign(value=value) as last) if last.var is cell and _all_lets(lets):
                body, result = walk.substitute((tuple(lets), value), {cell: self.old})
            case _:
                body, result = (*start, *attempt), cell
        *work, new = walk.fresh(_silent((*body, ir.Let(ir.Var(cell.type, "new"), result))))
        assert isinstance(new, ir.Let)
        place = anchor.buffer, anchor.index, tuple(work), new.value, anchor.path, anchor.guard
        update = ir.Update(self.old, *place, span=span)
        native = None if self.old in walk.names(after) else as_scatters(update)
        atomic = (*(native or (update,)), *after)
        # The plain write loses its span, which keeps `atomics` from converting it again.
        plain = walk.rewrite(rest, lambda n: replace(n, span=None) if self._is_write(n) else n)
        return (*ahead, *_either(build.any_of([apart, _not(made)]), plain, atomic, live, span))


def _all_lets(stmts: Sequence[ir.Stmt]) -> bool:
    return all(isinstance(stmt, ir.Let) for stmt in stmts)


def _either(
    condition: ir.Expr, then: ir.Block, otherwise: ir.Block, live: set[Name], span: Span | None
) -> ir.Block:
    """An `If` over two blocks that bind the same names. The `live` names stay in scope after it."""
    if condition == build.FALSE:
        return otherwise
    lets = [let.var for let in then if isinstance(let, ir.Let) and let.var in live]
    if not live.isdisjoint(set(walk.bound(then)) - set(lets)):
        raise NotAtomicError

    def branch(block: ir.Block) -> ir.Block:
        own = {var: replace(var) for var in lets}
        results = (ir.Assign(var, value, span=span) for var, value in own.items())
        return (*walk.fresh(block, own), *results)

    choice = ir.If(condition, branch(then), branch(otherwise), span=span)
    return (*(ir.Declare(var, span=span) for var in lets), choice)


def chain(update: ir.Update) -> list[tuple[str, ir.Expr]] | None:
    """The operations that lead from the old value to the new, each with its other operand.

    `(old + x) - y` gives `[("add", x), ("add", -y)]`. The result is None if the update is not such
    a chain. Sums and products may pass through a wider type of the same kind, and their operands
    then have that type.
    """
    if not _all_lets(update.body):
        return None
    lets = {let.var: let.value for let in walk.find(update.body, ir.Let)}
    tied = {update.var, *lets}
    links: list[tuple[str, ir.Expr]] = []
    value, widened = update.value, False
    while value is not update.var:
        if isinstance(value, ir.Var) and value in lets:
            value = lets[value]
            continue
        if not isinstance(value, ir.Op):
            return None
        if value.name == "cast":
            value, widened = value.args[0], True
            if not _contains(value.type, update.var.type):
                return None
            continue
        sides = [not tied.isdisjoint(walk.names(arg)) for arg in value.args]
        if sides not in ([True, False], [False, True]) or (value.name == "sub" and sides[1]):
            return None
        name, operand = value.name, value.args[sides[0]]
        links.append(("add", build.op("neg", operand)) if name == "sub" else (name, operand))
        value = value.args[sides[1]]
    return None if widened and any(n not in ("add", "mul") for n, _ in links) else links[::-1]


def _contains(wide: object, narrow: object) -> bool:
    if not (isinstance(wide, Scalar) and isinstance(narrow, Scalar)) or BOOL in (wide, narrow):
        return False
    return is_integer(wide) == is_integer(narrow) and wide.bits >= narrow.bits


def as_scatters(update: ir.Update) -> ir.Block | None:
    """The update as scatters, if it can be. A float sum keeps one for each term, to round alike."""
    links, type = chain(update), update.var.type
    names = {name for name, _ in links or ()}
    if not links or len(names) > 1 or not names <= {"add", "min", "max", "and", "or", "xor"}:
        return None
    [name], operands = names, [build.cast(operand, type) for _, operand in links]
    if is_integer(type) or name != "add":
        operands = [reduce(lambda a, b: build.op(name, a, b), operands)]
    lets = [ir.Let(ir.Var(type, "term"), operand, span=update.span) for operand in operands]
    first = ir.Scatter(update.buffer, update.index, lets[0].var, name, update.path, update.guard)
    return (*lets, *(replace(first, value=let.var, span=update.span) for let in lets))
