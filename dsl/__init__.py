"""What a program means, with no knowledge of any device.

A file goes through `syntax` (text to a tree), `checker` (the tree to `ir`) and `passes` (IR to IR,
with help from `analysis`). `program` drives these stages. The result goes to `interpreter`, or to
the code generator.
"""

import time

# The compiler's files are read after this moment. The disk cache asks if any has changed since.
IMPORTED_AT = time.time_ns()
