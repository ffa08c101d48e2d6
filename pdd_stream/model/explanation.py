"""Why a row scored as it did: what was expected, and what each column adds to the distance."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.runtime.errors import whole_number


class Reasons(NamedTuple):
    """The columns with the largest shares, largest first, as arrays of shape (rows, count).

    Where fewer columns have a share, the rest have name "" and NaN for the numbers. A category, a
    gap, or a change in a constant is named with its value, as in "protocol=gre" or "heat=blank".
    """

    name: np.ndarray
    difference: np.ndarray
    share: np.ndarray


@dataclass(frozen=True, eq=False)
class Explanation:
    """For each row, the normal row that it was measured against, and how the two differ.

    `expected` (rows, columns) is that row in original units: the deciding prototype under the ball
    rule, where the score is `distance + radius`, and else a blend of the nearest prototypes.
    `difference` is the row minus it. `share` is each column's part of the distance, after scaling;
    a row of shares sums to 1, or to 0 at distance 0. Categories come after the numbers, and have
    only a share.

    `prototype` indexes the model's prototypes; `position` and `id` locate that prototype in the
    training data (`id` is None without an index column).

    A skipped row, and any row under an empty model, has prototype and position -1 and NaN for
    the other numbers that describe the prototype.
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
    # The value that a reason should quote, or "". None if the model never quotes one.
    _quoted: np.ndarray | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.score)

    def top(self, count: int = 3) -> Reasons:
        """Return each row's `count` largest shares; ties go to the earlier column."""
        columns = np.argsort(-self.share, axis=1, kind="stable")[:, : whole_number("count", count)]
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
        shown = min(len(self), 20)
        reasons = replace(self, **{name: array[:shown] for name, array in _arrays(self)}).top()
        lines = [self._line(row, reasons) for row in range(shown)]
        return "\n".join(lines + [f"and {len(self) - shown:,} more rows"] * (len(self) > shown))

    def _line(self, row: int, reasons: Reasons) -> str:
        if self.prototype[row] < 0:
            return "rejected: the model has no prototypes" if self.label[row] else "skipped"
        verdict = "accepted" if self.label[row] > 0 else "rejected"
        source = f"row {self.position[row]}" + ("" if self.id is None else f" ({self.id[row]})")
        parts = [
            f"{name}{'' if np.isnan(difference) else f' {difference:+.4g}'} ({share:.0%})"
            for name, difference, share in zip(*(array[row] for array in reasons), strict=True)
            if share > 0
        ]
        detail = ", ".join(parts) or "no difference"
        return f"{verdict}, score {self.score[row]:.4g}, against training {source}: {detail}"


def joined(parts: list[Explanation]) -> Explanation:
    """Put the explanations of consecutive chunks together."""
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name, _ in _arrays(parts[0])
    }
    return replace(parts[0], **arrays)


def _arrays(explanation: Explanation) -> list[tuple[str, Any]]:
    found = [(one.name, getattr(explanation, one.name)) for one in fields(Explanation)]
    return [(name, value) for name, value in found if isinstance(value, np.ndarray)]
