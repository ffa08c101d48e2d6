"""Wide rows beyond memory: they stay in the input, and their codes are written to scratch once.

Each range of the input is ordered on its own, so nothing is regrouped. The codes only save time.
Where they would not prune, or the disk is short, a visit codes its rows as it reads them.
"""

import json
import shutil
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pdd_stream.kernels.coding import Codes
from pdd_stream.kernels.tree import EUCLIDEAN
from pdd_stream.runtime.budget import format_size
from pdd_stream.runtime.disk.checksums import is_intact, seal
from pdd_stream.runtime.host.python_parser import PYTHON_PARSER
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.threads import Threads
from pdd_stream.store.array_files import map_arrays, read_ahead, write_arrays
from pdd_stream.store.partition import METRIC_CODES, Partition
from pdd_stream.store.parts import InPlacePart, Part
from pdd_stream.store.plan import Plan
from pdd_stream.store.wide.coded import CodedRows, code_rows, coded_tree
from pdd_stream.store.wide.frames import Frame, principal_bytes, principal_frame
from pdd_stream.store.wide.index import is_wide, rotated_queries_pay

PREFIX, MANIFEST, FRAME = "codes-", "manifest.jsonl", "frame.npz"
BYTES_PER_VALUE = 2.4
TREE_ARRAYS = ("row_of", "norms", "boxes")


@dataclass(frozen=True, eq=False, slots=True)
class CodedPart:
    source: InPlacePart
    frame: Frame  # shared by all parts, but for the scale
    path: str
    layout: str  # JSON: the scale, and each array's dtype, shape and offset
    length: int
    box: None = None

    @property
    def size(self) -> int:
        return self.source.size

    def cost(self, positions: bool) -> int:
        return self.source.cost(positions) + self.length

    def prefetch(self) -> None:
        read_ahead(self.path, self.length)

    def load(self, threads: Threads) -> Partition:
        partition, (scale, places) = self.source.load(threads), json.loads(self.layout)
        arrays = map_arrays(self.path, places, self.length)
        frame = self.frame if scale == self.frame.scale else replace(self.frame, scale=scale)
        tree = coded_tree(partition.tree, frame, *(arrays.pop(name) for name in TREE_ARRAYS))
        assert partition.wide is not None
        partition.wide.adopt(CodedRows(tree, Codes(**arrays), frame))
        return partition


def with_codes(
    parts: list[InPlacePart], sample: np.ndarray, identity: str, plan: Plan, run: Run
) -> list[Part]:
    """The same parts, with codes if those pay. A kept workdir has them again for `identity`."""
    wide = [part for part in parts if is_wide(part.size, plan.width)]
    if (
        not wide
        or METRIC_CODES[wide[0].rows.transform.metric] != EUCLIDEAN
        or not rotated_queries_pay(wide[0].size, plan.width)
        or principal_bytes(plan.width) > plan.share(2)
    ):
        return list(parts)
    name = PREFIX + (identity if run.workdir.kept else uuid.uuid4().hex)
    coded = _kept(wide, run.workdir.root / name, run) if run.workdir.kept else []
    coded = coded or _written(wide, principal_frame(sample), name, plan, run)
    by_span = {part.source.span: part for part in coded}
    return [by_span.get(part.span, part) for part in parts]


def _written(
    parts: list[InPlacePart], frame: Frame, name: str, plan: Plan, run: Run
) -> list[CodedPart]:
    scratch = int(BYTES_PER_VALUE * plan.width * sum(part.size for part in parts))
    if frame.axes is None or 2 * scratch > shutil.disk_usage(run.workdir.root).free:
        return []
    run.progress.say(
        f"The rows do not fit in {format_size(run.memory)}; writing an index of about "
        f"{format_size(scratch)} to {run.workdir.root.parent}."
    )
    folder = run.workdir.folder(name, empty=True)
    paths = [folder / f"{number}.codes" for number in range(len(parts))]
    calls = (
        (part.cost(False), (part, frame, path, plan.scratch_bytes))
        for part, path in zip(parts, paths, strict=True)
    )
    coded, checksums = [], {}
    with run.progress.phase("indexing the rows", len(parts)) as reach:
        for part, path, written in zip(parts, paths, run.map(_write_codes, calls), strict=True):
            layout, length, checksums[path.name] = written
            coded.append(CodedPart(part, frame, str(path), layout, length))
            reach(len(coded))
    run.check_inputs()
    if run.workdir.kept:
        np.savez(folder / FRAME, origin=frame.origin, scale=frame.scale, axes=frame.axes)
        with open(folder / MANIFEST, "w") as file:
            file.writelines(json.dumps([part.layout, part.length]) + "\n" for part in coded)
        seal(folder, checksums)
    return coded


def _kept(parts: list[InPlacePart], folder: Path, run: Run) -> list[CodedPart]:
    with run.progress.phase("checking the workdir"):
        if not folder.is_dir() or not is_intact(folder, 1):
            return []
    with PYTHON_PARSER, np.load(folder / FRAME) as saved, open(folder / MANIFEST) as file:
        frame = Frame(saved["origin"], float(saved["scale"]), saved["axes"])
        return [
            CodedPart(part, frame, str(folder / f"{number}.codes"), *json.loads(line))
            for number, (part, line) in enumerate(zip(parts, file, strict=True))
        ]


def _write_codes(
    threads: Threads, part: InPlacePart, frame: Frame, path: Path, memory: int
) -> tuple[str, int, str]:
    tree, codes, frame = code_rows(part.load(threads).tree, frame, threads, memory)
    arrays = {name: getattr(tree, name) for name in TREE_ARRAYS} | codes._asdict()
    places, length, checksum = write_arrays(path, arrays)
    return json.dumps([frame.scale, places], separators=(",", ":")), length, checksum
