"""The demo command: both verbs on the Shuttle data that ships with the package."""

import time
from pathlib import Path
from typing import Any

import click

import pdd_stream as ps
from pdd_stream.cli import options as shared
from pdd_stream.cli.printing import count_of, show

DATA = Path(ps.__file__).parent / "data"


@click.command()
@shared.printing
def demo(**options: Any) -> None:
    """Fit and condense real sensor data, and score unseen rows."""
    found = {verb: _trial(verb) for verb in ("condense", "fit")}
    columns = [["", "training rows kept", "false alarms, 1% asked", "anomalies caught", "time"]]
    for verb in ("fit", "condense"):
        counts = (
            ("prototypes", "training_rows"),
            ("false_alarms", "normal_rows"),
            ("detections", "anomalous_rows"),
        )
        shares = [count_of(found[verb][part], found[verb][whole]) for part, whole in counts]
        columns.append([verb, *shares, f"{found[verb]['seconds']:.1f} s"])
    lines = [f"{name:<24}{left:<28}{right}" for name, left, right in zip(*columns, strict=True)]
    title = "Statlog (Shuttle), UCI, CC BY 4.0: learned the normal class, scored the test part."
    note = "The time of condense includes loading the library."
    show(options, found["condense"] | {"fit": found["fit"]}, [title, *lines, note])


def _trial(verb: str) -> dict[str, Any]:
    import h5py

    started = time.perf_counter()
    model = getattr(ps, verb)(ps.open_table(DATA / "shuttle.h5", where={"y": 0}))
    rejected = model.predict(DATA / "shuttle_test.h5") < 0
    seconds = time.perf_counter() - started
    with h5py.File(DATA / "shuttle_test.h5") as file:
        normal = file["y"][:] == 0
    return {
        "training_rows": model.n_training,
        "prototypes": len(model),
        "normal_rows": int(normal.sum()),
        "false_alarms": int(rejected[normal].sum()),
        "anomalous_rows": int((~normal).sum()),
        "detections": int(rejected[~normal].sum()),
        "seconds": seconds,
    }
