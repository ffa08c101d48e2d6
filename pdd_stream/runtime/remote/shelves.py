"""Sharing what is dear to build among the tasks of one pass, also on dask workers."""

from typing import Any
from uuid import UUID, uuid4
from weakref import WeakValueDictionary


class Shelf:
    """A place for one value. Its copies in a process are all one object; a pickle is empty.

    The value goes with the last task that refers to the shelf, so a worker keeps nothing after a
    job. A task must give the same result whether it finds the shelf filled or not.
    """

    def __init__(self, key: UUID | None = None) -> None:
        self.value: Any = None
        self._key = key or uuid4()
        _shelves[self._key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _shelf, (self._key,)


_shelves: WeakValueDictionary[UUID, Shelf] = WeakValueDictionary()


def _shelf(key: UUID) -> Shelf:
    return _shelves.get(key) or Shelf(key)
