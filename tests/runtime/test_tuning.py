"""A kernel that keeps running tries other schedules on its real launches, and keeps the fastest.

The launches and their events are real. The times are made up, so that the outcome is certain.
"""

import threading
import time
from types import SimpleNamespace

import gk
import numpy as np
import pytest
from gk.runtime import cache
from gk.runtime.core.backend import backend_of
from gk.runtime.launch import tuning, variants
from harness import assert_same
from runtime_helpers import python

# It adds to `c`, so a launch that ran twice or not at all would show.
SOURCE = """
kernel f(a: f32[n, k], b: f32[k, m], c: mut f32[n, m]):
    for i, j in parallel(n, m):
        s = f32(0)
        for l in range(k):
            s += a[i, l] * b[l, j]
        c[i, j] += s

kernel checked(a: f32[n, k], b: f32[k, m], c: mut f32[n, m], at: i32[n]):
    for i, j in parallel(n, m):
        s = f32(0)
        for l in range(k):
            s += a[i, l] * b[l, j]
        c[i, j] = s + b[at[i], j]

kernel plain(x: mut f32[n]):
    x += 1
"""


class Product:
    """A fresh module with arrays, which counts its calls."""

    def __init__(self, device, rows=160, module=None):
        self.module, self.device, self.calls = module or gk.compile(SOURCE), device, 0
        a, b = (np.arange(n * 48, dtype=np.float32) % 3 for n in (rows, 128))
        a, b = a.reshape(rows, 48), b.reshape(48, 128)
        self.once = a @ b
        self.args = [gk.asarray(x, device=device) for x in (a, b, 0 * self.once)]

    def __call__(self):
        self.module.f(*self.args)
        self.device.synchronize()
        self.calls += 1

    def check(self):
        assert_same(self.args[2], self.once * self.calls)

    def note(self):
        lines = str(self.module.f.explain(*self.args)).splitlines()
        return next((line.strip() for line in lines if "tuned:" in line), None)


def settle(*products):
    for _ in range(2000):
        for product in products:
            product()
        for thread in threading.enumerate():
            if thread.name == "gk tuning":
                thread.join()
        if tuning.is_settled():
            break
    assert tuning.is_settled()
    for product in products:
        product.check()


@pytest.fixture
def rig(device, monkeypatch, tmp_path):
    """Turns tuning on. `seconds(lowered, launches)` gives a trial's time."""
    if device.backend == "reference":
        pytest.skip("the interpreter has no schedules")
    monkeypatch.setenv("GK_TUNE", "1")
    monkeypatch.setenv("GK_CACHE_DIR", str(tmp_path))
    rig = SimpleNamespace(built=[], timed=[], folder=tmp_path, backend=backend_of(device))
    rig.seconds = lambda lowered, launches: 0.01 if lowered.choices else 0.02
    kind = type(rig.backend)
    build, submit = kind.build, variants.Lowered._submit

    def noting_build(backend, source, math):
        if "kernel_f" in source:
            rig.built.append(source)
        return build(backend, source, math)

    def noting_submit(lowered, runner, launches):
        submit(lowered, runner, launches)
        if isinstance(runner, tuning._Trial):
            rig.timed.append(lowered)
            runner.made_up = rig.seconds(lowered, launches)

    def has_ended(trial, real=tuning._Trial.has_ended):
        if real(trial):
            trial.seconds = trial.made_up
            return True
        return False

    monkeypatch.setattr(kind, "build", noting_build)
    monkeypatch.setattr(variants.Lowered, "_submit", noting_submit)
    monkeypatch.setattr(tuning._Trial, "has_ended", has_ended)
    yield rig
    tuning.stop()


def test_a_clear_winner_is_kept_shown_and_remembered(device, rig, monkeypatch):
    product = Product(device)
    usual = product.module.f.dump(*product.args)
    product()
    assert (len(rig.built), rig.timed, product.note()) == (1, [], None)
    settle(product)
    assert len(set(rig.built)) == len(rig.built) > 1
    assert "took 50% of the usual schedule's time" in product.note()
    chosen = product.module.f.dump(*product.args)
    assert chosen != usual

    rig.built.clear(), rig.timed.clear()
    again = Product(device, rows=224)  # like 160, no multiple of a GPU's tile of 64 rows
    settle(again)
    with gk.record(device) as graph:
        again.module.f(*again.args)
    graph.replay()
    again.calls += 1
    again.check()
    assert (len(rig.built), rig.timed, again.note()) == (1, [], product.note())
    assert again.module.f.dump(*again.args) == chosen
    assert Product(device, rows=320).note() is None

    with monkeypatch.context() as patch:
        patch.setenv("GK_TUNE", "0")
        off = Product(device)
        assert (off.note(), off.module.f.dump(*off.args)) == (None, usual)

    build = type(rig.backend).build

    def refuse_the_winner(backend, source, math):
        if source == rig.built[0]:
            raise gk.DeviceError("it does not compile")
        return build(backend, source, math)

    with monkeypatch.context() as patch:
        patch.setattr(type(rig.backend), "build", refuse_the_winner)
        settle(Product(device))

    (path,) = (p for p in rig.folder.glob("*.bin") if b"Choices(" in p.read_bytes())
    for data in (b"", b"\xff", b"0.5 Choices(threads=3)", b"soon None"):
        cache.store(path.stem, data)
        assert Product(device).note() is None
    path.write_bytes(b"damaged")
    assert Product(device).note() is None


def test_other_sizes_do_not_mislead(device, rig):
    """Both sizes are in one class, and the rivals are a little slower at each."""
    large = Product(device, rows=240)
    small = Product(device, rows=144, module=large.module)

    def seconds(lowered, launches):
        rows = max(a.shape[0] for a in launches[0][2] if isinstance(a, gk.Array))
        return rows * (1.1e-4 if lowered.choices else 1e-4)

    rig.seconds = seconds
    settle(large, small)
    assert large.note() == small.note() == "tuned: no other schedule was clearly faster"


def test_a_rival_that_is_far_behind_gets_two_launches(device, rig):
    rig.seconds = lambda lowered, launches: 1.0 if lowered.choices else 0.1
    settle(Product(device))
    assert {rig.timed.count(lowered) for lowered in rig.timed if lowered.choices} == {2}


@pytest.mark.parametrize("stage", ["build", "freeze"])
def test_a_rival_that_fails_is_dropped(device, rig, monkeypatch, stage):
    product = Product(device)
    product()
    kind, programs = type(rig.backend), []
    freeze = kind.freeze

    def fail(*args):
        raise gk.DeviceError("no")

    def freeze_the_usual(backend, program, *rest):
        programs.append(program)
        return freeze(backend, program, *rest) if program is programs[0] else fail

    monkeypatch.setattr(kind, stage, fail if stage == "build" else freeze_the_usual)
    settle(product)
    assert product.note() == "tuned: no other schedule was clearly faster"


def test_a_check_that_fails_in_a_trial_is_raised(device, rig):
    product, at = Product(device), gk.full(160, 48, np.int32, device=device)

    def fail():
        with pytest.raises(gk.BoundsError, match="48"):
            product.module.checked(*product.args, at)
            device.synchronize()

    fail.check = lambda: None
    settle(fail)
    if not rig.timed and rig.backend.target.schedule == "cpu":
        pytest.skip("the CPU schedule offers no alternative for a loop with checks")
    assert any(lowered.choices for lowered in rig.timed)


def test_what_is_not_tuned(device, rig):
    product, x = Product(device), gk.zeros(2**17, np.float32, device=device)
    with gk.profile():
        for _ in range(30):
            product()
    with gk.record(device):
        for _ in range(30):
            product.module.f(*product.args)
    for _ in range(30):
        product.module.plain(x)
    assert rig.timed == [] and tuning.is_settled()

    rig.seconds = lambda lowered, launches: 1e-3  # 30 calls do not repay compiling
    for _ in range(30):
        product()
    assert (len(rig.timed), len(rig.built)) == (3, 1)

    rig.seconds = lambda lowered, launches: 1e-6  # too short to compare
    tuning.stop()
    short = Product(device)
    settle(short)
    assert short.calls < 10 and short.note() is None


def test_calls_go_on_while_rivals_compile(device, rig, monkeypatch):
    product, go = Product(device), threading.Event()
    product()
    build = type(rig.backend).build
    monkeypatch.setattr(type(rig.backend), "build", lambda *args: go.wait(60) and build(*args))
    start = time.monotonic()
    for _ in range(40):
        product()
    assert time.monotonic() - start < 50 and not tuning.is_settled()
    go.set()
    settle(product)


def test_threads_share_a_contest(device, rig):
    module = gk.compile(SOURCE)
    products = [Product(device, module=module) for _ in range(3)]
    products[0]()  # first calls that race may each make a host program, with its own contest

    def work(product):
        with gk.Stream(device):
            for _ in range(200):
                product()
                if tuning.is_settled():
                    break

    threads = [threading.Thread(target=work, args=(product,)) for product in products]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    settle(*products)
    assert "took 50%" in products[0].note()


@pytest.mark.slow
def test_a_process_may_fork_and_exit_while_rivals_compile(real_device, tmp_path):
    out, err = python(
        f"""
        import os, threading, warnings
        from gk.runtime.launch import tuning
        tuning._WORTH = tuning._SHORTEST = 0
        f = gk.compile({SOURCE!r}).f
        args = [gk.zeros(shape, "f4") for shape in ((160, 48), (48, 128), (160, 128))]
        while not any(thread.name == "gk tuning" for thread in threading.enumerate()):
            f(*args), gk.device().synchronize()
        warnings.simplefilter("ignore", DeprecationWarning)
        if pid := os.fork():
            print(os.waitpid(pid, 0)[1])
        """,
        real_device,
        GK_TUNE=1,
        GK_CACHE_DIR=tmp_path,
    )
    assert (out, err) == ("0", "")
