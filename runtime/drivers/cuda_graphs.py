"""Builds CUDA graphs node by node, with loops whose condition the device tests.

Capturing a stream would be shorter. But while any stream is being captured, another thread's
`cudaDeviceSynchronize` fails, and an ordinary call of a kernel must not cause that.

A loop is a conditional node. The kernel `gate` sets its condition, once before the node and again
at the end of its body.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any

LOOPS_FROM = 12040  # the driver's version

GATE = """
extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(unsigned long long, unsigned);

// The loop goes on while it is running, nothing has failed, and `patience` ns have not yet passed.
extern "C" __global__ void gate(
    unsigned long long handle, unsigned long long is_first, const unsigned char* running,
    const unsigned int* fault, unsigned long long* start, unsigned long long patience)
{
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    if (is_first) *start = now;
    cudaGraphSetConditional(handle, *running && !*fault && now - *start < patience);
}
"""

# CUDA_KERNEL_NODE_PARAMS: function, grid, block, shared bytes, parameters, and three unused fields.
KERNEL_NODE = struct.Struct("=Q7I4xQ24x")
# CUgraphNodeParams for a conditional node: its type, handle, kind, number of bodies, the address of
# the bodies, which the driver fills in, and the context.
CONDITIONAL_NODE = struct.Struct("=I12xQIIQQ208x")
CONDITIONAL, WHILE = 13, 1
_SET_DEPENDENCIES = 1


class Node:
    """A step that can be added to a graph. The driver's context must be current."""

    def add(self, builder: Builder, graph: int, after: Sequence[int]) -> int:
        """Adds the step's nodes, to follow those in `after`. Returns the last of them."""
        raise NotImplementedError


class Builder:
    def __init__(self, driver: Any, context: int, check: Callable[[int], None]) -> None:
        self._driver, self._context, self._check = driver, context, check

    def new_graph(self) -> int:
        graph = c_uint64()
        self._check(self._driver.cuGraphCreate(byref(graph), 0))
        return graph.value

    def chain(self, graph: int, after: Sequence[int], steps: Sequence[Node]) -> Sequence[int]:
        for step in steps:
            after = [step.add(self, graph, after)]
        return after

    def _add(self, function: Any, graph: int, after: Sequence[int], parameters: Any) -> int:
        node, before = c_uint64(), (c_uint64 * len(after))(*after) if after else None
        self._check(
            function(byref(node), c_void_p(graph), before, c_size_t(len(after)), parameters)
        )
        return node.value

    def kernel(self, graph: int, after: Sequence[int], parameters: bytes) -> int:
        return self._add(self._driver.cuGraphAddKernelNode_v2, graph, after, parameters)

    def loop(
        self,
        graph: int,
        after: Sequence[int],
        steps: Sequence[Node],
        gate: Callable[[int, bool], Node],
    ) -> int:
        """Adds a loop. `gate` takes the condition's handle, and whether this is the first test."""
        driver, handle = self._driver, c_uint64()
        create, context = driver.cuGraphConditionalHandleCreate, c_void_p(self._context)
        self._check(create(byref(handle), c_void_p(graph), context, 0, 0))
        after = self.chain(graph, after, [gate(handle.value, True)])
        parameters = (c_uint64 * (CONDITIONAL_NODE.size // 8))()
        fields = (CONDITIONAL, handle.value, WHILE, 1, 0, self._context)
        CONDITIONAL_NODE.pack_into(parameters, 0, *fields)
        node = self._add(driver.cuGraphAddNode, graph, after, parameters)
        body = ctypes.c_uint64.from_address(CONDITIONAL_NODE.unpack_from(parameters)[4]).value
        self.chain(body, (), [*steps, gate(handle.value, False)])
        return node

    def capture(self, stream: int, step: Node) -> bool:
        """Adds the step to the stream's graph, if the stream is being captured."""
        status, graph, count = ctypes.c_int(), c_uint64(), c_size_t()
        nodes = ctypes.POINTER(c_uint64)()
        outputs = (byref(status), None, byref(graph), byref(nodes), byref(count))
        self._check(self._driver.cuStreamGetCaptureInfo_v2(c_void_p(stream), *outputs))
        if status.value:
            last = c_uint64(step.add(self, graph.value, [nodes[k] for k in range(count.value)]))
            update = self._driver.cuStreamUpdateCaptureDependencies
            self._check(update(c_void_p(stream), byref(last), c_size_t(1), _SET_DEPENDENCIES))
        return bool(status.value)
