"""What a job is, and the means to make its inputs and its peer."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import gk
import numpy as np

HERE = Path(__file__).resolve().parent
Array = Any  # CuPy's beside a GPU, and NumPy's beside a CPU
Shape = int | tuple[int, ...]
Work = Callable[[], Any]


@dataclass
class Case:
    """A call of a kernel, and the same work done by its peer.

    gk gets copies of the arrays in `args`, so the peer may write the originals. The results are the
    arguments at the positions `out`, or with none of those, what the kernel returns. A peer that
    returns nothing has left its results in those arguments too.
    """

    kernel: Callable[..., Any]
    args: tuple[Any, ...]
    out: tuple[int, ...]
    peer: Work
    # Gives the right results in place of the peer, if that is slow to build or does other work.
    reference: Work | None = None
    # The error allowed in a float, over its own size plus the mean size. Integers must be equal.
    tolerance: float = 1e-4
    # The share of elements that may differ, where a rounding can tip a choice.
    outliers: float = 0
    # The arguments whose rows gk takes as structs, by position. CuPy has no arrays of structs.
    structs: dict[int, np.dtype] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    """`target` is the most that gk's time may be, over the peer's."""

    name: str
    make: Callable[[Bench], Case]
    peer: str = "plain CUDA"
    target: float | None = None
    # The same for a further device, over the first.
    portable: float | None = 1.15
    slow_to_build: bool = False


@dataclass
class Suite:
    """A set of jobs. `mean` and `worst` are the targets for its ratios."""

    name: str
    mean: float | None = None
    worst: float | None = None
    jobs: list[Job] = field(default_factory=list)

    def job(self, *args: Any, **options: Any) -> Callable[[Any], Any]:
        """A decorator that adds a job under its function's name."""

        def add(make: Callable[[Bench], Case]) -> Callable[[Bench], Case]:
            self.jobs.append(Job(make.__name__, make, *args, **options))
            return make

        return add


@functools.cache
def kernels(name: str, precision: str = "single") -> Any:
    return gk.load(HERE / f"{name}.gk", precision=precision)


@functools.cache
def cuda_module(name: str) -> Any:
    import cupy

    return cupy.RawModule(code=(HERE / f"{name}.cu").read_text())


def in_turn(*steps: Work) -> Work:
    def run() -> None:
        for step in steps:
            step()

    return run


def plain(source: str, name: str, threads: Shape, *args: Any) -> Work:
    """A launch of a kernel in a .cu file, with a thread for each index of a shape.

    The shape's last axis is x. Python's numbers go as `int` and `float`.
    """
    counts = (threads,) if isinstance(threads, int) else threads[::-1]
    block = (256,) if len(counts) == 1 else (32, 8, 1)[: len(counts)]
    grid = tuple(-(-count // width) for count, width in zip(counts, block, strict=True))
    narrow = {int: np.int32, float: np.float32}
    values = tuple(narrow[type(a)](a) if type(a) in narrow else a for a in args)
    function = functools.cache(lambda: cuda_module(source).get_function(name))
    return lambda: function()(grid, block, values)


def graph(work: Work, source: str) -> Work:
    """`work`, which launches kernels of a .cu file, as a CUDA graph."""

    @functools.cache
    def captured() -> Any:
        import cupy

        cuda_module(source).compile()  # not during the capture
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            work()
            return stream.end_capture()

    return lambda: captured().launch()


def on_torch(function: Callable[..., Any], *arrays: Array, compiled: bool = False) -> Work:
    """`function(torch, *tensors)`. PyTorch is not imported until the first call."""

    @functools.cache
    def built() -> Work:
        import torch

        def bound(*tensors: Any) -> Any:
            return function(torch, *tensors)

        run = torch.compile(bound, dynamic=False) if compiled else bound
        return functools.partial(run, *map(torch.from_dlpack, arrays))

    return lambda: built()()


class Bench:
    """Makes a job's inputs with the array module `xp`, for `scale` times the full work."""

    def __init__(self, xp: ModuleType, device: gk.Device, scale: float = 1) -> None:
        self.xp, self.device, self.scale = xp, device, scale
        self.rng = xp.random.default_rng(0)

    def size(self, full: int, power: int = 1) -> int:
        """A size to whose `power` the work is proportional."""
        return max(round(full * self.scale ** (1 / power)), min(full, 16))

    def uniform(self, shape: Shape, low: float = 0, high: float = 1, dtype: Any = "f4") -> Array:
        values = self.rng.random(shape, dtype=np.dtype(dtype).type)
        values *= high - low
        values += low
        return values

    def integers(self, shape: Shape, low: int, high: int, dtype: Any = "i4") -> Array:
        """From `low` up to, but not including, `high`."""
        values = self.uniform(shape, 0, high - low, "f8").astype(np.int32) % (high - low) + low
        return values.astype(dtype, copy=False)

    def zeros(self, shape: Shape, dtype: Any = "f4") -> Array:
        return self.xp.zeros(shape, dtype)

    def starts(self, lengths: Array) -> Array:
        """Where rows of these lengths start, and where the last one ends."""
        starts = self.zeros(len(lengths) + 1, "i4")
        starts[1:] = self.xp.cumsum(lengths)
        return starts

    def sparse(self, name: str = "") -> ModuleType:
        """SciPy's `sparse` or a module within it, or CuPy's counterpart."""
        package = "scipy" if self.xp is np else "cupyx.scipy"
        return importlib.import_module(f"{package}.sparse{name}")

    def csr(self, starts: Array, columns: Array, values: Array) -> Any:
        n = len(starts) - 1
        matrix = self.sparse().csr_matrix((values, columns, starts), shape=(n, n))
        # Or CuPy would sort and merge the entries, and multiply another matrix than gk does.
        matrix.has_canonical_format = True
        return matrix

    def to_gk(self, array: Array, device: gk.Device, struct: np.dtype | None = None) -> gk.Array:
        """A copy that gk owns."""
        if self.xp is not np and (device.backend != "cuda" or struct is not None):
            array = array.get()
        if struct is not None:
            array = array.view(struct)[:, 0]
        copy = gk.asarray(array, copy=True, device=device)
        device.synchronize()
        return copy

    def from_gk(self, array: gk.Array) -> Array:
        if array.dtype.names:
            return self.xp.asarray(np.asarray(array).view(np.float32).reshape(array.size, -1))
        if array.device.backend == "cuda" and array.ndim:
            # A copy, since gk orders each later use of an exported array against CuPy's stream.
            return self.xp.from_dlpack(gk.asarray(array, copy=True))
        return self.xp.asarray(np.asarray(array))

    def wait(self) -> None:
        """Waits for a peer."""
        if self.xp is not np:
            self.xp.cuda.runtime.deviceSynchronize()
        if self.device.backend != "cuda":
            self.device.synchronize()

    def release(self, devices: list[gk.Device]) -> None:
        """Gives back spare memory, since neither CuPy nor gk can use what the other has pooled."""
        if self.xp is np:
            return
        self.xp.get_default_memory_pool().free_all_blocks()
        free, total = self.xp.cuda.runtime.memGetInfo()
        if free < total / 2:
            for device in devices:
                # gk empties its pool before it refuses an allocation.
                with contextlib.suppress(gk.OutOfMemoryError):
                    gk.empty(2 * total, np.uint8, device=device)
