"""`fit`: the user's options in, a detector out."""

from dataclasses import asdict, replace
from typing import Any

from pdd_stream.fitting.building import build
from pdd_stream.model import Model
from pdd_stream.model.calibrating import calibrated_on
from pdd_stream.model.reading import table_for
from pdd_stream.preparing.doubts import tell_of_zero_threshold
from pdd_stream.preparing.requests import FitRequest
from pdd_stream.preparing.training import open_calibration
from pdd_stream.runtime.disk.files import PathLike
from pdd_stream.runtime.options import DEFAULT_MEMORY, DEFAULT_RATE
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.tables import Table, open_mixed


def fit(
    data: Any,
    *,
    false_alarm_rate: float = DEFAULT_RATE,
    max_prototypes: float | None = None,
    contamination: float = 0.0,
    scale: str | None = "auto",
    metric: str = "euclidean",
    rolling: int | None = None,
    per_group: bool = False,
    calibration: Any = "auto",
    seed: int = 0,
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    workdir: PathLike | None = None,
    client: Any = None,
    progress: ProgressOption = None,
) -> Model:
    """Learn what normal rows look like, and return the model that best tells novel ones from them.

    The model keeps typical rows and rare ones, and scores a row by its distance from a blend of
    the nearest. Text columns count as categories, and gaps are part of what is normal. A category,
    a gap or a change that training never showed is novel by itself.

    Args:
        data: A Table, or anything that `open_table` takes. It may be larger than memory.
        false_alarm_rate: The share of new normal rows that may be rejected.
        max_prototypes: The most rows to keep, as a count or a share below 1. By default 2% of
            them, within 1,000 to 16,384.
        contamination: The share of the training rows that may be anomalies. Remote rows are then
            not learned, and the false alarms lie between the rate and the rate plus this.
        scale: "auto" divides a column by its deviation, or by a quarter of its range if that is
            more, and leaves angles alone. Or "standard", "robust", "minmax" or None.
        metric: "euclidean", or "angular", also spelt "cosine".
        rolling: Add each column's mean and deviation over this many rows of the same group.
        per_group: Give each of the table's groups a detector and a threshold of its own. Scores
            are divided by that threshold. Small and unseen groups use a pooled detector.
        calibration: "random" holds out single rows, and "blocks" long runs of them, as rows in
            time order need. "auto" picks one by comparing neighbouring rows. A table of under
            10,000 rows is cross-fitted in five such folds instead. Anything else is opened as
            separate normal data, on which the threshold is then set.
        seed: The same rows, options, seed and `memory` always give the same model.
        memory: The most that the call adds to the process, beside the model, such as "512MB".
        threads: All available cores by default.
        workdir: A folder for checkpoints. The same call resumes from it.
        client: A dask.distributed Client whose workers see the input and the workdir.
        progress: True to report on stderr, or a function that receives each event.

    Warns:
        DataWarning: A column was left out, is blank, only rises or falls, or has a filler such as
            -9999; or there are too few rows for the rate.
    """
    request = FitRequest(
        false_alarm_rate=false_alarm_rate,
        max_prototypes=max_prototypes,
        contamination=contamination,
        scale=scale,
        metric=metric,
        rolling=rolling,
        per_group=per_group,
        calibration=calibration,
        seed=seed,
    )
    with Run(memory, threads, progress, workdir, client) as run:
        return fit_tables([open_mixed(data)], request, calibration, run)


def fit_tables(tables: list[Table], request: FitRequest, calibration: Any, run: Run) -> Model:
    separate = None
    if request.calibration == "separate":
        separate = open_calibration(calibration, tables[0], request.outline)
    # The pooled detector, and groups that the separate rows lack, need thresholds of their own.
    own_first = request.per_group and separate is not None
    model = build(tables, replace(request, calibration="auto") if own_first else request, run)
    if separate is not None:
        limits = (run.memory, run.threads, run.progress)
        model = calibrated_on(model, table_for(model, separate), request.rate, *limits)
        if not request.per_group:
            model = model.changed(detectors=(model.detectors[0].novel_beyond(model.threshold),))
    tell_of_zero_threshold(model, run.progress)
    return model.changed(settings=asdict(request), stats=model.stats | run.stats())
