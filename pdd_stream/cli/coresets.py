"""The coreset command."""

import time
from typing import Any

import click

import pdd_stream as ps
from pdd_stream.cli import options as shared
from pdd_stream.cli.building import measuring, size_of
from pdd_stream.cli.printing import count_of, show
from pdd_stream.runtime.budget import parse_memory
from pdd_stream.runtime.options import DEFAULT_MEMORY, METRICS
from pdd_stream.runtime.remote.connecting import connected


@click.command()
@shared.inputs_argument()
@shared.output_option("The chosen rows and their weights; the name ends in .h5, .csv or .parquet.")
@click.option(
    "--size",
    metavar="N",
    required=True,
    callback=size_of,
    help="How many rows to choose: a count, or a share of the rows below 1.",
)
@measuring(METRICS, "none")
@shared.together(shared.reading, shared.resources, shared.scratch, shared.printing)
def coreset(inputs: tuple[str, ...], output: str, size: float, **options: Any) -> None:
    """Choose rows that stand for all the others.

    Each one's weight is the number of rows to which it is the nearest.
    """
    from pdd_stream.results import check_format
    from pdd_stream.results.coresets import write_coreset

    started = time.perf_counter()
    check_format(output)
    table = shared.open_inputs(inputs, options)
    shared.check_writable(output, table.paths)
    settings = shared.given(options, ("metric", "scale", "seed")) | shared.run_options(options)
    if settings.get("scale") == "none":
        settings["scale"] = None
    with connected(options["scheduler"]) as client:
        positions, weights = ps.coreset(table, size, client=client, **settings)
    memory = parse_memory(options["memory"] or DEFAULT_MEMORY)
    write_coreset(table, positions, weights, output, memory)
    seconds, rows = time.perf_counter() - started, int(weights.sum())
    result = {"output": output, "seconds": seconds, "size": len(positions), "rows": rows}
    line = f"Wrote {count_of(len(positions), rows)} rows to {output} in {seconds:.1f} s."
    show(options, result, [line])
