"""Shrinks a program's text while it still fails.

It drops statements, and replaces an expression by one of its operands. Such a replacement can bring
in a race that the original did not have, so read the shrunk program before trusting it.
"""

import ast


def _depth(line):
    return len(line) - len(line.lstrip(" "))


def _without_statements(lines, at):
    end = at + 1
    while end < len(lines) and _depth(lines[end]) > _depth(lines[at]):
        end += 1
    yield lines[:at] + lines[end:]
    if lines[at].strip() != "pass" and _depth(lines[at]):
        yield [*lines[:at], " " * _depth(lines[at]) + "pass", *lines[end:]]
    if end > at + 1 and _depth(lines[at]):
        yield lines[:at] + [line[4:] for line in lines[at + 1 : end]] + lines[end:]


def _with_operands(lines, at):
    text = lines[at].strip()
    try:
        tree = ast.parse(text + " pass" * text.endswith(":"))
    except SyntaxError:
        return
    for node in ast.walk(tree):
        if not isinstance(node, ast.expr) or isinstance(getattr(node, "ctx", None), ast.Store):
            continue
        parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        if isinstance(node, ast.Call):
            parts = node.args
        elif isinstance(node, ast.Subscript | ast.Tuple | ast.Slice):
            parts = []
        simpler = [f"({ast.unparse(part)})" for part in parts]
        for new in ["1", *simpler] if parts or isinstance(node, ast.Subscript) else []:
            changed = text[: node.col_offset] + new + text[node.end_col_offset :]
            if len(changed) < len(text):
                yield [*lines[:at], " " * _depth(lines[at]) + changed, *lines[at + 1 :]]


def reduce(source, fails):
    lines, tried = [line for line in source.splitlines() if line], set()

    def still_fails(candidate):
        text = "\n".join(candidate) + "\n"
        return text not in tried and not tried.add(text) and fails(text)

    for smaller in (_without_statements, _with_operands, _without_statements):
        at = len(lines) - 1
        while at >= 0:
            found = next(filter(still_fails, smaller(lines, at)), None)
            lines = found or lines
            at = min(at if found else at - 1, len(lines) - 1)
    return "\n".join(lines) + "\n"
