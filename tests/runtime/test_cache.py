import os
import signal

import gk
import numpy as np
import pytest
from gk.runtime import cache
from runtime_helpers import KERNELS, finish, python, start

# Prints a result, and the number of binaries that it had to build.
RUN = """
from gk.runtime import cache
gk.device()
built, store = [], cache.store
cache.store = lambda *entry: (built.append(entry), store(*entry))
x = np.zeros(2, np.int32)
m.add(x, 21)
print(x.sum(), len(built))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GK_CACHE_DIR", str(tmp_path / "cache"))
    return cache.folder()


@pytest.mark.slow
def test_the_key_follows_the_source_and_nothing_else(real_device, folder):
    assert python(RUN, real_device, PYTHONHASHSEED=1)[0] == "42 1"
    entries = set(cache.entries())
    assert python(RUN, real_device, PYTHONHASHSEED=2)[0] == "42 0"
    assert set(cache.entries()) == entries
    changed_generator = """
import dataclasses, gk.codegen.lower as generator
lower = generator.lower
generator.lower = lambda *a: dataclasses.replace(v := lower(*a), source=v.source + "// new")
"""
    assert python(changed_generator + RUN, real_device)[0] == "42 1"
    changed_option = f"m = gk.load({str(KERNELS)!r}, math='fast')"
    assert python(changed_option + RUN, real_device)[0] == "42 1"
    changed_driver = "gk.device()._backend._identity += ('newer',)"
    assert python(changed_driver + RUN, real_device)[0] == "42 1"


def test_an_edit_to_an_import_is_seen(device, tmp_path):
    (tmp_path / "main.gk").write_text(
        "from util import f\nkernel run(x: mut i32[n]):\n    x[...] = f()\n"
    )
    for value in (1, 2):
        (tmp_path / "util.gk").write_text(f"def f():\n    return {value}\n")
        x = np.zeros(1, np.int32)
        gk.load(tmp_path / "main.gk", device=device).run(x)
        assert x[0] == value


@pytest.mark.slow
def test_many_processes_build_from_cold(folder):
    processes = [start(RUN) for _ in range(8)]
    assert [finish(process)[0].split()[0] for process in processes] == ["42"] * 8
    assert all(cache.load(path.stem) for path in cache.entries())
    assert not list(folder.glob("*.partial"))
    assert python(RUN)[0] == "42 0"


def test_a_writer_killed_mid_entry(folder):
    process = start("""
import os, signal
from gk.runtime import cache
class Dying:
    def __init__(self, descriptor, mode): self.descriptor = descriptor
    def __enter__(self): return self
    def __exit__(self, *error): pass
    def write(self, data):
        os.write(self.descriptor, data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
os.fdopen = Dying
cache.store(cache.key(["k"]), bytes(1000))
""")
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    (partial,) = folder.glob("*.partial")
    assert cache.load(cache.key(["k"])) is None
    cache.store(cache.key(["k"]), b"whole")
    os.utime(partial, (0, 0))
    cache.trim()
    assert not partial.exists()
    assert cache.load(cache.key(["k"])) == b"whole"


def test_a_damaged_or_foreign_entry_is_a_miss(folder):
    a, b = cache.key(["a"]), cache.key(["b"])
    cache.store(a, b"binary")
    (path,) = cache.entries()
    whole = path.read_bytes()
    path.with_stem(b).write_bytes(whole)
    assert cache.load(b) is None
    for damaged in (b"", whole[:-1], whole + b"!", whole[:-1] + b"?"):
        path.write_bytes(damaged)
        assert cache.load(a) is None
    path.write_bytes(whole)
    assert cache.load(a) == b"binary"
    path.chmod(0o666)
    assert cache.load(a) is None


def test_the_folder_is_private(folder):
    assert folder.stat().st_mode & 0o077 == 0
    folder.chmod(0o777)
    assert cache.folder().parent == folder
    assert cache.folder().stat().st_mode & 0o077 == 0


def test_the_least_recently_used_go_first(folder, monkeypatch):
    keys = [cache.key([str(k)]) for k in range(4)]
    for age, key in enumerate(keys[:3]):
        cache.store(key, bytes(1000))
        os.utime(folder / f"{key}.bin", (age, age))
    (folder / "mine.bin").write_text("not gk's")
    cache.load(keys[0])
    monkeypatch.setattr(cache, "LIMIT", 3500)
    cache.store(keys[3], bytes(1000))
    assert [cache.load(key) is not None for key in keys] == [True, False, True, True]
    cache.trim(0)
    assert [path.name for path in folder.iterdir()] == ["mine.bin"]


def test_no_home(real_device, tmp_path):
    (tmp_path / "file").touch()
    unset = dict.fromkeys(["GK_CACHE_DIR", "XDG_CACHE_HOME", "POCL_CACHE_DIR", "CUPY_CACHE_DIR"])
    out, errors = python(RUN, real_device, HOME=tmp_path / "file" / "home", **unset)
    assert out.split()[0] == "42"
    assert "Traceback" not in errors
