"""Sequential loops around parallel ones give the interpreter's results, however they are run.

Only CUDA has graphs. Elsewhere `graphs` stands in for the driver's part with Python, which tests
all of gk's part: tracing, keeping traces, and finding the arrays at a loop's end.
"""

import ctypes
import functools
import gc
import os
import random
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import gk
import numpy as np
import pytest
from gk.runtime.core.backend import backend_of, in_turn
from gk.runtime.core.queue import Queue
from gk.runtime.drivers import cuda_graphs, nvrtc
from gk.runtime.launch import loops
from harness import assert_same, new_module

SOURCE = Path(__file__).with_name("loops.gk")
HOST = ["twice", "swapped", "rotated", "renewed", "indexed", "timed", "nested"]
RECORDABLE = ["until", "swapped_until", "two_exits", "now_and_then", "descent", "inner_until"]
GUARDED = [*RECORDABLE, "returning", "written_after"]


@functools.cache
def loaded():
    return gk.load(SOURCE)


def fresh(device):
    """A module that has kept no traces."""
    return new_module(SOURCE.read_text(), device)


def data():
    return np.random.default_rng(1).random((2, 37), np.float32)


def on(device):
    return [gk.asarray(row, device=device) for row in data()]


def reset(arrays):
    for array, row in zip(arrays, data(), strict=True):
        gk.copy(array, row)


def outcome(results, arrays):
    results = () if results is None else results if isinstance(results, tuple) else (results,)
    return tuple(np.array(item) for item in (*results, *arrays))


@functools.cache
def expected(name, steps):
    arrays = on("reference")
    return outcome(getattr(loaded(), name)(*arrays, steps), arrays)


def check(module, name, arrays, steps):
    reset(arrays)
    got = outcome(getattr(module, name)(*arrays, steps), arrays)
    assert_same(got, expected(name, steps), f"{name}({steps})")


def repeat_in_python(runner, steps, running, patience):
    cells = [
        (cell.block, cell.address - cell.block.address) for cell in (running, runner.fault_cell())
    ]

    def is_set(queue, cell, size):
        host = np.empty(size, np.uint8)
        transfer = queue.read(host, *cell)
        queue.finish()
        del transfer
        return host.any()

    def step(queue):
        rounds = 0
        while is_set(queue, cells[0], 1) and not is_set(queue, cells[1], 4):
            in_turn(steps)(queue)
            rounds += 1
            if patience and rounds == 2:
                return

    return step


@pytest.fixture
def graphs(real_device, monkeypatch):
    """Has loops become graphs as early as they can, and counts graphs, their runs, and waits."""
    backend, counts = backend_of(real_device), SimpleNamespace(built=0, runs=0, waits=0)
    if not backend.has_graphs:
        monkeypatch.setattr(backend, "has_graphs", True)
        monkeypatch.setattr(backend, "has_graph_loops", True)
        monkeypatch.setattr(backend, "repeat", repeat_in_python)
    bundle, fetch = backend.bundle, Queue.fetch

    def counted_bundle(steps):
        graph = bundle(steps)
        counts.built += 1

        def run(queue):
            counts.runs += 1
            graph(queue)

        return run

    def counted_fetch(queue, cell):
        counts.waits += 1
        return fetch(queue, cell)

    monkeypatch.setattr(backend, "bundle", counted_bundle)
    monkeypatch.setattr(Queue, "fetch", counted_fetch)
    monkeypatch.setattr(loops, "_LAST_RUN_SECONDS", 0)
    monkeypatch.setattr(loops, "_THIS_RUN_SECONDS", 0)
    return counts


@pytest.mark.parametrize("name", [*HOST, *GUARDED, "shrinking", "growing"])
def test_results_with_the_usual_settings(device, name):
    module, arrays = loaded(), on(device)
    for steps in (0, 1, 2, 3, 8, 21, 22):
        check(module, name, arrays, steps)


@pytest.mark.parametrize("name", [*HOST, *GUARDED])
def test_results_as_graphs(real_device, graphs, name):
    module, arrays = fresh(real_device), on(real_device)
    long = [301, 302, 303, 304, 305] if name in HOST[:4] else []
    for steps in (*long, *[70] * 14, *[71] * 4, *[25] * 4, 0, 1, 2, 3, 9):
        check(module, name, arrays, steps)
    assert graphs.runs


WORK = [
    "v[:] = u * 0.5 + f32(k)",
    "u[1:] = v[:-1] + s",
    "u, v = v, u",
    "u, v, w = v, w, u",
    "w = u * 0.25 + v * 0.5",
    "s = max(w) * 0.125",
    "s += 0.5",
    "k += 1",
    "k = int(b[0]) % 5",
    "v[k % n] = s",
    "w[:] += f32(t)",
]
TESTS = ["b[0] > steps", "k % 3 == 1", "steps > 9", "t > steps", "max(b) > steps + 2", "s > 2"]


def random_block(rng, depth, jumps):
    lines = []
    for _ in range(rng.randint(1, 4 - depth)):
        kind = rng.random() if depth < 2 else 1
        if kind < 0.4:
            inner = random_block(rng, depth + 1, jumps) if rng.random() < 0.5 else []
            if jumps and (not inner or rng.random() < 0.5):
                inner.append(rng.choice(["break"] * 5 + ["return u, s, k"]))
            lines += [f"if {rng.choice(TESTS)}:", *(f"    {line}" for line in inner or ["pass"])]
            if rng.random() < 0.2:
                lines += ["else:", *(f"    {line}" for line in random_block(rng, 2, False))]
        elif kind < 0.5:
            lines += ["for _ in range(2):", *(f"    {x}" for x in random_block(rng, 2, False))]
        else:
            lines.append(rng.choice(WORK))
    return lines


def random_loop(seed):
    rng = random.Random(seed)
    head = rng.choice(["for t in range(45):", "for t in range(60, 0, -2):", "while b[0] < 40:"])
    body = ["b[:] += 1", *random_block(rng, 0, True), *random_block(rng, 0, True)]
    start = ["u, v, w = copy(a), copy(b), zeros(n, f32)", "s = f32(0)", "k = 0"]
    if head.startswith("while"):
        start.append("t = 0")
        body.append("t += 1")
    lines = [*start, head, *(f"    {line}" for line in body), "a[:] = v", "return u, s, k"]
    signature = "kernel f(a: mut f32[n], b: mut f32[n], steps: int) -> (f32[n], f32, int):"
    return "\n    ".join([signature, *lines]) + "\n"


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(k, marks=pytest.mark.slow) for k in range(8, 100))]
)
def test_random_loops(real_device, graphs, seed):
    source = random_loop(seed)
    kernel, arrays = gk.compile(source).f, on(real_device)
    for steps in (30, 0, 7):
        plain = on("reference")
        want = outcome(kernel(*plain, steps), plain)
        for _ in range(5):
            reset(arrays)
            assert_same(outcome(kernel(*arrays, steps), arrays), want, source)
        try:
            with gk.record(real_device) as graph:
                results = kernel(*arrays, steps)
        except gk.Error as error:
            assert "gk.record" in str(error)
            continue
        reset(arrays)
        graph.replay()
        assert_same(outcome(results, arrays), want, source)


def test_a_first_or_short_call_builds_no_graph(real_device, graphs):
    module, arrays = fresh(real_device), on(real_device)
    for name in ("twice", "indexed", "until"):
        check(module, name, arrays, 12)
    for _ in range(100):
        module.twice(*arrays, 7)
    assert not graphs.built


def test_graphs_are_kept_but_not_their_arrays(real_device, graphs):
    module, arrays, others = fresh(real_device), on(real_device), on(real_device)
    for _ in range(2):
        check(module, "twice", arrays, 500)
    built = graphs.built
    check(module, "twice", arrays, 500)
    assert graphs.built == built > 0
    check(module, "twice", others, 500)
    assert graphs.built > built

    large = [gk.zeros(2**18, np.float32, device=real_device) for _ in range(2)]
    gc.collect()
    used = real_device.memory_info().used
    for name in ("renewed", "descent") * 3:
        getattr(module, name)(*large, 200)
    del large
    real_device.synchronize()
    assert real_device.memory_info().used < used - 2**20


@pytest.mark.parametrize("name", ["rotated", "renewed", "two_exits", "descent"])
def test_repeated_calls_soon_stop_building_graphs(real_device, graphs, name):
    kernel, arrays, built = getattr(fresh(real_device), name), on(real_device), []
    for _ in range(24):
        _held = kernel(*arrays, 500)
        built.append(graphs.built)
    assert built[-1] == built[11] > 0


def test_a_long_loop_becomes_a_graph_however_many_arrays_it_has_seen(real_device, graphs):
    module, pairs = fresh(real_device), [on(real_device) for _ in range(24)]
    for count, arrays in enumerate(pairs, 1):
        module.twice(*arrays, 500)
        assert graphs.built == count


def test_a_graph_leaves_alone_the_memory_that_has_gone_to_others(real_device, graphs):
    module, arrays = fresh(real_device), on(real_device)
    bystanders = []
    for name in ("renewed", "descent") * 6:
        check(module, name, arrays, 300)
        bystanders += [gk.asarray(data()[0], device=real_device) for _ in range(3)]
    for array in bystanders:
        assert_same(np.asarray(array), data()[0])


def test_streams_and_threads_share_a_loop(real_device, graphs):
    module, errors = fresh(real_device), []
    for name in ("rotated", "descent"):
        expected(name, 300)

    def work():
        try:
            with gk.Stream(real_device):
                arrays = on(real_device)
                for name in ("rotated", "descent") * 3:
                    check(module, name, arrays, 300)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not errors


def test_a_guarded_loop_takes_several_turns_for_each_wait(real_device, graphs, monkeypatch):
    monkeypatch.setattr(backend_of(real_device), "has_graph_loops", False)
    monkeypatch.setattr(loops, "_WAIT_SECONDS", 1.0)
    check(fresh(real_device), "swapped_until", on(real_device), 201)
    assert graphs.waits < 20


@pytest.mark.parametrize("name", [*HOST, *RECORDABLE])
def test_recording(real_device, graphs, name):
    module, arrays = loaded(), on(real_device)
    for steps in (0, 1, 2, 3, 4, 5, 40, 41):
        with gk.record(real_device) as graph:
            results = getattr(module, name)(*arrays, steps)
        for _ in range(2):
            reset(arrays)
            graph.replay()
            assert_same(outcome(results, arrays), expected(name, steps), f"{name}({steps})")
    assert not graphs.waits


def test_a_recorded_loop_among_copies_follows_the_data_of_each_replay(real_device, graphs):
    module, (a, b) = loaded(), on(real_device)
    limit, start = gk.asarray(np.int64(0), device=real_device), on(real_device)[0]
    with gk.record(real_device) as graph:
        gk.copy(a, start)
        result = module.swapped_until(a, b, limit)
    for steps in (3, 50, 0, 8):
        gk.copy(limit, np.array(steps))
        graph.replay(times=40)
        assert_same(np.asarray(result), expected("swapped_until", steps)[0])


@pytest.mark.parametrize(
    ("name", "message"),
    [("returning", "waits"), ("shrinking", "waits"), ("written_after", "assign in place")],
)
def test_what_a_recording_refuses(real_device, graphs, name, message):
    arrays = on(real_device)
    with pytest.raises(gk.Error, match=message), gk.record(real_device):
        getattr(loaded(), name)(*arrays, 3)


def test_the_first_failure_ends_a_loop(real_device, graphs):
    module, (a, _) = fresh(real_device), on(real_device)
    b = gk.zeros(100, np.float32, device=real_device)
    for _ in range(3):
        with pytest.raises(gk.BoundsError, match=r"b\[100\]|index 100"):
            module.endless(a, b)
    assert graphs.runs
    with gk.record(real_device) as graph:
        module.endless(a, b)
    for _ in range(2):
        graph.replay()
        with pytest.raises(gk.BoundsError, match=r"b\[100\]|index 100"):
            real_device.synchronize()


def test_a_failure_inside_a_graph_is_raised(real_device, graphs):
    module, (a, _) = fresh(real_device), on(real_device)
    at = gk.zeros(37, np.int32, device=real_device)
    for _ in range(3):
        at[:] = 0
        module.gathering(a, at, 900)
        with pytest.raises(gk.BoundsError, match="5000"):
            real_device.synchronize()
        at[:] = 0
        module.gathering(a, at, 90)
        real_device.synchronize()
    assert graphs.runs


def test_a_check_on_the_host_fails_only_if_its_turn_is_taken(real_device):
    module, (a, _) = loaded(), on(real_device)
    none = gk.zeros(0, np.float32, device=real_device)
    module.widest(a, none)
    with pytest.raises(ValueError, match="empty"):
        module.widest(-a, none)


def test_each_turn_prints_once(real_device, graphs, capfd):
    module, (a, _) = fresh(real_device), on(real_device)
    for _ in range(2):
        module.chatty(a, 50)
        real_device.synchronize()
        assert capfd.readouterr().out.split() == [str(k) for k in range(1, 51)]
        with pytest.raises(gk.KernelAssertionError):
            module.chatty_failing(a)
        assert capfd.readouterr().out.split() == [str(k) for k in range(21)]


@pytest.mark.skipif(os.name == "nt", reason="sends a signal")
def test_ctrl_c_ends_a_loop(real_device, graphs):
    module, arrays = fresh(real_device), on(real_device)
    check(module, "twice", arrays, 1)
    module.forever(gk.full(37, -1, np.float32, device=real_device))
    for work in (lambda: module.forever(arrays[0]), lambda: module.swapped(*arrays, 10**12)):
        check(module, "swapped", arrays, 1)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            work()
        check(module, "twice", arrays, 3)


def test_a_profile_counts_only_the_turns_that_are_taken(real_device, graphs):
    module, arrays = fresh(real_device), on(real_device)

    def launches(name, steps):
        reset(arrays)
        with gk.profile() as times:
            getattr(module, name)(*arrays, steps)
        return times.kernels[name].launches

    assert launches("twice", 600) == 1200
    each = launches("until", 2) - launches("until", 1)
    assert launches("until", 41) == launches("until", 1) + 40 * each


def test_explain_says_how_a_loop_runs(real_device, graphs):
    module, arrays = loaded(), on(real_device)
    for name, steps, words in [
        ("twice", 500, "runs as a graph"),
        ("twice", 2, "because it is short"),
        ("indexed", 50, "only if a call is repeated"),
        ("indexed", 3000, "stays in Python"),
        ("until", 50, "not at each turn"),
        ("shrinking", 50, "stays in Python, because a size"),
        ("growing", 50, "the size of some parallel work depends on the turn"),
    ]:
        assert words in str(getattr(module, name).explain(*arrays, steps))
    assert module.twice.explain(*arrays, 500).launches == 1000


def test_a_loop_keeps_f64_on_the_host_unless_the_device_has_some(real_device):
    module = gk.compile(
        """
kernel f(a: mut f32[n], dt: f64):
    time = f64(0)
    while a[0] < 5:
        a[:] += f32(time)
        time += dt
"""
    )
    a = gk.zeros(3, np.float32, device=real_device._with_target(f64=False))
    module.f(a, 1.0)
    assert_same(np.asarray(a), [6, 6, 6])


def test_the_layouts_of_cuda_nodes_match_the_bindings():
    driver = pytest.importorskip("cuda.bindings.driver")
    kernel = driver.CUDA_KERNEL_NODE_PARAMS()
    kernel.func, kernel.gridDimX, kernel.blockDimZ, kernel.sharedMemBytes = 1, 2, 3, 4
    found = ctypes.string_at(kernel.getPtr(), cuda_graphs.KERNEL_NODE.size)
    assert found == cuda_graphs.KERNEL_NODE.pack(1, 2, 0, 0, 0, 0, 3, 4, 0)

    node, form = driver.CUgraphNodeParams(), cuda_graphs.CONDITIONAL_NODE
    node.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
    node.conditional.type = driver.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
    node.conditional.handle, node.conditional.size, node.conditional.ctx = 5, 1, 6
    want = form.pack(cuda_graphs.CONDITIONAL, 5, cuda_graphs.WHILE, 1, 0, 6)
    assert ctypes.string_at(node.getPtr(), form.size) == want
    assert nvrtc.compile_cuda(cuda_graphs.GATE, "ieee", 90)
