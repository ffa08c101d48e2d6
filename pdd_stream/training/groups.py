"""The rows of each detector of `fit`: all of them, or under `per_group` those of one group."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from pdd_stream.runtime.errors import warn
from pdd_stream.runtime.parallel import Threads
from pdd_stream.training.blend import Group, Settings
from pdd_stream.training.options import FitOptions
from pdd_stream.training.passes import TrainingData
from pdd_stream.training.sampling import Rows, Sample
from pdd_stream.training.split import merge_ranges, split_rows

# A table with fewer rows cannot spare any, and is cross-fitted.
MIN_ROWS_TO_HOLD_OUT = 10_000
# A smaller group is served better by the pooled detector than by one of its own.
MIN_GROUP_ROWS = 100
POOLED_ROWS = 20_000

Result = TypeVar("Result")


def split_by_group(
    data: TrainingData, options: FitOptions, sample: Sample, dimensions: int
) -> list[Group]:
    """Return the only group, or the pooled one and then each that is large enough."""

    def make_group(name: str | None, rows: Rows, total: int) -> Group:
        split = split_rows(data, options, rows, total, min_rows=MIN_ROWS_TO_HOLD_OUT)
        distinct = rows if split.originals is None else rows.select(split.originals)
        return Group(name, distinct, total * distinct.size // rows.size, split)

    if not options.per_group:
        return [make_group(None, sample.rows, sample.total)]

    members, counts = sample.by_group(), sample.counts
    large = [name for name in members if counts[name] >= MIN_GROUP_ROWS]
    small = [name for name in members if counts[name] < MIN_GROUP_ROWS]
    needed = sum(min(count, 2 * MIN_GROUP_ROWS) for count in counts.values())
    data.require_room(needed, dimensions, f"a detector for each of {len(large):,} groups")
    if small:
        warn(
            f"{len(small):,} of {len(members):,} groups, such as {small[0]!r}, have fewer than "
            f"{MIN_GROUP_ROWS} rows, so they use the pooled detector, each about its own centre."
        )
    groups = [make_group(name, sample.rows.select(members[name]), counts[name]) for name in large]

    priorities = sample.rows.keys.copy()
    for name, group in zip(large, groups, strict=True):
        is_training = group.split.is_training(sample.rows.positions[members[name]])
        priorities[members[name][~is_training]] = np.inf
    for name in small:
        priorities[members[name]] /= POOLED_ROWS  # they have no other detector, so they come first
    count = min(POOLED_ROWS, int(np.isfinite(priorities).sum()))
    pooled = sample.rows.select(np.sort(np.argsort(priorities)[:count]))
    return [make_group(None, pooled, count)._replace(is_centred=bool(small)), *groups]


def map_groups(
    step: Callable[..., Result], settings: Settings, groups: list[Group], *others: list[Any]
) -> list[Result]:
    """Return `step(settings, group, ...)` for each group, with its item of each of `others`.

    Small groups keep the threads busier side by side, as far as the budget holds their points.
    """
    first, *rest = zip(groups, *others, strict=True)
    largest = max((group.rows.size for group in groups[1:]), default=1)
    n_threads = settings.threads.count
    at_once = max(min(n_threads, len(rest), settings.sample_room // (2 * largest)), 1)
    shared = replace(settings, threads=Threads(n_threads // at_once))
    return [step(settings, *first), *Threads(at_once).map(lambda own: step(shared, *own), rest)]


def list_held_out(groups: list[Group], per_group: bool) -> tuple[np.ndarray, int]:
    """Return ranges of positions that no detector was trained on, and their usable rows' number."""
    split = groups[0].split
    if not per_group and split.n_held_out is not None:
        return split.held_out, split.n_held_out
    # Only the scored rows are known to be usable, and a group's ranges span other groups' rows.
    # What the pooled detector holds out, the others train on.
    scored = [group.split.for_threshold for group in (groups[1:] if per_group else groups)]
    positions = np.concatenate([np.empty(0, np.int64), *scored])
    return merge_ranges(positions, positions + 1), len(positions)
