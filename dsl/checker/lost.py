"""Refuses a statement that looks as if it changes an array, but has no effect.

    y = y * 2       # rebinds the name, and leaves the caller's `mut` array as it was
    p = y[i]
    p.a = 1         # changes a copy

Each is fine if the name is read later. If it never is, the line can only be a mistake.
"""

from __future__ import annotations

from .. import ir, syntax
from ..types import Scalar
from . import ordering, parameters
from .context import Context
from .values import Array, Def, Local, Value


def views_rebound(cx: Context, node: syntax.Assign) -> list[str]:
    """Before an assignment: the names it rebinds that are `mut` arrays or views of other arrays."""
    names = (name.id for target in node.targets for name in syntax.target_names(target))
    return [name for name in names if _is_window(cx, name)]


def _is_window(cx: Context, name: str) -> bool:
    local = cx.frame.lookup(name)
    array = local.value if isinstance(local, Local) else None
    if not isinstance(array, Array) or not array.is_view or array.copies:
        return False
    assert isinstance(array.root, ir.Buffer)
    storage = cx.storage[array.root]
    own = storage.handle or (array.whole and (storage.allocated or array.root.name == name))
    return name in cx.frame.history.writable or not (own or array.read_only)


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
            cx.frame.history.copied.pop(item.id, None)
            if isinstance(source, syntax.Name | syntax.Subscript | syntax.Attribute):
                cx.frame.history.copied[item.id] = source
            is_view = isinstance(given, Array) and given.is_view and bool(given.name)
            if item.id in windows and not _is_read_later(cx, item.id, writes_count=is_view):
                unread.append((item.id, is_view))
        # Allow a swap to leave one name unread, and the last of several swaps to leave both.
        again = not cx.frame.history.rebound.isdisjoint(windows)
        cx.frame.history.rebound.update(windows)
        for name, is_view in unread:
            if not is_view or (len(unread) == len(pairs) and not again):
                message = f"this only rebinds the name `{name}`, which is never read again"
                raise cx.error(message, f"to write to the array, assign to `{name}[...]`")


def after_change(cx: Context, target: syntax.Expr) -> None:
    """After a statement has changed `target` in place."""
    root = _root(target)
    local = cx.frame.lookup(root.id) if root and root.id in cx.frame.history.copied else None
    if not isinstance(local, Local) or isinstance(local.type, Scalar):
        return
    is_copy = local.type is not None or (isinstance(local.value, Array) and local.value.copies)
    if is_copy and not _is_read_later(cx, local.name, writes_count=False):
        name, source = local.name, cx.frame.history.copied[local.name].text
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
            if _reads(stmt, name, writes_count) or _passes_on(cx, stmt, name):
                return True
            can_end = can_end and not any(isinstance(n, syntax.Jump) for n in syntax.walk(stmt))
            if (
                can_end
                and isinstance(stmt, syntax.Assign)
                and not parameters.mentions(stmt.value, name)
            ):
                if any(n.id == name for t in stmt.targets for n in syntax.target_names(t)):
                    return False
        return None

    for depth, (block, position) in enumerate(reversed(cx.frame.history.position)):
        if depth and isinstance(loop := block[position], syntax.For | syntax.While):
            before = can_end
            tested = isinstance(loop, syntax.While) and parameters.mentions(loop.condition, name)
            if (tested and not _only_changes(loop, name)) or outcome(loop.body):
                return True
            can_end = before
        if (found := outcome(block[position + 1 :])) is not None:
            return found
    return False


def _passes_on(cx: Context, stmt: syntax.Stmt, name: str) -> bool:
    """Whether a statement gives the name to a helper that writes to an argument."""
    calls = (node for node in syntax.walk(stmt) if isinstance(node, syntax.Call))
    return any(parameters.mentions(call, name) and ordering.has_effects(cx, call) for call in calls)


def _reads(stmt: syntax.Stmt, name: str, writes_count: bool) -> bool:
    """Whether a statement uses the name's value for anything but updating that same name.

    A store through the name, as in `y[0] = 1`, counts as a use only if `writes_count`.
    """
    if not parameters.mentions(stmt, name) or (not writes_count and _only_changes(stmt, name)):
        return False
    match stmt:
        case syntax.If():
            tests, blocks = zip(*stmt.branches, strict=True)
            inner = [node for block in (*blocks, stmt.otherwise) for node in block]
        case syntax.For(over=header) | syntax.While(condition=header):
            tests, inner = (header,), list(stmt.body)
        case syntax.Assign():
            targets = [item for target in stmt.targets for item in _items(target)]
            plain = [t for t in targets if isinstance(t, syntax.Name) or not writes_count]
            roots = {id(_root(target)) for target in plain}
            names = (node for node in syntax.walk(stmt) if isinstance(node, syntax.Name))
            return any(node.id == name and id(node) not in roots for node in names)
        case _:
            return True
    return parameters.mentions(tests, name) or any(
        _reads(node, name, writes_count) for node in inner
    )


def _only_changes(stmt: syntax.Stmt, name: str) -> bool:
    """Whether all that a statement does is change the name's own value."""
    match stmt:
        case syntax.Assign() | syntax.Augmented():
            targets = stmt.targets if isinstance(stmt, syntax.Assign) else (stmt.target,)
            roots = [_root(item) for target in targets for item in _items(target)]
            return all(root is not None and root.id == name for root in roots)
        case syntax.If():
            blocks = (*(block for _, block in stmt.branches), stmt.otherwise)
            return all(_only_changes(node, name) for block in blocks for node in block)
        case syntax.For() | syntax.While():
            return all(_only_changes(node, name) for node in stmt.body)
    return False


def _items(target: syntax.Expr) -> list[syntax.Expr]:
    if not isinstance(target, syntax.Tuple):
        return [target]
    return [part for item in target.items for part in _items(item)]
