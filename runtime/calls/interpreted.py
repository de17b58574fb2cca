"""A kernel on the reference interpreter, behind the interface of a host program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...dsl import ir
from ...dsl.errors import BoundsError, KernelAssertionError
from .. import dtypes, values
from ..arrays import transfer
from ..arrays.recording import Recorder
from ..core.array import Array
from ..core.queue import Host, Queue, Runner
from ..launch.explain import DryRun
from ..launch.host import HostProgram


class Interpreted:
    """Acts as a host program. `compiled` gives the real one, whose dry run finds shapes."""

    def __init__(
        self, kernel: ir.Kernel, sanitize: bool, compiled: Callable[[], HostProgram]
    ) -> None:
        self._kernel, self._sanitize, self._compiled = kernel, sanitize, compiled

    def _run(self, queue: Queue, inputs: Sequence[Any]) -> list[Host] | Exception:
        from ...dsl.interpreter import interpret  # late, since most programs never need it

        kernel = self._kernel
        count, end = len(kernel.params), len(kernel.params) + len(kernel.uniforms)
        queue.drain()
        arrays = {id(item): item for item in inputs[:count] if isinstance(item, Array)}
        hosts = {
            key: array.host_view() if array.block.on_host else transfer.to_numpy(array)
            for key, array in arrays.items()
        }
        before = {key: hosts[key].tobytes() for key, a in arrays.items() if not a.block.on_host}
        args = [
            hosts[id(item)] if isinstance(item, Array) else values.to_numpy(param.type, item)
            for param, item in zip(kernel.params, inputs, strict=False)
        ]
        uniforms = {
            key: values.to_numpy(var.type, value)
            for (key, var), value in zip(kernel.uniforms, inputs[count:end], strict=True)
        }
        region = tuple(zip(inputs[end::3], inputs[end + 1 :: 3], inputs[end + 2 :: 3], strict=True))
        try:
            return interpret(kernel, args, uniforms, region, sanitize=self._sanitize)
        except (BoundsError, KernelAssertionError) as error:
            # As on any device, it is raised at the next wait.
            queue.defer(error.with_traceback(None))
            return error
        finally:
            for key, data in before.items():
                if hosts[key].tobytes() != data:
                    transfer.upload(arrays[key], hosts[key])

    def _blank_results(self, runner: Runner, inputs: Sequence[Any]) -> list[Array] | None:
        """Storage for the results, or None if their shapes depend on data."""
        kernel = self._kernel
        if isinstance(runner, Recorder) or any(isinstance(r, ir.Buffer) for r in kernel.results):
            results = DryRun(runner.backend, self._compiled(), inputs, lowers=False).results
            return (
                None if results is None else [runner.temporary(r.dtype, r.shape) for r in results]
            )
        return [runner.temporary(r.type.dtype.base, r.type.dtype.shape) for r in kernel.results]

    def __call__(self, runner: Runner, *inputs: Any) -> tuple[Any, ...]:
        if isinstance(runner, Recorder):
            return self._record(runner, inputs)
        outcomes = []
        runner.submit(
            lambda queue: outcomes.append((queue, self._run(queue, inputs))), self._kernel.name
        )
        queue, outcome = outcomes[0]
        if not isinstance(outcome, Exception):
            natural = (dtypes.natural(result.dtype) for result in outcome)
            return tuple(map(dtypes.packed, outcome, natural))
        try:
            blank = self._blank_results(runner, inputs)
        except (BoundsError, KernelAssertionError):
            blank = None
        if blank is None:
            queue.wait()  # raises the failure, as the wait on a real device would have
        return tuple(blank or ())

    def _record(self, recorder: Recorder, inputs: Sequence[Any]) -> tuple[Any, ...]:
        results = self._blank_results(recorder, inputs)
        if results is None:
            recorder.fetch(recorder.fault_cell())  # raises, since a recording cannot wait
        targets = tuple(results or ())

        def step(queue: Queue) -> None:
            outcome = self._run(queue, inputs)
            if not isinstance(outcome, Exception):
                for target, result in zip(targets, outcome, strict=True):
                    transfer.upload(target, np.asarray(result))

        recorder.on_host = True
        recorder.submit(step, self._kernel.name)
        return targets
