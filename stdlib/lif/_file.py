"""The saved form of a network. docs/lif.md defines it, and every version must stay readable."""

from __future__ import annotations

import os
import shutil
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from ._checks import INT32, INT64, Ints, integer, integers
from ._model import FIELDS, MOST_ARRIVING, Model, State

if TYPE_CHECKING:
    from ._network import Network

FORMAT, VERSION = "gk.stdlib.lif", 1
_SYNAPSES = ("pre", "post", "weight", "delay")


def _compact(values: Ints) -> Ints:
    """One number if they are all the same."""
    return values[:1].reshape(()) if values.size and (values == values[0]).all() else values


def _entries(model: Model, batch: int | None, state: State) -> dict[str, Any]:
    entries: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "batch": batch or 0,
        "inputs": len(model.inputs),
        "populations": len(model.populations),
        "projections": len(model.projections),
    }
    for k, source in enumerate(model.inputs):
        entries |= {f"input.{k}.name": source.name, f"input.{k}.size": source.size}
    for k, group in enumerate(model.populations):
        about = {"name": group.name, "size": group.size, "scale": group.scale}
        fields = {name: _compact(values) for name, values in group._fields.items()}
        entries |= {f"population.{k}.{key}": value for key, value in (about | fields).items()}
    for k, p in enumerate(model.projections):
        about = {"source": p.source.name, "target": p.target.name, "pre": p.pre, "post": p.post}
        fields = {"weight": _compact(p.weight), "delay": _compact(p.delay)}
        entries |= {f"projection.{k}.{key}": value for key, value in (about | fields).items()}
    return entries | {f"state.{key}": value for key, value in vars(state).items()}


def write(path: str | os.PathLike[str], model: Model, batch: int | None, state: State) -> None:
    final = Path(os.path.realpath(path))
    draft = final.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb") as file:
            np.savez(file, allow_pickle=False, **_entries(model, batch, state))
            file.flush()
            os.fsync(file.fileno())
        if final.is_file():
            shutil.copymode(final, draft)
        os.replace(draft, final)
    except OSError as error:
        if error.filename is not None:  # the draft's name would mean nothing to the user
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        if draft.exists():
            draft.unlink()


def _require_intact(file: BinaryIO) -> None:
    """Verifies the checksum of every entry.

    `np.load` is not enough. It reads only as many bytes as an entry's header asks for, and a
    checksum is tested only at the entry's end, so a damaged header could go unnoticed.
    """
    try:
        with zipfile.ZipFile(file) as archive:
            damaged = archive.testzip()
    except Exception as error:  # zipfile and each of its decompressors have errors of their own
        raise ValueError(f"it is not a whole .npz file ({error})") from None
    if damaged is not None:
        raise ValueError(f"its entry {damaged} is damaged")
    file.seek(0)


def read(path: str | os.PathLike[str], net: Network) -> None:
    """Fills the empty `net`, with the same checks as if it were built by hand."""
    with open(path, "rb") as file:
        try:
            _require_intact(file)
            with np.load(file, allow_pickle=False) as entries:
                if "format" not in entries or str(entries["format"]) != FORMAT:
                    raise ValueError("it was not written by lif.Network.save")
                version = integer("version", entries["version"], 1)
                if version > VERSION:
                    raise ValueError(
                        f"it has version {version}, and this gk reads up to version {VERSION}"
                    )
                _read_version_1(entries, net)
        except (KeyError, TypeError, ValueError) as error:
            reason = error.args[0] if isinstance(error, KeyError) else error
            raise ValueError(f"cannot load a network from {os.fspath(path)}: {reason}") from None


def _read_version_1(entries: Mapping[str, Any], net: Network) -> None:
    def prefixes(kind: str) -> Any:
        return (f"{kind}.{k}." for k in range(integer(f"{kind}s", entries[f"{kind}s"], 0)))

    net._batch = integer("batch", entries["batch"], 0) or None
    for at in prefixes("input"):
        net.add_input(entries[at + "size"], name=str(entries[at + "name"]))
    for at in prefixes("population"):
        fields = {key: entries[at + key] for key in FIELDS}
        name, scale = str(entries[at + "name"]), float(entries[at + "scale"])
        net._add_population(entries[at + "size"], fields, name, scale)
    for at in prefixes("projection"):
        source, target = (net[str(entries[at + end])] for end in ("source", "target"))
        net.connect(source, target, **{key: entries[at + key] for key in _SYNAPSES})

    def state(key: str, rank: int, bounds: tuple[int, int], dtype: type) -> Ints:
        array, model = entries[f"state.{key}"], net._model
        if (
            array.ndim != rank
            or len(array) not in (1, net.batch)
            or array.shape[-1] != model.neurons
            or (rank == 3 and array.shape[1] > model.longest_delay)
        ):
            raise ValueError(f"state.{key} has shape {array.shape}, which does not fit the network")
        return integers(f"state.{key}", array, *bounds).astype(dtype)

    net._held = State(
        integer("state.step", entries["state.step"], 0, INT64[1]),
        state("potential", 2, INT32, np.int32),
        state("resting", 2, (0, INT32[1]), np.int32),
        state("activity", 2, INT64, np.int64),
        state("arriving", 3, (-MOST_ARRIVING, MOST_ARRIVING), np.int64),
    )
