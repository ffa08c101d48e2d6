"""The paper's ROC curve, which fits a new model for every theta."""

from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.metrics import roc_curve
from sklearn.model_selection import KFold
from sklearn.svm import OneClassSVM

import pdd_stream as ps
from pdd_stream.estimators import CNNDD, CPDD, FastCPDD

# As the paper has them: nothing is pruned, and Fast CPDD stops at its first sample without gain.
METHODS = {
    "CPDD": partial(CPDD, prune=False, threads=1),
    "Fast CPDD": partial(FastCPDD, prune=False, tolerance=None, threads=1),
    "CNNDD": partial(CNNDD, threads=1),
}


class Curve(NamedTuple):
    """Shares, by rising `fnr`: normal rows rejected, anomalies rejected, training rows kept."""

    fnr: np.ndarray
    tnr: np.ndarray
    size: np.ndarray

    @property
    def auc(self):
        return np.trapezoid([0, *self.tnr, 1], [0, *self.fnr, 1])

    def at(self, fnr):
        """The true negative rate and the size, between the two nearest points."""
        return np.interp(fnr, self.fnr, self.tnr), np.interp(fnr, self.fnr, self.size)


def ten_folds(rows):
    splits = KFold(10, shuffle=True, random_state=0).split(rows)
    return [(rows[train], rows[test]) for train, test in splits]


def refitted(method, folds, anomalies, points, **options):
    """The curve through `points` values of theta, each a mean over the (train, test) folds."""

    def measure(theta):
        found = []
        for train, test in folds:
            model = METHODS[method](theta=theta, **options).fit(train)
            rejected = model.predict(np.concatenate([test, anomalies])) == -1
            shares = [part.mean() for part in np.split(rejected, [len(test)])]
            found.append([*shares, len(model.support_) / len(train)])
        return np.mean(found, axis=0)

    tests = [ps.knn(train, test, options["k"], threads=1)[0][:, -1] for train, test in folds]
    reach = np.concatenate(tests)
    low, high = np.quantile(reach[reach > 0], 0.05), 2.5 * reach.max()
    measured = {theta: measure(theta) for theta in np.geomspace(low, high, 5)}
    while len(measured) < points:
        # Split the step that leaves the most area in doubt, or that is merely long.
        thetas = sorted(measured)
        fnr, tnr, _ = np.abs(np.diff([measured[theta] for theta in thetas], axis=0)).T
        step = np.argmax(fnr * (tnr + 0.02))
        theta = np.sqrt(thetas[step] * thetas[step + 1])
        if theta in measured:
            break
        measured[theta] = measure(theta)
    return Curve(*np.array(sorted(map(tuple, measured.values()))).T)


def best_svm(folds, anomalies):
    """The curve of OneClassSVM's scores, at the gamma with the best AUC, as the paper picks it."""
    curves, usual = [], 1 / folds[0][0].var(axis=0).sum()
    for gamma in usual * 4.0 ** np.arange(-2, 4):
        normal, anomalous, sizes = [], [], []
        for train, test in folds:
            model = OneClassSVM(gamma=gamma, nu=0.1).fit(train)
            normal.append(-model.decision_function(test))
            anomalous.append(-model.decision_function(anomalies))
            sizes.append(len(model.support_) / len(train))
        normal, anomalous = np.concatenate(normal), np.concatenate(anomalous)
        labels = np.repeat([0, 1], [len(normal), len(anomalous)])
        fnr, tnr, _ = roc_curve(labels, np.concatenate([normal, anomalous]))
        curves.append(Curve(fnr, tnr, np.full(len(fnr), np.mean(sizes))))
    return max(curves, key=lambda curve: curve.auc)
