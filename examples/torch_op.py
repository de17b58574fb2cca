"""Makes a PyTorch function of a kernel, and trains a weight through it."""

import argparse
from pathlib import Path

import gk
import torch

# CUDA tensors are used in place, in order with PyTorch's stream. CPU tensors are host arrays, for
# which the module's device is used.
kernels = gk.load(Path(__file__).with_name("torch_op.gk"))
rms_norm = gk.to_torch(kernels.rms_norm)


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
