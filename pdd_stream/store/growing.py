"""The store of an update: the earlier rows and the new ones.

A model depends on its store's layout, and a workdir must not change a model. So each update
records where its segments end, and the next lays out the same ones, whichever it finds kept.
"""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from pdd_stream.runtime.run import Run
from pdd_stream.store.fingerprints import fingerprint
from pdd_stream.store.gathering import gather_rows
from pdd_stream.store.parts import Part, ResidentPart
from pdd_stream.store.plan import Plan
from pdd_stream.store.route import boxes_prune
from pdd_stream.store.rows import Survey, TrainingRows, join_surveys
from pdd_stream.store.scratch import coded_parts
from pdd_stream.store.scratch.segments import PREFIX, Segment, kept_prefix, write_segment
from pdd_stream.store.store import Store, scanned_store, surveyed

# Every search visits each small segment, so beyond this many they are rebuilt as one.
MOST_SEGMENTS = 24


def stops_for(recorded: Sequence[int], rows: int) -> list[int]:
    """Where the segments of `rows` earlier rows end, given what their last update recorded."""
    stops = sorted({*recorded, rows})
    return stops if len(stops) < MOST_SEGMENTS else [stops[0], rows]


def kept_for(
    rows: TrainingRows, recorded: Sequence[int], stops: list[int], run: Run
) -> list[Segment]:
    """The workdir's segments that are the first of those wanted."""
    kept = kept_prefix(rows, stops, run)
    # Without a record, only a segment that `condense` wrote shows that boxes prune these rows.
    return kept if recorded or not (kept and kept[0].joined) else []


def fits_in_memory(size: int, sources: list[TrainingRows], run: Run) -> bool:
    """Judged before any row is read, since kept rows are not."""
    tables = [one.table for one in sources]
    narrow = all(sources[0].transform.keeps_values(table.dtype) for table in tables)
    return size <= Plan(run.memory, tables[0].width, 4 if narrow else 8).resident_rows


def grown_store(
    kept: list[Segment], sources: list[TrainingRows], is_segmented: bool, run: Run
) -> tuple[Store, list[int]]:
    """The store of `kept` and `sources`, and where its segments end, if it has any.

    `is_segmented` says that the last update chose segments, and that the rows still need them.
    """
    metric, width = sources[0].transform.metric, sources[0].table.width
    # Each survey holds a sample, so those of many segments are made one at a time.
    surveys: Iterable[Survey] = (surveyed(one, run, alone=False) for one in sources)
    if not kept and not is_segmented:
        surveys = list(surveys)
        if (store := _without_segments(sources, surveys, run)) is not None:
            return store, []

    if kept or len(sources) > 1:  # new rows alone say nothing about what else is worth keeping
        run.workdir.keep_only(PREFIX, [one.name for one in kept])
    segments, files_in = list(kept), cache(fingerprint)
    plan = Plan(run.memory, width, max((one.itemsize for one in kept), default=4))
    for rows, seen in zip(sources, surveys, strict=True):
        if size := int(seen.counts.sum()):
            plan = replace(plan, itemsize=max(plan.itemsize, seen.itemsize))
            files = _files_of(rows, files_in(rows.table)) if run.workdir.kept else []
            # The first is laid out as `condense` does it.
            whole = size <= (plan.partition_rows if rows.span.start else plan.resident_rows)
            content = gather_rows([rows], size, plan, run, boxes=True) if whole else seen
            segments.append(write_segment(rows, files, content, plan, run, joined=True))
            del content
    parts: list[Part] = [part for segment in segments for part in segment.parts]
    return Store(parts, metric, plan, run), [segment.stop for segment in segments]


def _without_segments(sources: list[TrainingRows], surveys: list[Survey], run: Run) -> Store | None:
    """The rows in memory if they fit, or in place if no boxes prune them."""
    found, metric = join_surveys(surveys), sources[0].transform.metric
    plan, size = Plan(run.memory, sources[0].table.width, found.itemsize), int(found.counts.sum())
    if fits_in_memory(size, sources, run):
        return Store([ResidentPart(gather_rows(sources, size, plan, run))], metric, plan, run)
    if boxes_prune(found.sample, metric) or _would_be_kept(sources[0], surveys[0], run):
        return None
    if run.workdir.kept:
        run.workdir.keep_only(coded_parts.PREFIX, [])  # they are of other rows
    return scanned_store(sources, surveys, "update", plan, run)


def spans_of(rows: TrainingRows, kept: list[Segment], stops: list[int]) -> list[TrainingRows]:
    """The earlier rows that are not kept, a segment at a time."""
    spans = list(zip([0, *stops], stops, strict=False))[len(kept) :]
    return [replace(rows, start=start, stop=stop) for start, stop in spans]


def _would_be_kept(rows: TrainingRows, seen: Survey, run: Run) -> bool:
    """Whether `condense` gives these rows boxes, and so a segment."""
    plan, size = Plan(run.memory, rows.table.width, seen.itemsize), int(seen.counts.sum())
    if 0 < size <= plan.resident_rows:
        return gather_rows([rows], size, plan, run).has_boxes
    return size > 0 and boxes_prune(seen.sample, rows.transform.metric)


def _files_of(rows: TrainingRows, files: list[str]) -> list[str]:
    """Those of their table's fingerprints that stand for just these rows."""
    starts = rows.table.origins.starts
    if len(rows.span) == rows.table.known_rows:
        return files
    if len(files) == len(starts) - 1 and {rows.start, rows.stop} <= set(starts):
        return files[starts.index(rows.start) : starts.index(rows.stop or 0)]
    return [f"part of a file {secrets.token_hex(16)}"]
