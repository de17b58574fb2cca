"""Quantising a graph in the Neuromorphic Intermediate Representation."""

from __future__ import annotations

import math
import numbers
import os
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from ...runtime.core.backend import Device
from ._checks import INT32, integer
from ._model import RESET, SATURATE, Population
from ._network import Network

if TYPE_CHECKING:
    from ._nir_graph import Graph

_MOST = 2**28  # limits a quantised threshold, reset or leak, so that potentials fit in 32 bits
_FINE = 2**24  # a LIF node's values are scaled up towards this, so the decay's rounding is small


def from_nir(
    path_or_graph: Any,
    dt: float | np.floating[Any] | None = None,
    weight_bits: int = 16,
    *,
    device: Device | str | None = None,
    batch: int | None = None,
) -> Network:
    """A network with an input for each Input node, and a population for each IF or LIF node.

    They have the nodes' names, and are flat, in row-major order. `dt` is the length of a step,
    which LIF and Delay nodes need. The weights into a population have `weight_bits` signed bits.
    """
    try:
        import nir

        from ._nir_graph import Graph
    except ImportError as error:
        raise ImportError(f"from_nir needs `pip install 'gk[nir]'` ({error})") from error
    bits = integer("weight_bits", weight_bits, 2, 24)
    if isinstance(dt, np.ndarray | np.generic) and not dt.ndim:
        dt = dt.item()
    if dt is not None and not isinstance(dt, numbers.Real):
        raise TypeError(f"dt must be a number, not {type(dt).__name__}")
    if dt is not None and not 0 < dt <= sys.float_info.max:
        raise ValueError(f"dt is {dt}, but it must be positive and finite")
    if isinstance(path_or_graph, str | os.PathLike):
        path_or_graph = _read(os.fspath(path_or_graph))
    elif not isinstance(path_or_graph, nir.NIRNode):
        raise TypeError(f"from_nir takes a path or a NIRGraph, not {type(path_or_graph).__name__}")
    if not isinstance(path_or_graph, nir.NIRGraph):
        raise ValueError(f"from_nir takes a NIRGraph, not a lone {type(path_or_graph).__name__}")

    graph, net = Graph(path_or_graph, dt), Network(device, batch=batch)
    for name in graph.inputs:
        net.add_input(math.prod(graph.shape(name)), name=name)
    with np.errstate(over="ignore", invalid="ignore"):  # what overflows is refused by name
        layers = [_add_layer(net, name, graph, bits) for name in graph.layers]
    for population, synapses in layers:
        for (source, delay), matrix in synapses.items():
            net.connect(net[source], population, weight=matrix.T, delay=delay + 1)
    return net


def _read(path: str) -> Any:
    import nir

    try:
        # `Graph` checks the shapes itself, and nir's check refuses files from older exporters.
        return nir.read(path, type_check=False)
    except (AssertionError, KeyError, OSError, TypeError, ValueError) as error:
        if isinstance(error, OSError) and error.errno:  # such as a missing file
            raise
        reason = str(error) or f"nir {nir.__version__} refuses one of its nodes"
        raise ValueError(f"cannot read a NIR graph from {path}: {reason}") from error


def _add_layer(
    net: Network, name: str, graph: Graph, bits: int
) -> tuple[Population, dict[tuple[str, int], Any]]:
    """Adds a node's neurons. Also returns their quantised weights, by source node and delay."""
    drive = graph.drive(name)
    gain, threshold, reset = (graph.field(name, key) for key in ("r", "v_threshold", "v_reset"))
    rest = decay = np.zeros(len(gain))
    if graph.kind(name) == "LIF":
        tau = graph.field(name, "tau")
        if (tau <= 0).any():
            raise ValueError(f"node {name!r} has tau = {tau.min()}, but it must be positive")
        # The exact solution for a current that is constant through the step.
        share = -np.expm1(-graph.dt(name) / tau)
        gain, rest = gain * share, graph.field(name, "v_leak") * share
        decay = np.minimum(np.rint(share * 65536), 65535)
        if not decay.all():
            raise ValueError(
                f"node {name!r} has tau = {tau.max()}, whose decay in a step of dt rounds to 0 "
                "in 16 bits; use a longer dt"
            )
    terms = {key: matrix.multiply(gain[:, None]).tocsr() for key, matrix in drive.terms.items()}
    leak = gain * drive.bias + rest

    heaviest = np.max([np.abs(matrix.data).max(initial=0) for matrix in terms.values()], initial=0)
    steady = leak * 65536 / decay if decay.any() else leak
    largest = np.abs(np.hstack([heaviest, threshold, reset, steady])).max() or 1
    if not 0 < _MOST / largest < math.inf:
        raise ValueError(
            f"the values in node {name!r} reach {largest}, which no scale can quantise"
        )
    scale = min((2 ** (bits - 1) - 1) / heaviest if heaviest else math.inf, _MOST / largest)
    boost = 2 ** max(math.floor(math.log2(_FINE / (largest * scale))), 0) if decay.any() else 1
    for matrix in terms.values():
        matrix.data = np.rint(matrix.data * scale) * boost
    scale *= boost
    fields = {
        "potential": 0,
        "threshold": np.floor(threshold * scale) + 1,  # NIR tests with >, and gk with >=
        "negative_threshold": INT32[1],
        "leak": np.rint(leak * scale),
        "reset": np.rint(reset * scale),
        "flags": RESET | SATURATE,
        "activity": 0,
        "decay": decay,
        "refractory": 0,
    }
    return net._add_population(len(gain), fields, name, float(scale)), terms
