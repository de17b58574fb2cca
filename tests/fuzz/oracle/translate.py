"""Turns a program into Python.

A few words are replaced so that Python's parser takes the text. Then operators, subscripts and
assignments become calls of the other modules' functions, under names that start with `_`. Control
flow, scopes and the order of evaluation stay Python's own.
"""

import ast
import copy
import itertools
import re

_WORDS = [
    (r"^(kernel|def) (\w+)(\[.*?\])?\(", r"def \2("),
    (r"^struct (\w+).*:", r"@_struct\nclass \1:"),
    (r"^(const|uniform) ", ""),
    (r"\bmut ", "+"),
]
_TYPE_PARAMETERS = ("T", "U")
_FOLDED = {ast.Add: "_Add", ast.Sub: "_Add", ast.Mult: "_Mult"}


def translate(source):
    for pattern, replacement in _WORDS:
        source = re.sub(pattern, replacement, source, flags=re.MULTILINE)
    module = ast.parse(source)
    functions = [node for node in module.body if isinstance(node, ast.FunctionDef)]
    setters = {function.name for function in functions if _sets_its_argument(function)}
    reductions = {function.name for function in functions if function.decorator_list}
    lines = []
    for node in module.body:
        if isinstance(node, ast.FunctionDef):
            lines += _Function(node, setters, reductions).lines()
        elif isinstance(node, ast.AnnAssign):
            lines.append(f"{node.target.id} = {_text(node.value)}")
        else:
            lines.append(ast.unparse(node))
    return compile("\n".join(lines), "<oracle>", "exec")


def _sets_its_argument(function):
    """Whether the first parameter is a `mut` scalar. Its value is then returned, and stored."""
    first = function.args.args[0].annotation
    return isinstance(first, ast.UnaryOp) and isinstance(first.operand, ast.Name)


def _call(name, *args):
    return ast.Call(ast.Name(name), list(args), [])


def _operator(op):
    return f"_{type(op).__name__}"


class _Expressions(ast.NodeTransformer):
    def visit_BinOp(self, node):
        return _call(_operator(node.op), self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node):
        if isinstance(node.op, ast.Not) or isinstance(node.operand, ast.Constant):
            return self.generic_visit(node)
        return _call(_operator(node.op), self.visit(node.operand))

    def visit_Compare(self, node):
        pairs = itertools.pairwise(map(self.visit, [node.left, *node.comparators]))
        tests = [_call(_operator(op), *pair) for op, pair in zip(node.ops, pairs, strict=True)]
        return ast.BoolOp(ast.And(), tests) if tests[1:] else tests[0]

    def visit_Slice(self, node):
        parts = (node.lower, node.upper, node.step)
        return _call("_slice", *(self.visit(part or ast.Constant(None)) for part in parts))

    def visit_Subscript(self, node):
        return _call("_load", *self.place(node))

    visit_Attribute = visit_Subscript

    def visit_Call(self, node):
        if node.func.id.startswith("atomic_"):
            return _call(node.func.id, *self.place(node.args[0]), *map(self.visit, node.args[1:]))
        return self.generic_visit(node)

    def place(self, node):
        """The container and the key of an element or a field."""
        key = ast.Constant(node.attr) if isinstance(node, ast.Attribute) else self.visit(node.slice)
        return self.visit(node.value), key


def _text(node):
    """The Python for an expression. Transforming changes a tree, so this works on a copy."""
    return ast.unparse(_Expressions().visit(copy.deepcopy(node)))


def _place(node):
    """The first two arguments of `_load` for an element or a field."""
    return ", ".join(map(ast.unparse, _Expressions().place(copy.deepcopy(node))))


def _is_parallel(node):
    return isinstance(node, ast.For) and node.iter.func.id == "parallel"


def _indented(lines):
    return ["    " + line for line in lines]


def _result_type(node):
    """The argument of `_returned` for an annotation."""
    if isinstance(node, ast.Tuple):
        return f"({', '.join(map(_result_type, node.elts))},)"
    return f"[{node.value.id}]" if isinstance(node, ast.Subscript) else node.id


class _Function:
    """Writes the lines of one function. Each method is named for the statement that it takes."""

    def __init__(self, node, setters, reductions):
        self.node, self.setters, self.reductions = node, setters, reductions
        self.types = {}  # the annotation of each variable that has one
        self.assigned = set()  # the names so far
        self.folded = set()  # the names that enclosing loops reduce into, perhaps in a wider type
        self.numbers = itertools.count()

    def lines(self):
        node, start = self.node, []
        for param in node.args.args:
            start += self.parameter(param.arg, param.annotation)
            param.annotation = None
        head = [f"@{ast.unparse(decorator)}" for decorator in node.decorator_list]
        if not any("_size" in line for line in start):
            result = node.returns and node.returns.id
            head.append(f"@_elementwise({None if result in _TYPE_PARAMETERS else result})")
        head.append(f"def {node.name}({ast.unparse(node.args)}):")
        return head + _indented(start) + self.block([*node.body, ast.Return(None)])

    def parameter(self, name, type):
        self.assigned.add(name)
        type = type.operand if isinstance(type, ast.UnaryOp) else type
        if isinstance(type, ast.Subscript):
            sizes = type.slice.elts if isinstance(type.slice, ast.Tuple) else [type.slice]
            for axis, size in enumerate(sizes):
                if isinstance(size, ast.Name):
                    yield f"{size.id} = _size({name}, {axis})"
            if type.value.id not in _TYPE_PARAMETERS:
                yield f"{name} = _array_parameter({name}, {type.value.id})"
        elif type.id in _TYPE_PARAMETERS:
            yield f"{type.id} = _type_of({name})"
        elif type.id != "const":
            self.types[name] = type.id
            yield f"{name} = _converted({name}, {type.id})"

    def block(self, nodes):
        return _indented(
            line for node in nodes for line in getattr(self, type(node).__name__)(node)
        )

    def assign(self, target, value):
        if not isinstance(target, ast.Name):
            return f"_store({value}, {_place(target)})"
        self.assigned.add(target.id)
        if target.id in self.types and target.id not in self.folded:
            return f"{target.id} = _converted({value}, {self.types[target.id]})"
        return f"{target.id} = _bound({value})"

    def Assign(self, node):
        (target,) = node.targets
        if not isinstance(target, ast.Tuple):
            yield self.assign(target, _text(node.value))
            return
        # All of the right side is read first. Only a name can become a view.
        items = [f"_item{k}" for k in range(len(target.elts))]
        yield f"{', '.join(items)} = {_text(node.value)}"
        for item, part in zip(items, target.elts, strict=True):
            yield f"{item} = {'_bound' if isinstance(part, ast.Name) else '_snapshot'}({item})"
        yield from map(self.assign, target.elts, items)

    def AnnAssign(self, node):
        self.types[node.target.id] = ast.unparse(node.annotation)
        yield self.assign(node.target, _text(node.value))

    def AugAssign(self, node):
        target, op, value = node.target, _operator(node.op), _text(node.value)
        if not isinstance(target, ast.Name):
            yield f"_update({_place(target)}, {op}, {value})"
        elif target.id in self.types:
            yield self.assign(target, f"{op}({target.id}, {value})")
        else:
            yield f"{target.id} = _augmented({target.id}, {op}, {value})"

    def Expr(self, node):
        call, value = node.value, _text(node.value)
        yield self.assign(call.args[0], value) if call.func.id in self.setters else value

    def Return(self, node):
        if self.node.name in self.setters:
            yield f"return {self.node.args.args[0].arg}"
        elif node.value and self.node.returns:
            yield f"return _returned({_text(node.value)}, {_result_type(self.node.returns)})"
        else:
            yield f"return {node.value and _text(node.value)}"

    def Assert(self, node):
        yield f"assert {_text(node.test)}"

    def Pass(self, node):
        yield ast.unparse(node)

    Break = Continue = Pass

    def If(self, node):
        yield f"if {_text(node.test)}:"
        yield from self.block(node.body)
        if node.orelse:
            yield "else:"
            yield from self.block(node.orelse)

    def While(self, node):
        yield f"while {_text(node.test)}:"
        yield from self.block(node.body)

    def For(self, node):
        folds = {}
        if _is_parallel(node):
            inside = [inner for statement in node.body for inner in ast.walk(statement)]
            holds_loops = ast.Constant(any(map(_is_parallel, inside)))
            node.iter.keywords.append(ast.keyword("holds_loops", holds_loops))
            for name, op in dict(filter(None, map(self.reduced, inside))).items():
                folds[name] = f"_fold{next(self.numbers)}"
                yield f"{folds[name]} = _Fold({op}, {name})"
        yield f"for {ast.unparse(node.target)} in {_text(node.iter)}:"
        yield from _indented(f"{name} = {fold}.begin({name})" for name, fold in folds.items())
        outer, self.folded = self.folded, self.folded | set(folds)
        yield from self.block(node.body)
        self.folded = outer
        yield from (f"{name} = {fold}.end({name})" for name, fold in folds.items())

    def reduced(self, node):
        """The outer variable that a statement adds, multiplies or reduces into, and how."""
        match node:
            case ast.AugAssign(ast.Name(name), op):
                pass
            case ast.AugAssign(ast.Subscript(ast.Name(name)), op) if name in self.types:
                pass
            case ast.Assign([ast.Name(name)], ast.BinOp(ast.Name(left), op)) if left == name:
                pass
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name(op))) if op in self.reductions:
                pass
            case _:
                return None
        op = op if isinstance(op, str) else _FOLDED.get(type(op))
        return (name, op) if op and name in self.assigned else None
