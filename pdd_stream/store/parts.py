"""Handles on partitions: held in memory, mapped from scratch, or read from the input in place."""

import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from pdd_stream.kernels.tree import Tree
from pdd_stream.runtime.files import atomic_path
from pdd_stream.runtime.threads import Threads
from pdd_stream.store.partition import Partition, build_partition, frozen
from pdd_stream.store.rows import TrainingRows

READ_AHEAD = 2**20  # Linux cuts a longer request short


class Part(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def box(self) -> Any:
        """Corners (2, width) around all its rows, or None if every query must visit it."""

    def cost(self, positions: bool) -> int:
        """The bytes that a visit reads, with or without looking up positions."""

    def prefetch(self) -> None: ...

    def load(self, threads: Threads) -> Partition: ...


@dataclass(frozen=True, eq=False)
class ResidentPart:
    partition: Partition
    box: None = None

    @property
    def size(self) -> int:
        return len(self.partition)

    def cost(self, positions: bool) -> int:
        return 0

    def prefetch(self) -> None:
        pass

    def load(self, threads: Threads) -> Partition:
        return self.partition


@dataclass(frozen=True, eq=False)
class InPlacePart:
    """A range of the input, packed for a scan each time that it is visited."""

    rows: TrainingRows
    span: range
    size: int
    box: None = None

    def cost(self, positions: bool) -> int:
        return len(self.span) * self.rows.row_bytes

    def prefetch(self) -> None:
        pass

    def load(self, threads: Threads) -> Partition:
        return build_partition(
            *self.rows.read(self.span), self.rows.transform.metric, False, threads
        )


@dataclass(frozen=True, eq=False)
class StoredPart:
    """A partition's arrays, one after another in a file. The fields are plain JSON values."""

    path: str
    size: int
    box: list[list[float]]
    metric: int
    scale: float
    arrays: dict[str, tuple[str, list[int], int]]  # name: dtype, shape, offset
    length: int

    @classmethod
    def write(cls, path: Path, partition: Partition, durable: bool) -> "StoredPart":
        tree = partition.tree
        arrays = {name: a for name, a in tree._asdict().items() if isinstance(a, np.ndarray)}
        # Few visits need the last two, so they come last.
        arrays |= {"row_of": arrays.pop("row_of"), "positions": np.asarray(partition.positions)}
        layout = {}
        with atomic_path(path, durable=durable) as partial, open(partial, "wb") as file:
            for name, array in arrays.items():
                layout[name] = (array.dtype.str, list(array.shape), file.tell())
                file.write(array.reshape(-1).data)
                file.write(bytes(-file.tell() % 64))
            length = file.tell()
        return cls(
            str(path), tree.size, partition.box().tolist(), tree.metric, tree.scale, layout, length
        )

    def cost(self, positions: bool) -> int:
        panels_are_exact = not (self.arrays["rows32"][1][0] or self.arrays["rows64"][1][0])
        return self.arrays["row_of"][2] if panels_are_exact and not positions else self.length

    def prefetch(self) -> None:
        if hasattr(os, "posix_fadvise"):
            with open(self.path, "rb") as file:
                for start in range(0, self.cost(positions=False), READ_AHEAD):
                    os.posix_fadvise(file.fileno(), start, READ_AHEAD, os.POSIX_FADV_WILLNEED)

    def load(self, threads: Threads) -> Partition:
        """The mapping, and with it the resident pages, goes when the partition does."""
        with open(self.path, "rb") as file:
            mapping = mmap.mmap(file.fileno(), self.length, access=mmap.ACCESS_READ)
        arrays = {
            name: frozen(np.ndarray(tuple(shape), dtype, mapping, offset))
            for name, (dtype, shape, offset) in self.arrays.items()
        }
        positions = arrays.pop("positions")
        tree = Tree(self.metric, self.size, self.scale, **arrays)
        return Partition(tree, positions if positions.ndim else int(positions))
