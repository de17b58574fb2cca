"""The checker: from a syntax tree to typed IR.

It works by partial evaluation, which type checkers call elaboration. It runs a body as an
interpreter would, but on the compile-time values of `values.py`. What is known now, such as a
literal, a type or a `const` argument, is computed now. What is known only at run time becomes an IR
expression, and statements that use one are emitted. So generics, `const` parameters and inlining
need no pass of their own. Given `double=True`,

    kernel f(x: mut f32[n], double: const):
        for i in parallel(n):
            x[i] *= 1 + 1 if double else 1

emits a loop that multiplies by `f32(2.0)`, with no trace of the choice or of the addition.

Some facts are needed before the line that reveals them:

    total = 0
    for k in range(n):
        total += x[k]

On the first line, `total` looks like the literal 0. The third line shows that it changes in a loop,
and that it holds floats. The checker records each such fact as a hint (`hints.py`), throws away the
IR and the errors of that pass, and runs the body again. The pass that learns nothing new is the one
that counts: it declares `total` as a float variable. Hints only grow, so this ends.

The files are layers, listed in pyproject.toml. From the top:

- `declarations`, `kernels`, `modules`: whole files and kernels, which `dsl/program.py` asks for.
- `statements`, `loops`, `updates`: statements, with the reductions and scatters of parallel loops.
- `expressions`, `calls`, `parameters`, `indexing`: expressions, calls and annotations.
- `variables`, `arrays`, `places`, `scalars`, `promotion`, `extents`: operations on values.
- `context`, `frame`, `values`: the state, and the data.

The language is recursive: a call contains statements, which contain calls. A file that must call a
file above it does so through `cx.checker`, whose interface is `context.Checker`.
"""
