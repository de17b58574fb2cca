"""The numbers that a schedule is free to choose, as one value.

A choice affects speed alone: a kernel gives the same bits under any `Choices`. So the order of a
reduction (`dsl.ir.order`) is not here, and nor are a device's limits (`Target`). Lowering makes a
group smaller than its choice where a limit demands it.

A size in nodes counts the nodes of the IR, as a rough measure of the amount of code.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from .target import Target


@dataclass(frozen=True)
class Choices:
    """The defaults suit any GPU. To vary one, use `replace(Choices.usual(target), threads=128)`."""

    # The middle end
    specialise_share: int = 16  # it starts at this share of `Target.tuned_from`: a sixteenth
    small_size: int = 32  # the largest size or stride that becomes a constant, and is unrolled
    short_nest: int = 16  # the most iterations of an inner parallel loop that one thread takes
    written_out_nodes: int = 6000  # the most code that unrolling may write out in one site
    copied_nodes: int = 2500  # the largest loop that gets a second copy, for its checks
    narrows_conversions: bool = True  # whether a loop gets a 32-bit path for `a[int(x)]`

    # Threads in a group, on a GPU. Each is rounded to a power of two.
    threads: int = 256  # the usual number
    heavy_threads: int = 64  # for a map that is not light, so that few iterations fill the device
    column_threads: int = 128  # for a reduction down columns
    unknown_length_threads: int = 64  # for an inner parallel loop whose length the host lacks
    # For a long reduction: in its first stage, and in the stage that joins the partial results.
    # None means `threads`.
    long_reduction_threads: tuple[int, int] | None = None

    # The iterations that one thread takes in a map, on a GPU
    light_nodes: int = 1200  # a body up to this size is light: bound by memory, not by arithmetic
    pack_bytes: int = 16  # in one load or store: 1, 2, 4, 8 or 16
    stencil_rows: int = 4  # for a stencil that reuses its loads along one outer axis
    stencil_box: tuple[int, int] = (2, 4)  # planes and rows, if it reuses them along two
    plain_rows: int = 4  # with no reuse: to share a reduction's tree, or to overlap narrow loads
    rows_from: int = 64  # a thread takes several rows from this many times `Target.tuned_from`
    tile_words: int = 80  # the most 32-bit registers that a tile's elements may fill
    tile_nodes: int = 12000  # the largest that a tile may be once it is unrolled
    window_reach: int = 8  # accesses further apart than this many elements do not share a window

    stencil_reach: int = 4  # a stencil is wide if its ends lie this far apart along an outer axis
    stencil_words: int = 176  # the most registers that a wide stencil's loads may fill
    stencil_packs: int = 32  # a wide stencil's group is a box that is this many threads wide

    # Tiles for iterations that each run a sequential loop
    jam: tuple[int, int, int] = (4, 4, 4)  # a thread's rows and lanes, and the turns at a time
    jam_threads: int = 256  # the fewest threads for each multiprocessor that must be left
    tile_bytes: int = 256  # the most that a thread's iterations keep from one turn to the next
    product_nodes: int = 300  # the largest loop whose operands go through shared memory
    # A thread's rows and columns in such a loop, and the turns at a time, largest first.
    product_tiles: tuple[tuple[tuple[int, int], int], ...] = (
        ((8, 8), 8),
        ((8, 4), 8),
        ((4, 4), 16),
    )
    tiles_reductions: bool = True  # whether a parallel reduction of that shape is tiled too
    transposed_side: int = 64  # of the square that a group transposes

    # Rows of uneven length, on a GPU
    stages_terms: bool = True  # whether a group works out the terms of its rows' loops at all
    staged_terms: int = 4  # that each thread works out at a time: a power of two
    fetches_early: bool = True  # whether they do so while the previous terms are still in use
    cached_bytes: int = 32768  # terms that all rows share are left to the cache up to this size
    staged_bytes: int = 20 * 1024  # the most shared memory for them
    squad_threads: int = 4  # that take an inner parallel loop of up to 128 iterations
    # For each class of longer ones: the length above which it starts, and the threads in a group.
    long_rows: tuple[tuple[int, int], ...] = ((128, 32), (2048, 1024))

    # Reductions, on a GPU
    one_group: int = 16384  # up to this many iterations are quicker in one group than in two stages
    most_partials: int = 16384  # partial results that teams leave for a second stage
    most_tile_partials: int = 32768  # the same, when the first stage is scheduled as a map
    column_width: int = 4  # the most columns that one thread reduces: a power of two
    column_threads_per_unit: int = 2048  # threads that keep one multiprocessor busy
    unroll_parts: bool = False  # whether to unroll the loop that joins each part of a team's round
    register_levels: int = 6  # the deepest stack of subtrees that stays in registers
    register_level_bytes: int = 16  # the largest level that such a stack may have

    # Nested parallel loops, on a GPU
    bundled_warps: int = 8  # groups of one warp that are started as one group
    light_turns: int = 8  # iterations of a long and light inner loop that each thread takes
    unrolled_turns: int = 16  # up to this many iterations for each thread, the loop may be unrolled
    held_bytes: int = 8  # bytes for each iteration, in all the rows that stay in registers

    # The CPU schedule
    chunks_per_core: int = 8  # several, so that a slow core does not hold up the others
    least_chunk: int = 16384  # short iterations that are worth waking a core for
    cpu_columns: int = 256  # columns that one thread reduces together
    strip: int = 256  # subscripts of a scatter that are worked out at a time
    unrolled_lane_nodes: int = 100  # the largest body of a reduction whose lanes are unrolled
    vector_calls: int = 32  # the most calls of helpers that are inlined to vectorise one loop

    # Storage
    private_bytes: int = 2048  # the largest array that a thread keeps in private memory
    register_bytes: int = 512  # the most of one array that a thread keeps in registers
    unrolled_nodes: int = 0  # how large a loop over such an array may grow by being unrolled
    scratch_bytes: int = 2**30  # the aim for a launch's arrays in scratch: fewer groups start
    copy_lengths: tuple[int, ...] = (1024, 8192)  # the sizes of private copies, in rising order
    # Whether a warp adds up its own terms of a float scatter first. None leaves it to a rule.
    combines_scatters: bool | None = None
    copy_turns: int = 8  # units of work for each GPU thread, so that the copies are merged seldom

    # Loops
    groups_per_unit: int = 8  # groups to launch for each multiprocessor, when they loop over work
    unroll: int = 4  # turns at a time, for an unrolled loop whose length is not a constant

    def __post_init__(self) -> None:
        # Lowering knows an address only modulo 16, and the machine's wide accesses are aligned.
        if self.pack_bytes not in (1, 2, 4, 8, 16) or self.column_width.bit_count() != 1:
            raise ValueError("pack_bytes (up to 16) and column_width must be powers of two")

    @staticmethod
    def usual(target: Target) -> Choices:
        """What lowering uses unless it is given other choices."""
        # Unrolling is off by default, since it only slows the compiler of a CPU that runs the GPU
        # schedule.
        choices = Choices()
        if target.tuning == "nvidia":
            # A reduction streams fastest if each warp takes one block, so that all the warps read
            # near one another. That takes large groups.
            choices = Choices(
                long_reduction_threads=(512, 1024), unroll_parts=True, unrolled_nodes=2**18
            )
        if target.schedule == "cpu":
            return replace(
                choices,
                private_bytes=65536,
                unrolled_nodes=2**11,
                jam=(2, 32, 1),
                jam_threads=8,
                tile_bytes=1024,
            )
        return choices
