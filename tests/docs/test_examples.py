"""The examples, against published figures and against NumPy."""

import importlib
import os
import signal

import gk
import numpy as np
import pytest
from harness import ROOT, assert_same, compile_cuda, near, raises

Image = pytest.importorskip("PIL.Image")

# y and u on the vertical centre line at Re 100: Ghia, Ghia and Shin, J. Comput. Phys. 48 (1982).
GHIA = {
    1.0000: 1.00000,
    0.9766: 0.84123,
    0.9688: 0.78871,
    0.9609: 0.73722,
    0.9531: 0.68717,
    0.8516: 0.23151,
    0.7344: 0.00332,
    0.6172: -0.13641,
    0.5000: -0.20581,
    0.4531: -0.21090,
    0.2813: -0.15662,
    0.1719: -0.10150,
    0.1016: -0.06434,
    0.0703: -0.04775,
    0.0625: -0.04192,
    0.0547: -0.03717,
    0.0000: 0.00000,
}


@pytest.fixture(scope="module")
def example():
    """Imports an example by name."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        yield importlib.import_module


def assert_draws(module, folder, *options):
    module.main([*options, f"--out={folder / 'new' / 'picture.png'}"])
    with Image.open(folder / "new" / "picture.png") as picture:
        assert len(np.unique(np.asarray(picture))) > 4


# Poisson


def test_poisson_has_the_error_that_basilisk_publishes(example, real_device):
    poisson = example("poisson")
    domain, solver = poisson.problem(512, real_device)
    residuals = solver.solve()
    x, y = poisson.centres(domain)
    assert f"{abs(np.asarray(solver.u) - poisson.exact(x[:, None], y)).max():.5e}" == "2.82374e-05"
    assert max(np.divide(residuals[1:], residuals[:-1])) < 0.25


def test_poisson_takes_values_on_the_faces(example, device):
    """The scheme is exact for a bilinear solution."""
    poisson, domain = example("poisson"), gk.Domain((1, -1), (2, 2), (8, 8))

    def bilinear(x, y):
        return 1 + 2 * x - 3 * y + x * y

    solver = poisson.Multigrid(domain, lambda x, y: 0 * x * y, bilinear, device)
    solver.solve(1e-12)
    x, y = poisson.centres(domain)
    assert_same(solver.u, near(bilinear(x[:, None], y), 0, 1e-10))


def test_a_replayed_v_cycle_has_the_bits_of_the_interpreter(example, real_device):
    problem = example("poisson").problem
    called, recorded = problem(16, "reference")[1], problem(16, real_device)[1]
    with gk.record(real_device) as graph:
        recorded.v_cycle()
    graph.replay(times=2)
    called.v_cycle()
    called.v_cycle()
    assert_same(recorded.u, called.u)


def test_poisson_never_reads_nan_as_converged(example):
    poisson, domain = example("poisson"), gk.Domain((0, 0), (1, 1), (4, 4))
    with raises(RuntimeError, "nan"):
        poisson.Multigrid(domain, lambda x, y: x * y * np.nan, poisson.exact).solve()


def test_poisson_draws(example, tmp_path):
    assert_draws(example("poisson"), tmp_path, "--size=32")


# The cavity


def test_the_cavity_matches_ghia(example, real_device):
    _, u, _, _ = example("cavity").solve(64, 100, real_device)
    line = np.interp(list(GHIA), np.linspace(0, 1, 65), np.asarray(u[32]))
    assert_same(line, near(list(GHIA.values()), 0, 0.01))


def test_a_cavity_step_has_the_bits_of_the_interpreter(example, device):
    kernels = example("cavity").kernels
    results = []
    for where in ("reference", device):
        fields = np.random.default_rng(0).random((3, 19, 19))
        psi, w, new = (gk.asarray(field, device=where) for field in fields)
        rate = kernels.step(psi, w, new, kernels.Flow(viscosity=0.01, h=1 / 18, dt=0.01))
        results.append((rate, psi, new))
    assert_same(*results)


def test_the_cavity_draws(example, tmp_path):
    assert_draws(example("cavity"), tmp_path, "--size=16")


# N-body


def test_nbody_matches_numpy(example, device):
    nbody = example("nbody")
    host = nbody.encounter(nbody.kernels.TILE + 37)
    x, v, mass = (np.float64(host[name]) for name in ("position", "velocity", "mass"))
    d = x - x[:, None]
    closeness = ((d * d).sum(axis=2) + float(nbody.kernels.softening) ** 2) ** -0.5
    energy = mass @ (v * v).sum(axis=1) / 2 - mass @ np.triu(closeness, 1) @ mass
    pull = np.einsum("j,ij,ijk->ik", mass, closeness**3, d)

    # Without the example's fast math, in which a driver's rsqrt may have as few as 12 bits.
    kernels, particles = gk.load(ROOT / "examples" / "nbody.gk"), gk.asarray(host, device=device)
    assert_same(kernels.energy(particles), near(energy, 1e-5))
    kernels.kick(particles, 0.5)
    want = {"position": host["position"], "mass": host["mass"]}
    assert_same(particles, want | {"velocity": near(v + 0.5 * pull, 1e-5, 1e-5)})


def test_nbody_keeps_its_energy_and_momentum(example, real_device):
    nbody = example("nbody")
    start = nbody.encounter(200)
    particles = gk.asarray(start, device=real_device)
    before = float(nbody.kernels.energy(particles))
    for _ in range(200):
        nbody.kernels.step(particles, 0.01)
    end = np.asarray(particles)
    assert abs(end["position"][0] - start["position"][0]).max() > 0.5
    assert float(nbody.kernels.energy(particles)) == pytest.approx(before, rel=1e-3)
    assert_same(end["mass"] @ end["velocity"], near(start["mass"] @ start["velocity"], 0, 1e-5))


def test_nbody_keeps_its_tile_in_shared_memory(example):
    nbody = example("nbody")
    source = nbody.kernels.kick.dump(nbody.encounter(8), 0.1, target="cuda")
    assert source.count("__shared__") == 1
    compile_cuda(source, "fast")


def test_nbody_draws(example, tmp_path):
    assert_draws(example("nbody"), tmp_path, "--particles=200", "--steps=5")


# Dask


@pytest.fixture(scope="module")
def dask_example(example):
    pytest.importorskip("dask.array")
    pytest.importorskip("distributed")
    return example("dask_cluster")


@pytest.fixture(scope="module")
def client(dask_example):
    with dask_example.local_cluster(2) as cluster, dask_example.Client(cluster) as client:
        yield client


def in_one_process(plate, steps, bins):
    heat = gk.load(ROOT / "examples" / "heat.gk")
    u, v = plate.copy(), plate.copy()
    for _ in range(steps):
        heat.step(u, v, heat.Params(alpha=1.0, dt=0.2, dx=1.0))
        u, v = v, u
    which = np.minimum((u * np.float32(bins)).astype(int), bins - 1)
    return u, np.bincount(which.ravel(), minlength=bins)


@pytest.mark.slow
@pytest.mark.parametrize("kill", [False, True], ids=["whole", "killed"])
def test_dask_equals_one_process(dask_example, client, tmp_path, kill):
    start, marker = np.random.default_rng(0).random((70, 50), np.float32), tmp_path / "killed"

    def die_once(block, block_id=None):
        """The worker dies with no warning, while it holds results of the first steps."""
        if kill and block_id == (1, 1) and not marker.exists():
            marker.write_text(str(os.getpid()))
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        return block

    workers = set(client.run(os.getpid).values())
    plate = dask_example.diffuse(dask_example.da.from_array(start, chunks=(24, 25)), 6, depth=4)
    plate = dask_example.diffuse(plate.map_blocks(die_once, meta=plate), 5, depth=4)
    results = dask_example.dask.compute(plate, dask_example.histogram(plate, 32))
    assert_same(results, in_one_process(start, 11, 32))
    if kill:
        client.wait_for_workers(2, timeout=60)
        assert workers - set(client.run(os.getpid).values()) == {int(marker.read_text())}


@pytest.mark.slow
def test_a_device_array_travels_to_a_worker_and_back(dask_example, client):
    start = np.random.default_rng(1).random((9, 8), np.float32)
    there = client.scatter(gk.asarray(start))
    result = client.submit(dask_example.kernels.diffuse, there, dask_example.PARAMS, 3).result()
    assert isinstance(result, gk.Array)
    assert_same(result, in_one_process(start, 3, 1)[0])


@pytest.mark.slow
def test_dask_draws(dask_example, tmp_path):
    assert_draws(dask_example, tmp_path, "--size=64", "--steps=20", "--workers=1")


# PyTorch


@pytest.fixture(params=["cpu", "cuda"])
def tensors(request):
    """A strided matrix and a weight."""
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")
    torch.manual_seed(0)
    x, weight = (torch.randn(s, dtype=torch.float64, device=request.param) for s in ((5, 3), 5))
    return x.T.requires_grad_(), weight.requires_grad_()


def test_the_torch_op_passes_gradcheck(tensors, example):
    op = example("torch_op")
    assert op.torch.autograd.gradcheck(op.rms_norm, tensors)


def test_the_torch_op_matches_pytorch(tensors, example):
    op = example("torch_op")
    torch, (x, weight) = op.torch, (t.detach().float().requires_grad_() for t in tensors)
    mine, theirs = op.rms_norm(x, weight), torch.nn.functional.rms_norm(x, (5,), weight, 1e-6)
    torch.testing.assert_close(mine, theirs)
    # The gradient of a sum arrives as a broadcast.
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, weight)) for y in (mine, theirs)))
    torch.library.opcheck(op.rms_norm.op, (x, None, weight, None))


def test_the_torch_example_trains(tensors, example, capsys):
    example("torch_op").main([f"--device={tensors[0].device}"])
    assert float(capsys.readouterr().out.split("within ")[1].split()[0]) < 1e-3


# Inversion


@pytest.mark.slow
def test_inversion_recovers_the_field(example, tmp_path, capsys):
    assert_draws(example("inversion"), tmp_path, "--rounds=15")
    assert int(capsys.readouterr().out.split("error is ")[1].split("%")[0]) < 50
