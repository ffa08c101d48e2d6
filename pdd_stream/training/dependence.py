"""How rows depend on each other: as copies, or as neighbours in an order such as time.

A held-out row says nothing about new rows if its copy or its neighbour in time was trained on.
"""

import math

import numpy as np

from pdd_stream.runtime.parallel import slices
from pdd_stream.training.kmeans import sketch

VALUES_AT_ONCE = 2**16
# Copies are counted among the least likely tenth of the distinct rows, if chance would repeat
# those less often than this. The count is the one that only a tenth of them exceed.
UNLIKELY_SHARE, MAX_CHANCE, COPIED_SHARE = 0.1, 1e-3, 0.1
MIN_DISTINCT_ROWS, CHANCE_COLUMNS = 50, 32

PAIRS, ANCHORS = 1000, 64
# Rows are ordered if neighbours are at most this far apart, as a share of what other rows are.
ORDERED_DISTANCE = 0.7
# Rows that are merely sorted are as far from their neighbours as from rows this share further on.
SORTED_LAG = 0.02
# The next row of an interleaved machine is looked for among so many of the following rows.
REACHES = (32, 512, 4096, 32_768)
# Values beyond this many mean deviations are clipped, so that fillers do not decide.
MAX_DEVIATIONS = 10
# A column by which rows are sorted takes at least this many steps, all in one direction.
MIN_STEPS = 8


def hash_rows(raw: np.ndarray, seed: int = 0) -> np.ndarray:
    """Return a uint64 for each row. It depends on the row's values, and not on their type."""
    width = raw.shape[1]
    factors = np.random.default_rng(seed).integers(2**63, size=width + 1, dtype=np.uint64) * 2 + 1
    hashes, half = np.empty(len(raw), np.uint64), np.uint64(32)
    for part in slices(len(raw), VALUES_AT_ONCE // width):
        values = np.add(raw[part], 0.0, dtype=np.float64)  # which turns −0 into 0
        values[np.isnan(values)] = np.nan
        words = values.view(np.uint64)
        words ^= words >> half
        hashes[part] = words @ factors[1:]
    return (hashes ^ hashes >> half) * factors[0]


def find_originals(raw: np.ndarray, width: int, sampled_share: float = 1.0) -> np.ndarray | None:
    """Return for each row the number of the row that it is a copy of, or its own. None if none is.

    Rows of coarse values repeat by nature, and so will new rows, whereas a join or overlapping
    exports repeat even the unlikely rows. If those come m times, then each m equal rows are one
    observation. The first `width` features are the table's numbers.
    """
    copied_share = COPIED_SHARE * sampled_share
    if raw.shape[1] > 2 * CHANCE_COLUMNS:
        # A few columns are enough to tell most wide rows apart.
        ascending = np.sort(hash_rows(raw[:, :: raw.shape[1] // CHANCE_COLUMNS]))
        n_repeats = np.count_nonzero(ascending[1:] == ascending[:-1])
        if n_repeats / (len(raw) - n_repeats) < copied_share / 2:
            return None
    hashes = hash_rows(raw)
    ascending = np.sort(hashes)
    starts = np.flatnonzero(np.concatenate([[True], ascending[1:] != ascending[:-1]]))
    counts = np.diff(starts, append=len(raw))
    if len(counts) < MIN_DISTINCT_ROWS or np.mean(counts > 1) < copied_share / 2:
        return None
    order = np.argsort(hashes, kind="stable")
    unlikely = _find_unlikely_rows(raw[:, :width], order[starts])
    copies = int(np.gcd.reduce(counts))
    if len(unlikely) >= MIN_DISTINCT_ROWS // 2:
        copies = max(copies, int(np.quantile(counts[unlikely], 1 - copied_share, method="lower")))
    if copies == 1:
        return None
    places = np.arange(len(raw))
    originals = np.empty(len(raw), np.int64)
    originals[order] = order[places - (places - np.repeat(starts, counts)) % copies]
    return originals


def _find_unlikely_rows(values: np.ndarray, distinct: np.ndarray) -> np.ndarray:
    """Return the places in `distinct` of rows that independent columns would hardly repeat."""
    log_chances = np.full(len(distinct), math.log(len(distinct)))
    width = values.shape[1]
    for column in range(0, width, width // CHANCE_COLUMNS + 1):
        levels, numbers, counts = np.unique(
            values[distinct, column].astype(np.float64), return_inverse=True, return_counts=True
        )
        log_chances += np.log(counts / len(distinct))[numbers]
        steps = np.diff(levels[~np.isnan(levels)])
        if len(steps):
            # A finely measured value could have been any of the many between two that were seen.
            log_chances += math.log(steps.min()) - math.log(np.median(steps))
    wanted = max(int(UNLIKELY_SHARE * len(distinct)), MIN_DISTINCT_ROWS)
    rarest = np.argsort(log_chances, kind="stable")[:wanted]
    return rarest[log_chances[rarest] < math.log(MAX_CHANCE)]


def order_by_group(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows group after group, and whether each is in the group of the one before it."""
    order = np.argsort(groups, kind="stable") if groups.any() else np.arange(len(groups))
    return order, np.diff(groups[order]) == 0


def is_in_time_order(times: np.ndarray, groups: np.ndarray) -> bool:
    """Whether each group's times run one way, but for a clock that is put back now and then."""
    if np.isnan(times).all():
        return False
    order, same_group = order_by_group(groups)
    steps = np.diff(times[order])[same_group]
    forwards, backwards = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    return bool(100 * min(forwards, backwards) < max(forwards, backwards))


def find_directions(values: np.ndarray, same_group: np.ndarray) -> np.ndarray:
    """Return 1 for each column that only rises within groups, −1 if it only falls, and else 0."""
    rises = np.count_nonzero((values[1:] > values[:-1])[same_group], axis=0)
    falls = np.count_nonzero((values[1:] < values[:-1])[same_group], axis=0)
    one_way = (np.minimum(rises, falls) == 0) & (rises + falls >= MIN_STEPS)
    return np.where(one_way, np.sign(rises - falls), 0)


def looks_ordered(
    values: np.ndarray, groups: np.ndarray, times: np.ndarray, scaled: bool, seed: int
) -> bool:
    """Whether rows lie markedly closer to some row just after them than to rows elsewhere."""
    rng, n_rows = np.random.default_rng(seed), len(values)
    n_pairs = min(PAIRS, n_rows - 1, max(2 * VALUES_AT_ONCE // max(values.shape[1], 1), ANCHORS))
    if n_pairs < 2 or not values.shape[1]:
        return False
    order, _ = order_by_group(groups)
    anchors = np.sort(rng.choice(n_rows - 1, n_pairs, replace=False))
    centre, factors = _fit_rough_scale(values[order[anchors]], groups[order[anchors]], scaled)

    def read_points(rows: np.ndarray) -> np.ndarray:
        points = values[rows] - centre
        points *= factors
        points[np.isnan(points)] = 0
        return points.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS, out=points)

    anchor_points = read_points(order[anchors])

    def measure_to(others: np.ndarray) -> np.ndarray:
        return np.linalg.norm(anchor_points - read_points(order[others % n_rows]), axis=1)

    to_neighbours = measure_to(anchors + 1)
    if _is_nearer(to_neighbours, measure_to(rng.permutation(anchors))):
        lag = max(round(SORTED_LAG * n_rows), 2)
        further_on = anchors + rng.integers(lag // 2, lag, n_pairs) + 1
        return is_in_time_order(times, groups) or _is_nearer(to_neighbours, measure_to(further_on))

    # Machines that no group column names may be interleaved. Wide rows get a shorter reach, so
    # that this stays a small part of any run.
    n_read = min(n_rows, 4 * REACHES[-1], max(2**22 // values.shape[1], ANCHORS))
    parts = slices(n_read, VALUES_AT_ONCE // values.shape[1])
    points = [sketch(read_points(order[part]), "euclidean").astype(np.float32) for part in parts]
    return _looks_interleaved(np.concatenate(points).T.copy(), rng)


def _fit_rough_scale(
    values: np.ndarray, groups: np.ndarray, scaled: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return a centre and a factor for each column. One by which the rows are sorted gets 0."""
    is_sorted = find_directions(values, np.diff(groups) == 0) != 0
    values = values.astype(np.float64)
    values = np.where(np.isnan(values), np.nan_to_num(np.fmax.reduce(values, axis=0)), values)
    centre = np.median(values, axis=0)
    deviations = np.sort(np.abs(values - centre), axis=0)
    spreads = deviations[: -(len(values) // 20) or None].mean(axis=0)
    spreads = np.where(spreads > 0, spreads, deviations.mean(axis=0))
    counts = (spreads > 0) & (~is_sorted | is_sorted.all())
    if not scaled:
        spreads[:] = spreads[counts].max(initial=0)
    return centre, np.divide(1, spreads, out=np.zeros(len(spreads)), where=counts)


def _looks_interleaved(columns: np.ndarray, rng: np.random.Generator) -> bool:
    """Whether a row's nearest is closer among the rows that follow it than among as many others."""
    n_rows = columns.shape[1]
    max_reach = n_rows // 4
    reaches = np.unique(np.minimum(REACHES, max_reach))
    if max_reach < 2:
        return False
    found = []
    for anchor in rng.choice(n_rows // 4, min(ANCHORS, n_rows // 4), replace=False):
        for start in (anchor + 1, anchor + n_rows // 2):
            offsets = columns[:, start : start + max_reach] - columns[:, anchor, None]
            squares = np.einsum("ij,ij->j", offsets, offsets)
            found.append([squares[:reach].min() for reach in reaches])
    near, far = np.sqrt(found[::2]), np.sqrt(found[1::2])
    return any(map(_is_nearer, near.T, far.T))


def _is_nearer(near: np.ndarray, far: np.ndarray) -> bool:
    # A sign test keeps small tables from seeming ordered by chance; the cap disarms outliers.
    signs, cap = np.sign(far - near), np.quantile(far, 0.9)
    return bool(
        signs.sum() > 4 * math.sqrt(np.count_nonzero(signs))
        and np.minimum(near, cap).sum() < ORDERED_DISTANCE * np.minimum(far, cap).sum()
    )
