"""Finds out which iterations of a parallel loop can touch the same element. It rewrites nothing.

`ownership` proves most loops free of races. For the others, `trials` looks for an example of a race
by running `rehearsal` at several sizes, and `races` words the error. `addresses` and `subscripts`
compare subscripts for the passes.
"""
