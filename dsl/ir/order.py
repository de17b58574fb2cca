"""The one order in which a reduction combines its iterations, on every device.

Iterations are numbered row-major and padded with the identity.

1. For a commutative operator they are cut into blocks of `STEPS * LANES`. In a block, lane `l`
   folds iterations `l`, `l + LANES`, `l + 2 * LANES`, ... left to right: a run. Runs are numbered
   by block, then by lane. For any other operator each iteration is a run of its own.
2. Runs combine in a balanced tree of neighbours: (0, 1), (2, 3), ..., then those pairs, and so on.

Lanes let a warp or a vector unit read neighbouring elements. Any aligned power-of-two stretch of
runs is a whole subtree, so a schedule may cut the work where it likes and get the same bits.
"""

LANES = 128
STEPS = 8
BLOCK = LANES * STEPS
