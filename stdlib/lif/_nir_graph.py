"""Folding the linear nodes of a NIR graph into sparse matrices between its spiking nodes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ._checks import INT32

Floats = NDArray[np.float64]
Shape = tuple[int, ...]

_SPIKING = ("IF", "LIF")
_LINEAR = ("Linear", "Affine", "Conv2d", "SumPool2d", "AvgPool2d", "Flatten", "Delay")


@dataclass(frozen=True)
class Drive:
    """A flattened signal as a linear function of spikes.

    Its value is `bias`, plus `terms[node, ago] @ spikes` for the spikes that each node fired `ago`
    steps earlier.
    """

    shape: Shape
    terms: dict[tuple[str, int], Any]
    bias: Floats

    def through(self, matrix: Any, shape: Shape, bias: Floats | float = 0.0) -> Drive:
        terms = {key: matrix @ term for key, term in self.terms.items()}
        return Drive(shape, terms, matrix @ self.bias + bias)


def _total(shape: Shape, drives: list[Drive]) -> Drive:
    terms: dict[tuple[str, int], Any] = {}
    for drive in drives:
        for key, term in drive.terms.items():
            terms[key] = terms[key] + term if key in terms else term
    return Drive(shape, terms, sum((d.bias for d in drives), np.zeros(math.prod(shape))))


def _pair(value: Any) -> list[int]:
    return [int(v) for v in np.broadcast_to(value, 2)]


def _taps(length: int, size: int, stride: int, padding: int | str, dilation: int) -> list[Any]:
    """For each position in a convolution's window along one axis, a 0/1 matrix [output, input].

    The matrix selects the input that this position covers for each output.
    """
    reach = dilation * (size - 1)
    both = {"same": reach, "valid": 0}[padding] if isinstance(padding, str) else 2 * padding
    outputs = np.arange((length + both - reach - 1) // stride + 1)
    seen = (outputs * stride - both // 2 + k * dilation for k in range(size))
    return [sparse.csr_array(at[:, None] == np.arange(length), dtype=float) for at in seen]


def _convolve(drive: Drive, weight: Floats, groups: int, node: Any, dilation: Any) -> Drive:
    """Cross-correlation with zero padding, as in PyTorch."""
    padding = node.padding.decode() if isinstance(node.padding, bytes) else node.padding
    paddings: list[Any] = [padding] * 2 if isinstance(padding, str) else _pair(padding)
    axes = drive.shape[1:], weight.shape[2:], _pair(node.stride), paddings, _pair(dilation)
    down, across = map(_taps, *axes)
    matrix = sum(
        sparse.kron(
            sparse.block_diag([*map(sparse.coo_array, np.split(weight[:, :, y, x], groups))]),
            sparse.kron(down[y], across[x], "csr"),
            "csr",
        )
        for y, x in np.ndindex(weight.shape[2:])
    )
    return drive.through(matrix, (len(weight), down[0].shape[0], across[0].shape[0]))


class Graph:
    def __init__(self, graph: Any, dt: float | None) -> None:
        self._nodes, self._dt = graph.nodes, dt
        self._feeds: dict[str, list[str]] = {name: [] for name in graph.nodes}
        self._outputs: dict[str, Drive | None] = {}  # None while it is being worked out
        for name in graph.nodes:
            if self.kind(name) not in ("Input", "Output", *_SPIKING, *_LINEAR):
                raise ValueError(
                    f"node {name!r} is a {self.kind(name)}, but from_nir takes only "
                    + ", ".join(_SPIKING + _LINEAR)
                )
        for source, target in graph.edges:
            if source not in self._feeds or target not in self._feeds:
                raise ValueError(f"the edge {(source, target)} names a node that is not there")
            self._feeds[target].append(source)

        self.inputs = [name for name in graph.nodes if self.kind(name) == "Input"]
        reached = dict.fromkeys(self.inputs)
        while more := [t for s, t in graph.edges if s in reached and t not in reached]:
            reached |= dict.fromkeys(more)
        # In the order in which spikes get to them.
        self.layers = [name for name in reached | graph.nodes if self.kind(name) in _SPIKING]
        for name in graph.nodes:
            if self.kind(name) == "Output":
                self._require_spikes(name)

    def kind(self, name: str) -> str:
        return type(self._nodes[name]).__name__

    def dt(self, name: str) -> float:
        if self._dt is None:
            raise ValueError(f"node {name!r} is a {self.kind(name)}, so from_nir needs dt")
        return self._dt

    def shape(self, name: str) -> Shape:
        """The shape of an input or a spiking node."""
        return tuple(map(int, self._nodes[name].output_type["output"]))

    def field(self, name: str, key: str) -> Floats:
        return self._numbers(name, key).ravel()

    def drive(self, name: str) -> Drive:
        """What flows into a spiking node."""
        shape = self.shape(name)
        if not self._feeds[name]:
            return _total(shape, [])
        drive = self._incoming(name)
        self._require(name, drive, drive.bias.size == math.prod(shape))
        return drive

    def _numbers(self, name: str, key: str) -> Floats:
        values = np.asarray(getattr(self._nodes[name], key), np.float64)
        if not np.isfinite(values).all():
            raise ValueError(f"node {name!r} has a value of {key} that is not finite")
        return values

    def _bias(self, name: str, outputs: int) -> Floats:
        bias = self.field(name, "bias")
        if bias.size not in (1, outputs):
            raise ValueError(f"node {name!r} has {bias.size} biases for {outputs} outputs")
        return np.broadcast_to(bias, outputs)

    def _require_positive(self, name: str, *keys: str) -> None:
        for key in keys:
            if (least := self.field(name, key).min()) < 1:
                raise ValueError(f"node {name!r} has {key} = {least:g}, but it must be positive")

    def _require(self, name: str, drive: Drive, fits: bool) -> None:
        if not fits:
            raise ValueError(f"node {name!r} does not fit its input, which has shape {drive.shape}")

    def _require_spikes(self, output: str) -> None:
        waiting, seen = list(self._feeds[output]), set()
        while waiting:
            name = waiting.pop()
            if self.kind(name) not in ("Input", "Flatten", *_SPIKING):
                raise ValueError(
                    f"node {output!r} reads the {self.kind(name)} {name!r}, but an output must "
                    "be the spikes of an IF or LIF node"
                )
            if self.kind(name) == "Flatten" and name not in seen:
                seen.add(name)
                waiting += self._feeds[name]

    def _incoming(self, name: str) -> Drive:
        drives = [self._outgoing(source) for source in self._feeds[name]]
        if not drives:
            raise ValueError(f"node {name!r} has no input")
        for drive in drives:
            self._require(name, drive, drive.bias.size == drives[0].bias.size)
        return _total(drives[0].shape, drives)

    def _outgoing(self, name: str) -> Drive:
        if name not in self._outputs:
            self._outputs[name] = None
            if self.kind(name) in ("Input", *_SPIKING):
                size = math.prod(self.shape(name))
                spikes = {(name, 0): sparse.eye_array(size, format="csr")}
                self._outputs[name] = Drive(self.shape(name), spikes, np.zeros(size))
            else:
                self._outputs[name] = self._apply(name, self._incoming(name))
        drive = self._outputs[name]
        if drive is None:
            raise ValueError(f"node {name!r} is on a cycle that has no IF or LIF node")
        return drive

    def _apply(self, name: str, drive: Drive) -> Drive:
        node, kind, shape = self._nodes[name], self.kind(name), drive.shape
        match kind:
            case "Linear" | "Affine":
                weight = self._numbers(name, "weight")
                self._require(name, drive, weight.shape[1:] == shape[-1:] and weight.ndim == 2)
                copies = math.prod(shape[:-1])
                matrix = sparse.kron(sparse.eye_array(copies), sparse.csr_array(weight), "csr")
                bias = np.tile(self._bias(name, len(weight)), copies) if kind == "Affine" else 0.0
                return drive.through(matrix, (*shape[:-1], len(weight)), bias)
            case "Conv2d":
                self._require_positive(name, "stride", "dilation", "groups")
                weight, groups = self._numbers(name, "weight"), int(node.groups)
                if len(weight) % groups:
                    raise ValueError(f"node {name!r} has {len(weight)} outputs in {groups} groups")
                self._require(name, drive, len(shape) == 3 and shape[0] == weight.shape[1] * groups)
                drive = _convolve(drive, weight, groups, node, node.dilation)
                biases = np.repeat(self._bias(name, len(weight)), math.prod(drive.shape[1:]))
                return replace(drive, bias=drive.bias + biases)
            case "SumPool2d" | "AvgPool2d":
                self._require_positive(name, "stride", "kernel_size")
                self._require(name, drive, len(shape) == 3)
                weight = np.ones((shape[0], 1, *_pair(node.kernel_size)))
                weight /= weight[0].size if kind == "AvgPool2d" else 1
                return _convolve(drive, weight, shape[0], node, 1)
            case "Flatten":
                self._require(name, drive, len(shape) > 0)
                first, last = int(node.start_dim), int(node.end_dim) % len(shape) + 1
                flat = (*shape[:first], math.prod(shape[first:last]), *shape[last:])
                return replace(drive, shape=flat)
            case "Delay":
                return self._delayed(name, drive)
        return drive  # an Output that feeds other nodes

    def _delayed(self, name: str, drive: Drive) -> Drive:
        steps = np.rint(self.field(name, "delay") / self.dt(name))
        self._require(name, drive, steps.size == drive.bias.size)
        if (steps < 0).any():
            raise ValueError(f"node {name!r} has a negative delay")
        if (steps > INT32[1]).any():
            raise ValueError(f"node {name!r} has a delay of {steps.max():g} steps; use a longer dt")
        parts = []
        for wait in np.unique(steps):
            part = drive.through(sparse.diags_array((steps == wait) * 1.0), drive.shape)
            terms = {(source, ago + int(wait)): m for (source, ago), m in part.terms.items()}
            parts.append(replace(part, terms=terms))
        return _total(drive.shape, parts)
