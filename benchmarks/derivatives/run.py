"""Times gradients against their kernels: `python run.py [--device DEVICE] [--small] [JOB]...`.

Where PyTorch is installed and can express a job, its time for the value and the gradient stands
beside gk's, and gk's gradient is checked against it.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import gk
import numpy as np
from timing import Timed, cells, medians

HERE = Path(__file__).parent
Work = Callable[[], Any]
MPM_LOSS = """
kernel loss(x: mut vec3[n], v: mut vec3[n], C: mut mat3[n], F: mut mat3[n],
            gv: mut vec3[g, g, g], gm: mut real[g, g, g], p: Params, weight: real[n]) -> real:
    step(x, v, C, F, gv, gm, p)
    total = 0.0
    for q in parallel(n):
        position, speed, affine, strain = x[q], v[q], C[q], F[q]
        total += weight[q] * (sum(position + speed) + sum(affine + strain))
    return total
"""


@dataclass
class Job:
    """`peer` takes PyTorch and makes its work, which gives the same gradients as `gradient`."""

    kernel: Work
    gradient: Work
    peer: Callable[[Any], Work] | None = None


class Bench:
    def __init__(self, device: gk.Device, small: bool) -> None:
        self.device, self.small, self.rng = device, small, np.random.default_rng(0)
        self.module = gk.load(HERE / "kernels.gk", device=device)

    def size(self, full: int, small: int) -> int:
        return small if self.small else full

    def uniform(self, shape: tuple[int, ...], low: float = -1, high: float = 1) -> gk.Array:
        host = self.rng.random(shape, np.float32) * np.float32(high - low) + np.float32(low)
        return gk.asarray(host, device=self.device)

    def of_scalar(
        self, kernel: gk.Kernel, args: list[Any], wrt: tuple[str, ...], peer: Callable[..., Any]
    ) -> Job:
        """`wrt` names the first arguments. `peer` takes PyTorch and then tensors."""
        both = gk.value_and_grad(kernel, wrt)

        def theirs(torch: Any) -> Work:
            tensors = [torch.from_dlpack(arg).clone() for arg in args]
            inputs = [tensor.requires_grad_() for tensor in tensors[: len(wrt)]]
            return lambda: torch.autograd.grad(peer(torch, *tensors), inputs)

        return Job(lambda: kernel(*args), lambda: both(*args)[1], theirs)

    def wave(self) -> Job:
        n, steps = self.size(2048, 64), self.size(100, 10)
        args = [self.uniform((n, n), 0.1, 0.2), self.uniform((n, n)), self.uniform((steps, n))]

        def peer(torch: Any, speed: Any, u: Any, traces: Any) -> Any:
            old, misfit = u, 0
            for trace in traces:
                inner, new = u[1:-1, 1:-1], old.clone()
                curve = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * inner
                new[1:-1, 1:-1] = 2 * inner - old[1:-1, 1:-1] + speed[1:-1, 1:-1] * curve
                old, u = u, new
                misfit = misfit + ((u[1] - trace) ** 2).sum()
            return misfit

        return self.of_scalar(self.module.wave, args, ("speed",), peer)

    def mixture(self) -> Job:
        n, count, d = self.size(10**6, 1000), 25, int(self.module.D)
        factor = self.uniform((count, d * (d + 1) // 2), -0.2, 0.2)
        args = [self.uniform((count,)), self.uniform((count, d)), factor, self.uniform((n, d))]

        def peer(torch: Any, alpha: Any, mean: Any, factor: Any, x: Any) -> Any:
            columns, rows = torch.triu_indices(d, d, 1, device=x.device)
            q = torch.diag_embed(factor[:, :d].exp())
            q[:, rows, columns] = factor[:, d:]
            y = (x - mean[:, None]) @ q.mT
            base = alpha + factor[:, :d].sum(1)
            return torch.logsumexp(base[:, None] - (y * y).sum(2) / 2, 0).sum()

        return self.of_scalar(self.module.mixture, args, ("alpha", "mean", "factor"), peer)

    def gravity(self) -> Job:
        n = self.size(2**14, 2100)
        args = [self.uniform((n, 3)), self.uniform((n,), 0, 2 / n), self.uniform((n, 3))]

        def peer(torch: Any, x: Any, mass: Any, target: Any) -> Any:
            d = x - x[:, None]
            r = torch.rsqrt((d * d).sum(2) + 0.01)
            return ((((mass * r * r * r)[..., None] * d).sum(1) - target) ** 2).sum()

        return self.of_scalar(self.module.gravity, args, ("x", "mass"), peer)

    def mpm(self) -> Job:
        """One step, and a weighted sum of all that it does to the particles."""
        n, g = self.size(2**20, 512), self.size(128, 16)
        source = (HERE.parent / "everyday" / "mpm.gk").read_text(encoding="utf-8")
        module = gk.compile(source + MPM_LOSS, device=self.device)
        side, cell = int(np.ceil((n / 8) ** (1 / 3))), np.arange(n) // 8
        corner = np.stack([cell // side**2, cell // side % side, cell % side], axis=1)
        x = (corner + self.rng.random((n, 3)) + (g - side) // 2) / g
        strain = np.eye(3) + self.rng.uniform(-0.01, 0.01, (n, 3, 3))
        x, strain = (gk.asarray(each, np.float32, device=self.device) for each in (x, strain))
        arrays = [x, self.uniform((n, 3), -0.1, 0.1), self.uniform((n, 3, 3)), strain]
        grids = [self.uniform((g, g, g, 3)), self.uniform((g, g, g))]
        volume = (0.5 / g) ** 3
        p = module.Params(2e-5, 1 / g, volume, 400 * volume, 5.8e4, 3.9e4)
        args = *arrays, *grids, p, self.uniform((n,))
        both = gk.value_and_grad(module.loss, ("x", "v", "C", "F"))
        return Job(lambda: module.loss(*args), lambda: both(*args)[1])

    def rms_norm(self) -> Job:
        """Only the backward pass, beside that of `torch.compile`."""
        n, k = self.size(16384, 64), self.size(4096, 256)
        x, weight, y = self.uniform((n, k)), self.uniform((k,)), self.uniform((n, k))
        dy = self.uniform((n, k))
        _, pull = gk.vjp(self.module.rms_norm, x, weight, y, wrt=("x", "weight"))

        def peer(torch: Any) -> Work:
            def norm(x: Any, weight: Any) -> Any:
                return x * torch.rsqrt((x * x).mean(1, keepdim=True) + 1e-6) * weight

            torch._functorch.config.donated_buffer = False  # so that the graph can be kept
            inputs = [torch.from_dlpack(each).clone().requires_grad_() for each in (x, weight)]
            out, seed = torch.compile(norm)(*inputs), torch.from_dlpack(dy)
            return lambda: torch.autograd.grad(out, inputs, seed, retain_graph=True)

        return Job(lambda: self.module.rms_norm(x, weight, y), lambda: pull(dy), peer)


JOBS = ("wave", "mixture", "gravity", "mpm", "rms_norm")


def measure(name: str, bench: Bench, with_peer: bool) -> None:
    job, wait = getattr(bench, name)(), bench.device.synchronize
    contenders = [Timed(job.kernel, wait), Timed(job.gradient, wait)]
    if with_peer and job.peer:
        import torch
        import torch._functorch.config

        theirs = job.peer(torch)
        for ours, wanted in zip(job.gradient(), theirs(), strict=True):
            expected = wanted.cpu().numpy()
            np.testing.assert_allclose(ours, expected, atol=2e-3 * abs(expected).max())
        contenders.append(Timed(theirs, torch.cuda.synchronize if bench.device.is_gpu else wait))
    kernel, gradient, *peer = medians(*contenders, calls=4, rounds=3)
    times = (f"{time / 1000:.2f}" for time in (kernel, gradient))
    cells(name, *times, f"{gradient / kernel:.1f}", f"{peer[0] / 1000:.2f}" if peer else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--device")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script")
    parser.add_argument("--alone", action="store_true", help="without PyTorch")
    args = parser.parse_args()
    bench = Bench(gk.device(args.device), args.small)
    cells("Job", "Kernel, ms", "With gradient, ms", "Ratio", "PyTorch, ms")
    cells(*["---"] * 5)
    for name in args.jobs or JOBS:
        measure(name, bench, not args.alone and find_spec("torch") is not None)


if __name__ == "__main__":
    main()
