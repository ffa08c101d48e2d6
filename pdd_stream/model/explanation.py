"""Why a row scored as it did: its deciding prototype, and what each column adds to the distance."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pdd_stream.runtime.errors import whole_number

if TYPE_CHECKING:
    from pdd_stream.model.model import Model


class Reasons(NamedTuple):
    """The columns with the largest shares, largest first, as arrays of shape (rows, count).

    Where fewer columns have a share, the rest have name "" and NaN for the numbers.
    """

    name: np.ndarray
    difference: np.ndarray
    share: np.ndarray


@dataclass(frozen=True, eq=False)
class Explanation:
    """For each row, the prototype that gives its score, which is `distance + radius`.

    `prototype` indexes the model's prototypes; `position` and `id` locate that prototype in the
    training data (`id` is None without an index column). `difference` (rows, width) is the row
    minus the prototype in original units. `share` (rows, width) is each column's part of the
    distance, after scaling; a row of shares sums to 1, or to 0 at distance 0.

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

    def __len__(self) -> int:
        return len(self.score)

    def top(self, count: int = 3) -> Reasons:
        """Return each row's `count` largest shares; ties go to the earlier column."""
        columns = np.argsort(-self.share, axis=1, kind="stable")[:, : whole_number("count", count)]
        share = np.take_along_axis(self.share, columns, axis=1)
        difference = np.take_along_axis(self.difference, columns, axis=1)
        real = share > 0
        return Reasons(
            np.where(real, np.array(self.feature_names)[columns], ""),
            np.where(real, difference, np.nan),
            np.where(real, share, np.nan),
        )

    def __str__(self) -> str:
        shown = min(len(self), 20)
        reasons = replace(self, share=self.share[:shown], difference=self.difference[:shown]).top()
        lines = [self._line(row, reasons) for row in range(shown)]
        return "\n".join(lines + [f"and {len(self) - shown:,} more rows"] * (len(self) > shown))

    def _line(self, row: int, reasons: Reasons) -> str:
        if self.prototype[row] < 0:
            return "rejected: the model has no prototypes" if self.label[row] else "skipped"
        verdict = "accepted" if self.label[row] > 0 else "rejected"
        source = f"row {self.position[row]}" + ("" if self.id is None else f" ({self.id[row]})")
        parts = [
            f"{name} {difference:+.4g} ({share:.0%})"
            for name, difference, share in zip(*(array[row] for array in reasons), strict=True)
            if share > 0
        ]
        detail = ", ".join(parts) or "no difference"
        return f"{verdict}, score {self.score[row]:.4g}, against training {source}: {detail}"


def column_names(model: Model) -> list[str]:
    """Return the model's feature names, or "column 0" and so on if it has none."""
    return model.feature_names or [f"column {number}" for number in range(model.width)]


def explain_rows(
    model: Model, values: np.ndarray, score: np.ndarray, prototype: np.ndarray
) -> Explanation:
    """Explain rows that have been scored already."""
    known = prototype >= 0
    rows, chosen = values[known], prototype[known]
    nearest = model.prototypes[chosen]
    transform = model.transform
    gaps = np.subtract(transform.apply(rows), transform.apply(nearest), dtype=np.float64)
    distance, share = _distance_and_shares(np.abs(gaps, out=gaps), transform.metric)

    def spread(found: np.ndarray, fill: object) -> np.ndarray:
        if len(found) == len(known):
            return found
        whole = np.full((len(known), *found.shape[1:]), fill, found.dtype)
        whole[known] = found
        return whole

    ids = model.ids
    return Explanation(
        feature_names=column_names(model),
        score=score,
        label=model._label(score),
        prototype=prototype,
        position=spread(model.rows[chosen], -1),
        id=None if ids is None else spread(ids[chosen], _NO_ID.get(ids.dtype.kind, 0)),
        distance=spread(distance, np.nan),
        radius=spread(model.radii[chosen], np.nan),
        difference=spread(np.subtract(rows, nearest, dtype=np.float64), np.nan),
        share=spread(share, np.nan),
    )


_NO_ID = {"U": "", "S": b"", "M": "NaT", "m": "NaT", "f": np.nan}


def _distance_and_shares(gaps: np.ndarray, metric: str) -> tuple[np.ndarray, np.ndarray]:
    if metric == "chebyshev":
        distance = gaps.max(axis=1)
        parts = (gaps == distance[:, None]).astype(np.float64)
        total = parts.sum(axis=1)
    else:
        parts = gaps if metric == "manhattan" else np.square(gaps)
        # A running sum keeps column order, so that distance + radius is the score to the bit.
        total = np.cumsum(parts, axis=1)[:, -1].copy()
        distance = total if metric == "manhattan" else np.sqrt(total)
    share = np.divide(parts, total[:, None], out=np.zeros_like(parts), where=distance[:, None] > 0)
    return distance, share


def joined(parts: list[Explanation]) -> Explanation:
    """Put the explanations of consecutive chunks together."""
    arrays: dict[str, Any] = {
        one.name: np.concatenate([getattr(part, one.name) for part in parts])
        for one in fields(Explanation)
        if isinstance(getattr(parts[0], one.name), np.ndarray)
    }
    return replace(parts[0], **arrays)
