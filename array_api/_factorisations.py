"""Factorisations and what is built on them: cuSOLVER on CUDA, and NumPy on the host elsewhere."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import numpy as np

from ..runtime import creation
from ..runtime.core import scope
from ..runtime.core.array import Array
from . import _common, _dtypes, _elementwise, _statistics
from ._common import matrices
from ._manipulation import broadcast_to
from ._products import factors, matmul

if TYPE_CHECKING:
    from ..runtime.drivers.cuda import Cuda


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def floats(x: Array) -> Array:
    """Converts `x` to one of LAPACK's four dtypes."""
    dtype = _dtypes.floating(x.dtype, x.layout.backend)
    return _common.cast(x, np.promote_types(dtype, _dtypes.float32))


def squares(x: Array, what: str) -> Array:
    if matrices(x, what, _dtypes.NUMERIC).shape[-1] != x.shape[-2]:
        raise ValueError(f"{what} needs square matrices, but the array has shape {x.shape}")
    return x


def _run(name: str, *given: Array, **options: Any) -> list[Array]:
    """Calls `linalg.NAME` of CuPy on a CUDA device, or of NumPy on any other."""
    scope.not_recording(f"linalg.{name}, which waits,")
    arrays = list(map(floats, given))
    backend = arrays[0].layout.backend
    # With no elements there is nothing to compute, and NumPy knows the results' shapes.
    if backend.kind == "cuda" and arrays[0].size:
        # CuPy gets copies, which it may overwrite. The call waits anyway, so waiting for them first
        # costs less than ordering two streams.
        own = [creation.asarray(x, copy=True) for x in arrays]
        scope.plain(backend).wait(own)
        results = cast("Cuda", backend).factorise(name, own, options)
    else:
        with np.errstate(all="ignore"):
            found = getattr(np.linalg, name)(*map(np.asarray, arrays), **options)
        results = [np.asarray(x) for x in (found if isinstance(found, tuple) else (found,))]
    return [_common.result(creation.asarray(x, device=backend.device, copy=True)) for x in results]


def _adjoint(x: Array) -> Array:
    return (_elementwise.conj(x) if x.dtype.kind == "c" else x).mT


def _complex(x: Array) -> Array:
    return _common.cast(x, np.promote_types(x.dtype, _dtypes.complex64))


def cholesky(x: Array, /, *, upper: bool = False) -> Array:
    """The lower triangular `L` for which `L @ conj(L.mT)` is `x`; or its conjugate transpose."""
    squares(x, "cholesky")
    return _adjoint(*_run("cholesky", _adjoint(x))) if upper else _run("cholesky", x)[0]


def det(x: Array, /) -> Array:
    """The determinant."""
    return _run("det", squares(x, "det"))[0]


def slogdet(x: Array, /) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its magnitude."""
    return SlogdetResult(*_run("slogdet", squares(x, "slogdet")))


def eig(x: Array, /) -> EigResult:
    """The eigenvalues, and as columns the eigenvectors. Both are complex."""
    return EigResult(*map(_complex, _run("eig", squares(x, "eig"))))


def eigvals(x: Array, /) -> Array:
    """The complex eigenvalues, in no particular order."""
    return _complex(*_run("eigvals", squares(x, "eigvals")))


def eigh(x: Array, /) -> EigResult:
    """The rising eigenvalues and the eigenvectors of a Hermitian matrix, from its lower half."""
    return EigResult(*_run("eigh", squares(x, "eigh")))


def eigvalsh(x: Array, /) -> Array:
    """The rising eigenvalues of a Hermitian matrix, from its lower half."""
    return _run("eigvalsh", squares(x, "eigvalsh"))[0]


def inv(x: Array, /) -> Array:
    """The inverse."""
    return _run("inv", squares(x, "inv"))[0]


def solve(x1: Array, x2: Array, /) -> Array:
    """The `y` for which `x1 @ y` is `x2`, which is one vector or a stack of matrices."""
    _, given = _common.operands((x1, x2), "solve")
    a, b = (floats(_common.array(x, "solve", _dtypes.NUMERIC)) for x in given)
    a, b = factors(a, b, "solve")
    columns = b[:, None] if b.ndim == 1 else b
    if columns.shape[-2:-1] != squares(a, "solve").shape[-1:]:
        raise ValueError(f"solve cannot take matrices of shape {a.shape} with {b.shape}")
    batch = _common.broadcast([a.shape[:-2], columns.shape[:-2]], "the stacks in solve")
    a, columns = (broadcast_to(x, batch + x.shape[-2:]) for x in (a, columns))
    y = _run("solve", a, columns)[0] if columns.size else _common.copied(columns)
    return y[..., 0] if b.ndim == 1 else y


def qr(x: Array, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """Orthonormal columns and an upper triangle whose product is `x`. "complete" makes Q square."""
    if mode not in ("reduced", "complete"):
        raise ValueError(f"mode is {mode!r}, but it must be 'reduced' or 'complete'")
    return QRResult(*_run("qr", matrices(x, "qr", _dtypes.NUMERIC), mode=mode))


def svd(x: Array, /, *, full_matrices: bool = True) -> SVDResult:
    """The singular value decomposition, with the values falling."""
    matrices(x, "svd", _dtypes.NUMERIC)
    return SVDResult(*_run("svd", x, full_matrices=bool(full_matrices)))


def svdvals(x: Array, /) -> Array:
    """The singular values, falling."""
    return _run("svd", matrices(x, "svdvals", _dtypes.NUMERIC), compute_uv=False)[0]


def _significant(x: Array, values: Array, rtol: float | Array | None) -> Array:
    """Whether each singular value is more than `rtol` times the largest."""
    if rtol is None:
        rtol = max(x.shape[-2:]) * _dtypes.finfo(values).eps
    each = rtol[..., None] if isinstance(rtol, Array | np.ndarray) else rtol
    above: Array = values > values[..., :1] * each
    return above


def matrix_rank(x: Array, /, *, rtol: float | Array | None = None) -> Array:
    """How many singular values exceed `rtol` times the largest; by default `max(M, N) * eps`."""
    values = svdvals(matrices(x, "matrix_rank", _dtypes.NUMERIC))
    return _statistics.count_nonzero(_significant(x, values, rtol), axis=-1)


def pinv(x: Array, /, *, rtol: float | Array | None = None) -> Array:
    """The pseudo-inverse. Singular values that `matrix_rank` would not count are taken as zero."""
    u, values, vh = svd(matrices(x, "pinv", _dtypes.NUMERIC), full_matrices=False)
    inverses = _elementwise.where(_significant(x, values, rtol), 1 / values, 0)
    return matmul(_adjoint(vh) * inverses[..., None, :], _adjoint(u))
