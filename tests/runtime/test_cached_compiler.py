"""The compiler's results come from the disk cache, and are never stale.

Modules that are loaded separately share nothing but that cache, so a second load stands for a new
process. The other tests turn this part of the cache off; `ran` turns it on.
"""

import collections
import enum
import os
import pickle
import shutil
import time
from pathlib import Path

import gk
import harness
import numpy as np
import pytest
from gk.codegen import lower
from gk.codegen.planning import planner
from gk.dsl.program import Program
from gk.runtime import cache
from gk.runtime.cache import installation, keys, pickling
from runtime_helpers import python

ALL = {"check": 1, "specialise": 1, "plan": 1, "lower": 1}
FILL = "kernel fill(x: mut f32[n]):\n    x[...] = {}\n"


@pytest.fixture
def ran(tmp_path, monkeypatch):
    """Turns on an empty cache. Gives a function that counts the stages since its last call."""
    gk.devices()  # their self-tests compile too
    monkeypatch.setenv("GK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("GK_CACHE_IR")
    monkeypatch.delenv("GK_VERIFY", raising=False)
    # The real key is missing if a developer saves a file while the tests run.
    monkeypatch.setattr(keys, "_installation", lambda: keys.Key("this gk"))
    counts = collections.Counter()

    def count(stage, owner, name):
        function = getattr(owner, name)

        def counted(*args, **named):
            result = function(*args, **named)
            counts[stage] += 1
            return result

        monkeypatch.setattr(owner, name, counted)

    count("check", Program, "__init__")
    count("specialise", Program, "specialise")
    count("plan", planner, "plan")
    count("lower", lower, "lower")

    def since():
        found = dict(counts)
        counts.clear()
        return found

    return since


def filled(module, *args, dtype=np.float32):
    """What the module's `fill` writes, on the reference device."""
    x = gk.zeros(2, dtype, device="reference")
    module.fill(x, *args)
    return np.asarray(x)[0]


def source_of(module, *args):
    """What the reference device's target gets, which takes every stage but the driver's."""
    return module.fill.dump(*args or [gk.zeros(2, np.float32, device="reference")])


# Hits


def test_a_hit_runs_no_stage_and_acts_as_the_miss_did(real_device, ran):
    text = """
kernel gather(x: f32[n], at: i64[m], scale: f32 = 2) -> f32:
    total: f32 = 0
    for i in parallel(m):
        total += scale * x[at[i]]
    return total
"""
    x = gk.asarray(np.arange(4, dtype=np.float32), device=real_device)
    good, bad = (gk.asarray(np.array(at), device=real_device) for at in ([1, 3], [1, 4]))

    def behaviour():
        gather = gk.compile(text, name="g.gk").gather
        with pytest.raises(gk.BoundsError, match=r"g\.gk:5") as caught:
            float(gather(x, bad))
        assert float(gather(x, good)) == 8
        return str(caught.value), str(gather.explain(x, good)), gather.dump(x, good)

    miss = behaviour()
    assert ran()["lower"]
    assert behaviour() == miss
    assert ran() == {}


def test_a_new_process_does_not_import_the_compiler(tmp_path):
    code = """
        import sys, gk.array_api as xp
        x = xp.asarray(np.arange(4, dtype=np.float32))
        m.add(y := np.zeros(2, np.int32), 21)
        print(np.asarray(xp.flip(x) * 2 + 1), y)
        print([name in sys.modules for name in ("lark", "gk.dsl.checker", "gk.codegen.lowering")])
    """
    env = {"GK_CACHE_DIR": tmp_path, "GK_CACHE_IR": None, "GK_VERIFY": None}
    miss, hit = (python(code, PYTHONHASHSEED=seed, **env)[0].split("\n") for seed in (1, 2))
    assert miss[0] == hit[0] == "[7. 5. 3. 1.] [21 21]"
    assert miss[1].startswith("[True, True") and hit[1] == "[False, False, False]"


def test_a_stored_variant_serves_only_launches_that_pass_its_guard(real_device, ran):
    def run(x):
        gk.compile("kernel twice(x: mut f32[n]):\n    x *= 2\n").twice(x)

    x = gk.full(40_000, 1, np.float32, device=real_device)
    views = x[:32_000], x[:36_000], x[::2]
    ran()
    for view, stages in zip(views, (ALL, {}, {"lower": 1}), strict=True):
        run(view)
        assert ran() == stages
    for view in reversed(views):
        run(view)
    assert ran() == {}
    k = np.arange(40_000)
    assert np.array_equal(x, 4.0 ** (0 + (k < 32_000) + (k < 36_000) + (k % 2 == 0)))


def test_sizes_are_pinned_as_they_are_without_the_cache(ran, monkeypatch):
    text = """
kernel fill(x: mut f32[n], w: f32[k]):
    for i in parallel(n):
        for j in range(k):
            x[i] += w[j]
"""

    def sources(calls):
        module, device = gk.compile(text), "reference"
        arrays = ([gk.empty(n, np.float32, device=device) for n in call] for call in calls)
        return [source_of(module, *each) for each in arrays]

    busy = [(2**16, k) for k in (2, 3, 4, 5, 100)]
    start = [(8, 2), busy[1]]  # a small launch notes its size, but serves every size
    histories = [busy[:4], busy[3::-1], [*start, busy[4]], [*start, busy[3]], [(8, 3), *busy[1:4]]]
    stored = list(map(sources, histories))
    assert stored[0][3] != stored[1][0]  # a fourth size gets the general variant
    ran()
    assert list(map(sources, histories)) == stored and not ran()
    monkeypatch.setenv("GK_CACHE_IR", "0")
    assert list(map(sources, histories)) == stored


def test_what_python_sees_of_a_module(ran):
    text = '''"""A module."""
struct P:
    """A point."""
    a: f32 = 1.5
    b: i32[2] = [1, 2]
const TABLE: f32[2] = [0.5, -0.0]
uniform gain: f32 = 3
def half(v: f32):
    return v / 2
kernel fill(x: mut f32[n], p: P, w: f32[2] = [1, 2], f: const = half):
    """Fills."""
    x[...] = f(gain * p.a * w[1])
'''
    miss = gk.compile(text)
    assert filled(miss, miss.P()) == 4.5 and ran()
    hit = gk.compile(text)
    assert hit.P is miss.P and hit.P().b.tolist() == [1, 2] and dir(hit) == dir(miss)
    assert (hit.__doc__, hit.P.__doc__, hit.fill.__doc__) == ("A module.", "A point.", "Fills.")
    assert str(hit.fill.__signature__) == str(miss.fill.__signature__)
    assert not hit.fill.__signature__.parameters["w"].default.flags.writeable
    assert hit.TABLE.tobytes() == miss.TABLE.tobytes()
    hit.gain = 4
    assert filled(hit, miss.P()) == 6
    assert ran() == {}
    assert filled(pickle.loads(pickle.dumps(hit.fill))._state.module, hit.P()) == 6


def test_the_sanitizer_sees_a_stored_kernel(ran):
    text = (
        "kernel fill(x: mut f32[n], at: i64[n]):\n    for i in parallel(n):\n        x[at[i]] = i\n"
    )
    messages = []
    for _ in range(2):
        ran()
        with pytest.raises(gk.SanitizerError) as caught:
            gk.compile(text, sanitize=True).fill(np.zeros(2, np.float32), np.zeros(2, np.int64))
        messages.append(str(caught.value))
    assert messages[0] == messages[1] and "specialise" not in ran()


def test_errors_are_raised_every_time(ran):
    generic = "kernel fill[T](x: mut T[n]):\n    x[...] = x << 1\n"
    messages = []
    for _ in range(2):
        with pytest.raises(gk.CompileError) as at_load:
            gk.compile(FILL.format("nothing"))
        module = gk.compile(generic)
        assert filled(module, dtype=np.int32) == 0
        with pytest.raises(gk.CompileError) as at_call:
            filled(module)
        messages.append((str(at_load.value), str(at_call.value)))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("setting", [("GK_VERIFY", "1"), ("GK_CACHE_IR", "0")])
def test_settings_that_make_the_compiler_run(setting, ran, monkeypatch):
    source_of(gk.compile(FILL.format(1)))
    assert ran() == ALL
    entries = cache.entries().keys()
    monkeypatch.setenv(*setting)
    for value in (1, 2):
        source_of(gk.compile(FILL.format(value)))
        assert ran() == ALL
    assert cache.entries().keys() == entries


# Changes


def test_an_edit_to_any_file_is_seen(ran, tmp_path):
    def write(name, text):
        """Keeps the file's size and time, as far as a program can."""
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, (0, 0))

    def result():
        return filled(gk.load(tmp_path / "main.gk"))

    (tmp_path / "lib").mkdir()
    write("main.gk", "from lib.outer import f\n" + FILL.format("f() + 100"))
    write("lib/outer.gk", "from inner import K\ndef f():\n    return K + 10\n")
    write("lib/inner.gk", "const K = 1\n")
    assert result() == 111 and ran()
    write("inner.gk", "const K = 9\n")  # not the one beside the importer
    assert result() == 111 and not ran()
    write("lib/inner.gk", "const K = 2\n")
    assert result() == 112
    write("lib/outer.gk", "from inner import K\ndef f():\n    return K + 20\n")
    assert result() == 122
    write("main.gk", "from lib.outer import f\n" + FILL.format("f() + 200"))
    assert result() == 222
    (tmp_path / "lib/inner.gk").unlink()
    with pytest.raises(gk.CompileError, match="there is no module `inner`"):
        result()
    (tmp_path / "lib/inner.gk").symlink_to(tmp_path / "inner.gk")
    assert result() == 229


def test_a_loaded_module_keeps_the_text_that_it_was_loaded_with(ran, tmp_path):
    (tmp_path / "main.gk").write_text("from util import K\n" + FILL.format("K"))
    (tmp_path / "util.gk").write_text("const K = 1\n")
    gk.load(tmp_path / "main.gk")
    before = gk.load(tmp_path / "main.gk")  # a hit, so the checker has yet to read the files
    (tmp_path / "util.gk").write_text("const K = 2\n")
    assert filled(before) == 1
    assert filled(gk.load(tmp_path / "main.gk")) == 2


def test_a_copied_file_has_its_own_name_and_imports(ran, tmp_path, monkeypatch):
    for value, folder in enumerate(tmp_path / name for name in "ab"):
        folder.mkdir()
        (folder / "util.gk").write_text(f"const K = {value}\n")
        (folder / "main.gk").write_text(
            "from util import K\nkernel fill(x: mut f32[n], k: i64 = 0):\n    x[k] = K\n"
        )
        with pytest.raises(gk.BoundsError) as caught:
            filled(gk.load(folder / "main.gk"), 2)
        assert str(caught.value).startswith(f"{folder / 'main.gk'}:3")
        monkeypatch.chdir(folder)
        assert filled(gk.load("main.gk")) == value


def test_each_option_is_in_the_key(ran, monkeypatch):
    text = """
const K = 1
kernel fill(x: mut f32[n]):
    for i in parallel(n):
        x[i] = f32(exp(real(x[i64(x[i])]))) * x[i] + K
"""
    options = [{}, {"precision": "double"}, {"math": "fast"}, {"math": "reproducible"}]
    options += [{"checks": False}, {"contract": True}, {"constants": {"K": 2}}]
    stored = [source_of(gk.compile(text, **each)) for each in options]
    assert ran() == dict.fromkeys(ALL, len(options))
    assert [source_of(gk.compile(text, **each)) for each in options] == stored and not ran()
    monkeypatch.setenv("GK_CACHE_IR", "0")
    assert [source_of(gk.compile(text, **each)) for each in options] == stored


def test_each_target_has_its_own_variants(ran):
    devices = [*harness.DEVICE_SETS["any_device"]().values()]
    arrays = [gk.empty(2**16, np.float32, device=device) for device in devices]
    stored = [source_of(gk.compile(FILL.format(1)), x) for x in arrays]
    assert ran()["lower"] == len({device._backend.target for device in devices})
    assert [source_of(gk.compile(FILL.format(1)), x) for x in arrays] == stored and not ran()


def test_constants_from_python_are_in_the_key(ran):
    text = f"struct P:\n    a: f32\nconst TABLE: f32[1200] = {[0] * 1200}\nconst S = P(0)\n"
    text += FILL.format("TABLE[1000] + S.a")
    table = np.zeros(1200, np.float32)  # too long for its `repr` to show the middle
    for middle, a in ((1, 10), (2, 10), (2, 20), (1, 10)):
        ran()
        table[1000] = middle
        assert filled(gk.compile(text, constants={"TABLE": table, "S": {"a": a}})) == middle + a
    assert ran() == {}


def test_a_constant_of_an_unknown_class_is_not_cached(ran):
    for value in (1, 2, 2):
        level = enum.IntEnum("Level", {"HIGH": value}).HIGH
        module = gk.compile("const K = 0\n" + FILL.format("K"), constants={"K": level})
        assert filled(module) == value and ran()["check"] == 1


def test_values_that_python_takes_as_equal_have_different_keys():
    values = [1, 1.0, True, 1 + 0j, "1", b"1", (1,), [1], np.float32(1), np.float64(1), 0.0, -0.0]
    values += [np.nan, -np.nan, np.ones(1), np.ones((1, 1)), np.ones(()), np.ones(1, ">f8")]
    values += [float, np.float64, np.dtype(float), {"a": 1}, (("a", 1),), ("a,b",), ("a", "b")]
    values += [np.zeros((), [(name, "f4")])[()] for name in "ab"]
    assert len({pickling.spell(value) for value in values}) == len(values)


def test_arguments_are_in_the_key(ran):
    text = "kernel fill[T](x: mut T[...], k: const):\n    x[...] = T(3.5 * copysign(1.0, k))\n"
    for _ in range(2):
        ran()
        assert filled(gk.compile(text), 0.0) == 3.5
        assert filled(gk.compile(text), -0.0) == -3.5
        assert filled(gk.compile(text), 0.0, dtype=np.int32) == 3
    assert ran() == {}


def test_each_derivative_has_its_own_key(ran):
    text = "kernel f(a: f32, b: f32) -> f32:\n    return a * a * b\n"
    for _ in range(2):
        ran()
        f = gk.compile(text, device="reference").f
        assert [f(3, 5), gk.grad(f, "a")(3, 5), gk.grad(f, "b")(3, 5)] == [45, 30, 9]
    assert ran() == {}


def test_a_def_of_another_module_is_in_the_key(ran):
    def result(body, constant, dtype=np.float32):
        guest = gk.compile(f"const K = 0\ndef f():\n    return {body}\n", constants={"K": constant})
        host = gk.compile("kernel fill[T](x: mut T[n], f: const):\n    x[...] = f()\n")
        return filled(host, guest.f, dtype=dtype)

    for _ in range(2):
        ran()
        assert [result("K", 1), result("K", 2), result("K + 1", 2)] == [1, 2, 3]
    assert ran() == {}
    assert result("K", 2, np.int32) == 2  # the checker is told of the guest only now


def test_structs_that_earlier_answers_declared(ran, tmp_path):
    """The two structs differ only in a default, so the checker numbers them as it meets them."""
    for name, default in (("one", 1), ("two", 2)):
        (tmp_path / f"{name}.gk").write_text(f"struct P[T]:\n    a: T = {default}\n")
    (tmp_path / "main.gk").write_text(
        "from one import P as One\nfrom two import P as Two\n"
        "kernel fill[T](x: mut T[n], S: const):\n    x[...] = T(S().a)\n"
    )

    def results(names, dtype):
        module = gk.load(tmp_path / "main.gk")
        classes = [getattr(module, name)[np.float32] for name in names]
        return [(kind().a, filled(module, kind, dtype=dtype)) for kind in classes]

    for dtype in (np.float32, np.float32, np.int32):  # a miss, a hit, and a miss after hits
        assert results(["One", "Two"], dtype) == [(1, 1), (2, 2)]
        assert results(["Two", "One"], dtype) == [(2, 2), (1, 1)]


# gk's own source


@pytest.fixture
def identity(tmp_path, monkeypatch):
    """Gives the identity of a small tree in `tmp_path`, as a process that starts later sees it."""
    for name in ("dsl/syntax/grammar.lark", "codegen/a.py", "runtime/b.py", "stdlib/c.gk"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("1")
    monkeypatch.setattr(installation, "LIBRARY", tmp_path / "stdlib")

    def find(seconds_later=10):
        monkeypatch.setattr(installation, "IMPORTED_AT", time.time_ns() + seconds_later * 10**9)
        return installation.identity.__wrapped__()

    return find


def test_any_change_to_the_installation_is_seen(identity, tmp_path, monkeypatch):
    seen = [identity()]
    (tmp_path / "dsl/__pycache__").mkdir()
    (tmp_path / "dsl/.#swap.py").symlink_to("nowhere")
    assert identity() == seen[0]
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        status = path.stat()
        while path.stat().st_ctime_ns == status.st_ctime_ns:  # until the clock has moved
            path.write_text("2")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        seen.append(identity())
    (tmp_path / "stdlib/new.gk").touch()
    seen.append(identity())
    for owner, name in ((np, "__version__"), (installation.sys, "version")):
        monkeypatch.setattr(owner, name, "another")
        seen.append(identity())
    assert None not in seen and len(set(seen)) == len(seen) == 8
    assert "lark" in seen[0].partition(str(tmp_path))[0]


def test_a_process_that_is_older_than_an_edit_caches_nothing(identity):
    assert identity(seconds_later=-1) is None


@pytest.mark.slow
def test_an_edit_to_a_copy_of_gk_is_seen(tmp_path):
    root = Path(gk.__file__).parent
    for name in ("dsl", "codegen", "runtime", "stdlib"):
        shutil.copytree(root / name, tmp_path / "gk" / name)
    shutil.copy(root / "__init__.py", tmp_path / "gk")
    (tmp_path / "gk/stdlib/mine.gk").write_text("const K = 1\n")
    text = "from std.mine import K\n" + FILL.format("K * pi")
    code = f"""
        import sys
        gk.compile({text!r}).fill(x := np.zeros(1, np.float32))
        print(int(x[0]), "lark" in sys.modules)
    """

    def outcomes():
        time.sleep(2.1)  # an edit must have settled, on any file system
        env = {"GK_CACHE_DIR": tmp_path / "cache", "GK_CACHE_IR": None, "GK_VERIFY": None}
        env |= {"PYTHONPATH": tmp_path, "PYTHONSAFEPATH": 1}
        return [python(code, "reference", **env)[0] for _ in range(2)]

    assert outcomes() == ["3 True", "3 False"]
    (tmp_path / "gk/stdlib/mine.gk").write_text("const K = 2\n")
    assert outcomes() == ["6 True", "6 False"]
    builtins = tmp_path / "gk/dsl/checker/builtins.py"
    builtins.write_text(builtins.read_text().replace("math.pi", "4.0"))
    assert outcomes() == ["8 True", "8 False"]


# Damage


def _cut(path):
    path.write_bytes(path.read_bytes()[:-10])


def _flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def _foreign(path):
    shutil.copy(next(other for other in cache.entries() if other != path), path)


def _no_pickle(path):
    cache.store(path.stem, b"with a right checksum")


@pytest.mark.parametrize(
    "damage", [_cut, _flip, _foreign, _no_pickle, Path.unlink, lambda path: path.chmod(0o666)]
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(damage, ran):
    def run():
        module = gk.compile(FILL.format(5))
        return filled(module), source_of(module)

    for position in range(len(ALL)):
        cache.trim(0)
        right = run()
        entries = sorted(cache.entries())
        assert len(entries) == len(ALL) and ran() == ALL
        damage(entries[position])
        assert run() == right and ran()
        assert run() == right and not ran()


def test_with_no_usable_folder_everything_is_compiled(ran, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GK_CACHE_DIR", str(tmp_path / "file"))
    for _ in range(2):
        source_of(gk.compile(FILL.format(1)))
        assert ran() == ALL


def test_nothing_is_read_from_a_folder_that_others_can_write(ran):
    source_of(gk.compile(FILL.format(1)))
    assert ran() == ALL
    cache.folder().chmod(0o777)
    source_of(gk.compile(FILL.format(1)))
    assert ran() == ALL


# Every test program


class Noting:
    """A kernel that notes what `explain` and `dump` say of each call."""

    def __init__(self, kernel, notes):
        self._kernel, self._notes = kernel, notes

    def __getattr__(self, name):
        return getattr(self._kernel, name)

    def __call__(self, *args, **named):
        for describe in (self._kernel.explain, self._kernel.dump):
            try:
                self._notes.append(str(describe(*args, **named)))
            except (gk.Error, TypeError, ValueError) as error:
                self._notes.append(repr(error))
        return self._kernel(*args, **named)


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", [p.path for p in harness.programs() if p.cases], ids=lambda path: path.stem
)
def test_the_programs_act_the_same_on_a_hit(path, ran, capfd, monkeypatch):
    """Each case checks its own results. One option set of each program keeps this affordable."""

    def run():
        program, notes = harness.Program(path), []
        for case in program.cases:
            program.run(
                case,
                program.option_sets[-1],
                gk.device(),
                capture=capfd,
                wrap=lambda kernel, _: Noting(kernel, notes),
            )
        return notes

    miss = run()
    assert ran()["check"]
    # A refused call needs the checker again, but nothing that is stored should be made again.
    monkeypatch.setattr(keys.Key, "store", lambda *args: pytest.fail("a result was made again"))
    assert run() == miss
