"""`Generator`. Each array of draws takes its seed's next stream, so a device keeps no state."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy

from ... import array_api as xp
from ...runtime import module
from ...runtime.core.array import Array
from ...runtime.core.layout import Shape
from ...stdlib import random as _philox
from .._arguments import (
    NUMBERS,
    along,
    array,
    axis_of,
    cast,
    deliver,
    device_of,
    doubles,
    first_array,
    flat,
    lacking,
    lengths,
    writable,
)

Draw = Callable[..., Any]


@cache
def _samplers() -> Any:
    return module.load_builtin(Path(__file__).with_name("_samplers.gk"))


def _require(holds: Any, rule: str) -> None:
    """Checks a rule about parameters. If one is an array, this waits."""
    if not (xp.all(holds) if type(holds) is Array else holds):
        raise ValueError(rule)


class _Request:
    """One call's parameters, as floats or arrays of them, and its result's shape and device."""

    def __init__(self, size: Any, *given: Any) -> None:
        beside = first_array(given)
        self.device = device_of(*given)
        self.parameters = [
            float(x) if isinstance(x, NUMBERS) else doubles(array(x, beside))  # type: ignore[arg-type]
            for x in given
        ]
        own = xp.broadcast_shapes(*(getattr(x, "shape", ()) for x in self.parameters))
        self.shape = own if size is None else lengths(size)
        if xp.broadcast_shapes(own, self.shape) != self.shape:
            raise ValueError(f"parameters of shape {own} do not fit the size {self.shape}")
        self._is_single = size is None and not own

    def empty(self, dtype: Any = None) -> Array:
        return xp.empty(self.shape, dtype=dtype, device=self.device)

    def spread(self, x: Any, dtype: Any) -> Array:
        """A parameter for each element, as a vector."""
        return flat(xp.broadcast_to(xp.asarray(x, dtype=dtype, device=self.device), self.shape))

    def result(self, x: Array) -> Any:
        """With no size, NumPy gives a Python number. So does this, which waits."""
        return x.item() if self._is_single else x


def _checked(size: Any, **given: Any) -> tuple[Any, ...]:
    """The request, and then its parameters. Only `loc` and `mean` may be negative."""
    request = _Request(size, *given.values())
    for name, x in zip(given, request.parameters, strict=True):
        if name in ("a", "b", "df"):
            _require(x > 0, f"{name} must be positive")
        elif name not in ("loc", "mean"):
            _require((x >= 0) | (x != x), f"{name} must not be negative")
    return request, *request.parameters


class Generator:
    """A source of random arrays. Make one with `default_rng`."""

    def __init__(self, seed: Any = None) -> None:
        is_sequence = isinstance(seed, numpy.random.SeedSequence)
        seed = seed.tolist() if type(seed) is Array else seed
        self._sequence = seed if is_sequence else numpy.random.SeedSequence(seed)
        self._seed = int(self._sequence.generate_state(1, numpy.uint64)[0])
        self._streams = itertools.count()

    def __getstate__(self) -> tuple[Any, int, int]:
        stream = next(self._streams)
        self._streams = itertools.count(stream)
        return self._sequence, self._seed, stream

    def __setstate__(self, state: tuple[Any, int, int]) -> None:
        self._sequence, self._seed, self._streams = *state[:2], itertools.count(state[2])

    def __getattr__(self, name: str) -> Any:
        lacking(f"gk.np.random.{type(self).__name__}", lambda: numpy.random.Generator, name)

    def spawn(self, n_children: int) -> list[Generator]:
        """New generators that are independent of this one, and of each other."""
        return [Generator(sequence) for sequence in self._sequence.spawn(n_children)]

    def _fill(self, fill: Draw, out: Array, *parameters: Array) -> Array:
        stream = next(self._streams)
        if out.size:
            fill(out.reshape(-1), *parameters, self._seed, stream)
        return out

    def _floats(self, fill: Draw, request: _Request, dtype: Any = None) -> Array:
        out = request.empty(dtype)
        if out.dtype not in (xp.float32, xp.float64):
            raise TypeError(f"random floats are float32 or float64, not {out.dtype}")
        return self._fill(fill, out)

    def _uniform(self, request: _Request, dtype: Any = None) -> Array:
        return self._floats(_philox.uniform, request, dtype)

    def _open(self, request: _Request) -> Array:
        """Uniform in (0, 1), with neither end."""
        u = self._uniform(request)
        return xp.maximum(u, xp.finfo(u).eps / 4)

    def _normal(self, request: _Request, dtype: Any = None) -> Array:
        return self._floats(_philox.normal, request, dtype)

    def _exponential(self, request: _Request, dtype: Any = None) -> Array:
        return xp.abs(xp.log1p(-self._uniform(request, dtype)))

    def _log_gamma(self, request: _Request, shape: Any) -> Array:
        out = request.empty()
        return self._fill(_samplers().fill_log_gamma, out, request.spread(shape, out.dtype))

    def _standard(self, draw: Draw, size: Any, dtype: Any, out: Any, *given: Any) -> Any:
        if out is None:
            request = _Request(size, *given)
            return request.result(draw(request, dtype))
        request = _Request(writable(out, "out").shape if size is None else size, *given)
        request.device = out.device
        return deliver(draw(request, dtype), out, "no")

    def random(self, size: Any = None, dtype: Any = None, out: Any = None) -> Any:
        """Uniform in [0, 1)."""
        return self._standard(self._uniform, size, dtype, out)

    def standard_normal(self, size: Any = None, dtype: Any = None, out: Any = None) -> Any:
        """Normal, with mean 0 and variance 1."""
        return self._standard(self._normal, size, dtype, out)

    def standard_exponential(self, size: Any = None, dtype: Any = None, *, out: Any = None) -> Any:
        """Exponential, with mean 1."""
        return self._standard(self._exponential, size, dtype, out)

    def standard_gamma(self, shape: Any, size: Any = None) -> Any:
        """Gamma, with scale 1."""
        return self.gamma(shape, 1.0, size)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        """Uniform from `low` to `high`."""
        request = _Request(size, low, high)
        low, high = request.parameters
        return request.result(low + (high - low) * self._uniform(request))

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        """Normal, with mean `loc` and standard deviation `scale`."""
        request, loc, scale = _checked(size, loc=loc, scale=scale)
        return request.result(loc + scale * self._normal(request))

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
        """The exponential of a normal."""
        request, mean, sigma = _checked(size, mean=mean, sigma=sigma)
        return request.result(xp.exp(mean + sigma * self._normal(request)))

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        """Exponential, with mean `scale`."""
        request, scale = _checked(size, scale=scale)
        return request.result(scale * self._exponential(request))

    def rayleigh(self, scale: Any = 1.0, size: Any = None) -> Any:
        """The length of a vector of two normals."""
        request, scale = _checked(size, scale=scale)
        return request.result(scale * xp.sqrt(2 * self._exponential(request)))

    def weibull(self, a: Any, size: Any = None) -> Any:
        """Weibull, with shape `a`."""
        request, a = _checked(size, a=a)
        return request.result(self._exponential(request) ** (1 / a))

    def pareto(self, a: Any, size: Any = None) -> Any:
        """Pareto's second kind (Lomax), with shape `a`."""
        request, a = _checked(size, a=a)
        return request.result(xp.expm1(self._exponential(request) / a))

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        """Exponential on both sides of `loc`."""
        request, loc, scale = _checked(size, loc=loc, scale=scale)
        u = self._open(request)
        return request.result(loc + scale * xp.copysign(xp.log(2 * xp.minimum(u, 1 - u)), u - 0.5))

    def logistic(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        """Logistic."""
        request, loc, scale = _checked(size, loc=loc, scale=scale)
        u = self._open(request)
        return request.result(loc + scale * xp.log(u / (1 - u)))

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        """Gumbel's distribution of maxima."""
        request, loc, scale = _checked(size, loc=loc, scale=scale)
        return request.result(loc - scale * xp.log(-xp.log(self._open(request))))

    def standard_cauchy(self, size: Any = None) -> Any:
        """Cauchy, centred on 0."""
        request = _Request(size)
        return request.result(xp.tan(math.pi * (self._open(request) - 0.5)))

    def triangular(self, left: Any, mode: Any, right: Any, size: Any = None) -> Any:
        """A density that rises from `left` to `mode`, and falls to `right`."""
        request = _Request(size, left, mode, right)
        left, mode, right = request.parameters
        _require(
            (left <= mode) & (mode <= right) & (left < right), "mode must lie from left to right"
        )
        u, width = self._uniform(request), right - left
        rising = left + xp.sqrt(u * width * (mode - left))
        falling = right - xp.sqrt((1 - u) * width * (right - mode))
        return request.result(xp.where(u * width < mode - left, rising, falling))

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
        """Gamma."""
        request, shape, scale = _checked(size, shape=shape, scale=scale)
        return request.result(scale * xp.exp(self._log_gamma(request, shape)))

    def chisquare(self, df: Any, size: Any = None) -> Any:
        """The sum of the squares of `df` normals."""
        request, df = _checked(size, df=df)
        return request.result(2 * xp.exp(self._log_gamma(request, df / 2)))

    def standard_t(self, df: Any, size: Any = None) -> Any:
        """Student's t."""
        request, df = _checked(size, df=df)
        scale = (df / 2) ** 0.5 * xp.exp(self._log_gamma(request, df / 2) / -2)
        return request.result(self._normal(request) * scale)

    def beta(self, a: Any, b: Any, size: Any = None) -> Any:
        """Beta."""
        request, a, b = _checked(size, a=a, b=b)
        odds = xp.exp(self._log_gamma(request, b) - self._log_gamma(request, a))
        return request.result(1 / (1 + odds))

    def dirichlet(self, alpha: Any, size: Any = None) -> Array:
        """Vectors that sum to 1, along a last axis."""
        weights = array(alpha)
        if weights.ndim != 1:
            raise ValueError(f"alpha must be a vector, not of shape {weights.shape}")
        request, weights = _checked((*_size(size), len(weights)), alpha=weights)
        logs = self._log_gamma(request, weights)
        shares = xp.exp(logs - xp.max(logs, axis=-1, keepdims=True))
        return shares / xp.sum(shares, axis=-1, keepdims=True)

    def multivariate_normal(self, mean: Any, cov: Any, size: Any = None) -> Array:
        """Normal vectors, along a last axis. It waits, to factorise the covariance."""
        centre = doubles(array(mean, first_array([cov])))
        matrix = doubles(array(cov, centre))
        if centre.ndim != 1 or matrix.shape != centre.shape * 2:
            raise ValueError(f"a mean of shape {centre.shape} does not fit cov of {matrix.shape}")
        variances, directions = xp.linalg.eigh(matrix)
        slack = 1e-8 + xp.finfo(matrix).eps ** 0.5 * xp.max(xp.abs(matrix))
        is_symmetric = xp.all(xp.abs(matrix - matrix.T) <= slack)
        _require(is_symmetric & (variances[0] >= -slack), "cov must be positive semidefinite")
        # The symmetric root does not depend on the signs that a device gives the eigenvectors.
        root = (directions * xp.sqrt(xp.maximum(variances, 0))) @ directions.T
        return centre + self._normal(_Request((*_size(size), len(centre)), centre)) @ root

    def geometric(self, p: Any, size: Any = None) -> Any:
        """The number of trials up to and including the first success."""
        request, p = _checked(size, p=p)
        _require((p > 0) & (p <= 1), "p must be above 0 and at most 1")
        rate = -xp.log1p(-xp.asarray(p, device=request.device))
        return request.result(cast(xp.floor(self._exponential(request) / rate) + 1, xp.int64))

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        """Poisson, with mean `lam`."""
        request = _Request(size, lam)
        (mean,) = request.parameters
        _require(
            (mean >= 0) & (mean < 9e18), "lam must not be negative, NaN or too large for int64"
        )
        out = request.empty(xp.int64)
        return request.result(self._fill(_samplers().fill_poisson, out, request.spread(mean, None)))

    def _binomial(self, request: _Request, n: Any, p: Any) -> Array:
        trials, chances = request.spread(n, xp.int64), request.spread(p, None)
        return self._fill(_samplers().fill_binomial, request.empty(xp.int64), trials, chances)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        """The number of successes in `n` trials."""
        request, _, p = _checked(size, n=n, p=p)
        _require(p <= 1, "p must lie from 0 to 1")
        return request.result(self._binomial(request, n, p))

    def multinomial(self, n: int, pvals: Any, size: Any = None) -> Array:
        """How many of `n` trials have each outcome, along a last axis."""
        chances = doubles(array(pvals))
        if chances.ndim != 1 or not chances.size:
            raise ValueError(f"pvals must be a vector with elements, not of shape {chances.shape}")
        before = xp.cumulative_sum(chances[:-1], include_initial=True)
        is_valid = (chances >= 0) & (chances <= 1) & (before <= 1 + 1e-7)
        _require(
            is_valid & (operator.index(n) >= 0), "n and pvals must be a count and probabilities"
        )
        shares = xp.where(before < 1, xp.minimum(chances / (1 - before), 1), 1)
        request = _Request(_size(size), shares[0])
        left, counts = xp.full(request.shape, n, dtype=xp.int64, device=chances.device), []
        for share in shares[:-1]:
            counts.append(self._binomial(request, left, share))
            left = left - counts[-1]
        return xp.stack([*counts, left], axis=-1)

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: Any = xp.int64,
        endpoint: bool = False,
    ) -> Any:
        """Uniform from `low` up to `high`, or with no `high` from 0 up to `low`."""
        low, high = (0, low) if high is None else (low, high)
        request, dtype = _Request(size, low, high), numpy.dtype(dtype)
        least, most = (0, 1) if dtype.kind == "b" else (xp.iinfo(dtype).min, xp.iinfo(dtype).max)
        beside = first_array((low, high))
        low, high = _whole(low, beside), _whole(high, beside)
        if math.prod(request.shape):
            _require(
                low <= high if endpoint else low < high, "there are no integers from low to high"
            )
            _require(
                (low >= least) & (high <= most + (not endpoint)), f"the range must fit {dtype}"
            )
        # Unsigned arithmetic wraps to the right value, whatever the signs.
        low, high = (x % 2**64 if type(x) is int else cast(x, xp.uint64) for x in (low, high))
        span = high - low - (not endpoint)
        span = request.spread(span % 2**64 if type(span) is int else span, xp.uint64)
        offsets = self._fill(_samplers().fill_up_to, request.empty(xp.uint64), span)
        found = request.result(cast(offsets + low, dtype))
        return found if type(found) is Array else dtype.type(found)

    def _order(self, shape: Shape, axis: int, device: Any) -> Array:
        """A random permutation of each line: the order of 64-bit keys, which hardly ever tie."""
        keys = self._fill(_philox.bits, xp.empty((*shape, 2), dtype=xp.uint32, device=device))
        return xp.argsort(keys.view(xp.uint64)[..., 0], axis=axis)

    def permutation(self, x: Any, axis: int = 0) -> Array:
        """A copy with the slices along an axis in a random order; or `arange(x)` in one."""
        if isinstance(x, int | numpy.integer) or (type(x) is Array and x.is_scalar):
            return self._order((operator.index(x),), 0, device_of(x))
        a = array(x)
        return xp.take(a, self._order((a.shape[axis_of(axis, a.ndim)],), 0, a.device), axis=axis)

    def shuffle(self, x: Any, axis: int = 0) -> None:
        """`permutation`, in place. It takes a list too, and then waits."""
        if isinstance(x, list):
            axis_of(axis, 1)
            x[:] = [x[k] for k in self.permutation(len(x)).tolist()]
        else:
            writable(x, "what is shuffled")[...] = self.permutation(x, axis)

    def permuted(self, x: Any, *, axis: int | None = None, out: Any = None) -> Array:
        """A copy with each line along an axis in its own random order, or with all the elements."""
        a = array(x)
        if axis is None:
            return deliver(xp.reshape(self.permutation(flat(a)), a.shape), out)
        order = self._order(a.shape, axis_of(axis, a.ndim), a.device)
        return deliver(xp.take_along_axis(a, order, axis=axis), out)

    def choice(
        self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0
    ) -> Any:
        """Slices of `a`, or integers below `a`, drawn with equal probabilities or with `p`."""
        beside = first_array((a, p))
        pool = (
            None if isinstance(a, NUMBERS) or getattr(a, "shape", None) == () else array(a, beside)
        )
        n = operator.index(a) if pool is None else pool.shape[axis_of(axis, pool.ndim)]
        request, count = _Request(size), math.prod(_size(size))
        request.device = device_of(beside)
        if count and n < (1 if replace else count):
            raise ValueError(f"choice cannot draw {count} from {n}, with replace={replace}")
        if p is None and replace:
            most = request.spread(max(n - 1, 0), xp.uint64)
            picks = self._fill(_samplers().fill_up_to, request.empty(xp.uint64), most).view(
                xp.int64
            )
        elif p is None:
            picks = xp.reshape(self._order((n,), 0, request.device)[:count], request.shape)
        else:
            picks = self._weighted(request, array(p, beside), n, replace)
        if pool is None:
            return request.result(picks)
        return (
            pool[along(axis_of(axis, pool.ndim), picks)]
            if size is None
            else xp.take(pool, picks, axis=axis)
        )

    def _weighted(self, request: _Request, p: Array, n: int, replace: bool) -> Array:
        if p.shape != (n,):
            raise ValueError(f"p has shape {p.shape}, but there are {n} to choose from")
        slack, p = xp.finfo(p if p.dtype.kind == "f" else xp.float64).eps ** 0.5, doubles(p)
        _require(
            (p >= 0) & (xp.abs(xp.sum(p) - 1) <= slack), "p must be probabilities that sum to 1"
        )
        if replace:
            # A scan adds in a tree, so rounding could give a zero a width, or even a negative one.
            (possible,) = xp.nonzero(p)
            ends = xp.cumulative_sum(p[possible])
            places = xp.searchsorted(ends[:-1], self._uniform(request) * ends[-1], side="right")
            return xp.take(possible, places)
        count = math.prod(request.shape)
        _require(xp.count_nonzero(p) >= count, f"p has fewer than {count} that are not zero")
        # The first to ring, of exponential clocks that have these rates.
        times = -xp.log(self._open(_Request(n, p))) / p
        return xp.reshape(xp.argsort(times)[:count], request.shape)


def _size(size: Any) -> Shape:
    return () if size is None else lengths(size)


def _whole(given: Any, beside: Array | None) -> Any:
    """An end of a range, as a Python integer or an array of integers."""
    if isinstance(given, int | float | numpy.integer | numpy.floating):
        return int(given)
    x = array(given, beside)
    return x if x.dtype.kind in "iu" else cast(x, xp.int64)


def default_rng(seed: Any = None) -> Generator:
    """A generator. The seed is an integer or a sequence of them, or None for a fresh one."""
    return seed if isinstance(seed, Generator) else Generator(seed)
