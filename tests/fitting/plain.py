"""The blend score from its definition, in NumPy alone, and helpers for any model."""

import numpy as np

from pdd_stream.model.fitted import as_fitted


def blend(points, prototypes, rule):
    """The scores and the expected points."""
    scores, expected = [], []
    for point in np.asarray(points, float):
        distances = np.sqrt(np.cumsum((prototypes - point) ** 2, axis=1)[:, -1])
        nearest = np.argsort(distances, kind="stable")[: rule.neighbours]
        offsets = prototypes[nearest] - point
        costs = rule.ridge * distances[nearest] ** 2 + rule.penalties[nearest]
        from_nearest = (rule.nearest_weight * distances[nearest[0]]) ** 2
        if costs.all():
            weights = np.linalg.solve(offsets @ offsets.T + np.diag(costs), np.ones(len(nearest)))
        else:
            weights = 1.0 * (costs == 0)
        weights /= weights.sum()
        residual = weights @ offsets
        misfit = residual @ residual - np.sum((residual @ rule.residual_axes) ** 2)
        cost = rule.cost_weight * weights**2 @ costs
        square = max(misfit, 0) + cost + from_nearest
        if rule.remoteness is not None and square < rule.ceiling and rule.remoteness[nearest[0]]:
            square += 1 / (1 / rule.remoteness[nearest[0]] + 1 / (rule.ceiling - square))
        is_between = from_nearest > residual @ residual
        expected.append(prototypes[nearest[0]].copy() if is_between else point + residual)
        for column, low, high in [] if rule.gaps is None else rule.gaps.T.tolist():
            column = int(column)
            if low < point[column] < high:
                depth = min(point[column] - low, high - point[column])
                square += rule.gap_weight * (depth if high - low == np.inf else 2 * depth) ** 2
                expected[-1][column] = prototypes[nearest[0], column]
        scores.append(np.sqrt(square))
    return np.array(scores), np.array(expected)


def rejected(model, rows):
    return np.mean(model.predict(rows) == -1)


def scaled(model, rows):
    transform = as_fitted(model).transform
    rows = np.asarray(rows, float)
    return rows if transform.divisor is None else (rows - transform.centre) / transform.divisor


def assert_same_model(found, right):
    for name in ("prototypes", "radii", "rows", "held_out", "threshold", "n_training"):
        np.testing.assert_array_equal(getattr(found, name), getattr(right, name), err_msg=name)
    np.testing.assert_array_equal(
        as_fitted(found).calibration.scores, as_fitted(right).calibration.scores
    )
