"""The commands for unattended jobs: nightly and backtest."""

import time
from dataclasses import asdict
from functools import partial

import click
from click import Argument, Option

from pdd_stream.cli.command import Arguments, Result, command
from pdd_stream.cli.options import parse_path
from pdd_stream.cli.printing import describe_evaluation
from pdd_stream.cli.scoring import LABEL
from pdd_stream.runtime.errors import InputError, one_line

CONFIG = Argument(["config"], metavar="CONFIG.toml")
RUN_OPTIONS = (
    Option(
        ["--accept"],
        type=parse_path,
        metavar="FILE",
        multiple=True,
        help="Declare every row of this input normal, so that it is learned despite its alarms.",
    ),
    Option(
        ["--accept-creep"],
        metavar="GROUP",
        multiple=True,
        help="Make this machine's present state its new reference, so that it no longer counts as "
        "creeping. The word all stands for every machine.",
    ),
    Option(
        ["--rollback"],
        metavar="RUN",
        help="Publish again the model of this run, as it is named in the job's folder of models, "
        "and keep it until --resume. New files are still scored meanwhile.",
    ),
    Option(["--resume"], is_flag=True, help="Learn and publish again after a --rollback."),
)


@command(
    CONFIG,
    Option(
        ["--job", "names"],
        metavar="NAME",
        multiple=True,
        help="Run only this job. Repeat the option for several.  [default: every job]",
    ),
    *RUN_OPTIONS,
    Option(["--json", "as_json"], is_flag=True, help="Print the run records as one JSON object."),
    Option(["-q", "--quiet"], is_flag=True, help="Log only failures."),
)
def nightly(arguments: Arguments) -> Result:
    """Score new files, then learn and publish the next model.

    CONFIG.toml describes one or more jobs. Run the command from cron or a timer: each run takes up
    the files that have come since the last, and a run that is killed loses nothing. The log goes to
    standard error, and the exit status is the highest of all the jobs.
    """
    from pdd_stream.nightly import read_config, run_jobs

    jobs = read_config(arguments["config"], arguments.get("names", ()))
    log = partial(_log, quiet="quiet" in arguments)
    records = run_jobs(jobs, log, **arguments.keywords(*RUN_OPTIONS))
    status = max(record.exit_status for record in records)
    summaries = [record.summary() for record in records]
    return Result({"exit_status": status, "jobs": summaries}, [], status)


@command(
    CONFIG,
    Option(["--job", "name"], metavar="NAME", help="The job to replay, if there are several."),
    LABEL,
    Option(
        ["--history"],
        type=click.IntRange(1),
        metavar="NIGHTS",
        help="How many nights the first run learns from.  "
        "[default: the job's window, up to two thirds of all]",
    ),
    Option(["--json", "as_json"], is_flag=True, help="Print the figures as one JSON object."),
    Option(["-q", "--quiet"], is_flag=True, help="Print the figures without the nights' log."),
)
def backtest(arguments: Arguments) -> Result:
    """Replay a nightly job over its labelled history, and judge it.

    The job's files are given to it one night at a time, in a temporary folder, so its own outputs
    are left alone. The figures are those of evaluate, over all the nights that were scored.
    """
    from pdd_stream.nightly import read_config, run_backtest

    config, name = arguments["config"], arguments.get("name")
    job, *others = read_config(config, [name] if name else [])
    if others:
        raise InputError(f"{config} has several jobs; choose one, as in --job {job.name}.")
    log = (lambda line, failure: None) if "quiet" in arguments else _log
    label, history = arguments.get("label", "fault"), arguments.get("history")
    evaluation, nights = run_backtest(job, label, log, history)
    lines = [f"Replayed {nights:,} nights of {job.name}.", *describe_evaluation(evaluation)]
    return Result(asdict(evaluation) | {"nights": nights}, lines, essential=True)


def _log(line: str, failure: bool, quiet: bool = False) -> None:
    if failure or not quiet:
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        click.echo(f"{now} {one_line(line)}", err=True)
