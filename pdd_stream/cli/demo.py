"""The demo command: the whole job on the Shuttle data that ships with the package."""

import time
from pathlib import Path
from typing import Any

import click

import pdd_stream as ps
from pdd_stream.cli import options as shared
from pdd_stream.cli.printing import aligned, count_of, percent, show

DATA = Path(ps.__file__).parent / "data"


@click.command()
@shared.printing
def demo(**options: Any) -> None:
    """Condense real sensor data and score unseen rows."""
    import h5py

    started = time.perf_counter()
    model = ps.condense(ps.open_table(DATA / "shuttle.h5", where={"y": 0}))
    rejected = model.predict(DATA / "shuttle_test.h5") < 0
    seconds = time.perf_counter() - started
    with h5py.File(DATA / "shuttle_test.h5") as file:
        normal = file["y"][:] == 0

    result = {
        "training_rows": model.n_training,
        "prototypes": len(model),
        "normal_rows": int(normal.sum()),
        "false_alarms": int(rejected[normal].sum()),
        "anomalous_rows": int((~normal).sum()),
        "detections": int(rejected[~normal].sum()),
        "seconds": seconds,
    }
    false_alarms = count_of(int(rejected[normal].sum()), int(normal.sum()))
    facts = {
        "model size": count_of(len(model), model.n_training) + " training rows kept as prototypes",
        "false alarms": f"{false_alarms} unseen normal rows, "
        f"with the threshold set for {percent(model.false_alarm_rate or 0)}",
        "detections": count_of(int(rejected[~normal].sum()), int((~normal).sum()))
        + " rows of the other classes",
        "time": f"{seconds:.1f} s to load the library, condense and score",
    }
    title = "Statlog (Shuttle), UCI, CC BY 4.0: condensed the normal class, scored the test part."
    show(options, result, [title, *aligned(facts)])
