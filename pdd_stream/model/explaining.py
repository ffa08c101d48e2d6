"""Explaining rows that have been scored, whichever detector scored them."""

import numpy as np

from pdd_stream.features.codes import rows_by_number
from pdd_stream.model.explanation import Explanation
from pdd_stream.model.fitted import Fitted

LONGEST_QUOTE = 100
_NO_ID = {"U": "", "T": "", "S": b"", "M": "NaT", "m": "NaT", "f": np.nan, "O": None}


def explain_rows(
    model: Fitted,
    cells: np.ndarray,
    score: np.ndarray,
    prototype: np.ndarray,
    categories: np.ndarray | None = None,
) -> Explanation:
    """`categories` is the rows' text, which reasons quote."""
    names, width, known = model.column_names, model.width, prototype >= 0
    expected, difference, share = (np.full((len(score), len(names)), np.nan) for _ in range(3))
    distance, novel = np.full(len(score), np.nan), np.zeros(share.shape, bool)
    for number, rows in rows_by_number(model.detector_of(prototype)):
        if number >= 0:
            own = prototype[rows] - model.firsts[number]
            found = model.detectors[number].compare(cells[rows], own)
            expected[rows, :width], difference[rows, :width] = found.expected, found.difference
            distance[rows], share[rows], novel[rows] = found.distance, found.share, found.novel

    def of_prototypes(values: np.ndarray, fill: object) -> np.ndarray:
        found = np.full(len(known), fill, values.dtype)
        found[known] = values[prototype[known]]
        return found

    ids, plain = model.ids, model.features.encoding is None
    return Explanation(
        feature_names=names,
        score=score,
        label=model.label(score),
        prototype=prototype,
        position=of_prototypes(model.rows, -1),
        id=None if ids is None else of_prototypes(ids, _NO_ID.get(ids.dtype.kind, 0)),
        distance=distance,
        radius=of_prototypes(model.radii, np.nan),
        difference=difference,
        share=share,
        expected=expected,
        _quoted=None if plain else _quotes(cells[:, :width], novel, categories),
    )


def _quotes(values: np.ndarray, novel: np.ndarray, categories: np.ndarray | None) -> np.ndarray:
    """The values that a difference would not tell: categories, gaps and changed constants."""
    quoted, width = np.full(novel.shape, "", object), values.shape[1]
    numbers, changed = quoted[:, :width], novel[:, :width]
    numbers[changed] = [f"{value:.10g}" for value in values[changed].tolist()]
    numbers[np.isnan(values)] = "blank"
    if categories is not None:
        for column, texts in enumerate(categories.T.tolist(), width):
            quoted[:, column] = [text[:LONGEST_QUOTE] or "blank" for text in texts]
    return quoted
