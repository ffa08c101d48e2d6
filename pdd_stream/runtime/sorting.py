"""Sorting any number of small records in a few megabytes."""

import pickle
import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from pdd_stream.runtime.memory import MEGABYTE

# SQLite's page cache and its sorting buffer, with their overheads.
SORTER_BYTES = 3 * MEGABYTE


class DiskSorter:
    """Records of `keys` numbers or bytes and then any object, read back in the order of the keys.

    They lie in a private SQLite database, which moves to a nameless temporary file as it grows.
    """

    def __init__(self, keys: int) -> None:
        self._keys = ", ".join(f"key{number}" for number in range(keys))
        self._insert = f"INSERT INTO records VALUES ({'?, ' * keys}?)"
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.executescript(
            "PRAGMA temp_store = FILE; PRAGMA cache_size = -1000; PRAGMA journal_mode = OFF;"
            f"CREATE TABLE records ({self._keys}, value)"
        )

    def extend(self, records: Iterable[tuple[Any, ...]]) -> None:
        with _as_os_error(), self._database:
            pickled = ((*keys, pickle.dumps(value)) for *keys, value in records)
            self._database.executemany(self._insert, pickled)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        with _as_os_error():
            query = f"SELECT * FROM records ORDER BY {self._keys}"
            for *keys, value in self._database.execute(query):
                yield *keys, pickle.loads(value)


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise OSError(f"Sorting in the temporary folder failed ({error}); set TMPDIR.") from None
