"""The one order in which a reduction combines its iterations, on every device.

Float addition is not associative, so devices give the same bits only if they agree on an order.
Iterations are numbered row-major and padded with the identity. Then:

1. They are folded into runs. For a commutative operator they are cut into blocks of `STEPS *
   LANES`. In each block, lane `l` folds iterations `l`, `l + LANES`, `l + 2 * LANES`, ... from left
   to right, and that is one run. Runs are numbered by block, then by lane. For any other operator
   each iteration is a run of its own.
2. Runs combine in a balanced tree of neighbours: (0, 1), (2, 3), ..., then those pairs, and so on.

With 2 lanes and 2 steps, the sum of x0 to x7 would have two blocks and four runs:

    ((x0 + x2) + (x1 + x3)) + ((x4 + x6) + (x5 + x7))

Lanes let a warp or a vector unit read neighbouring elements. Any aligned power-of-two stretch of
runs is a whole subtree, so a schedule may divide the work at any such boundary and get the same
bits.
"""

LANES = 128
STEPS = 8
BLOCK = LANES * STEPS

# A matrix product has orders of its own, which these sizes choose between. See `checker.products`.
SHORT_SUM = 32  # up to this many terms, one thread adds them all
FEW_ELEMENTS = 32  # a result with up to this many elements a matrix is not tiled
LEAST_TILED = 2**17  # nor is a product with fewer multiplications than this
ENOUGH_TILES = 512  # this many tiles of 64 by 64 keep any device busy
LEAST_STRETCH = 256
