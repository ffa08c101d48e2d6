"""Signs in the data that a model will not do what its user hopes, and what a run will cost."""

import numpy as np

from pdd_stream.condensing.covering.fast_cpdd.shortcut import shortcut_pays
from pdd_stream.condensing.covering.problem import CoverOptions
from pdd_stream.preparing.doubts import warn_of_counters, warn_of_fillers
from pdd_stream.runtime.errors import listing
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.search.sampling import sample_rows
from pdd_stream.store.rows import TrainingRows
from pdd_stream.store.store import Store

SAMPLE_ROWS, LEAST_ROWS = 96, 30
# Fillers are looked for in a few rows from each place, as far as this many values go.
MOST_FOLLOWERS, MOST_VALUES = 32, 2**16
# One column dominates if it spreads this many times wider than all the others together.
DOMINANCE = 10
# A radius is far out beyond these multiples of the 90% quantile and of a typical pair's distance.
FAR_QUANTILES, FAR_SPREADS = 5, 2
# Clean real tables have up to half a percent of such rows.
MANY_FAR, LEAST_FAR, FAR_SAMPLE = 0.007, 5, 8000
ORDER_OF_NORM = {"manhattan": 1, "chebyshev": np.inf}
# A round figure for one thread of the fused tile.
PRODUCTS_PER_SECOND = 25e9
LONG_SECONDS = 30
# Typical sweeps of a store: for one cover, for steering theta, and for trials of whole covers.
COVER_SWEEPS, STEERING_SWEEPS, TRIAL_SWEEPS = 13, 16, 35


def doubts_about(rows: TrainingRows, radii_of: RadiusFinder, radii: np.ndarray) -> list[str]:
    """The warnings that a small sample calls for. `radii` are of any number of held-out rows."""
    store, divisor, doubts = radii_of.store, rows.transform.divisor, []
    windows = _rows_in_order(rows, store)
    values, names = np.concatenate([one[:1] for one in windows]), rows.table.column_labels
    if len(values) < LEAST_ROWS:
        return []
    points = np.random.default_rng(0).permutation(rows.transform.apply(values)).astype(np.float64)
    gaps = np.abs(np.diff(points, axis=0))
    explained = warn_of_counters(values, names) | warn_of_fillers(np.concatenate(windows), names)
    if not explained and (found := _dominant(gaps)):
        remedy = "set scale to 'standard'" if divisor is None else "try another scale"
        doubts.append(
            f"Column {names[found[0]]!r} dominates the distance, spreading {found[1]:,.0f} times "
            f"wider than all others together, so faults in those will go unseen; {remedy}."
        )
    fixed = np.flatnonzero((divisor == 1) & ~gaps.any(axis=0)).tolist()
    if 0 < len(fixed) < len(names):
        doubts.append(
            f"These columns never change, so they have no scale, and a change in one may be too "
            f"small to notice: {listing(names[one] for one in fixed)}. fit takes "
            "any such change for novel."
        )
    spread = np.quantile(np.linalg.norm(gaps, ORDER_OF_NORM.get(store.metric), axis=1), 0.5)
    if spread and len(radii) and (share := _far_share(radii_of, radii, spread)) >= MANY_FAR:
        doubts.append(
            f"About {share:.1%} of the rows have radii far above the rest, which can raise the "
            "threshold and hide real anomalies; remove them if they are anomalies, or lower k "
            f"from {radii_of.k:,} if they are small normal groups."
        )
    return doubts


def say_scan_cost(store: Store) -> None:
    """Give notice when boxes do not prune and there are enough rows for that to take long."""
    if store.is_regrouped or (store.resident is not None and store.resident.has_boxes):
        return
    # A candidate takes one scan for its radius and up to another for its ball.
    each = 2 * store.size * store.plan.width / (PRODUCTS_PER_SECOND * store.run.threads.count)
    if each * store.size > LONG_SECONDS:
        store.run.progress.say(
            f"No boxes prune these rows, so each candidate is compared with all {store.size:,}: "
            f"at most about {_duration(1000 * each)} for 1,000 candidates, and "
            f"{_duration(each * store.size)} if every row is tried. A small model needs the fewest."
        )


def say_reads(
    rows: TrainingRows, radii_of: RadiusFinder, options: CoverOptions, theta_given: bool
) -> None:
    """Estimate the bytes that a run beyond memory reads, in multiples of its rows as given."""
    store = radii_of.store
    if store.resident is not None or options.method == "cpdd":
        return
    choosing = STEERING_SWEEPS if shortcut_pays(radii_of, options) else TRIAL_SWEEPS
    sweeps = (COVER_SWEEPS if theta_given else choosing) * len(options.limits(1.0))
    total = store.run.bytes_read + sweeps * sum(part.cost(False) for part in store.parts)
    reads = total / (len(rows.span) * rows.row_bytes)
    store.run.progress.say(f"In all, this will take about {reads:.0f} reads of the rows.")


def _rows_in_order(rows: TrainingRows, store: Store) -> list[np.ndarray]:
    """A few usable rows from each equal stretch of the input, found without a pass over it."""
    table, extent = rows.table, len(rows.span)
    count = min(SAMPLE_ROWS, extent)
    edges = np.arange(count + 1) * extent // count
    starts = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    kept = min(max(MOST_VALUES // (count * table.width), 1), MOST_FOLLOWERS)
    window = min(kept * (4 * (extent // store.size) - 3), store.plan.block_rows)
    spans = list(map(range, starts, np.minimum(starts + window, edges[1:])))
    if table.keeps_every_row:
        firsts = [np.arange(span.start, span.stop)[:kept] for span in spans]
        values = table.take(np.concatenate(firsts))[0].astype(np.float64)
        return np.split(values, np.cumsum(list(map(len, firsts)))[:-1])
    found = []
    for span in spans:
        block = table.read(span.start, span.stop, sides=())
        usable = block.values if block.usable is None else block.values[block.usable]
        found.append(usable[:kept].astype(np.float64))
    return found


def _dominant(gaps: np.ndarray) -> tuple[int, float] | None:
    """A column that dominates in most pairs of rows, not just through outliers, and by how much."""
    typical = np.quantile(gaps, 0.75, axis=0)
    column = int(typical.argmax())
    others = np.hypot.reduce(np.delete(gaps, column, axis=1), axis=None) / len(gaps) ** 0.5
    return (column, typical[column] / others) if 0 < DOMINANCE * others < typical[column] else None


def _far_share(radii_of: RadiusFinder, radii: np.ndarray, spread: float) -> float:
    """The share of training rows that are far out. It is measured only if `radii` hint at some."""
    store = radii_of.store
    limit = max(FAR_QUANTILES * np.quantile(radii, 0.9), FAR_SPREADS * spread)
    if np.mean(radii > limit) < MANY_FAR / 2:
        return 0.0
    with store.run.progress.phase("looking at remote rows"):
        points = sample_rows(store, min(FAR_SAMPLE, store.plan.sample_rows), seed=0).points
        far = np.count_nonzero(radii_of(points, limit) > limit)
    return far / len(points) if far >= LEAST_FAR else 0.0


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.0f} h"
