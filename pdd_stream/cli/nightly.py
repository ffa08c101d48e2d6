"""The nightly and backtest commands."""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import click

from pdd_stream.cli.evaluating import evaluation_lines, label_option
from pdd_stream.cli.printing import show
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.messages import one_line


@click.command()
@click.argument("config", metavar="CONFIG.toml")
@click.option("--job", "names", metavar="NAME", multiple=True, help="Run only this job.")
@click.option(
    "--accept",
    metavar="FILE",
    multiple=True,
    help="Declare every row of this input normal, so that it is learned despite its alarms.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the run records as one JSON object.")
@click.option("-q", "--quiet", is_flag=True, help="Log only failures.")
def nightly(config: str, names: tuple[str, ...], accept: tuple[str, ...], **options: Any) -> int:
    """Score new files, retrain, check and publish, as configured."""
    from pdd_stream.nightly import read_config, run_jobs

    records = run_jobs(read_config(config, names), _logger(options["quiet"]), accept)
    status = max(record.exit_status for record in records)
    show(options, {"exit_status": status, "jobs": [record.summary() for record in records]}, [])
    return status


@click.command()
@click.argument("config", metavar="CONFIG.toml")
@click.option("--job", "name", metavar="NAME", help="The job to replay, if there are several.")
@label_option
@click.option(
    "--history",
    type=click.IntRange(1),
    metavar="NIGHTS",
    help="What the first run learns from.  [default: the window, up to two thirds of all]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as one JSON object.")
@click.option("-q", "--quiet", is_flag=True, help="Print the figures without the nights' log.")
def backtest(
    config: str, name: str | None, label: str, history: int | None, **options: Any
) -> None:
    """Replay a nightly job over its labelled history, and judge it."""
    from pdd_stream.nightly import backtest, read_config

    job, *others = read_config(config, [name] if name else [])
    if others:
        raise InputError(f"{config} has several jobs; choose one, as in --job {job.name}.")
    log = (lambda line, failure: None) if options["quiet"] else _logger(quiet=False)
    result, nights = backtest(job, label, log, history)
    lines = [f"Replayed {nights:,} nights of {job.name}.", *evaluation_lines(result)]
    show(options | {"quiet": False}, asdict(result) | {"nights": nights}, lines)


def _logger(quiet: bool) -> Callable[[str, bool], None]:
    def log(line: str, failure: bool) -> None:
        if failure or not quiet:
            now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            click.echo(f"{now} {one_line(line)}", err=True)

    return log
