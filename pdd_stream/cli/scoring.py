"""The commands that use a model: score, evaluate, verify, report, info, nightly and backtest."""

import time
from collections.abc import Callable
from dataclasses import asdict

import click
from click import Argument, Option

import pdd_stream as ps
from pdd_stream.cli.command import CHECK_FAILED, DONE, Arguments, Result, command
from pdd_stream.cli.options import INPUTS, MODEL, PRINTING, READING, RESOURCES, output_option
from pdd_stream.cli.printing import (
    align,
    count_of,
    describe_data,
    describe_evaluation,
    describe_model,
)
from pdd_stream.runtime.errors import InputError, one_line

SHARED_OPTIONS = (*READING, *RESOURCES, *PRINTING)
CONFIG = Argument(["config"], metavar="CONFIG.toml")
GAP = Option(
    ["--gap"],
    metavar="ROWS|TIME",
    help="Alarms at most this far apart, such as 10 or 30min, are one incident.  [default: 5]",
)
MIN_RUN = Option(
    ["--min-run"],
    type=click.IntRange(1),
    metavar="N",
    help="Count rejected rows as alarms only in runs of at least N.  [default: 1]",
)
MIN_ROWS = Option(
    ["--min-rows"],
    type=click.IntRange(1),
    metavar="N",
    help="Leave out incidents of fewer alarms.  [default: 1]",
)
LABEL = Option(
    ["--label"],
    metavar="COLUMN",
    help="The column that is nonzero for a fault.  [default: fault]",
)
SCORE_FILE_OPTIONS = (
    Option(["--only-rejected"], is_flag=True, help="Write only the rows that are alarms."),
    Option(
        ["--reasons"],
        type=click.IntRange(0),
        metavar="N",
        help="Columns to blame for each rejected row, in CSV and Parquet.  [default: 3]",
    ),
    Option(["--locate"], is_flag=True, help="Add each row's file and its row in that file."),
)
INCIDENT_OPTIONS = (
    MIN_RUN,
    Option(["--incidents"], metavar="FILE", help="Write the incidents, as .csv or .parquet."),
    GAP,
    MIN_ROWS,
)
VERIFY_OPTIONS = (
    Option(
        ["--max-distances"],
        type=float,
        metavar="N",
        help="The work limit, beyond which a sample is checked; inf checks everything.",
    ),
    Option(["--seed"], type=int, metavar="N", help="Draws the sample.  [default: 0]"),
)


@command(
    MODEL,
    INPUTS,
    output_option("The results; the name ends in .h5, .csv or .parquet.", required=False),
    *SCORE_FILE_OPTIONS,
    *INCIDENT_OPTIONS,
    Option(["--fail-on-alarm"], is_flag=True, help="Exit with status 1 if there is an alarm."),
    *SHARED_OPTIONS,
)
def score(arguments: Arguments) -> Result:
    """Score every row of some files against a model."""
    from pdd_stream.results import write_incidents_alone, write_scores

    if not arguments.keys() & {"output", "incidents"}:
        raise click.UsageError("Missing option '-o' / '--output', or '--incidents'.")
    model, table = arguments.model, arguments.open(arguments["inputs"])
    output = arguments.check_output() if "output" in arguments else None
    incidents = arguments.check_output("incidents") if "incidents" in arguments else None

    settings = arguments.keywords(*INCIDENT_OPTIONS) | arguments.resources()
    if output is None:
        tally = write_incidents_alone(model, table, **settings)
    else:
        settings |= arguments.keywords(*SCORE_FILE_OPTIONS)
        tally = write_scores(model, table, output, **settings)

    seconds, min_run = arguments.seconds, arguments.get("min_run", 1)
    facts = {
        "rejected": count_of(tally.rejected, tally.accepted + tally.rejected) + " scored rows",
        "alarms": f"{tally.alarms:,}, in runs of {min_run:,} or more" if min_run > 1 else None,
        "incidents": incidents and f"{tally.incidents:,}, in {incidents}",
        "skipped": f"{tally.skipped:,} rows" if tally.skipped else None,
        "threshold": f"{model.threshold:.6g}",
    }
    record = {"output": output, "seconds": seconds, "threshold": model.threshold, **asdict(tally)}
    lines = [f"Wrote {output or incidents} in {seconds:.1f} s.", *align(facts)]
    failed = "fail_on_alarm" in arguments and tally.alarms
    return Result(record, lines, CHECK_FAILED if failed else DONE)


@command(MODEL, INPUTS, LABEL, GAP, *SHARED_OPTIONS)
def evaluate(arguments: Arguments) -> Result:
    """Judge a model on files whose faults are labelled."""
    from pdd_stream.audit.evaluate import check_unlearned

    model, label = arguments.model, arguments.get("label", "fault")
    check_unlearned(model, label)
    table = arguments.open(arguments["inputs"], label=label)
    evaluation = ps.evaluate(model, table, label, gap=arguments.get("gap"), **arguments.resources())
    return Result(asdict(evaluation), describe_evaluation(evaluation))


@command(MODEL, INPUTS, *VERIFY_OPTIONS, *SHARED_OPTIONS)
def verify(arguments: Arguments) -> Result:
    """Check a model against the data that it was made from."""
    model, table = arguments.model, arguments.open(arguments["inputs"])
    found = ps.verify(model, table, **arguments.keywords(*VERIFY_OPTIONS), **arguments.resources())
    status = DONE if found.ok else CHECK_FAILED
    return Result(found.summary(), str(found).split("\n"), status, essential=not found.ok)


@command(
    MODEL,
    Argument(["inputs"], metavar="[INPUT]...", nargs=-1),
    output_option("The HTML file to write."),
    GAP,
    MIN_ROWS,
    MIN_RUN,
    *SHARED_OPTIONS,
)
def report(arguments: Arguments) -> Result:
    """Write a page about a model and how it scores some rows."""
    table = arguments.open(arguments["inputs"]) if arguments.get("inputs") else None
    output = arguments.check_output()
    settings = arguments.keywords(GAP, MIN_ROWS, MIN_RUN) | arguments.resources()
    ps.write_report(arguments.model, output, table, **settings)
    return Result({"output": output}, [f"Wrote {output}."])


@command(Argument(["path"], metavar="FILE"), *READING, *PRINTING)
def info(arguments: Arguments) -> Result:
    """Describe a model, or a data file and how it would be read."""
    from pdd_stream.tables import describe

    if _is_model(arguments["path"]):
        summary = ps.load(arguments["path"]).summary()
        return Result({"type": "model", **summary}, describe_model(summary))
    found = describe(arguments["path"], **arguments.keywords(*READING))
    return Result({"type": "data", **found}, describe_data(found))


@command(
    CONFIG,
    Option(["--job", "names"], metavar="NAME", multiple=True, help="Run only this job."),
    Option(
        ["--accept"],
        metavar="FILE",
        multiple=True,
        help="Declare every row of this input normal, so that it is learned despite its alarms.",
    ),
    Option(["--json", "as_json"], is_flag=True, help="Print the run records as one JSON object."),
    Option(["-q", "--quiet"], is_flag=True, help="Log only failures."),
)
def nightly(arguments: Arguments) -> Result:
    """Score new files, retrain, check and publish, as configured."""
    from pdd_stream.nightly import read_config, run_jobs

    jobs = read_config(arguments["config"], arguments.get("names", ()))
    records = run_jobs(jobs, _make_logger("quiet" in arguments), arguments.get("accept", ()))
    status = max(record.exit_status for record in records)
    return Result(
        {"exit_status": status, "jobs": [record.summary() for record in records]}, [], status
    )


@command(
    CONFIG,
    Option(["--job", "name"], metavar="NAME", help="The job to replay, if there are several."),
    LABEL,
    Option(
        ["--history"],
        type=click.IntRange(1),
        metavar="NIGHTS",
        help="What the first run learns from.  [default: the window, up to two thirds of all]",
    ),
    Option(["--json", "as_json"], is_flag=True, help="Print the figures as one JSON object."),
    Option(["-q", "--quiet"], is_flag=True, help="Print the figures without the nights' log."),
)
def backtest(arguments: Arguments) -> Result:
    """Replay a nightly job over its labelled history, and judge it."""
    from pdd_stream.nightly import read_config, run_backtest

    config, name = arguments["config"], arguments.get("name")
    job, *others = read_config(config, [name] if name else [])
    if others:
        raise InputError(f"{config} has several jobs; choose one, as in --job {job.name}.")
    log = (lambda line, failure: None) if "quiet" in arguments else _make_logger(quiet=False)
    label, history = arguments.get("label", "fault"), arguments.get("history")
    evaluation, nights = run_backtest(job, label, log, history)
    lines = [f"Replayed {nights:,} nights of {job.name}.", *describe_evaluation(evaluation)]
    return Result(asdict(evaluation) | {"nights": nights}, lines, essential=True)


def _is_model(path: str) -> bool:
    import h5py

    from pdd_stream.model.storage import MODEL_FORMAT

    try:
        with h5py.File(path, "r") as file:
            found = file.attrs.get("format")
    except OSError:
        return False  # reading it as data will name the cause
    return isinstance(found, bytes) and found == MODEL_FORMAT.encode()


def _make_logger(quiet: bool) -> Callable[[str, bool], None]:
    def log(line: str, failure: bool) -> None:
        if failure or not quiet:
            now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            click.echo(f"{now} {one_line(line)}", err=True)

    return log
