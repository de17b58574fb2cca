"""What DLPack does not say of a tensor: pending signs, zeros with no memory, and autograd."""

import gk
import numpy as np
import pytest
from harness import assert_same, raises
from runtime_helpers import floats, kernels

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", "cuda"])
def where(request, device):
    """PyTorch's device."""
    if request.param == "cuda" and not (device.backend == "cuda" and torch.cuda.is_available()):
        pytest.skip("needs CUDA")
    return request.param


def zero_tensor(where):
    x = torch.ones(3, device=where, requires_grad=True)
    (zeros,) = torch.autograd.grad(torch.sgn(x).sum(), x)
    return zeros


def test_a_pending_sign_is_applied(device, where):
    m, z = kernels(device), torch.tensor([1 + 2j, 3 - 4j], device=where)
    assert_same(np.asarray(m.doubled(z.conj().imag)), np.float32([-4, 8]))
    assert_same(gk.asarray(z.conj().imag, device=device), [-2, 4])
    assert_same(gk.from_dlpack(z.conj(), device=device), [1 - 2j, 3 + 4j])
    with raises(ValueError, "'y' is written", "conj()"):
        m.axpy(1.0, floats(2), z.conj().imag)
    with raises(ValueError, "read-only"):
        gk.copy(z.conj().imag, floats(2))
    for wrap in (gk.asarray, gk.from_dlpack):
        with raises(ValueError, "copy=False"):
            wrap(z.conj().imag, device=device, copy=False)
    assert z.tolist() == [1 + 2j, 3 - 4j]


def test_zeros_with_no_memory(device, where):
    m, zeros = kernels(device), zero_tensor(where)
    assert zeros._is_zerotensor()
    assert float(m.total(zeros)) == float(m.total(zeros[1:])) == 0
    with raises(ValueError, "'y' is written", "zeros from autograd"):
        m.axpy(1.0, floats(3), zeros)


def assign(a, device):
    gk.from_dlpack(a, device=device)[1:] = 7


def in_place(a, device):
    view = gk.from_dlpack(a, device=device)
    view += 1


def replay(a, device):
    view = gk.from_dlpack(a, device=device)
    with gk.record(device) as graph:
        kernels().fall(view)
    graph.replay()


WRITES = {
    "kernel": lambda a, device: kernels(device).fall(a),
    "strided": lambda a, device: kernels(device).fall(a[::2]),
    "download": lambda a, device: gk.copy(a, gk.zeros(3, np.float32, device=device)),
    "copy": lambda a, device: gk.copy(a, floats(3)),
    "assign": assign,
    "in place": in_place,
    "replay": replay,
}


@pytest.mark.parametrize("write", WRITES)
def test_autograd_hears_of_a_write(device, where, write):
    if where == "cpu" and device.is_gpu and WRITES[write] in (assign, in_place, replay):
        pytest.skip("a GPU works on a copy of a host tensor")
    w = torch.ones(3, device=where, requires_grad=True)
    a = w * 3
    loss = (a * a).sum()
    WRITES[write](a, device)
    with raises(RuntimeError, "modified by an inplace operation"):
        loss.backward()


def test_repeated_calls_on_tensors_of_any_layout(device, where):
    m, whole = kernels(device), torch.arange(12.0, device=where).reshape(3, 4)
    for x in [whole[0], whole[:, 1], whole[2, 1::2], torch.nn.Parameter(whole[1])] * 2:
        y = torch.zeros(2 * len(x), device=where)
        m.axpy(2.0, x, y[1::2])
        assert (y[1::2].tolist(), y[::2].any().item(), y._version) == ((2 * x).tolist(), False, 1)
    z = torch.tensor([1 + 2j, 3 - 4j], device=where)
    assert [m.total(each).item() for each in (z, z, z.conj())] == [4 - 2j, 4 - 2j, 4 + 2j]
    with raises(ValueError, "broadcast"):
        m.axpy(2.0, whole[0], whole[1, :1].expand(4))
    with raises(TypeError, "'x'", "bfloat16"):
        m.total(whole[0].bfloat16())
    with raises(BufferError, "layout"):
        m.total(whole[0].to_sparse())


def test_a_read_leaves_autograd_alone(device, where):
    m, w = kernels(device), torch.ones(3, device=where, requires_grad=True)
    a = w * 3
    loss = (a * a).sum()
    assert float(m.total(a)) == float(m.total(gk.from_dlpack(a, device=device))) == 9
    m.fall.explain(a)
    loss.backward()
    assert w.grad.tolist() == [18] * 3


def test_an_inference_tensor_can_be_written(device, where):
    with torch.inference_mode():
        x = torch.zeros(3, dtype=torch.int32, device=where)
        kernels(device).add(x)
    assert x.tolist() == [1] * 3
