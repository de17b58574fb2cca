"""`RandomState`, and the functions such as `rand` that share one."""

from __future__ import annotations

from typing import Any

import numpy

from ...runtime.core.array import Array
from ._generator import Generator

# fmt: off
__all__ = [
    "RandomState", "beta", "binomial", "chisquare", "choice", "dirichlet", "exponential", "gamma",
    "geometric", "gumbel", "laplace", "logistic", "lognormal", "multinomial",
    "multivariate_normal", "normal", "pareto", "permutation", "poisson", "rand", "randint", "randn",
    "random", "random_sample", "rayleigh", "seed", "shuffle", "standard_cauchy",
    "standard_exponential", "standard_gamma", "standard_normal", "standard_t", "triangular",
    "uniform", "weibull",
]
# fmt: on


class RandomState(Generator):
    """A `Generator` that also has the methods of NumPy's older interface."""

    def seed(self, seed: Any = None) -> None:
        """Starts again from a seed."""
        Generator.__init__(self, seed)

    def rand(self, *args: int) -> Any:
        """Uniform in [0, 1), with these lengths."""
        return self.random(args or None)

    def randn(self, *args: int) -> Any:
        """Standard normals, with these lengths."""
        return self.standard_normal(args or None)

    def random_sample(self, size: Any = None) -> Any:
        """Uniform in [0, 1)."""
        return self.random(size)

    def randint(self, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Any:
        """Uniform from `low` up to `high`, or with no `high` from 0 up to `low`."""
        found: Array | numpy.generic = self.integers(low, high, size, dtype)
        return found.item() if isinstance(found, numpy.generic) and dtype in (int, bool) else found


_shared = RandomState()
beta = _shared.beta
binomial = _shared.binomial
chisquare = _shared.chisquare
choice = _shared.choice
dirichlet = _shared.dirichlet
exponential = _shared.exponential
gamma = _shared.gamma
geometric = _shared.geometric
gumbel = _shared.gumbel
laplace = _shared.laplace
logistic = _shared.logistic
lognormal = _shared.lognormal
multinomial = _shared.multinomial
multivariate_normal = _shared.multivariate_normal
normal = _shared.normal
pareto = _shared.pareto
permutation = _shared.permutation
poisson = _shared.poisson
rand = _shared.rand
randint = _shared.randint
randn = _shared.randn
random = _shared.random
random_sample = _shared.random_sample
rayleigh = _shared.rayleigh
seed = _shared.seed
shuffle = _shared.shuffle
standard_cauchy = _shared.standard_cauchy
standard_exponential = _shared.standard_exponential
standard_gamma = _shared.standard_gamma
standard_normal = _shared.standard_normal
standard_t = _shared.standard_t
triangular = _shared.triangular
uniform = _shared.uniform
weibull = _shared.weibull
