"""A store of old and new rows together, which reuses the partitions in a kept workdir."""

from dataclasses import replace

import numpy as np

from pdd_stream.runtime.run import Run
from pdd_stream.store.fingerprints import fingerprint
from pdd_stream.store.parts import Part, ResidentPart
from pdd_stream.store.plan import Plan
from pdd_stream.store.route import boxes_prune
from pdd_stream.store.rows import TrainingRows, join_surveys
from pdd_stream.store.store import (
    LAYOUT_VERSION,
    PREFIX,
    Segment,
    Store,
    gather_rows,
    in_place_parts,
    kept_segment,
    segment_name,
    survey_rows,
    write_segment,
)

# Every search visits each small segment, so beyond this many they are rebuilt as one.
MOST_SEGMENTS = 24


def kept_prefix(rows: TrainingRows, run: Run) -> list[Segment]:
    """The kept segments that hold the first files of `rows`, one after another."""
    if not run.workdir.kept:
        return []
    files, chain = fingerprint(rows.table), []
    folders = run.workdir.root.glob(f"{PREFIX}{LAYOUT_VERSION}-*")
    whole = [segment for folder in sorted(folders) if (segment := kept_segment(folder, run))]
    segments, start = sorted(whole, key=lambda one: one.start), 0
    for segment in segments:
        span = range(start, segment.stop)
        name = segment_name(files[: len(segment.files)], span, rows.transform, rows.held_out, run)
        if name == segment.name:
            chain.append(segment)
            files, start = files[len(segment.files) :], segment.stop
    return chain if len(chain) < MOST_SEGMENTS else chain[:1]


def join_store(kept: list[Segment], sources: list[TrainingRows], run: Run) -> Store:
    """A store of the `kept` segments and of `sources`, the first of which may continue them."""
    metric, plan = sources[0].transform.metric, Plan(run.memory, sources[0].table.width)
    surveys = [survey_rows(rows, run, alone=False) for rows in sources]
    found = join_surveys(surveys)
    plan = replace(plan, itemsize=max([found.itemsize, *(one.itemsize for one in kept)]))
    size = int(found.counts.sum())
    if not kept and 0 < size <= (plan.partition_rows if run.workdir.kept else plan.resident_rows):
        return Store([ResidentPart(gather_rows(sources, size, plan, run))], metric, plan, run)
    if not kept and size and not boxes_prune(found.sample, metric):
        ranges = [in_place_parts(*pair, plan) for pair in zip(sources, surveys, strict=True)]
        return Store([part for parts in ranges for part in parts], metric, plan, run)

    segments, files_kept = list(kept), sum(len(one.files) for one in kept)
    if kept or len(sources) > 1:  # new rows alone say nothing about what else is worth keeping
        run.workdir.keep_only(PREFIX, [one.name for one in kept])
    for rows, survey in zip(sources, surveys, strict=True):
        files = (
            fingerprint(rows.table)[files_kept if rows.start else 0 :] if run.workdir.kept else []
        )
        size = int(np.sum(survey.counts))
        if size > plan.partition_rows:
            segments.append(write_segment(rows, files, survey, plan, run, joined=True))
        elif size:
            partition = gather_rows([rows], size, plan, run, boxes=True)
            segments.append(write_segment(rows, files, partition, plan, run, joined=True))
    parts: list[Part] = [part for segment in segments for part in segment.parts]
    return Store(parts, metric, plan, run)
