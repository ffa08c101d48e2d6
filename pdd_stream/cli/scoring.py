"""The score command."""

import time
from dataclasses import asdict
from typing import Any

import click

import pdd_stream as ps
from pdd_stream.cli import options as shared
from pdd_stream.cli.printing import aligned, count_of, show
from pdd_stream.cli.process import CHECK_FAILED, DONE

gap_option = click.option(
    "--gap",
    metavar="ROWS|TIME",
    help="Alarms at most this far apart, such as 10 or 30min, are one incident.  [default: 5]",
)
min_run_option = click.option(
    "--min-run",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="Count rejected rows as alarms only in runs of at least N.  [default: 1]",
)
min_rows_option = click.option(
    "--min-rows",
    type=click.IntRange(1),
    metavar="N",
    help="Leave out incidents of fewer alarms.  [default: 1]",
)


@click.command()
@shared.model_argument
@shared.inputs_argument()
@shared.output_option("The results; the name ends in .h5, .csv or .parquet.", required=False)
@click.option("--only-rejected", is_flag=True, help="Write only the rows that are alarms.")
@min_run_option
@click.option(
    "--reasons",
    type=click.IntRange(0),
    default=3,
    metavar="N",
    help="Columns to blame for each rejected row, in CSV and Parquet.  [default: 3]",
)
@click.option("--locate", is_flag=True, help="Add each row's file and its row in that file.")
@click.option("--incidents", metavar="FILE", help="Write the incidents, as .csv or .parquet.")
@gap_option
@min_rows_option
@click.option("--fail-on-alarm", is_flag=True, help="Exit with status 1 if there is an alarm.")
@shared.together(shared.reading, shared.resources, shared.printing)
def score(model_path: str, inputs: tuple[str, ...], output: str | None, **options: Any) -> int:
    """Score every row of some files against a model."""
    from pdd_stream.results.writing import check_format, write_incidents_alone, write_scores

    started, incidents = time.perf_counter(), options["incidents"]
    if output is not None:
        check_format(output)
    elif incidents is None:
        raise click.UsageError("Missing option '-o' / '--output', or '--incidents'.")
    model = ps.load(model_path)
    table = shared.open_inputs(inputs, options, model.recipe)
    for path in (output, incidents):
        if path is not None:
            shared.check_writable(path, [model_path, *table.paths])
    choices = shared.given(options, ("min_run", "incidents", "gap", "min_rows"))
    choices |= shared.run_options(options)
    if output is None:
        tally = write_incidents_alone(model, table, **choices)
    else:
        choices |= shared.given(options, ("only_rejected", "reasons", "locate"))
        tally = write_scores(model, table, output, **choices)
    seconds, min_run = time.perf_counter() - started, options["min_run"]
    facts = {
        "rejected": count_of(tally.rejected, tally.accepted + tally.rejected) + " scored rows",
        "alarms": f"{tally.alarms:,}, in runs of {min_run:,} or more" if min_run > 1 else None,
        "incidents": incidents and f"{tally.incidents:,}, in {incidents}",
        "skipped": f"{tally.skipped:,} rows" if tally.skipped else None,
        "threshold": f"{model.threshold:.6g}",
    }
    result = {"output": output, "seconds": seconds, "threshold": model.threshold, **asdict(tally)}
    show(options, result, [f"Wrote {output or incidents} in {seconds:.1f} s.", *aligned(facts)])
    return CHECK_FAILED if options["fail_on_alarm"] and tally.alarms else DONE
