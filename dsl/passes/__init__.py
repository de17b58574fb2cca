"""Rewrites of the IR that are part of a program's meaning. `dsl.program` lists them in order.

The interpreter and the code generator both get their result, so the two cannot disagree on them.
"""
