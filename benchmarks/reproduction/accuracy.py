"""Sections 6.1 to 6.4: accuracy and model size."""

import numpy as np
import workloads

from reproduction.curves import best_svm, refitted, ten_folds
from reproduction.figures import COLOURS, panels, save, table

SETTINGS = [(1, 1), (0.9, 1), (1, 0.95), (0.9, 0.95)]  # rho, eta
# The paper's AUC for CPDD at each of those settings, and then for CNNDD.
PAPER_AUC = {
    "segmentation": [0.997, 0.996, 0.989, 0.990, 0.998],
    "ionosphere": [0.970, 0.972, 0.956, 0.967, 0.967],
    "satellite": [0.986, 0.989, 0.981, 0.987, 0.992],
    "isolet": [0.978, 0.979, 0.975, 0.976, 0.990],
}
# The points of its Figure 7 that it quotes: (FNR, TNR, size) for CPDD, and for CNNDD.
PAPER_POINTS = {
    "segmentation": [(0.024, 0.997, 0.054), (0.027, 0.983, 0.158)],
    "ionosphere": [(0.031, 0.869, 0.064), (0.045, 0.862, 0.277)],
    "satellite": [(0.041, 0.952, 0.042), (0.027, 0.943, 0.106)],
    "isolet": [(0.079, 0.909, 0.023), (0.012, 0.902, 0.097)],
}
PAIR = ("CPDD", "CNNDD")


def folds_and_anomalies(name):
    rows, normal = workloads.labelled(name)
    anomalies = rows[~normal]
    if name == "isolet":  # the paper does not say which 240 it took
        anomalies = np.random.default_rng(0).choice(anomalies, 240, replace=False)
    return ten_folds(rows[normal].astype(float)), anomalies.astype(float)


def auc_table():
    aucs, points, svms = [], [], []
    figure, axes = panels(2, len(PAPER_AUC))
    for (name, paper), (top, bottom) in zip(PAPER_AUC.items(), axes.T, strict=True):
        data = folds_and_anomalies(name)
        curves = [refitted("CPDD", *data, 18, k=4, rho=rho, eta=eta) for rho, eta in SETTINGS]
        curves.append(refitted("CNNDD", *data, 18, k=4))
        aucs.append([name, *(f"{p:.3f} / {c.auc:.3f}" for p, c in zip(paper, curves, strict=True))])
        shown = {"CPDD": curves[0], "CNNDD": curves[-1], "OneClassSVM": best_svm(*data)}
        for method, (fnr, *printed) in zip(PAIR, PAPER_POINTS[name], strict=True):
            pairs = zip(printed, shown[method].at(fnr), strict=True)
            points.append([name, method, f"{fnr:.1%}", *(f"{p:.1%} / {o:.1%}" for p, o in pairs)])
            for panel, value in zip((top, bottom), printed, strict=True):
                panel.plot(fnr, value, "*", color=COLOURS[method], markersize=9)
        svm = shown["OneClassSVM"]
        svms.append([name, f"{svm.auc:.3f}", f"{svm.size[0]:.0%}"])
        for method, curve in shown.items():
            top.plot(curve.fnr, curve.tnr, color=COLOURS[method], label=method)
            bottom.plot(curve.fnr, curve.size, color=COLOURS[method])
        top.set(title=name, xlim=(0, 0.3), ylim=(0.5, 1.02))
        bottom.set(xlabel="normal rows rejected", xlim=(0, 0.3), ylim=(0, 0.8))
    axes[0, 0].set(ylabel="anomalies rejected")
    axes[1, 0].set(ylabel="rows kept")
    axes[0, 0].legend(frameon=False)
    save(figure, "roc")
    settings = [f"CPDD, ρ = {rho}, η = {eta}" for rho, eta in SETTINGS]
    return "\n\n".join(
        [
            table(["AUC, paper / ours", *settings, "CNNDD"], aucs),
            table(["Data", "Method", "At FNR", "TNR, paper / ours", "Size, paper / ours"], points),
            table(["OneClassSVM, ours", "AUC", "Support vectors"], svms),
        ]
    )


def size_against_k():
    ks, rows = [1, 2, 4, 8, 16, 32], []
    figure, axes = panels(1, len(PAPER_AUC))
    for name, panel in zip(PAPER_AUC, axes, strict=True):
        folds, anomalies = folds_and_anomalies(name)
        for method in PAIR:
            curves = [refitted(method, folds[:3], anomalies[::4], 12, k=k) for k in ks]
            sizes = [curve.at(0.1)[1] for curve in curves]
            rows.append([name, method, *(f"{size:.1%}" for size in sizes)])
            panel.plot(ks, sizes, "o-", color=COLOURS[method], label=method)
        panel.set(title=name, xlabel="k", xscale="log", ylim=(0, 1.05))
        panel.set_xticks(ks, ks)
        panel.minorticks_off()
    axes[0].set(ylabel="rows kept")
    axes[0].legend(frameon=False)
    save(figure, "size")
    return table(["Data", "Method", *(f"k = {k}" for k in ks)], rows)


def noise():
    rows, normal = workloads.labelled("shuttle")
    rng = np.random.default_rng(0)
    train, test = np.split(rng.permutation(rows[normal]), 2)
    train = rng.permutation(np.concatenate([train, rng.choice(rows[~normal], 850, replace=False)]))
    figure, axes = panels(1, 3)
    results = []
    for k, panel in zip((1, 8, 32), axes, strict=True):
        for method in PAIR:
            curve = refitted(method, [(train, test)], rows[~normal], 14, k=k)
            results.append([k, method, f"{curve.auc:.3f}", *(f"{v:.1%}" for v in curve.at(0.1))])
            panel.plot(curve.fnr, curve.tnr, color=COLOURS[method], label=method)
            panel.plot(curve.fnr, curve.size, "--", color=COLOURS[method])
        panel.set(title=f"k = {k}", xlabel="normal rows rejected", xlim=(0, 0.4), ylim=(0, 1))
    axes[0].set(ylabel="anomalies rejected (solid)\nrows kept (dashed)")
    axes[0].legend(frameon=False)
    save(figure, "noise")
    return table(["k", "Method", "AUC", "TNR at FNR 10%", "Size at FNR 10%"], results)


def arcene():
    rows, normal = workloads.labelled("arcene")
    first, second = np.split(rows[normal].astype(float), 2)
    data = [(first, second), (second, first)], rows[~normal].astype(float)
    return table(
        ["AUC", "Paper", "Ours"],
        [
            ["CPDD, k = 1", 0.812, f"{refitted('CPDD', *data, 30, k=1).auc:.3f}"],
            ["One-class SVM", "0.615; CVDD 0.778", f"{best_svm(*data).auc:.3f}"],
        ],
    )
