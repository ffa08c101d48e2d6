"""The nightly command."""

import time
from typing import Any

import click

from pdd_stream.cli.printing import show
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

    def log(line: str, failure: bool) -> None:
        if failure or not options["quiet"]:
            now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            click.echo(f"{now} {one_line(line)}", err=True)

    records = run_jobs(read_config(config, names), log, accept)
    status = max(record.exit_status for record in records)
    show(options, {"exit_status": status, "jobs": [record.summary() for record in records]}, [])
    return status
