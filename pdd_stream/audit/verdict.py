"""What `verify` found, and the rule that turns its counts into a pass or a failure."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from pdd_stream.model.order_statistics import chance_of_at_least, order_quantile

CONFIDENCE = 0.99

# A sample condemns a model only if one within its tolerance would look this bad more rarely.
FALSE_FAILURE = 1e-9


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The result of `verify`. It is true exactly when `ok` is.

    Attributes:
        missed_inliers: inliers that score above theta, among the `rows_checked` training rows.
        rejected_rows: all rows among those that score above theta; each had its neighbours counted.
        bad_radii: wrong radii, among the `radii_checked` prototypes.
        bad_prototypes: prototypes that are not the training row they claim; all are checked.
        n_rows, n_training: the input rows and training rows found in the data.
        expected_rows, expected_training: the same, as the model records them.
        tolerance: the share of training rows that may be missed, or None if the model does not
            claim to be complete.
    """

    missed_inliers: int
    rejected_rows: int
    rows_checked: int
    bad_radii: int
    radii_checked: int
    bad_prototypes: int
    n_prototypes: int
    n_rows: int
    n_training: int
    expected_rows: int
    expected_training: int
    tolerance: float | None

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def exhaustive(self) -> bool:
        """Whether every training row and every radius was checked."""
        return self.rows_checked == self.n_training and self.radii_checked == self.n_prototypes

    @property
    def confidence(self) -> float:
        """The confidence with which each of the two bounds below holds."""
        return 1.0 if self.exhaustive else CONFIDENCE

    @property
    def missed_share_at_most(self) -> float:
        """An upper bound on the missed inliers, as a share of all training rows."""
        return _share_bound(self.missed_inliers, self.rows_checked, self.n_training)

    @property
    def bad_radii_share_at_most(self) -> float:
        """An upper bound on the wrong radii, as a share of all prototypes."""
        return _share_bound(self.bad_radii, self.radii_checked, self.n_prototypes)

    @property
    def problems(self) -> list[str]:
        """One sentence for each check that failed."""
        found = []
        if (self.n_rows, self.n_training) != (self.expected_rows, self.expected_training):
            found.append(
                f"The data has {self.n_rows:,} rows, {self.n_training:,} of them for training, but "
                f"the model was made from {self.expected_rows:,} and {self.expected_training:,}; "
                "give the same inputs, in the same order and with the same filters."
            )
        if self.bad_prototypes:
            found.append(
                f"{self.bad_prototypes:,} of {self.n_prototypes:,} prototypes are not the "
                "training rows that they claim to be."
            )
        if self.bad_radii:
            found.append(f"{self.bad_radii:,} of {self.radii_checked:,} radii checked are wrong.")
        if self._misses_too_many():
            found.append(
                f"{self.missed_inliers:,} of {self.rows_checked:,} rows checked are inliers that "
                f"the model rejects, more than its tolerance of {self.tolerance:g} allows."
            )
        return found

    def _misses_too_many(self) -> bool:
        if self.tolerance is None or not self.missed_inliers:
            return False
        if self.missed_inliers / self.n_training > self.tolerance:
            return True
        if self.rows_checked == self.n_training:
            return False
        chance = chance_of_at_least(self.missed_inliers, self.rows_checked, self.tolerance)
        return chance < FALSE_FAILURE

    def summary(self) -> dict[str, Any]:
        """Return the findings as a dict that `json.dumps` accepts."""
        verdict = ("ok", "problems", "exhaustive", "confidence")
        bounds = ("missed_share_at_most", "bad_radii_share_at_most")
        return {name: getattr(self, name) for name in verdict + bounds} | asdict(self)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [
            "The model passed." if self.ok else "The model failed.",
            *self.problems,
            f"Rows checked: {self.rows_checked:,} of {self.n_training:,}; "
            f"missed inliers: {self.missed_inliers:,}.",
            f"Radii checked: {self.radii_checked:,} of {self.n_prototypes:,}; "
            f"wrong: {self.bad_radii:,}.",
        ]
        if not self.exhaustive:
            lines.append(
                f"With {self.confidence:.0%} confidence, missed inliers are at most "
                f"{_percent(self.missed_share_at_most)} of the rows, and wrong radii at most "
                f"{_percent(self.bad_radii_share_at_most)} of the radii."
            )
        if self.tolerance is None:
            lines.append("The model does not claim to accept every inlier, so misses are allowed.")
        return "\n".join(lines)


def _share_bound(found: int, checked: int, total: int) -> float:
    if checked == total:
        return found / max(total, 1)
    return min(order_quantile(found + 1, checked, CONFIDENCE), (found + total - checked) / total)


def _percent(share: float) -> str:
    """Write an upper bound to two digits, rounded up so that it stays a bound."""
    if not share:
        return "0%"
    places = max(1 - math.floor(math.log10(100 * share)), 0)
    return f"{math.ceil(round(100 * share * 10**places, 9)) / 10**places:.{places}f}%"
