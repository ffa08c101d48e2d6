"""The blend score from its definition, in NumPy alone."""

import numpy as np


def blend(points, prototypes, rule):
    """The scores and the expected points."""
    scores, expected = [], []
    for point in np.asarray(points, float):
        distances = np.sqrt(np.cumsum((prototypes - point) ** 2, axis=1)[:, -1])
        nearest = np.argsort(distances, kind="stable")[: rule.neighbours]
        offsets = prototypes[nearest] - point
        costs = rule.ridge * distances[nearest] ** 2 + rule.penalties[nearest]
        from_nearest = (0.3 * distances[nearest[0]]) ** 2
        if not costs.all():
            scores.append(0.0), expected.append(point)
            continue
        weights = np.linalg.solve(offsets @ offsets.T + np.diag(costs), np.ones(len(nearest)))
        weights /= weights.sum()
        residual = weights @ offsets
        misfit = residual @ residual - np.sum((residual @ rule.residual_axes) ** 2)
        cost = rule.cost_weight * weights**2 @ costs
        scores.append(np.sqrt(max(misfit, 0) + cost + from_nearest))
        is_between = from_nearest > residual @ residual
        expected.append(prototypes[nearest[0]] if is_between else point + residual)
    return np.array(scores), np.array(expected)


def scaled(model, rows):
    transform = model._transform
    rows = np.asarray(rows, float)
    return rows if transform.divisor is None else (rows - transform.centre) / transform.divisor


def assert_same_model(found, right):
    for name in ("prototypes", "radii", "rows", "held_out", "threshold", "n_training"):
        np.testing.assert_array_equal(getattr(found, name), getattr(right, name), err_msg=name)
    np.testing.assert_array_equal(found._calibration.scores, right._calibration.scores)
