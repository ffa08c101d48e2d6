"""The commands that learn from normal rows: fit, condense and update; also demo and compile."""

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
    SEED,
    columns_option,
    distance_options,
    output_option,
    parse_path,
    parse_size,
)
from pdd_stream.cli.printing import count_of, describe_model
from pdd_stream.runtime.parameters import (
    DEFAULT_RATE,
    DEFAULT_SAMPLE_SIZE,
    DEFAULT_TOLERANCE,
    FIT_METRICS,
    HOLD_OUTS,
    METHODS,
    METRICS,
)

if TYPE_CHECKING:
    from pdd_stream.tables import TableReader

DEMO_DATA = Path(ps.__file__).parent / "data"


def _parse_tolerance(text: str) -> float | None:
    return None if text.lower() == "none" else click.FLOAT(text)


MODEL_OUTPUT = output_option("The model file to write, such as model.h5.")
SHARED_OPTIONS = (*READING, *RESOURCES, *SCRATCH, *PRINTING)
CALIBRATION_OPTIONS = (
    Option(
        ["--false-alarm-rate"],
        type=float,
        metavar="SHARE",
        help=f"The share of new normal rows that may be rejected.  [default: {DEFAULT_RATE}]",
    ),
    Option(
        ["--max-prototypes"],
        type=parse_size,
        metavar="N",
        help="The most rows that the model may keep: a count, or a share of the rows below 1.",
    ),
    Option(
        ["--calibration"],
        type=parse_path,
        metavar="|".join([*HOLD_OUTS, "FILE"]),
        help="Which rows set the threshold: rows held out at random, rows held out in consecutive "
        "blocks, which suits rows in time order, or other normal rows in a file or a quoted glob.  "
        "[default: auto]",
    ),
)
FIT_OPTIONS = (
    *CALIBRATION_OPTIONS,
    Option(
        ["--contamination"],
        type=float,
        metavar="SHARE",
        help="The share of the training rows that may be anomalies.  [default: 0]",
    ),
    columns_option(
        "--conditions",
        "Columns that are causes and not symptoms, such as the weather or the load. The other "
        "columns are judged given these, and these are never blamed.",
    ),
    Option(
        ["--temporal"],
        type=click.Choice(["auto", "true", "false"], case_sensitive=False),
        is_flag=False,
        flag_value="true",
        callback=lambda context, option, word: word if word == "auto" else word == "true",
        help="Whether a row is judged together with its group's recent past, which finds stuck and "
        "noisy sensors. With auto it is, if --index is a clock and a row says much about the next. "
        "With true the rows count as consecutive even without a clock.  [default: auto]",
    ),
    Option(
        ["--rolling"],
        type=int,
        metavar="N",
        help="Also judge each column's mean and deviation over its group's last N rows.",
    ),
    Option(
        ["--per-group"],
        is_flag=True,
        help="Give each value of --group a detector and a threshold of its own.",
    ),
    *distance_options(FIT_METRICS, "auto"),
    SEED,
)
CONDENSE_OPTIONS = (
    *CALIBRATION_OPTIONS,
    Option(
        ["-k", "--k"],
        type=int,
        metavar="N",
        help="A row is an inlier if this many rows, itself included, lie within theta of it.  "
        "[default: chosen from the number of rows]",
    ),
    Option(
        ["--theta"],
        type=float,
        metavar="DISTANCE",
        help="The distance within which an inlier has k rows. If given, it is also the threshold.  "
        "[default: chosen from the data]",
    ),
    Option(
        ["--method"],
        type=click.Choice(METHODS),
        help="Fast CPDD chooses among samples of the rows. CPDD compares all pairs of rows, and "
        "suits only small tables.  [default: fcpdd]",
    ),
    Option(
        ["--rho"],
        type=float,
        metavar="SHARE",
        help="Cover each inlier within this share of theta. Below 1 the model is larger, and "
        "accepts more new normal rows.  [default: 1]",
    ),
    Option(
        ["--eta"],
        type=float,
        metavar="SHARE",
        help="Below 1, stop before every inlier is covered. The model is then smaller.  "
        "[default: 1]",
    ),
    Option(
        ["--sample-size"],
        type=int,
        metavar="N",
        help=f"How many candidates Fast CPDD draws in a round.  [default: {DEFAULT_SAMPLE_SIZE}]",
    ),
    Option(
        ["--tolerance"],
        type=_parse_tolerance,
        metavar="SHARE|none",
        help="The share of the rows that may be inliers and yet be left uncovered. With 0 every "
        f"row is decided, and none is the paper's stopping rule.  [default: {DEFAULT_TOLERANCE}]",
    ),
    Option(
        ["--prune/--no-prune"],
        help="Whether to drop the prototypes that others make needless.  [default: prune]",
    ),
    *distance_options(METRICS, "auto, but none with --theta"),
    SEED,
)


@command(INPUTS, MODEL_OUTPUT, *FIT_OPTIONS, *SHARED_OPTIONS)
def fit(arguments: Arguments) -> Result:
    """Learn normal rows, to detect the novel ones in other tables.

    This makes the model that detects best. It takes numbers, categories and blanks, keeps a few of
    the rows as prototypes, and sets its threshold so that the share of false alarms is the one
    asked for. For the readings of machines, give --index and --group.
    """
    table = arguments.open(arguments["inputs"], with_categories=True)
    return _make_model(ps.fit, table, FIT_OPTIONS, arguments)


@command(INPUTS, MODEL_OUTPUT, *CONDENSE_OPTIONS, *SHARED_OPTIONS)
def condense(arguments: Arguments) -> Result:
    """Cover normal rows with a few prototypes, with guarantees.

    The model is a prototype-based domain description (PDD). Every inlier among the rows scores at
    most theta, within the tolerance, and no outlier does. It takes only numbers. To detect best,
    use fit; for a smaller training set, use coreset.
    """
    table = arguments.open(arguments["inputs"])
    return _make_model(ps.condense, table, CONDENSE_OPTIONS, arguments)


@command(
    MODEL,
    Argument(["inputs"], type=parse_path, metavar="NEW...", nargs=-1, required=True),
    output_option("The model file to write. It may be MODEL itself."),
    Option(
        ["--previous"],
        type=parse_path,
        metavar="FILE",
        multiple=True,
        help="What MODEL was made from, in order. Repeat the option or give a glob in quotes, "
        "because a shell would pass all but the first match as NEW.",
    ),
    *SHARED_OPTIONS,
)
def update(arguments: Arguments) -> Result:
    """Add the normal rows in NEW to a model.

    A model from fit needs --previous, and is fitted again on all the rows. A model from condense
    can do without, but may then reject inliers among the old rows.
    """
    new = arguments.open(arguments["inputs"])
    old = arguments.open(arguments["previous"]) if "previous" in arguments else None
    return _save_model(arguments, ps.update, arguments.model, new, old)


@command(*PRINTING)
def compile(arguments: Arguments) -> Result:
    """Compile the numerical code now, so that no later run waits.

    The code is otherwise compiled on first use, and kept in a cache. Run this while you build a
    container image, or as the user of a cron job, on the kind of processor that will do the work.
    The variable NUMBA_CACHE_DIR chooses the cache's folder.
    """
    from pdd_stream._compile import compile_kernels

    folder, seconds = compile_kernels(**arguments.resources()), arguments.seconds
    line = f"The compiled code is in {folder}; that took {seconds:.1f} s."
    return Result({"cache": str(folder), "seconds": seconds}, [line])


@command(*PRINTING)
def demo(arguments: Arguments) -> Result:
    """Try fit and condense on real sensor data.

    Both learn the normal rows of the Statlog (Shuttle) data, which comes with the package, and then
    score rows that they have not seen. Nothing is downloaded.
    """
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
