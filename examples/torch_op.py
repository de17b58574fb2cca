"""Wraps a forward and a backward kernel as a PyTorch custom op, and trains a weight through it."""

import argparse
from pathlib import Path

import gk
import torch
from torch import Tensor

# CUDA tensors are used in place, in order with PyTorch's stream. CPU tensors are host arrays, for
# which the module's device is used.
kernels = gk.load(Path(__file__).with_name("torch_op.gk"))


def forward_results(x, weight):
    return x.new_empty(x.shape), x.new_empty(x.shape[:1])


def backward_results(dy, x, weight, scale):
    return x.new_empty(x.shape), weight.new_empty(weight.shape)


@torch.library.custom_op("gk_example::rms_norm", mutates_args=())
def forward(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    y, scale = forward_results(x, weight)
    kernels.forward(x, weight, y, scale)
    return y, scale


@torch.library.custom_op("gk_example::rms_norm_backward", mutates_args=())
def backward(dy: Tensor, x: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    dx, dweight = backward_results(dy, x, weight, scale)
    kernels.backward(dy, x, weight, scale, dx, dweight)
    return dx, dweight


def save(ctx, inputs, output):
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs, output[1])


forward.register_autograd(lambda ctx, dy, _: backward(dy, *ctx.saved_tensors), setup_context=save)
# `torch.compile` needs the results' shapes without running a kernel.
forward.register_fake(forward_results)
backward.register_fake(backward_results)


def rms_norm(x, weight):
    """Divides each row of the matrix `x` by its root mean square, and multiplies by `weight`."""
    return forward(x, weight)[0]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    best = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", default=best, help="PyTorch's device for the tensors")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    x, hidden = torch.randn(256, 64, device=args.device), torch.randn(64, device=args.device)
    target = torch.nn.functional.rms_norm(x, (64,), hidden, kernels.EPSILON)
    weight = torch.ones(64, device=args.device, requires_grad=True)
    optimiser = torch.optim.SGD([weight], lr=16)
    for _ in range(20):
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(rms_norm(x, weight), target).backward()
        optimiser.step()
    error = (weight - hidden).abs().max().item()
    print(f"After 20 steps on {args.device}, the weight is within {error:.1e} of the true one")


if __name__ == "__main__":
    main()
