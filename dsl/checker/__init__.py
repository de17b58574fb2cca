"""From syntax to typed IR.

The checker is an elaborator. It evaluates the syntax tree to the compile-time values of `values`
and emits IR on the way, so generics and `const` parameters need no pass of their own. A fact that
is only learnt further down a body is a hint, and the body is run again until its hints are stable.
"""
