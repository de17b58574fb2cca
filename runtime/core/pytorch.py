"""What a PyTorch tensor means beyond its memory, which is all that DLPack describes."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import scope


@dataclass(frozen=True, eq=False)
class Borrowed:
    """Owns a tensor's memory while gk uses it."""

    capsule: object
    tensor: Any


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


def note_write(owner: object) -> None:
    """If `owner` keeps a tensor's memory, tells autograd that the values it saved have changed."""
    while isinstance(owner, np.ndarray):
        owner = getattr(owner.base, "owner", owner.base)  # see `layout.at_address`
    if isinstance(owner, Borrowed) and not owner.tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(owner.tensor)
