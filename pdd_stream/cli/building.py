"""The commands that learn from normal rows: fit, condense, update, export, coreset and demo."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import Argument, Option

import pdd_stream as ps
from pdd_stream.cli.command import Arguments, Result, command
from pdd_stream.cli.options import (
    INPUTS,
    MODEL,
    PRINTING,
    READING,
    RESOURCES,
    SCRATCH,
    output_option,
    parse_size,
)
from pdd_stream.cli.printing import count_of, describe_model
from pdd_stream.runtime.defaults import (
    DEFAULT_MEMORY,
    DEFAULT_RATE,
    DEFAULT_SAMPLE_SIZE,
    DEFAULT_TOLERANCE,
    FIT_METRICS,
    HOLD_OUTS,
    METHODS,
    METRIC_ALIASES,
    METRICS,
    SCALES,
)

if TYPE_CHECKING:
    from pdd_stream.tables import TableReader

DEMO_DATA = Path(ps.__file__).parent / "data"


def _parse_tolerance(text: str) -> float | None:
    return None if text.lower() == "none" else click.FLOAT(text)


def _distance_options(metrics: Sequence[str], default_scale: str) -> tuple[Option, ...]:
    return (
        Option(
            ["--metric"],
            type=click.Choice([*metrics, *METRIC_ALIASES]),
            help="[default: euclidean]",
        ),
        Option(
            ["--scale"],
            type=click.Choice([*SCALES, "none"]),
            callback=lambda context, option, scale: None if scale == "none" else scale,
            help=f"Scale the columns; none keeps their units.  [default: {default_scale}]",
        ),
        Option(["--seed"], type=int, metavar="N", help="[default: 0]"),
    )


MODEL_OUTPUT = output_option("The model file to write.")
SHARED_OPTIONS = (*READING, *RESOURCES, *SCRATCH, *PRINTING)
CALIBRATION_OPTIONS = (
    Option(
        ["--false-alarm-rate"],
        type=float,
        help=f"The share of new normal rows that may be rejected.  [default: {DEFAULT_RATE}]",
    ),
    Option(
        ["--max-prototypes"],
        metavar="N",
        type=parse_size,
        help="A ceiling on the model's size: a count, or a share of the rows below 1.",
    ),
    Option(
        ["--calibration"],
        metavar="|".join([*HOLD_OUTS, "FILE"]),
        help="How to hold rows out, or a file or quoted glob of other normal rows.  "
        "[default: auto]",
    ),
)
FIT_OPTIONS = (
    *CALIBRATION_OPTIONS,
    *_distance_options(FIT_METRICS, "auto"),
    Option(
        ["--contamination"],
        type=float,
        metavar="SHARE",
        help="The share of the training rows that may be anomalies.  [default: 0]",
    ),
    Option(
        ["--rolling"],
        type=int,
        metavar="N",
        help="Add each column's mean and deviation over N rows.",
    ),
    Option(["--per-group"], is_flag=True, help="A detector and a threshold for each --group."),
)
CONDENSE_OPTIONS = (
    *CALIBRATION_OPTIONS,
    *_distance_options(METRICS, "auto, but none with --theta"),
    Option(
        ["-k", "--k"],
        type=int,
        metavar="N",
        help="The smallest group of rows that counts as normal.  [default: from the row count]",
    ),
    Option(["--theta"], type=float, help="A fixed radius, instead of calibrating."),
    Option(["--method"], type=click.Choice(METHODS), help="[default: fcpdd]"),
    Option(["--rho"], type=float, help="Cover rows within rho times theta.  [default: 1]"),
    Option(["--eta"], type=float, help="Below 1, stop before all is covered.  [default: 1]"),
    Option(
        ["--sample-size"],
        type=int,
        metavar="N",
        help=f"Candidates a round.  [default: {DEFAULT_SAMPLE_SIZE}]",
    ),
    Option(
        ["--tolerance"],
        metavar="SHARE|none",
        type=_parse_tolerance,
        help="The share of rows that may be rejected inliers; 0 decides every row, and none is the "
        f"paper's stopping rule.  [default: {DEFAULT_TOLERANCE}]",
    ),
    Option(["--prune/--no-prune"], help="Drop redundant prototypes.  [default: prune]"),
)
CORESET_OPTIONS = (
    Option(
        ["--size"],
        metavar="N",
        required=True,
        type=parse_size,
        help="How many rows to choose: a count, or a share of the rows below 1.",
    ),
    *_distance_options(METRICS, "auto"),
)


@command(INPUTS, MODEL_OUTPUT, *FIT_OPTIONS, *SHARED_OPTIONS)
def fit(arguments: Arguments) -> Result:
    """Make the model that detects best from files of normal rows."""
    table = arguments.open(arguments["inputs"], with_categories=True)
    return _make_model(ps.fit, table, FIT_OPTIONS, arguments)


@command(INPUTS, MODEL_OUTPUT, *CONDENSE_OPTIONS, *SHARED_OPTIONS)
def condense(arguments: Arguments) -> Result:
    """Make a cover with guarantees from files of normal rows."""
    table = arguments.open(arguments["inputs"])
    return _make_model(ps.condense, table, CONDENSE_OPTIONS, arguments)


@command(
    MODEL,
    Argument(["inputs"], metavar="NEW...", nargs=-1, required=True),
    output_option("The model file to write; it may be MODEL itself."),
    Option(
        ["--previous"],
        metavar="FILE",
        multiple=True,
        help="What MODEL was made from, in order: repeat the option, or give a glob in quotes. "
        "A model from fit needs it; any other may then reject inliers among the old rows.",
    ),
    *SHARED_OPTIONS,
)
def update(arguments: Arguments) -> Result:
    """Add new normal rows to a model."""
    new = arguments.open(arguments["inputs"])
    old = arguments.open(arguments["previous"]) if "previous" in arguments else None
    return _save_model(arguments, ps.update, arguments.model, new, old)


@command(MODEL, INPUTS, output_option("The HDF5 file to write."), *READING, *RESOURCES, *PRINTING)
def export(arguments: Arguments) -> Result:
    """Write the prototypes as a weighted data set.

    Each prototype's weight is the number of INPUT rows whose score it gives.
    """
    model, table = arguments.model, arguments.open(arguments["inputs"])
    output = arguments.check_output()
    model.export(output, table, **arguments.resources())
    record = {"output": output, "prototypes": len(model)}
    return Result(record, [f"Wrote {len(model):,} weighted prototypes to {output}."])


@command(
    INPUTS,
    output_option("The chosen rows and their weights; the name ends in .h5, .csv or .parquet."),
    *CORESET_OPTIONS,
    *SHARED_OPTIONS,
)
def coreset(arguments: Arguments) -> Result:
    """Choose rows that stand for all the others.

    Each one's weight is the number of rows to which it is the nearest.
    """
    from pdd_stream.results import check_format, write_coreset
    from pdd_stream.runtime.memory import parse_memory

    check_format(arguments["output"])
    table = arguments.open(arguments["inputs"])
    output = arguments.check_output()
    positions, weights = arguments.run(ps.coreset, table, **arguments.keywords(*CORESET_OPTIONS))
    memory = parse_memory(arguments.get("memory", DEFAULT_MEMORY))
    write_coreset(table, positions, weights, output, memory)
    seconds, rows = arguments.seconds, int(weights.sum())
    record = {"output": output, "seconds": seconds, "size": len(positions), "rows": rows}
    line = f"Wrote {count_of(len(positions), rows)} rows to {output} in {seconds:.1f} s."
    return Result(record, [line])


@command(*PRINTING)
def demo(arguments: Arguments) -> Result:
    """Fit and condense real sensor data, and score unseen rows."""
    found = {"condense": _run_demo(ps.condense), "fit": _run_demo(ps.fit)}
    counts = [
        ("prototypes", "training_rows"),
        ("false_alarms", "normal_rows"),
        ("detections", "anomalous_rows"),
    ]
    columns = [["", "training rows kept", "false alarms, 1% asked", "anomalies caught", "time"]]
    for verb in ("fit", "condense"):
        shares = [count_of(found[verb][part], found[verb][whole]) for part, whole in counts]
        columns.append([verb, *shares, f"{found[verb]['seconds']:.1f} s"])
    lines = [f"{name:<24}{left:<28}{right}" for name, left, right in zip(*columns, strict=True)]
    title = "Statlog (Shuttle), UCI, CC BY 4.0: learned the normal class, scored the test part."
    note = "The time of condense includes loading the library."
    return Result(found["condense"] | {"fit": found["fit"]}, [title, *lines, note])


def _make_model(
    verb: Callable[..., ps.Model],
    table: TableReader,
    options: Sequence[Option],
    arguments: Arguments,
) -> Result:
    settings = arguments.keywords(*options)
    if settings.get("calibration", "auto") not in HOLD_OUTS:
        settings["calibration"] = arguments.open([settings["calibration"]], table.spec)
    return _save_model(arguments, verb, table, **settings)


def _save_model(
    arguments: Arguments, verb: Callable[..., ps.Model], *inputs: Any, **settings: Any
) -> Result:
    """Check the output, make a model with `verb`, save it and describe it."""
    from pdd_stream.model.storage import check_model_name

    check_model_name(arguments["output"])
    output = arguments.check_output(may_be_model=True)
    model = arguments.run(verb, *inputs, **settings)
    model.save(output)
    summary, seconds = model.summary(), arguments.seconds
    lines = [f"Wrote {output} in {seconds:.1f} s.", *describe_model(summary)]
    return Result({"output": output, "seconds": seconds, **summary}, lines)


def _run_demo(verb: Callable[..., ps.Model]) -> dict[str, Any]:
    import h5py

    started = time.perf_counter()
    model = verb(ps.open_table(DEMO_DATA / "shuttle.h5", where={"y": 0}))
    rejected = model.predict(DEMO_DATA / "shuttle_test.h5") < 0
    seconds = time.perf_counter() - started
    with h5py.File(DEMO_DATA / "shuttle_test.h5") as file:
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
