"""`gk.to_torch`: a kernel as a pair of PyTorch custom ops, one for each direction.

An op's schema has fixed types, while an argument for a scalar may be a tensor or a number. So each
parameter has two *slots* in the schema, of which one is None.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...dsl import ir
from ...dsl.types import Struct
from ..calls.derived import Derived
from ..calls.kernel import Kernel
from ..core.array import Array
from ..derivatives import Pull
from .shapes import result_shapes

_numbers = itertools.count()


def to_torch(kernel: Kernel, /, **fixed: Any) -> Callable[..., Any]:
    """A function from tensors to the kernel's outputs, which PyTorch's autograd differentiates.

    `fixed` has arguments that every call shares. Those that are neither tensors nor numbers, such
    as structs and types, can be given only there.
    """
    try:
        import torch
    except ImportError as error:
        raise ImportError("gk.to_torch needs PyTorch; install gk's extra `torch`") from error
    if not isinstance(kernel, Kernel):
        raise TypeError(f"gk.to_torch takes a module's kernel, not {kernel!r}")
    ops = _Ops(torch, Derived.of(kernel), fixed)
    forward, names, defaults = ops.register(), ops.names, ops.defaults
    title, tensor = kernel.__name__, torch.Tensor

    # `torch.compile` traces this, so it is plain Python.
    def function(*args: Any, **named: Any) -> Any:
        given = dict(zip(names, args))  # noqa: B905
        if len(args) > len(names) or any(key in given or key not in names for key in named):
            raise TypeError(f"{title}() takes {', '.join(names)}, each once")
        given = {**defaults, **given, **named}
        slots: list[Any] = []
        for name in names:
            if name not in given:
                raise TypeError(f"{title}() needs {name!r}")
            value = given[name]
            if not isinstance(value, (tensor, bool, int, float, complex)):
                raise TypeError(
                    f"{title}(): {name!r} must be a tensor or a number; give anything else to "
                    "gk.to_torch"
                )
            slots += [value, None] if isinstance(value, tensor) else [None, value]
        outputs = forward(*slots)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    function.__name__, function.__doc__ = title, kernel.__doc__
    vars(function)["op"] = forward  # for `torch.library.opcheck`
    return function


class _Ops:
    """`names` are the parameters that a call gives."""

    def __init__(self, torch: Any, base: Derived, fixed: Mapping[str, Any]) -> None:
        self._torch, self._base, self._fixed = torch, base, dict(fixed)
        self._params = base.parameters
        if unknown := fixed.keys() - {param.name for param in self._params}:
            raise TypeError(f"{base.__name__}() has no parameter {min(unknown)!r}")
        optional = {
            p.name: p.default for p in self._params if p.has_default and p.name not in fixed
        }
        self.defaults = {k: v for k, v in optional.items() if isinstance(v, int | float | complex)}
        self._fixed |= {k: v for k, v in optional.items() if k not in self.defaults}
        self.names = [param.name for param in self._params if param.name not in self._fixed]

    def register(self) -> Any:
        name = f"gk::{self._base.__name__.encode('ascii', 'ignore').decode()}_{next(_numbers)}"
        slots = ", ".join(f"Tensor? t{k}, Scalar? s{k}" for k in range(len(self.names)))
        custom = self._torch.library.custom_op
        forward = custom(name, self._forward, mutates_args=(), schema=f"({slots}) -> Tensor[]")
        schema = f"(int[] wanted, Tensor?[] cotangents, {slots}) -> Tensor[]"
        self._pull = custom(f"{name}_pull", self._backward, mutates_args=(), schema=schema)
        forward.register_fake(self._fake_forward)
        self._pull.register_fake(self._fake_backward)
        forward.register_autograd(self._gradients, setup_context=self._save)
        return forward

    def _items(self, slots: Sequence[Any], change: Callable[[Any], Any]) -> list[Any]:
        """The kernel's arguments, with `change` applied to those that the call gave."""
        pairs = zip(self.names, slots[::2], slots[1::2], strict=True)
        given = {
            name: change(number if tensor is None else tensor) for name, tensor, number in pairs
        }
        return [given.get(param.name, self._fixed.get(param.name)) for param in self._params]

    def _detached(self, value: Any) -> Any:
        return value.detach() if isinstance(value, self._torch.Tensor) else value

    def _tensor(self, value: Any) -> Any:
        if isinstance(value, Array):
            return self._torch.from_dlpack(value)
        return self._torch.from_numpy(np.asarray(value))

    def _checked(self, items: list[Any]) -> ir.Kernel:
        kernel = self._base.typed(items)
        if not kernel.results or any(
            isinstance(ir.element_of(r.type), Struct) for r in kernel.results
        ):
            found = "a struct among its outputs" if kernel.results else "no output"
            raise TypeError(f"{kernel.name}() cannot give tensors, because it has {found}")
        return kernel

    def _forward(self, *slots: Any) -> list[Any]:
        items = self._base.adopt(self._items(slots, self._detached))
        results = self._base(*self._base.arrange(items, {}))
        if not results or any(np.dtype(result.dtype).names for result in results):
            self._checked(items)
        return list(map(self._tensor, results))

    def _backward(self, wanted: list[int], cotangents: list[Any], *slots: Any) -> list[Any]:
        items = self._base.adopt(self._items(slots, self._detached))
        wrt = tuple(self.names[k] for k in wanted)
        pull = Pull(self._base, items, len(cotangents), wrt, None)
        gradients = map(self._tensor, pull(*map(self._detached, cotangents)))
        # A scalar may be on the host, or of another width than its parameter.
        return [found.to(slots[2 * k]) for k, found in zip(wanted, gradients, strict=True)]

    def _sample(self, value: Any) -> Any:
        """A host value of the same type and rank."""
        torch = self._torch
        if isinstance(value, torch.Tensor):
            return np.zeros((1,) * value.ndim, str(value.dtype).removeprefix("torch."))
        symbols = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
        return symbols.get(type(value), value)

    def _fake_forward(self, *slots: Any) -> list[Any]:
        torch, given = self._torch, self._items(slots, lambda value: value)
        samples, inputs = self._items(slots, self._sample), []
        for k, (param, value) in enumerate(zip(self._params, given, strict=True)):
            if param.kind == "const":
                samples[k] = int(value) if isinstance(value, torch.SymInt) else value
            elif param.kind == "array":
                inputs.append(getattr(value, "shape", None))
            else:
                inputs.append(None if isinstance(value, torch.Tensor) else value)
        kernel = self._checked(self._base.adopt(samples))
        shapes = result_shapes(kernel, inputs, {"min": torch.sym_min, "max": torch.sym_max})
        devices = [slot.device for slot in slots[::2] if slot is not None]
        device = next((each for each in devices if each.type != "cpu"), "cpu")
        types = (getattr(torch, ir.element_of(result.type).dtype.name) for result in kernel.results)
        pairs = zip(shapes, types, strict=True)
        return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in pairs]

    def _fake_backward(self, wanted: list[int], cotangents: list[Any], *slots: Any) -> list[Any]:
        return [slots[2 * k].new_empty(slots[2 * k].shape) for k in wanted]

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[::2])
        ctx.numbers, ctx.uniforms = inputs[1::2], repr(self._base.uniforms)

    def _gradients(self, ctx: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        if ctx.uniforms != repr(self._base.uniforms):
            raise ValueError(f"a uniform has changed since {self._base.__name__}() was called")
        slots = [slot for pair in zip(ctx.saved_tensors, ctx.numbers, strict=True) for slot in pair]
        wanted = [k for k, needed in enumerate(ctx.needs_input_grad[::2]) if needed]
        found = dict(zip(wanted, self._pull(wanted, list(cotangents), *slots), strict=True))
        return tuple(None if k % 2 else found.get(k // 2) for k in range(len(slots)))
