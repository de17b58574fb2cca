"""Reading and writing `.npy` files."""

from __future__ import annotations

import os
import tokenize
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .report import CommandError


def read_array(path: Path) -> NDArray[Any]:
    with path.open("rb") as file:
        if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
            raise CommandError(f"{path} is not a .npy file; write one with numpy.save")
        file.seek(0)
        try:
            return np.load(file, allow_pickle=False)  # type: ignore[no-any-return]
        except (MemoryError, OverflowError):
            raise CommandError(f"{path} is damaged, or too large for this machine") from None
        except (ValueError, TypeError, EOFError, SyntaxError, tokenize.TokenError) as error:
            if "Object arrays" in str(error):
                raise CommandError(f"{path} holds pickled objects, which gk never loads") from None
            raise CommandError(f"{path} is damaged: {str(error).splitlines()[0]}") from None


def check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    """Raises CommandError if an output cannot be written, or would overwrite an input."""
    for path in outputs:
        folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise CommandError(f"cannot write {path}: {folder} is not a writable folder")
        # Resolved, since `new/../u.npy` does not exist until `new` has been made.
        target = path.resolve()
        if target.is_dir():
            raise CommandError(f"cannot write {path}: it is a folder")
        if target.exists() and any(target.samefile(source) for source in inputs):
            raise CommandError(
                f"{path} is an input, and would be overwritten; choose another --out"
            )


def write_arrays(arrays: Mapping[Path, NDArray[Any]]) -> None:
    """Writes temporary files and then renames them, so that a failed write replaces no file."""
    partials = {path: path.with_name(f".{path.name}.{os.getpid()}.partial") for path in arrays}
    try:
        for path, array in arrays.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with partials[path].open("wb") as file:
                np.save(file, array, allow_pickle=False)
        for path, partial in partials.items():
            partial.replace(path)
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)
