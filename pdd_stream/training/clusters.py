"""Naming the remote clusters among the training rows of `fit`.

Nothing in the rows tells a rare normal state from a recurring fault. `fit` learns both, which keeps
its false-alarm rate true, and reports them so that the user can decide.
"""

from typing import Any

import numpy as np

from pdd_stream.model.fitted import Fitted
from pdd_stream.model.preprocessing import Preprocessor
from pdd_stream.runtime.errors import listing, warn
from pdd_stream.runtime.sampling import row_keys
from pdd_stream.training.groups import Group

# A smaller cluster is a few stray rows, and a larger one is plainly a state of the process.
MIN_SHARE, MAX_SHARE, MIN_ROWS = 0.004, 0.08, 10
MAX_ROWS, MAX_VALUES = 10_000, 2**20
# A column with fewer values holds flags or codes, whose rare values are remote by nature.
MIN_DISTINCT = 20
N_SEEDS, SEED_ROWS = 12, 5
# A cluster begins this many times as far out as the other rows reach towards it. Scattered rows
# need more, since a heavy tail has wide steps too.
COMPACT_SEPARATION, SCATTERED_SEPARATION = 1.5, 4
# A column is named if the cluster differs in it by this share of the largest difference.
NAMED_SHARE, MAX_NAMED, N_EXAMPLES = 1 / 3, 5, 5


def report_remote_clusters(model: Fitted, groups: list[Group]) -> list[dict[str, Any]]:
    """Warn of the remote clusters of all detectors, and describe them for the model's summary."""
    clusters = []
    for group, detector in zip(groups, model.detectors, strict=True):
        # Among the pooled rows, a whole group may be remote.
        if group.name is not None or len(groups) == 1:
            clusters += _find_clusters(group, detector.preprocessor, model.column_names)
    if clusters:
        _warn_of_clusters(clusters)
    return clusters


def _find_clusters(
    group: Group, preprocessor: Preprocessor, names: list[str]
) -> list[dict[str, Any]]:
    """Describe each small cluster of a group's rows that empty space parts from all the others."""
    count = min(MAX_ROWS, MAX_VALUES // preprocessor.dimensions, group.room // 2)
    count, options = min(count, group.rows.size), group.options
    if options.contamination or options.scaling != "auto" or MAX_SHARE * count < MIN_ROWS:
        return []
    sampled = _list_lowest(row_keys(0, group.rows.size), count)
    points = group.to_points(preprocessor, group.rows, sampled)[:, : group.width]
    values = group.rows.raw[sampled, : group.width]
    columns = np.flatnonzero([_has_many_values(column) for column in values.T])
    if not len(columns):
        return []
    points = points[:, columns]
    points -= np.median(points, axis=0)

    clusters, is_free = [], np.ones(len(points), bool)
    farthest_first = np.argsort(-_measure_squares(points), kind="stable")
    for share in np.geomspace(MIN_SHARE / 2, MAX_SHARE, N_SEEDS):
        seed = farthest_first[int(share * len(points))]
        members = _find_members(points, np.flatnonzero(is_free), seed) if is_free[seed] else None
        if members is None:
            continue
        is_free[members] = False
        differences = np.abs(np.median(points[members], axis=0))
        worst = np.argsort(-differences, kind="stable")[:MAX_NAMED]
        worst = worst[differences[worst] >= NAMED_SHARE * differences.max()]
        examples = group.rows.positions[sampled[members[:N_EXAMPLES]]]
        clusters.append(
            {
                "rows": round(group.total * len(members) / len(points)),
                "share": len(members) / len(points),
                "columns": [names[column] for column in columns[worst]],
                "examples": sorted(examples.tolist()),
                "group": group.name,
            }
        )
    return clusters


def _warn_of_clusters(clusters: list[dict[str, Any]]) -> None:
    """Name the largest cluster, and say what to do if it is a fault."""
    largest = max(clusters, key=lambda cluster: cluster["rows"])
    whose = "" if largest["group"] is None else f" of group {largest['group']!r}"
    examples = ", ".join(map(str, largest["examples"]))
    others = f" The model's summary lists {len(clusters) - 1:,} more." if clusters[1:] else ""
    warn(
        f"About {largest['rows']:,} rows{whose} ({largest['share']:.1%}), such as rows {examples}, "
        f"form a remote cluster, far from the others in {listing(largest['columns'])}. They were "
        "learned as a rare normal state. If they are faults, leave them out with where, or give "
        f"contamination={largest['share']:.2g}.{others}"
    )


def _find_members(points: np.ndarray, free: np.ndarray, seed: int) -> np.ndarray | None:
    """Return those of the `free` rows that lie beyond an empty stretch, in a seed's direction."""
    nearest = _list_lowest(_measure_squares(points - points[seed])[free], SEED_ROWS)
    direction = points[free[nearest]].mean(axis=0)
    # The cube quiets the columns in which these few rows differ only by chance.
    direction = (direction / (np.abs(direction).max() or 1)) ** 3
    heights = np.einsum("ij,j->i", points, direction)[free]
    # Among many columns, the rows that gave the direction would stand out in it by chance.
    descending = np.sort(np.delete(heights, nearest))[::-1]
    min_count = max(round(MIN_SHARE * len(points)), MIN_ROWS) - SEED_ROWS
    counts = np.arange(min_count, min(int(MAX_SHARE * len(points)), len(descending)))
    lowest, reach = descending[counts - 1], descending[counts]
    is_compact = descending[counts // 4] - lowest < lowest - reach
    separation = np.where(is_compact, COMPACT_SEPARATION, SCATTERED_SEPARATION)
    # The even steps of a coarse sensor are no empty stretches.
    steps = -np.diff(descending[: len(descending) // 2], append=descending[len(descending) // 2])
    later_steps = np.maximum.accumulate(steps[::-1])[::-1].take(counts, mode="clip")
    is_wide = lowest - reach > 2 * later_steps
    cuts = np.flatnonzero((lowest > separation * reach) & (reach > 0) & is_wide)
    return free[heights > (lowest + reach)[cuts[0]] / 2] if len(cuts) else None


def _has_many_values(column: np.ndarray) -> bool:
    # The first values nearly always tell, which spares sorting all of them.
    parts = (column[: 5 * MIN_DISTINCT], column)
    return any(len(np.unique(part)) >= MIN_DISTINCT for part in parts)


def _list_lowest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the first `count` of a stable argsort, without sorting the other values."""
    lowest = np.flatnonzero(values <= np.partition(values, count - 1)[count - 1])
    return lowest[np.argsort(values[lowest], kind="stable")[:count]]


def _measure_squares(points: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", points, points)
