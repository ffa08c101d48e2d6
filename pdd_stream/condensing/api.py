"""`condense`: the user's options in, a model out."""

import warnings
from typing import Any

from pdd_stream import __version__
from pdd_stream.condensing.fitting import assemble, choose_prototypes
from pdd_stream.condensing.prototypes import Rule, Task
from pdd_stream.model import Model
from pdd_stream.runtime.budget import DEFAULT_MEMORY
from pdd_stream.runtime.errors import DataWarning, InputError, number_in, whole_number
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.store.rows import TrainingRows, settle
from pdd_stream.store.store import open_store
from pdd_stream.store.transform import Transform
from pdd_stream.tables import as_table


def condense(
    data: Any,
    *,
    k: int | None = None,
    theta: float | None = None,
    false_alarm_rate: float | None = None,
    max_prototypes: int | None = None,
    calibration: Any = "auto",
    method: str = "fcpdd",
    rho: float = 1.0,
    eta: float = 1.0,
    sample_size: int = 100,
    tolerance: float | None = 1e-4,
    prune: bool = True,
    metric: str = "euclidean",
    scale: str | None = None,
    seed: int = 0,
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    workdir: PathLike | None = None,
    client: Any = None,
    progress: ProgressOption = None,
) -> Model:
    """Condense normal rows into a model."""
    rule = Rule(method, rho, eta, sample_size, tolerance, prune, seed)
    k = None if k is None else whole_number("k", k)
    theta = number_in("theta", theta, "[0, inf)")
    transform = Transform(metric)
    with Run(memory, threads, progress, workdir, client) as run:
        table = settle(as_table(data), run)
        if run.workdir.kept:
            run.resume(__version__, table.fingerprint(), k, theta, rule, metric, scale)
        rows = TrainingRows(table, transform)
        store = open_store(rows, run)
        if not store.size:
            raise InputError("The data has no usable rows; check the input and its filters.")
        k = k or min(max(store.size // 1000, 4), 1000, store.size)
        if k > store.size:
            raise InputError(
                f"k is {k:,} but there are only {store.size:,} training rows; lower k."
            )
        task = Task(RadiusFinder(store, k), theta, rule)
        model = assemble(task, choose_prototypes(task), rows, scale=scale, max_prototypes=None)
    if not len(model):
        warnings.warn(
            f"No prototype was found with {k:,} rows within theta = {theta:g}, so the model "
            "rejects everything; raise theta or lower k.",
            DataWarning,
            stacklevel=2,
        )
    return model
