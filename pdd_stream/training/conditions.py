"""Fitting the regression on conditions: for each column, the simplest response that its rows show.

A column is a line in the numeric conditions, plus an offset for each value of the others. It gets
products, slopes for single values, or bends only if the Bayesian information criterion says so.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from pdd_stream.model.conditions import Conditions, make_terms, scale_inputs
from pdd_stream.model.preprocessing import MAX_LEVELS, Preprocessor
from pdd_stream.runtime.errors import InputError, listing
from pdd_stream.runtime.parallel import one_blas_thread, slices
from pdd_stream.tables import TableReader

MIN_ROWS, MAX_ROWS, MIN_ROWS_PER_TERM = 500, 20_000, 5
# A curve has one of these numbers of pieces in each condition. Each divides the next.
PIECES = (3, 9, 27)
MAX_SLOPED_LEVELS = 8
# A value is wild if it lies this many times as far out as nine in ten do: 8 normal deviations.
WILD_FACTOR = 5
# Half a range beyond its rows, a cubic is 45 times its size among them. That error counts as 1.5
# deviations.
CURVE_GROWTH = 30
# The errors that an unknown condition causes need not be related as the residuals are, so they
# are counted generously.
UNKNOWN_FACTOR = 2
# A column that the conditions fix exactly is left with rounding errors, which are no spread.
MIN_NOISE_SHARE = 1e-3
# A category that nobody named must account for this share of a column's variance to be taken out.
MIN_EXPLAINED = 0.5
BACKFITTING_ROUNDS = 8
VALUES_AT_ONCE = 2**16


def find_condition_columns(table: TableReader, names: Sequence[str | int] | None) -> np.ndarray:
    """Return the ascending numbers of the named columns, with categories after the numbers."""
    if not names:
        return np.empty(0, np.int64)
    labels = [*table.spec.columns, *table.spec.categories]
    spelt = [str(label) for label in labels]
    for name in names:
        if str(name) not in spelt:
            raise InputError(
                f"The condition {name!r} is not among the columns to learn from, which are "
                f"{listing(labels)}. If it is text that was left out, name it in categories."
            )
    columns = np.unique([spelt.index(str(name)) for name in names])
    if np.count_nonzero(columns < table.width) == table.width:
        raise InputError("conditions leaves no numeric column to judge; name only the causes.")
    return columns


def fit_conditions(
    unfitted: Preprocessor, raw: np.ndarray, columns: np.ndarray, by_group: bool, max_values: int
) -> Conditions | None:
    """Regress training rows, in their own order, on the `columns` and perhaps on their group.

    A category with too many values for flags joins them unasked, for the columns that it mostly
    explains. Return None if there is nothing to regress on. About `max_values` numbers are held.
    """
    width, n_features, codes = unfitted.width, unfitted.n_scaled, unfitted.split(raw)[1]
    n_categories = codes.shape[1]
    named = [int(column) - width - n_categories for column in columns if column >= width]
    named += [-n_categories - 1] * by_group
    large = [
        feature
        for feature in range(-n_categories, 0)
        if feature not in named and len(np.unique(raw[:, feature])) > MAX_LEVELS
    ]
    if not (len(columns) or named or large) or unfitted.transform.metric == "angular":
        return None

    inputs = np.flatnonzero(np.isin(np.arange(n_features) % max(width, 1), columns))
    targets = np.setdiff1d(np.arange(n_features), inputs)
    conditions = _lay_out(raw, columns, inputs, named + large, len(named) - by_group, n_features)
    is_known = ~np.isnan(raw[:, inputs]).any(axis=1)
    is_known &= ~((raw[:, inputs] < conditions.low) | (raw[:, inputs] > conditions.high)).any(1)
    if not is_known.any():
        raise InputError("No row has a value in all of the conditions; name fewer of them.")
    rows = np.flatnonzero(is_known)
    if len(inputs):
        # LAPACK's last digits depend on its threads, and a model must not.
        with one_blas_thread():
            _fit_responses(conditions, raw, rows, targets, len(named), max_values)
    _fit_offsets(conditions, raw, rows, targets, len(named))
    is_used = len(columns) or any(offsets.any() for offsets in conditions.offsets)
    return conditions if is_used else None


def _lay_out(
    raw: np.ndarray,
    columns: np.ndarray,
    inputs: np.ndarray,
    code_features: list[int],
    n_sloped: int,
    n_features: int,
) -> Conditions:
    """Return conditions with their ranges, knots and levels, and with zeros still to be fitted."""
    # Coarse knots come first, so that a simple curve needs only the first few terms.
    places = sorted(range(1, PIECES[-1]), key=lambda place: -np.gcd(place, PIECES[-1]))
    low, high, knots = *np.zeros((2, len(inputs))), np.zeros((len(inputs), len(places)))
    for number, feature in enumerate(inputs):
        values = raw[~np.isnan(raw[:, feature]), feature].astype(np.float64)
        if len(values):
            values = values[_is_tame(values - np.median(values), 2 * WILD_FACTOR)]
            low[number], high[number] = values.min(), values.max()
            quantiles = np.quantile(values, np.divide(places, PIECES[-1]))
            knots[number] = scale_inputs(quantiles, low[number], high[number])
    levels, sloped = [], []
    for number, feature in enumerate(code_features):
        distinct, counts = np.unique(raw[:, feature], return_counts=True)
        commonest = distinct[np.argsort(-counts, kind="stable")[:MAX_SLOPED_LEVELS]]
        levels.append(distinct)
        sloped.append(commonest if number < n_sloped else distinct[:0])
    no_rows = np.empty((0, len(inputs))), np.empty((0, len(levels)))
    n_terms = len(list(make_terms(*no_rows, tuple(sloped), knots)))
    return Conditions(
        columns=columns,
        inputs=inputs,
        low=low,
        high=high,
        knots=knots,
        code_features=np.array(code_features, np.int64),
        levels=tuple(levels),
        offsets=tuple(np.zeros((len(codes), n_features)) for codes in levels),
        sloped=tuple(sloped),
        weights=np.zeros((n_terms, n_features)),
        trend=np.zeros((n_terms, n_features)),
        noise=np.ones(n_features),
        unknown_errors=np.zeros((len(inputs) + len(levels), n_features)),
        curve_errors=np.zeros((len(inputs), n_features)),
    )


def _is_tame(residuals: np.ndarray, factor: float = WILD_FACTOR) -> np.ndarray:
    """Return a mask without the missing and the wild values. A rare flag is not wild."""
    sizes = np.abs(residuals)
    is_present = ~np.isnan(sizes)
    usual = np.quantile(sizes[is_present], 0.9) if is_present.any() else 0
    return sizes <= factor * usual if usual else is_present


def _number_levels(conditions: Conditions, raw: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """Return, for each category, the number of each row's level."""
    pairs = zip(conditions.levels, conditions.code_features, strict=True)
    return [np.searchsorted(levels, raw[rows, feature]) for levels, feature in pairs]


def _subtract_medians(values: np.ndarray, numbers: list[np.ndarray]) -> np.ndarray:
    """Return values less the median of their level in each category, which resists wild ones."""
    for levels in numbers or [np.zeros(len(values), np.int64)]:
        sizes, n_present = (
            np.bincount(levels),
            np.bincount(levels, ~np.isnan(values)).astype(np.int64),
        )
        middles = np.cumsum(sizes) - sizes + np.maximum(n_present - 1, 0) // 2
        values = values - values[np.lexsort((values, levels))][middles[levels]]
    return values


def _subtract_means(values: np.ndarray, numbers: list[np.ndarray]) -> None:
    """Take the means of each category's levels out of the columns of `values`, in place."""
    values -= values.mean(axis=0)
    for levels in numbers * (BACKFITTING_ROUNDS if len(numbers) > 1 else 1):
        sizes = np.maximum(np.bincount(levels), 1)
        for column in values.T:
            column -= (np.bincount(levels, column) / sizes)[levels]


def _fit_responses(
    conditions: Conditions,
    raw: np.ndarray,
    rows: np.ndarray,
    targets: np.ndarray,
    n_named: int,
    max_values: int,
) -> None:
    """Fill in the weights and their errors. Only differences within a level count for these."""
    n_inputs, n_terms = len(conditions.inputs), len(conditions.weights)
    max_rows = np.clip(max_values // (2 * n_terms), MIN_ROWS, MAX_ROWS)
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), max_rows)).astype(np.int64)]
    inputs = scale_inputs(raw[np.ix_(rows, conditions.inputs)], conditions.low, conditions.high)
    codes = raw[np.ix_(rows, conditions.code_features)]
    terms, kinds = np.empty((len(rows), n_terms + 1), order="F"), np.empty(n_terms, object)
    for number, term in enumerate(make_terms(inputs, codes, conditions.sloped, conditions.knots)):
        kinds[number], terms[:, number] = term
    numbers = _number_levels(conditions, raw, rows)[:n_named]

    for target in targets:
        terms[:, -1] = values = raw[rows, target].astype(np.float64)
        kept = _is_tame(_subtract_medians(values, numbers), 2 * WILD_FACTOR)
        if not kept.any() or not np.ptp(values[kept]):
            continue
        for _ in range(2):
            centred = np.asfortranarray(terms[kept])
            _subtract_means(centred, [levels[kept] for levels in numbers])
            weights, trend, curve_sizes = _choose_response(centred, kinds, n_inputs)
            residuals = _subtract_medians(values - terms[:, :-1] @ weights, numbers)
            before, kept = kept, _is_tame(residuals)
            if (before == kept).all():
                break
        conditions.weights[:, target], conditions.trend[:, target] = weights, trend
        conditions.curve_errors[:, target] = CURVE_GROWTH * curve_sizes
        fitted = terms[:, :-1] @ weights
        for number in range(n_inputs):
            blanked = np.where(np.arange(n_inputs) == number, 0, inputs)
            others = make_terms(blanked, codes, conditions.sloped, conditions.knots)
            pairs = zip(weights, others, strict=True)
            errors = fitted - sum(weight * term for weight, (_, term) in pairs if weight)
            conditions.unknown_errors[number, target] = UNKNOWN_FACTOR * _measure_size(errors)


def _choose_response(
    centred: np.ndarray, kinds: np.ndarray, n_inputs: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Regress the last column on the others. Return the weights, and those of their trend.

    The trend is the response without its bends. Also return the size of each condition's bends.
    """
    unit = np.abs(centred[:, -1]).max() or 1.0
    terms, values = centred[:, :-1], centred[:, -1] / unit
    gram, moments = terms.T @ terms, terms.T @ values

    def solve(chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = np.zeros(len(chosen))
        weights[chosen] = np.linalg.lstsq(gram[np.ix_(chosen, chosen)], moments[chosen], 1e-12)[0]
        return weights, values - terms @ weights

    def measure_information(chosen: np.ndarray) -> tuple[float, float]:
        """Return the log of the residuals' variance, and how many independent rows they are."""
        residuals = solve(chosen)[1]
        squares = residuals @ residuals + 1e-18 * len(residuals)
        likeness = max(residuals[1:] @ residuals[:-1] / squares, 0)
        return np.log(squares), max(len(residuals) * (1 - likeness) / (1 + likeness), 3)

    def choose(simple: np.ndarray, richer: np.ndarray) -> np.ndarray:
        if MIN_ROWS_PER_TERM * richer.sum() > len(values) or (simple == richer).all():
            return simple
        log_variance, n_rows = measure_information(richer)
        gain = n_rows * (measure_information(simple)[0] - log_variance)
        return richer if gain > (richer.sum() - simple.sum()) * np.log(n_rows) else simple

    numbers, is_line = np.arange(len(kinds)), kinds == "line"
    chosen = choose(is_line, is_line | (kinds == "slope"))
    for product in numbers[kinds == "product"]:
        chosen = choose(chosen, chosen | (numbers == product))
    straight = chosen
    bends = numbers[kinds == "bend"].reshape(-1, n_inputs)
    # The bends that one condition needs may only show once those of another are there.
    for pieces, its_bends in itertools.product(PIECES * min(n_inputs, 2), bends.T):
        chosen = choose(chosen, chosen | np.isin(numbers, its_bends[: pieces - 1]))
    if (chosen == is_line).all():
        for line in numbers[is_line]:
            chosen = straight = choose(chosen & (numbers != line), chosen)

    weights = solve(chosen)[0]
    trend, curve_sizes = weights.copy(), np.zeros(n_inputs)
    for number, its_bends in enumerate(bends.T):
        if chosen[its_bends].any():
            # What this condition's bends have in common with the other terms goes on as a trend.
            curve = terms[:, its_bends] @ weights[its_bends]
            common = np.linalg.lstsq(terms[:, straight], curve)[0]
            trend[straight] += common
            trend[its_bends] = 0
            curve_sizes[number] = _measure_size(curve - terms[:, straight] @ common)
    return unit * weights, unit * trend, unit * curve_sizes


def _fit_offsets(
    conditions: Conditions, raw: np.ndarray, rows: np.ndarray, targets: np.ndarray, n_named: int
) -> None:
    """Fill in the constant, the levels' offsets and the noise, from what the responses leave."""
    residuals = np.empty((len(rows), len(conditions.noise)), order="F")
    for part in slices(len(rows), VALUES_AT_ONCE // raw.shape[1]):
        residuals[part] = conditions.remove(raw[rows[part]])
    numbers, n_inputs = _number_levels(conditions, raw, rows), len(conditions.inputs)
    for target in targets:
        values = residuals[:, target]
        kept = _is_tame(_subtract_medians(values, numbers))
        if not kept.any() or not np.ptp(raw[rows[kept], target]):
            continue
        centre = values[kept].mean()
        left = values[kept] - centre
        offsets = [by_level[:, target] for by_level in conditions.offsets]
        for _ in range(BACKFITTING_ROUNDS if len(numbers) > 1 else 1):
            for number, levels in enumerate(numbers):
                left += offsets[number][levels[kept]]
                min_explained = 0 if number < n_named else MIN_EXPLAINED
                offsets[number][:] = _shrink_means(
                    left, levels[kept], offsets[number], min_explained
                )
                left -= offsets[number][levels[kept]]
        if not n_inputs and not any(by_level.any() for by_level in offsets):
            continue
        conditions.weights[0, target] = centre
        size = _measure_size(raw[rows[kept], target] - raw[rows[kept], target].mean())
        conditions.noise[target] = max(_measure_size(left), MIN_NOISE_SHARE * size)
        for number, levels in enumerate(numbers):
            error = UNKNOWN_FACTOR * _measure_size(offsets[number][levels])
            conditions.unknown_errors[n_inputs + number, target] = error


def _shrink_means(
    values: np.ndarray, numbers: np.ndarray, like: np.ndarray, min_explained: float
) -> np.ndarray:
    """Return each level's mean, drawn towards 0 as far as it may be chance: its random effect."""
    sizes = np.bincount(numbers, minlength=len(like))
    means = np.bincount(numbers, values, len(like)) / np.maximum(sizes, 1)
    n_free = len(values) - np.count_nonzero(sizes)
    total, within = _measure_size(values), _measure_size(values - means[numbers])
    if not n_free or not total:
        return np.zeros(len(like))
    unexplained = min((within / total) ** 2 * len(values) / n_free, 1)
    if 1 - unexplained <= min_explained:
        return np.zeros(len(like))
    evidence = np.maximum(sizes, 1) * (1 - unexplained)
    return means * evidence / (evidence + unexplained)


def _measure_size(values: np.ndarray) -> float:
    """Return the root mean square, without squares that overflow or vanish."""
    peak = float(np.abs(values).max())
    return peak and peak * float(np.sqrt(np.mean(np.square(values / peak))))
