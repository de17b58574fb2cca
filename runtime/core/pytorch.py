"""What a PyTorch tensor means beyond its memory, which is all that DLPack describes."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import numpy as np

from . import scope


class Borrowed:
    """Owns a tensor's memory while gk uses it. `memory` is a DLPack capsule, or the storage."""

    __slots__ = ("memory", "tensor")

    def __init__(self, memory: object, tensor: Any) -> None:
        self.memory, self.tensor = memory, tensor


def is_plain(tensor: Any) -> bool:
    """Whether its memory holds its values.

    PyTorch puts off negation and conjugation with a flag, and autograd has zeros with no memory.
    """
    return not (tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())


def require_plain(obj: object, why: str = "copy=False was given") -> None:
    """Raises if `obj` is a tensor that is not plain. For uses in which a copy would not do."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(obj, torch.Tensor) and not is_plain(obj):
        raise ValueError(
            f"{why}, but this tensor's memory does not hold its values: it is a view from conj(), "
            "or zeros from autograd; pass its clone()"
        )


def resolved(tensor: Any) -> Any:
    """A plain copy of a tensor that is not plain."""
    scope.not_recording("using a tensor whose memory does not hold its values, as after conj(),")
    torch = sys.modules["torch"]
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.detach().resolve_conj().resolve_neg()


@cache
def increment_version() -> Any:
    """The function behind `torch.autograd.graph.increment_version`, which is quicker alone.

    It takes a tuple of tensors, and skips inference tensors, which have no version.
    """
    return sys.modules["torch"]._C._increment_version


def note_write(owner: object) -> None:
    """If `owner` keeps a tensor's memory, tells autograd that the values it saved have changed."""
    if type(owner) is Borrowed:
        increment_version()((owner.tensor,))
    elif isinstance(owner, np.ndarray):
        note_write(getattr(owner.base, "owner", owner.base))  # see `layout.at_address`
