"""The commands that use a model: score, evaluate, verify, report and info."""

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

import click
from click import Argument, Option

import pdd_stream as ps
from pdd_stream.cli.command import CHECK_FAILED, DONE, PIPE, Arguments, Result, command
from pdd_stream.cli.options import (
    INPUTS,
    MODEL,
    PRINTING,
    READING,
    RESOURCES,
    SEED,
    output_option,
    parse_path,
)
from pdd_stream.cli.printing import (
    align,
    count_of,
    describe_data,
    describe_evaluation,
    describe_model,
)

if TYPE_CHECKING:
    from pdd_stream.results import Tally

SHARED_OPTIONS = (*READING, *RESOURCES, *PRINTING)
GAP = Option(
    ["--gap"],
    metavar="ROWS|TIME",
    help="A group's alarms are one incident if they lie at most this far apart, in rows such as 10 "
    "or in time such as 30min.  [default: 5]",
)
INCIDENT_OPTIONS = (
    Option(
        ["--min-run"],
        type=click.IntRange(1),
        metavar="N",
        help="A rejected row is an alarm only if it lies in a run of at least N in its group. A "
        "run goes on across files and skipped rows.  [default: 1]",
    ),
    GAP,
    Option(
        ["--min-rows"],
        type=click.IntRange(1),
        metavar="N",
        help="Leave out the incidents that have fewer alarms than this.  [default: 1]",
    ),
    Option(
        ["--once-in"],
        metavar="ROWS|TIME",
        help="List only incidents so strong that a group's normal rows give one about once in this "
        "time, such as 7d, or in this many rows.  [default: list all]",
    ),
)
INCIDENT_FILE = Option(
    ["--incidents"],
    type=parse_path,
    metavar="FILE",
    help="Write the incidents, the worst first, to a file whose name ends in .csv or .parquet.",
)
LABEL = Option(
    ["--label"],
    metavar="COLUMN",
    help="The column that is 0 or false for a normal row, and else marks a fault.  "
    "[default: fault]",
)
LOCATE = Option(
    ["--locate"], is_flag=True, help="Add each row's file, and its number in that file."
)
SCORE_FILE_OPTIONS = (
    Option(["--only-rejected"], is_flag=True, help="Write only the rows that are alarms."),
    Option(
        ["--reasons"],
        type=click.IntRange(0),
        metavar="N",
        help="How many columns to blame for each rejected row, in CSV and Parquet.  [default: 3]",
    ),
    LOCATE,
)
VERIFY_OPTIONS = (
    Option(
        ["--max-distances"],
        type=float,
        metavar="N",
        help="The most distances to compute. If everything would take more, a sample is checked "
        "and the result says what that proves; inf always checks everything.  "
        "[default: chosen from the size of the table]",
    ),
    SEED,
)


@command(
    MODEL,
    INPUTS,
    output_option(
        "The file for each row's result. Its name ends in .csv, .parquet or .h5, or is - for CSV "
        "on the standard output.",
        required=False,
    ),
    *SCORE_FILE_OPTIONS,
    INCIDENT_FILE,
    *INCIDENT_OPTIONS,
    Option(["--fail-on-alarm"], is_flag=True, help="Exit with status 1 if there is an alarm."),
    *SHARED_OPTIONS,
)
def score(arguments: Arguments) -> Result:
    """Score rows against a model, and list alarms and incidents.

    A higher score is more anomalous, and a row that scores above the model's threshold is rejected.
    Give -o for a result for each row, --incidents for the alarms joined into incidents, or both.

    The INPUT - reads CSV from a pipe. With -o - each result is written as soon as its row has come,
    and the summary goes to standard error. This prints the alarms of a log that is being written:

    \b
    tail -n +1 -f log.csv | pdd-stream score model.h5 - -o - --only-rejected
    """
    output, incidents = arguments.get("output"), arguments.get("incidents")
    if output is None and incidents is None:
        raise click.UsageError("Missing option '-o' / '--output', or '--incidents'.")
    tally = _write_results(arguments)

    model, seconds, min_run = arguments.model, arguments.seconds, arguments.get("min_run", 1)
    facts = {
        "rejected": count_of(tally.rejected, tally.accepted + tally.rejected) + " scored rows",
        "alarms": f"{tally.alarms:,}, in runs of {min_run:,} or more" if min_run > 1 else None,
        "incidents": incidents and f"{tally.incidents:,}, in {incidents}",
        "skipped": f"{tally.skipped:,} rows" if tally.skipped else None,
        "threshold": f"{model.threshold:.6g}",
    }
    record = {"output": output, "seconds": seconds, "threshold": model.threshold, **asdict(tally)}
    written = "the results" if output == PIPE else output or incidents
    lines = [f"Wrote {written} in {seconds:.1f} s.", *align(facts)]
    failed = "fail_on_alarm" in arguments and tally.alarms
    return Result(record, lines, CHECK_FAILED if failed else DONE)


@command(MODEL, INPUTS, LABEL, GAP, *SHARED_OPTIONS)
def evaluate(arguments: Arguments) -> Result:
    """Measure how well a model finds labelled faults.

    It prints the AUROC and average precision of the scores, the shares of normal and of fault rows
    that are rejected, the faults that raised an alarm, and the incidents that were false.
    """
    from pdd_stream.audit.evaluate import check_unlearned

    model, label = arguments.model, arguments.get("label", "fault")
    check_unlearned(model, label)
    table = arguments.open(arguments["inputs"], label=label)
    evaluation = ps.evaluate(model, table, label, gap=arguments.get("gap"), **arguments.resources())
    return Result(asdict(evaluation), describe_evaluation(evaluation))


@command(MODEL, INPUTS, *VERIFY_OPTIONS, *SHARED_OPTIONS)
def verify(arguments: Arguments) -> Result:
    """Check a model against the rows that it was made from.

    Give the same INPUT in the same order, with the same --where. The check computes its distances
    by brute force, and shares no code with the search that made the model. Each prototype must be
    the training row that it claims to be, with a right radius. A model from condense must also
    cover its inliers. If the model fails, the exit status is 1.
    """
    model, table = arguments.model, arguments.open(arguments["inputs"])
    found = ps.verify(model, table, **arguments.keywords(*VERIFY_OPTIONS), **arguments.resources())
    status = DONE if found.ok else CHECK_FAILED
    return Result(found.summary(), str(found).split("\n"), status, essential=not found.ok)


@command(
    MODEL,
    Argument(["inputs"], type=parse_path, metavar="[INPUT]...", nargs=-1),
    output_option("The HTML file to write."),
    *INCIDENT_OPTIONS,
    *SHARED_OPTIONS,
)
def report(arguments: Arguments) -> Result:
    """Write a web page about a model and how it scores some rows.

    The page is one file that fetches nothing, so it can be mailed. If the rows have an index of
    times or cycles, it opens with the incidents and a timeline for each group. Without INPUT it
    shows the model alone.
    """
    table = arguments.open(arguments["inputs"]) if arguments.get("inputs") else None
    output = arguments.check_output()
    settings = arguments.keywords(*INCIDENT_OPTIONS) | arguments.resources()
    ps.write_report(arguments.model, output, table, **settings)
    return Result({"output": output}, [f"Wrote {output}."])


@command(Argument(["path"], type=parse_path, metavar="FILE"), *READING, *PRINTING)
def info(arguments: Arguments) -> Result:
    """Describe a model, or a table and how it would be read.

    For a table it lists each column with its type and its use. Try the reading options here before
    a long run.
    """
    from pdd_stream.tables import describe

    if _is_model(arguments["path"]):
        summary = ps.load(arguments["path"]).summary()
        return Result({"type": "model", **summary}, describe_model(summary))
    found = describe(arguments["path"], **arguments.keywords(*READING))
    return Result({"type": "data", **found}, describe_data(found))


def _write_results(arguments: Arguments) -> "Tally":
    from pdd_stream.results import write_scores

    model, table = arguments.model, arguments.open(arguments["inputs"])
    settings = arguments.keywords(*INCIDENT_OPTIONS, *SCORE_FILE_OPTIONS) | arguments.resources()
    if "incidents" in arguments:
        settings["incidents"] = arguments.check_output("incidents")
    if arguments.get("output") == PIPE:
        settings["progress"] = None  # a bar would be drawn among the rows
        return write_scores(model, table, sys.stdout.buffer, **settings)
    output = arguments.check_output() if "output" in arguments else None
    return write_scores(model, table, output, **settings)


def _is_model(path: str) -> bool:
    import h5py

    from pdd_stream.model.storage import MODEL_FORMAT
    from pdd_stream.runtime.paths import open_binary

    try:
        with open_binary(path) as source, h5py.File(source, "r") as file:
            found = file.attrs.get("format")
    except OSError:
        return False  # reading it as data will name the cause
    return isinstance(found, bytes) and found == MODEL_FORMAT.encode()
