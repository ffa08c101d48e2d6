"""Why a row scored as it did: what was expected, and what each column adds to the distance."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.model.fitted import Fitted
from pdd_stream.model.temporal import SYMPTOMS, UNUSUAL, goes_against
from pdd_stream.runtime.parallel import slices
from pdd_stream.runtime.parameters import whole_number

MAX_QUOTE_LENGTH = 100
MAX_PRINTED_ROWS = 20
# What stands for no id, by the kind of the ids' type.
_NO_ID = {"U": "", "T": "", "S": b"", "M": "NaT", "m": "NaT", "f": np.nan, "O": None}


class Reasons(NamedTuple):
    """Top attributions: the columns with the largest shares, as `Explanation.top` returns them.

    Each array has the shape (rows, count), with the largest share first. Where fewer columns have a
    share, the rest have the name "" and NaN for the numbers.

    Attributes
    ----------
    name : ndarray of str
        A category, a missing value or a changed constant is named with its value, as in
        "protocol=gre" or "heat=blank".
    difference, share : ndarray of float
        As in the `Explanation`.

    Examples
    --------
    >>> import pdd_stream as ps
    >>> model = ps.condense([[0.0], [0.1], [0.2]], k=3, theta=0.5)
    >>> reasons = model.explain([[2.1]]).top(1)
    >>> reasons.difference.tolist(), reasons.share.tolist()
    ([[2.0]], [[1.0]])
    """

    name: np.ndarray
    difference: np.ndarray
    share: np.ndarray


@dataclass(frozen=True, eq=False)
class Explanation:
    """Feature attributions: the normal row that each was measured against, and how the two differ.

    A skipped row, and any row under an empty model, has prototype and position -1, and NaN for the
    other numbers that describe the prototype.

    Attributes
    ----------
    expected
        (rows, columns), that normal row in original units. Under the ball rule it is the deciding
        prototype, and the score is `distance + radius`. Under the blend rule it is a blend of the
        nearest prototypes, or the nearest alone for a row that lies between them.
    difference
        The row minus `expected`. It is small for a mild alarm that resembles a few rare training
        rows, since those are then what is expected.
    share
        Each column's part of the distance, after scaling. A row of shares sums to 1, or to 0 at
        distance 0. Categories come after the numbers, and have only a share.
    symptoms
        (rows, columns), "too high", "too low", "stuck", "noisy" or "unusual". The first two never
        go against the sign of `difference`.
    score, label
        As from `Model.anomaly_score` and `Model.predict`.
    distance, radius
        The two parts of the score under the ball rule. Under the blend rule, `distance` is all of
        it.
    prototype
        The number of the deciding prototype.
    position, id
        Where that prototype lay in the training data. `id` is None without an index.
    outside_conditions
        As in a `ScoreChunk`. Under `conditions`, `expected` holds what the other columns should be
        under the row's own conditions, which have no share.

    Examples
    --------
    >>> import pdd_stream as ps
    >>> model = ps.condense([[0.0], [0.1], [0.2]], k=3, theta=0.5)
    >>> found = model.explain([[2.1]])
    >>> found.expected.tolist(), found.difference.tolist(), found.position.tolist()
    ([[0.1]], [[2.0]], [1])
    """

    feature_names: list[str]
    score: np.ndarray
    label: np.ndarray
    prototype: np.ndarray
    position: np.ndarray
    id: np.ndarray | None
    distance: np.ndarray
    radius: np.ndarray
    difference: np.ndarray
    share: np.ndarray
    expected: np.ndarray
    _symptoms: np.ndarray = field(repr=False)
    _is_temporal: bool = field(default=False, repr=False)
    outside_conditions: np.ndarray | None = None
    # The value that a reason should quote, or "". None if there is none to quote.
    _quoted: np.ndarray | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.score)

    @property
    def symptoms(self) -> np.ndarray:
        """What is wrong with each row's columns, in words; "" where a column has no share."""
        symptoms = np.where(goes_against(self._symptoms, self.difference), UNUSUAL, self._symptoms)
        return np.where(self.share > 0, np.array(SYMPTOMS)[symptoms], "")

    def top_symptoms(self, count: int = 3) -> np.ndarray:
        """Top symptoms: return the `symptoms` of the columns that `top` names.

        Only a temporal model finds a column stuck or noisy.

        Examples
        --------
        >>> import numpy as np, pdd_stream as ps
        >>> heat, flow = np.random.default_rng(0).normal(20, 1, (2, 500))
        >>> model = ps.fit({"heat": heat, "flow": flow})
        >>> model.explain({"heat": 20.0, "flow": 5.0}).top_symptoms(1).tolist()
        [['too low']]
        """
        return np.take_along_axis(self.symptoms, self._rank_columns(count), axis=1)

    def top(self, count: int = 3) -> Reasons:
        """Top attributions: return each row's `count` largest shares, as `Reasons`.

        Ties go to the earlier column. An accepted row has shares too, which mean little.

        Examples
        --------
        >>> import numpy as np, pdd_stream as ps
        >>> heat, flow = np.random.default_rng(0).normal(20, 1, (2, 500))
        >>> model = ps.fit({"heat": heat, "flow": flow})
        >>> model.explain({"heat": 20.0, "flow": 5.0}).top(1).name.tolist()
        [['flow']]
        """
        columns = self._rank_columns(count)
        share = np.take_along_axis(self.share, columns, axis=1)
        difference = np.take_along_axis(self.difference, columns, axis=1)
        real, names = share > 0, np.array(self.feature_names)[columns]
        if self._quoted is not None:
            values = np.array(np.take_along_axis(self._quoted, columns, axis=1).tolist(), str)
            values = values.reshape(names.shape)
            names = np.where(values == "", names, np.char.add(np.char.add(names, "="), values))
        return Reasons(
            np.where(real, names, ""),
            np.where(real, difference, np.nan),
            np.where(real, share, np.nan),
        )

    def __str__(self) -> str:
        shown = min(len(self), MAX_PRINTED_ROWS)
        arrays = ((name, value) for name, value in vars(self).items() if type(value) is np.ndarray)
        first_rows: dict[str, Any] = {name: array[:shown] for name, array in arrays}
        first = replace(self, **first_rows)
        reasons, symptoms = first.top(), first.top_symptoms()
        lines = [self._describe_row(row, reasons, symptoms[row]) for row in range(shown)]
        if len(self) > shown:
            lines.append(f"and {len(self) - shown:,} more rows")
        return "\n".join(lines)

    def _rank_columns(self, count: int) -> np.ndarray:
        return np.argsort(-self.share, axis=1, kind="stable")[:, : whole_number("count", count)]

    def _describe_row(self, row: int, reasons: Reasons, symptoms: np.ndarray) -> str:
        if self.prototype[row] < 0:
            if reasons.name[row, 0]:
                return f"rejected: {reasons.name[row, 0]} cannot be scored"
            return "rejected: the model has no prototypes" if self.label[row] else "skipped"
        verdict = "accepted" if self.label[row] > 0 else "rejected"
        source = f"row {self.position[row]}" + ("" if self.id is None else f" ({self.id[row]})")
        parts = []
        for place in np.flatnonzero(reasons.share[row] > 0):
            name, difference, share = (array[row, place] for array in reasons)
            words, symptom = [name], symptoms[place]
            if self._is_temporal and symptom != SYMPTOMS[UNUSUAL]:
                words.append(symptom)
            if not np.isnan(difference) and symptom not in ("stuck", "noisy"):
                words.append(f"{difference:+.4g}")
            parts.append(f"{' '.join(words)} ({share:.0%})")
        detail = ", ".join(parts) or "no difference"
        return f"{verdict}, score {self.score[row]:.4g}, against training {source}: {detail}"


def explain_rows(
    fitted: Fitted,
    raw: np.ndarray,
    score: np.ndarray,
    prototype: np.ndarray,
    categories: np.ndarray | None = None,
) -> Explanation:
    """Explain scored rows from their raw features. Reasons quote the text in `categories`."""
    names, width, is_scored = fitted.column_names, fitted.width, prototype >= 0
    expected, difference, share = (np.full((len(score), len(names)), np.nan) for _ in range(3))
    distance, novel = np.full(len(score), np.nan), np.zeros(share.shape, bool)
    symptoms = np.full(share.shape, UNUSUAL, np.int8)
    for number, all_rows in fitted.split_by_detector(prototype):
        detector = fitted.detectors[number]
        for part in slices(len(all_rows), detector.slice_rows):
            rows = all_rows[part]
            found = detector.compare(raw[rows], prototype[rows] - fitted.offsets[number])
            expected[rows, :width], symptoms[rows, :width] = found.expected, found.symptoms
            distance[rows], share[rows], novel[rows] = found.distance, found.share, found.novel
    np.subtract(raw[:, :width], expected[:, :width], out=difference[:, :width])
    symptoms[np.isnan(difference)] = UNUSUAL

    # A row that could not be scored is blamed on its unusable numbers, in equal shares.
    bad = np.flatnonzero(~is_scored & np.isinf(score)) if len(fitted) else np.empty(0, np.int64)
    novel[bad, :width] = fitted.preprocessor.find_unscorable(raw[bad, :width])
    share[bad] = novel[bad] / novel[bad].sum(axis=1, keepdims=True)

    def look_up(values: np.ndarray, fill: object) -> np.ndarray:
        """Return the value of each row's prototype."""
        result = np.full(len(score), fill, values.dtype)
        result[is_scored] = values[prototype[is_scored]]
        return result

    ids, quotes = fitted.ids, fitted.preprocessor.encoding is not None or len(bad) > 0
    return Explanation(
        feature_names=names,
        score=score,
        label=fitted.label(score),
        prototype=prototype,
        position=look_up(fitted.rows, -1),
        id=None if ids is None else look_up(ids, _NO_ID.get(ids.dtype.kind, 0)),
        distance=distance,
        radius=look_up(fitted.radii, np.nan),
        difference=difference,
        share=share,
        expected=expected,
        _symptoms=symptoms,
        _is_temporal=fitted.temporal,
        outside_conditions=find_outside_conditions(fitted, raw, prototype),
        _quoted=_quote_values(raw[:, :width], novel, categories) if quotes else None,
    )


def find_outside_conditions(
    fitted: Fitted, raw: np.ndarray, prototypes: np.ndarray
) -> np.ndarray | None:
    """Return a mask of the scored rows whose conditions their detector never saw, or None."""
    if not fitted.conditions:
        return None
    outside, n_categories = np.zeros(len(raw), bool), len(fitted.category_names)
    for number, rows in fitted.split_by_detector(prototypes):
        conditions = fitted.detectors[number].preprocessor.conditions
        if conditions is not None:
            outside[rows] = conditions.find_outside(raw[rows], fitted.width, n_categories)
    return outside


def _quote_values(
    values: np.ndarray, novel: np.ndarray, categories: np.ndarray | None
) -> np.ndarray:
    """Spell out what a difference would not tell: categories, blanks and changed constants."""
    quoted, width = np.full(novel.shape, "", object), values.shape[1]
    numbers, changed = quoted[:, :width], novel[:, :width]
    numbers[changed] = [f"{value:.10g}" for value in values[changed].tolist()]
    numbers[np.isnan(values)] = "blank"
    if categories is not None:
        for column, texts in enumerate(categories.T.tolist(), width):
            quoted[:, column] = [text[:MAX_QUOTE_LENGTH] or "blank" for text in texts]
    return quoted
