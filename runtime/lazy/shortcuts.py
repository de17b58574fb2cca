"""Writes the Python that launches a fused kernel on a queue, with no loop over its arrays.

For `x * 2 + y` on matrices, whose windows are vectors, it is in essence:

    def make(w0, w1, w2, offset0, offset1, offset2):    # once for each plan
        def launch(q, shape, arrays, numbers):
            a0, a1 = arrays
            s0, = numbers
            a2 = q.temporary(float32, shape)
            w0.block, w0.address = a0.block, a0.address + offset0    # and so for w1 and w2
            q.using((a0, a1), (a2,), host_program, (q, w0, w1, w2, s0))
            return [a2]

A launch on a queue reads only its arguments' layouts, blocks and addresses, and keeps none. So it
is given the same stand-ins for the windows each time, which are pointed at that launch's arrays.
The backlog's lock keeps other threads from them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..calls.call import device_results
from ..calls.dispatch import Entrance
from ..core.array import Array
from ..dtypes import DType
from ..launch.pysource import Source, indent, tuple_of
from .nodes import Instruction
from .windows import Window

# Each gives the arrays that were written, and then the totals.
Launch = Callable[..., list[Array]]


@dataclass(frozen=True)
class Signature:
    """What a kernel is given. Its arrays are `given` ones, and then one for each of `fresh`."""

    given: int
    inputs: int  # how many of the first arrays are read
    written: Sequence[int]  # the given arrays that are written
    fresh: Sequence[DType]
    numbers: int
    totals: int


class Shortcuts:
    """The code for one kernel. `sources` has each window's array, if it takes windows."""

    def __init__(
        self,
        entrance: Entrance,
        signature: Signature,
        sources: Sequence[int],
        only: Instruction | None,
    ) -> None:
        source = Source()
        bind = source.bind
        arrays = [f"a{k}" for k in range(signature.given + len(signature.fresh))]
        given, fresh = arrays[: signature.given], arrays[signature.given :]
        numbers = [f"s{k}" for k in range(signature.numbers)]
        writes = [arrays[k] for k in signature.written] + fresh
        stand_ins = [f"w{k}" for k in range(len(sources))]
        arguments = ", ".join([*(stand_ins or arrays), *numbers])
        if numbers:
            arguments = f"*{bind(entrance.inputs)}((), {arguments})"
        touched = f"{tuple_of(arrays[: signature.inputs])}, {tuple_of(writes)}"
        call = [f"done = q.using({touched}, {bind(entrance.program)}, (q, {arguments}))"]
        if sources:
            aims = [
                f"{w}.block = a{k}.block; {w}.address = a{k}.address + {w}_offset"
                for w, k in zip(stand_ins, sources, strict=True)
            ]
            # A block keeps another library's array alive.
            forget = " = ".join([*(f"{w}.block" for w in stand_ins), "None"])
            call = ["try:", *indent([*aims, *call]), "finally:", *indent([forget])]
        results = writes[:]
        if signature.totals:
            totals = f"{bind(device_results)}({bind(entrance.kernel)}, q, (), *done)"
            results.append("*" * (signature.totals > 1) + totals)
        body = [
            f"{name} = q.temporary({bind(dtype)}, shape)"
            for name, dtype in zip(fresh, signature.fresh, strict=True)
        ]
        body += [*call, f"return [{', '.join(results)}]"]
        unpack = [f"{tuple_of(given)} = arrays", f"{tuple_of(numbers)} = numbers"]
        lines = ["def launch(q, shape, arrays, numbers):", *indent([*unpack, *body])]
        if only is None:
            lines.append("alone = None")
        else:
            operands = tuple_of(numbers.pop(0) if ref is None else f"a{~ref}" for ref in only[1:])
            lines += ["def alone(q, shape, inputs):", *indent([f"{operands} = inputs", *body])]
        params = ", ".join([*stand_ins, *(f"{w}_offset" for w in stand_ins)])
        self._make = source.run(
            [f"def make({params}):", *indent([*lines, "return launch, alone"])], "make"
        )

    def on(self, windows: Sequence[Window]) -> tuple[Launch, Launch | None]:
        """`launch` for these windows, and `alone`.

        That is for a trace that is `only` one instruction. It takes that node's inputs.
        """
        stand_ins: list[Any] = [object.__new__(Array) for _ in windows]
        for stand_in, window in zip(stand_ins, windows, strict=True):
            stand_in.layout, stand_in.node, stand_in.lease = window.layout, None, None
        launch, alone = self._make(*stand_ins, *[window.offset for window in windows])
        return launch, alone
