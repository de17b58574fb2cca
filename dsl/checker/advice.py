"""Help for names that come from the habits of Python, NumPy and CUDA, and are not misspellings."""

from __future__ import annotations

_GROUPS = {
    "np numpy math cmath cp cupy xp torch jnp gk": "gk's functions need no prefix, as in `sqrt(x)`",
    "float double": "gk's float types are `real`, `f32` and `f64`",
    "true false": "write `True` or `False`",
    "tuple Tuple": "write a tuple of results as `-> (A, B)`",
    "array asarray list": "write a fixed array as `[a, b, c]`, or make one with `zeros` or `full`",
    "enumerate zip": "loop over the indices, as in `for i in range(len(x))`",
    "reversed": "count down with `range(n - 1, -1, -1)`, or reverse an array with `flip`",
    "prange": "write `parallel(n)`",
    "divmod": "write `a // b, a % b`",
    "dot": "write `a @ b` or `vecdot(a, b)`",
    "norm": "write `sqrt(sum(x * x))`",
    "outer": "write `a[:, None] * b`",
    "transpose": "write `x.T` or `permute_dims(x, axes)`",
    "cumsum": "write `cumulative_sum`",
    "linspace": "scale `arange(n)`",
    "stack concat concatenate": "make the result with `empty`, and assign to its slices",
    "random rand randn": "write `from std.random import uniform, normal`",
    "threadIdx blockIdx blockDim gridDim get_global_id get_local_id get_group_id": (
        "there are no thread ids: write `for i in parallel(n)`"
    ),
    "__syncthreads barrier": "there are no barriers: an inner `parallel` loop ends before the next",
}
FOR_NAME = {name: help for names, help in _GROUPS.items() for name in names.split()}


def for_method(name: str, functions: set[str]) -> str | None:
    """For `x.name`, given the names of the built-in functions."""
    if name in functions:
        return f"gk has no methods: write `{name}(x, ...)`"
    if name in ("flatten", "ravel"):
        return "write `reshape(x, (-1,))`"
    return FOR_NAME.get(name) if name in ("dot", "transpose", "cumsum") else None
