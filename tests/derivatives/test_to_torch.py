"""Kernels as PyTorch functions."""

import gk
import pytest

torch = pytest.importorskip("torch")

SOURCE = """
struct Pair:
    a: f64
    b: f64

kernel smooth(x: f64[n], y: mut f64[n], rate: f64, pair: Pair, pad: int = 1) -> (f64[k], int):
    y[1:] = sin(y[1:] * rate + x[:-1]) * pair.a
    out = zeros(n + 2 * pad, f64)
    out[:n] = x * y
    return out, argmax(x)

kernel size(z: c128[n]) -> f64:
    return sum(abs(z * z + z))

kernel some(x: f64[n]) -> f64[k]:
    return x[: count_nonzero(x)] * 2
"""


@pytest.fixture(params=["cpu", "cuda"])
def where(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")
    torch.manual_seed(0)
    return request.param


@pytest.fixture(scope="module")
def m():
    return gk.compile(SOURCE)


@pytest.fixture(scope="module")
def smooth(m):
    return gk.to_torch(m.smooth, pair=m.Pair(2, 0))


def _random(where, *shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=where, requires_grad=True) for shape in shapes]


def test_gradcheck(where, m, smooth):
    assert torch.autograd.gradcheck(lambda *args: smooth(*args)[::2], _random(where, 4, 4, ()))
    assert torch.autograd.gradcheck(gk.to_torch(m.size), _random(where, 3, dtype=torch.complex128))


def test_outputs_and_arguments(where, smooth):
    x, y = _random(where, 4, 4)
    before = y.detach().clone()
    out, position, new = smooth(x, y, rate=0.5, pad=2)
    assert out.shape == (8,) and out.device == x.device and position == x.argmax()
    torch.testing.assert_close(new[1:], 2 * torch.sin(y[1:] * 0.5 + x[:-1]))
    assert torch.equal(y, before)
    with pytest.raises(TypeError, match="needs 'rate'"):
        smooth(x, y)
    with pytest.raises(TypeError, match="a tensor or a number"):
        smooth(x, y, "fast")


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_is_traced_whole(where, smooth, dynamic):
    def loss(x, y):
        out, _, new = smooth(x * 2, y, 0.5)
        return out.sum() * out.shape[0] + (new * new).sum()

    compiled = torch.compile(loss, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for n in (4, 7):
        args = _random(where, n, n)
        mine, theirs = compiled(*args), loss(*args)
        torch.testing.assert_close(mine, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(each, args) for each in (mine, theirs)))


@pytest.mark.slow
def test_a_size_from_data_cannot_be_traced(where, m):
    some, x = gk.to_torch(m.some), torch.tensor([3.0, 0], dtype=torch.float64, device=where)
    assert some(x).tolist() == [6]
    with pytest.raises(Exception, match="cannot be traced"):
        torch.compile(some, fullgraph=True, backend="aot_eager")(x)
