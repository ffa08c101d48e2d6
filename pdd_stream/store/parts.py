"""Handles on partitions: held in memory, mapped from scratch, or read from the input in place."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from pdd_stream.kernels.tree import Tree
from pdd_stream.runtime.threads import Threads
from pdd_stream.store.array_files import map_arrays, read_ahead, write_arrays
from pdd_stream.store.partition import Partition, build_partition
from pdd_stream.store.plan import Plan
from pdd_stream.store.rows import TrainingRows, read_joined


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
    plan: Plan
    box: None = None

    def cost(self, positions: bool) -> int:
        return len(self.span) * self.rows.row_bytes

    def prefetch(self) -> None:
        pass

    def load(self, threads: Threads) -> Partition:
        rows, plan = self.rows, self.plan
        if len(self.span) <= plan.block_rows:
            found = rows.read(self.span)
        else:  # a block that is on its way in has to fit beside the part
            spans = [(rows, self.span)]
            found = read_joined(spans, self.size, plan.itemsize, plan.block_rows // 4, threads)
        return build_partition(*found, rows.transform.metric, False, threads)


@dataclass(frozen=True, eq=False, slots=True)
class StoredPart:
    """A partition's arrays, one after another in a file. There can be many, so this is small."""

    path: str
    size: int
    box: np.ndarray
    layout: str  # JSON: the metric, the scale, and each array's dtype, shape and offset
    searched_length: int  # the part of the file that a search may read
    length: int
    checksum: str

    @classmethod
    def write(cls, path: Path, partition: Partition) -> "StoredPart":
        tree = partition.tree
        arrays = {name: a for name, a in tree._asdict().items() if isinstance(a, np.ndarray)}
        # Few visits need the last two, so they come last.
        arrays |= {"row_of": arrays.pop("row_of"), "positions": np.asarray(partition.positions)}
        places, length, checksum = write_arrays(path, arrays)
        searched = places["positions" if len(tree.rows32) + len(tree.rows64) else "row_of"][2]
        layout = json.dumps([tree.metric, tree.scale, places], separators=(",", ":"))
        return cls(str(path), tree.size, partition.box(), layout, searched, length, checksum)

    @classmethod
    def from_line(cls, line: str, folder: Path) -> "StoredPart":
        name, size, box, *rest = json.loads(line)
        return cls(str(folder / name), size, np.array(box), *rest)

    def line(self) -> str:
        """This handle as a line of a manifest, which stays valid if its folder is moved."""
        rest = (self.layout, self.searched_length, self.length, self.checksum)
        return json.dumps([Path(self.path).name, self.size, self.box.tolist(), *rest]) + "\n"

    def cost(self, positions: bool) -> int:
        return self.length if positions else self.searched_length

    def prefetch(self) -> None:
        read_ahead(self.path, self.searched_length)

    def load(self, threads: Threads) -> Partition:
        metric, scale, places = json.loads(self.layout)
        arrays = map_arrays(self.path, places, self.length)
        positions = arrays.pop("positions")
        tree = Tree(metric, self.size, scale, 0.0, **arrays)
        return Partition(tree, positions if positions.ndim else int(positions))
