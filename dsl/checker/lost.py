"""Refuses a change that the user takes to reach an array, but that goes nowhere.

    y = y * 2       # rebinds the name, and leaves the caller's `mut` array as it was
    p = y[i]
    p.a = 1         # changes a copy

Each is fine if the name is read later. If it never is, the line can only be a mistake.
"""

from __future__ import annotations

from collections.abc import Iterator

from .. import ir, syntax
from ..types import Scalar
from . import variables
from .context import Context
from .values import Array, Def, Value


def views_rebound(cx: Context, node: syntax.Assign) -> list[str]:
    """Before an assignment: the names that it rebinds, and that are windows on other arrays."""
    names = (name.id for target in node.targets for name in syntax.target_names(target))
    return [name for name in names if _is_window(cx, name)]


def _is_window(cx: Context, name: str) -> bool:
    local = cx.frame.lookup(name)
    array = local.value if isinstance(local, variables.Local) else None
    if not isinstance(array, Array) or not array.is_view or array.copies:
        return False
    assert isinstance(array.root, ir.Buffer)
    storage = cx.storage[array.root]
    own = storage.handle or (array.whole and (storage.allocated or array.root.name == name))
    return name in cx.frame.writable or not (own or array.read_only)


def after_assignment(cx: Context, node: syntax.Assign, value: Value, windows: list[str]) -> None:
    for target in node.targets:
        pairs = [(target, node.value, value)]
        if isinstance(target, syntax.Tuple):
            sources = node.value.items if isinstance(node.value, syntax.Tuple) else None
            values = value if isinstance(value, tuple) else [value] * len(target.items)
            pairs = [*zip(target.items, sources or [node.value] * len(values), values, strict=True)]
        unread = []
        for item, source, given in pairs:
            if not isinstance(item, syntax.Name):
                after_change(cx, item)
                continue
            cx.frame.copied.pop(item.id, None)
            if isinstance(source, syntax.Name | syntax.Subscript | syntax.Attribute):
                cx.frame.copied[item.id] = source
            is_view = isinstance(given, Array) and given.is_view and bool(given.name)
            if item.id in windows and not _is_read_later(cx, item.id, writes_count=is_view):
                unread.append((item.id, is_view))
        # `old, u = u, new` may well leave one name unused.
        for name, is_view in unread:
            if not is_view or len(unread) == len(pairs):
                message = f"this only rebinds the name `{name}`, which is never read again"
                raise cx.error(message, f"to write to the array, assign to `{name}[...]`")


def after_change(cx: Context, target: syntax.Expr) -> None:
    """After a statement has changed `target` in place."""
    root = _root(target)
    local = cx.frame.lookup(root.id) if root and root.id in cx.frame.copied else None
    if not isinstance(local, variables.Local) or isinstance(local.type, Scalar):
        return
    is_copy = local.type is not None or (isinstance(local.value, Array) and local.value.copies)
    if is_copy and not _is_read_later(cx, local.name, writes_count=False):
        name, source = local.name, cx.frame.copied[local.name].text
        message = f"`{name}` is a copy of `{source}`, and is never read after this changes it"
        raise cx.error(message, f"store it with `{source} = {name}`, or change `{source}` itself")


def after_call(cx: Context, node: syntax.Call, callee: Value) -> None:
    """After a statement that calls a helper, if all that the helper does is change one argument."""
    params = callee.node.params if isinstance(callee, Def) and not node.keywords else ()
    changed = [arg for arg, param in zip(node.args, params, strict=False) if param.mutable]
    if len(changed) == 1:
        after_change(cx, changed[0])


def _root(target: syntax.Expr) -> syntax.Name | None:
    while isinstance(target, syntax.Subscript | syntax.Attribute):
        target = target.value
    return target if isinstance(target, syntax.Name) else None


def _is_read_later(cx: Context, name: str, *, writes_count: bool) -> bool:
    """Whether some path from the present statement may read the name before it is assigned anew."""
    can_end = True  # no jump so far may have skipped an assignment

    def outcome(block: syntax.Block) -> bool | None:
        nonlocal can_end
        for stmt in block:
            if name in _reads(stmt, writes_count):
                return True
            can_end = can_end and not any(isinstance(n, syntax.Jump) for n in syntax.walk(stmt))
            targets = stmt.targets if isinstance(stmt, syntax.Assign) else ()
            if can_end and any(n.id == name for t in targets for n in syntax.target_names(t)):
                return False
        return None

    for depth, (block, position) in enumerate(reversed(cx.frame.position)):
        if depth and isinstance(loop := block[position], syntax.For | syntax.While):
            test = (
                (syntax.Evaluate(loop.span, loop.condition),) if hasattr(loop, "condition") else ()
            )
            before = can_end
            if outcome((*test, *loop.body)):
                return True
            can_end = before
        if (found := outcome(block[position + 1 :])) is not None:
            return found
    return False


def _reads(stmt: syntax.Stmt, writes_count: bool) -> Iterator[str]:
    """The names that a statement reads. Writing through a name reads it only if `writes_count`."""
    written = set()
    for node in syntax.walk(stmt):
        targets = list(node.targets) if isinstance(node, syntax.Assign) else []
        targets += [node.target] if isinstance(node, syntax.Augmented) and not writes_count else []
        for target in targets:
            if isinstance(target, syntax.Tuple):
                targets += target.items
            elif isinstance(target, syntax.Name) or not writes_count:
                written.add(id(_root(target)))
        if isinstance(node, syntax.Name) and id(node) not in written:
            yield node.id
