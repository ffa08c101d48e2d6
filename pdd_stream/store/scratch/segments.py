"""Segments: the partition files of some input files, written once and found again in a workdir."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pdd_stream.runtime.budget import format_size
from pdd_stream.runtime.disk.checksums import is_intact, seal
from pdd_stream.runtime.disk.workdir import digest
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.stripes import TASKS_AT_ONCE
from pdd_stream.store.fingerprints import fingerprint
from pdd_stream.store.partition import Partition
from pdd_stream.store.parts import StoredPart
from pdd_stream.store.plan import Plan
from pdd_stream.store.rows import Survey, TrainingRows
from pdd_stream.store.scratch.regrouping import regroup
from pdd_stream.store.transform import Transform

# A kept store of another layout is simply rebuilt.
LAYOUT_VERSION = 4
PREFIX, MANIFEST = "store-", "manifest.jsonl"


@dataclass(frozen=True)
class Segment:
    """The partitions of some input files, kept in a workdir. `files` are their fingerprints."""

    name: str
    files: list[str]
    start: int
    stop: int
    itemsize: int
    joined: bool  # laid out by an update, and so not as a fresh run would have done it
    parts: list[StoredPart]


def segment_name(
    files: list[str], span: range, transform: Transform, held_out: np.ndarray, run: Run
) -> str:
    held_out = held_out[(held_out[:, 0] < span.stop) & (held_out[:, 1] > span.start)]
    frame = (transform.metric, transform.centre, transform.divisor)
    return f"{PREFIX}{LAYOUT_VERSION}-{digest(files, span, *frame, held_out, run.memory)}"


def write_segment(
    rows: TrainingRows,
    files: list[str],
    content: Survey | Partition,
    plan: Plan,
    run: Run,
    joined: bool = False,
) -> Segment:
    """Store a partition as it is, or regroup surveyed rows. The checksums come last."""
    name = segment_name(files, rows.span, rows.transform, rows.held_out, run)
    folder = run.workdir.folder(name, empty=True)
    if isinstance(content, Partition):
        parts = [StoredPart.write(folder / "all.part", content)]
    else:
        exact_copy = 0 if plan.itemsize == 4 else 8 * plan.width
        scratch = int(content.counts.sum() * (4.2 * plan.width + exact_copy + 12))
        scratch += 2 * TASKS_AT_ONCE * plan.partition_rows * plan.row_bytes
        run.progress.say(
            f"The rows do not fit in {format_size(run.memory)}; regrouping them into about "
            f"{format_size(scratch)} of scratch files in {run.workdir.root.parent}."
        )
        run.workdir.require_space(scratch)
        parts = regroup(rows, content, folder / "rows", rows.transform.metric, plan, run)
    run.check_inputs()
    segment = Segment(name, files, rows.span.start, rows.span.stop, plan.itemsize, joined, parts)
    if run.workdir.kept:
        with open(folder / MANIFEST, "w") as file:
            file.write(json.dumps(vars(segment) | {"parts": len(parts)}) + "\n")
            file.writelines(part.line() for part in parts)
        seal(folder, {Path(part.path).name: part.checksum for part in parts})
    return segment


def kept_segment(folder: Path, run: Run) -> Segment | None:
    """The segment in a folder, if all of it is as it was written. Finding that out reads it."""
    if not folder.is_dir():
        return None
    with run.progress.phase("checking the workdir"):
        if not is_intact(folder, min(run.threads.count, TASKS_AT_ONCE)):
            run.progress.say("The store in the workdir is unfinished or damaged; making it again.")
            return None
    with open(folder / MANIFEST) as file:
        fields = json.loads(file.readline())
        return Segment(**fields | {"parts": [StoredPart.from_line(line, folder) for line in file]})


def kept_prefix(rows: TrainingRows, stops: list[int], run: Run) -> list[Segment]:
    """The kept segments that hold the first files of `rows`, and end at the first of `stops`."""
    if not run.workdir.kept:
        return []
    files = fingerprint(rows.table)
    chain: list[Segment] = []
    folders = run.workdir.root.glob(f"{PREFIX}{LAYOUT_VERSION}-*")
    whole = [segment for folder in sorted(folders) if (segment := kept_segment(folder, run))]
    segments, start = sorted(whole, key=lambda one: one.start), 0
    for segment in segments:
        span = range(start, segment.stop)
        name = segment_name(files[: len(segment.files)], span, rows.transform, rows.held_out, run)
        # An update without the earlier rows may have cut its own for a narrower type.
        fits = not chain or segment.itemsize >= chain[-1].itemsize
        if fits and name == segment.name and [segment.stop] == stops[len(chain) :][:1]:
            chain.append(segment)
            files, start = files[len(segment.files) :], segment.stop
    return chain
