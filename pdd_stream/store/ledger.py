"""Arrays that belong to partitions, such as coverage bitmaps: in memory, or on disk beside them."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pdd_stream.runtime.disk.files import atomic_path
from pdd_stream.store.store import Store

PREFIX = "ledger-"


class Ledger:
    """Named vectors, whose types the caller knows. With a folder it can be sent to workers.

    An array keeps its size, and any mix of its old and new values must be valid, as it is for
    bitmaps and upper bounds. Then a task killed while writing can simply be run again.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._arrays: dict[str, np.ndarray] = {}

    def get(self, name: str, dtype: type) -> np.ndarray | None:
        if self._folder is None:
            return self._arrays.get(name)
        path = self._folder / name
        return np.fromfile(path, dtype) if path.exists() else None

    def put(self, name: str, array: np.ndarray) -> None:
        if self._folder is None:
            self._arrays[name] = array
            return
        path = self._folder / name
        if path.exists():
            # Renaming over a file would make ext4 wait for the disk.
            with open(path, "r+b") as file:
                file.write(array.data)
        else:
            with atomic_path(path, durable=False) as partial, open(partial, "wb") as file:
                file.write(array.data)


@contextmanager
def fresh_ledger(store: Store) -> Iterator[Ledger]:
    """An empty ledger. Its contents follow from a checkpoint, so a resumed run makes them anew."""
    if store.resident is not None:
        yield Ledger(None)
        return
    store.run.workdir.keep_only(PREFIX, [])
    folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=store.run.workdir.root))
    try:
        yield Ledger(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
